"""The CUDA backend: launchers and route tables."""

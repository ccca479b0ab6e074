"""The CUDA backend: kernel launchers and their configs."""

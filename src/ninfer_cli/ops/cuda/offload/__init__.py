"""Weights in host memory, for models that are larger than the card."""

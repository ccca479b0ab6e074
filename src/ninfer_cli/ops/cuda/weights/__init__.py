"""The layout of weights on the GPU, and their loading."""

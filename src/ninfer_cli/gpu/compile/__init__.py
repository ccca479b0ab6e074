"""Compiles kernels with NVRTC, and caches the cubins."""

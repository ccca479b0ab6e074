"""The GPU: device, compiler and its cache."""

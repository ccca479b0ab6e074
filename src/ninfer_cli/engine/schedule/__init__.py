"""Continuous batching: admission, preemption and the contents of each pass."""

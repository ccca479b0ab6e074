"""Constrained decoding: JSON schemas and forced tool calls."""

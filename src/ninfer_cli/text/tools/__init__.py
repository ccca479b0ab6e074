"""Reads tool calls out of a model's output."""

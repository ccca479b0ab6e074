"""Reads a GGUF model in place, as an artifact."""

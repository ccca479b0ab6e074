"""Constrained decoding: JSON schemas, clients' grammars and forced tool calls."""

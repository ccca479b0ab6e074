"""Converts a checkpoint to an artifact."""

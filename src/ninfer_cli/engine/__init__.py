"""Runs sequences through a model: memory planning, scheduling and generation."""

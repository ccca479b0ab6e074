"""Reads a Hugging Face checkpoint."""

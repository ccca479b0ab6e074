"""Loads a model: chooses the backend, and fits the model into memory."""

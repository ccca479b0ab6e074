"""Serves many requests on the thread that owns a runtime."""

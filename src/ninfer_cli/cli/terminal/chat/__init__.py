"""The chat on the terminal."""

"""The weights of each model family, and their names in checkpoints and GGUF files."""

"""Model files (`.ninfer` and GGUF): reading, writing, converting and fetching them."""

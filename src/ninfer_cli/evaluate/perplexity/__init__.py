"""`ninfer perplexity`."""

"""KV pages, state slots and the prefix cache."""

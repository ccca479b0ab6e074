"""One request, from its conversation to its reply."""

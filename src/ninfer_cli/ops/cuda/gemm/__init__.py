"""GEMMs with quantised weights, and the norms around them."""

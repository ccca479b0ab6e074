"""Conversion: the recipes, the order of the work, and the encoding of tensors."""

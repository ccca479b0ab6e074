"""How far a model at real widths may be from transformers."""

MAX_RMS_ERROR = 0.03
MAX_GREEDY_SHORTFALL = 0.15
"""Both are shares of the logits' standard deviation."""

"""What scores should be, in float64."""

import numpy as np


def log_softmax(logits):
    exact = logits.astype(np.float64)
    exact -= exact.max(axis=-1, keepdims=True)
    exact -= np.log(np.exp(exact).sum(axis=-1, keepdims=True))
    return exact


def target_scores(logits, token_ids):
    """The log-probability of each token but the first. Row t of `logits` follows token t."""
    return log_softmax(logits)[np.arange(len(token_ids) - 1), token_ids[1:]]


def divergences(baseline_logits, logits):
    log_p, log_q = log_softmax(baseline_logits), log_softmax(logits)
    return np.sum(np.exp(log_p) * (log_p - log_q), axis=-1)

"""Log-probabilities and divergences from logits, in float64."""

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.ops.backend import Scores
from ninfer_cli.ops.protocol import Floats


def score_row(logits: Floats, target: int, baseline_logits: Floats | None = None) -> Scores:
    """Score one target. Both rows of logits cover the tokenizer's ids and no more."""
    log_q = _log_softmax(logits)
    if baseline_logits is None:
        return Scores(_one(log_q[target]))
    log_p = _log_softmax(baseline_logits)
    return Scores(
        log_probabilities=_one(log_q[target]),
        baseline_log_probabilities=_one(log_p[target]),
        divergences=_one(np.sum(np.exp(log_p) * (log_p - log_q))),
        same_best=np.array([logits.argmax() == baseline_logits.argmax()]),
    )


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    if not np.isfinite(logits).all():
        return np.full(len(logits), np.nan)
    shifted = logits.astype(np.float64) - logits.max()
    result: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum())
    return result


def _one(value: float | np.float64) -> Floats:
    return np.array([value], np.float32)

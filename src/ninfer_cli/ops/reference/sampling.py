"""Drawing a token, step by step as `Sampling` defines it."""

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.ops.batch import NOT_FINITE, Sampling
from ninfer_cli.ops.protocol import Floats

UNIFORM_BITS = 23


def draw(logits: Floats, counts: NDArray[np.integer], sampling: Sampling, position: int) -> int:
    """The token at `position`, or `NOT_FINITE`.

    `counts` has the number of earlier draws of each public id. Logits past those ids are not looked at.
    """
    logits = logits[: len(counts)]
    if not np.isfinite(logits).all():
        return NOT_FINITE
    presence, frequency = np.float32(sampling.presence_penalty), np.float32(sampling.frequency_penalty)
    scores = logits - np.where(counts > 0, presence + counts.astype(np.float32) * frequency, np.float32(0))
    if sampling.temperature == 0:
        return int(np.argmax(scores))

    ids = _best_first(scores, sampling.top_k or len(scores))
    exponents = (scores[ids].astype(np.float64) - scores[ids[0]]) / sampling.temperature
    weights = np.exp(exponents)
    ahead = np.concatenate([[0], np.cumsum(weights)[:-1]])
    stays = (weights >= sampling.min_p) & (ahead < sampling.top_p * weights.sum())
    stays[0] = True
    ids, exponents = ids[stays], exponents[stays]
    return int(ids[np.argmax(exponents - np.log(-np.log(uniform(sampling.seed, position, ids))))])


def uniform(seed: int, position: int, ids: NDArray[np.integer]) -> NDArray[np.float64]:
    """For each id, a number strictly between 0 and 1 that depends on nothing but the arguments."""
    key = split_mix(split_mix(np.array([seed], np.uint64)) ^ np.uint64(position))
    bits = split_mix(key ^ ids.astype(np.uint64)) >> np.uint64(64 - UNIFORM_BITS)
    return (bits.astype(np.float64) + 0.5) / (1 << UNIFORM_BITS)


def split_mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output of SplitMix64 that follows each state."""
    z: NDArray[np.uint64] = state + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def _best_first(scores: Floats, count: int) -> NDArray[np.intp]:
    """The ids of the `count` highest scores. Of equal scores the lower id comes first."""
    cut = max(len(scores) - count, 0)
    candidates = np.flatnonzero(scores >= np.partition(scores, cut)[cut])
    return candidates[np.argsort(-scores[candidates], kind="stable")][:count]

"""Drawing a token, step by step as `Sampling` defines it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.ops.batch import NOT_FINITE, Logprobs, Mask, Sampling
from ninfer_cli.ops.protocol import Floats

UNIFORM_BITS = 23
DRAFT_IDS = 1 << 32
"""Added to the ids whose uniform numbers draw a draft."""
JUDGING_ID = 1 << 33


class Draft(NamedTuple):
    token: int
    chances: tuple[NDArray[np.int32], NDArray[np.float64]] | None = None
    """If it was drawn: the candidates, and the probability of each."""


def sample(
    logits: Floats,
    counts: NDArray[np.integer],
    sampling: Sampling,
    position: int,
    mask: Mask | None = None,
    judged: Draft | None = None,
) -> int:
    """The token at `position`, or `NOT_FINITE`.

    `counts` has the number of earlier draws of each public id. Logits past those ids are not looked at.
    """
    if not np.isfinite(logits[: len(counts)]).all():
        return NOT_FINITE
    scores = _scores(logits, counts, sampling, mask)
    if sampling.temperature == 0:
        return int(np.argmax(scores))

    ids = best_first(scores, sampling.top_k or len(scores))
    exponents = (scores[ids].astype(np.float64) - scores[ids[0]]) / sampling.temperature
    weights = np.exp(exponents)
    ahead = np.concatenate([[0], np.cumsum(weights)[:-1]])
    stays = (weights >= sampling.min_p) & (ahead < sampling.top_p * weights.sum())
    stays[0] = True
    ids, exponents = ids[stays], exponents[stays]
    if judged is None or judged.chances is None:
        return int(ids[_winner(exponents, sampling.seed, position, ids)])
    p, q = np.zeros((2, len(scores)))
    p[ids] = weights[stays] / weights[stays].sum()
    np.put(q, *judged.chances)
    return _judge(judged.token, p, q, sampling.seed, position)


def sample_draft(ids: NDArray[np.int32], scores: Floats, sampling: Sampling, position: int) -> Draft:
    """One of these candidates. Of the sampling, only the temperature and the seed count."""
    if sampling.temperature == 0:
        return Draft(int(ids[np.argmax(scores)]))
    exponents = (scores.astype(np.float64) - scores.max()) / sampling.temperature
    weights = np.exp(exponents)
    token = ids[_winner(exponents, sampling.seed, position, ids.astype(np.int64) + DRAFT_IDS)]
    return Draft(int(token), (ids, weights / weights.sum()))


def logprobs(
    logits: Floats, counts: NDArray[np.integer], sampling: Sampling, token: int, mask: Mask | None = None
) -> Logprobs:
    """Of the draw that gave `token`, which `counts` does not have yet."""
    scores = _scores(logits, counts, sampling, mask)
    exponents = (scores.astype(np.float64) - scores.max()) / (sampling.temperature or 1)
    logs = exponents - np.log(np.exp(exponents).sum())
    best = best_first(scores, sampling.top_logprobs).tolist() if sampling.top_logprobs else []
    return Logprobs(float(logs[token]), tuple((each, float(logs[each])) for each in best if scores[each] > -np.inf))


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


def _winner(logs: NDArray[np.float64], seed: int, position: int, ids: NDArray[np.integer]) -> int:
    """An index, with a probability in proportion to `exp(logs)`."""
    return int(np.argmax(logs - np.log(-np.log(uniform(seed, position, ids)))))


def _judge(token: int, p: NDArray[np.float64], q: NDArray[np.float64], seed: int, position: int) -> int:
    """Turn a draw from q into one from p, keeping it as often as can be."""
    ids = np.flatnonzero(p > q)
    if uniform(seed, position, np.array([JUDGING_ID]))[0] * q[token] < p[token] or not len(ids):
        return token
    return int(ids[_winner(np.log(p[ids] - q[ids]), seed, position, ids)])


def _scores(logits: Floats, counts: NDArray[np.integer], sampling: Sampling, mask: Mask | None) -> Floats:
    presence, frequency = np.float32(sampling.presence_penalty), np.float32(sampling.frequency_penalty)
    penalties = np.where(counts > 0, presence + counts.astype(np.float32) * frequency, np.float32(0))
    scores: Floats = logits[: len(counts)] - penalties
    for token, bias in sampling.biases:
        scores[token] += np.float32(bias)
    if mask is not None:
        scores[np.unpackbits(mask.view(np.uint8), count=len(scores), bitorder="little") == 0] = -np.inf
    return scores


def best_first(scores: Floats, count: int) -> NDArray[np.intp]:
    """The ids of the `count` highest scores. Of equal scores the lower id comes first."""
    cut = max(len(scores) - count, 0)
    candidates = np.flatnonzero(scores >= np.partition(scores, cut)[cut])
    return candidates[np.argsort(-scores[candidates], kind="stable")][:count]

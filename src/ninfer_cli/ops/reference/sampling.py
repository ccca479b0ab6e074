"""Samples tokens step by step as `Sampling` defines it, and keeps each slot's counts and drafts."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.ops.batch import (
    LAST_SAMPLED,
    MAX_DRAFTS,
    NOT_FINITE,
    Logprobs,
    Mask,
    Sampling,
    Span,
    drafted,
    last_seen,
)
from ninfer_cli.ops.protocol import Floats

UNIFORM_BITS = 23


def sample(
    logits: Floats, counts: NDArray[np.integer], sampling: Sampling, position: int, mask: Mask | None = None
) -> int:
    """Return the token at `position`, or `NOT_FINITE`.

    `counts` says how often each of the tokenizer's ids has been sampled. Logits past those ids are ignored.
    """
    if not np.isfinite(logits[: len(counts)]).all():
        return NOT_FINITE
    return choose(np.arange(len(counts)), _scores(logits, counts, sampling, mask), sampling, position)


def choose(ids: NDArray[np.integer], scores: Floats, sampling: Sampling, position: int) -> int:
    """Take steps 3 to 6 of `Sampling` among these ids. Of equal scores the earlier is the better."""
    if sampling.temperature == 0:
        return int(ids[np.argmax(scores)])

    best = best_first(scores, sampling.top_k or len(scores))
    exponents = (scores[best].astype(np.float64) - scores[best[0]]) / sampling.temperature
    weights = np.exp(exponents)
    ahead = np.concatenate([[0], np.cumsum(weights)[:-1]])
    stays = (weights >= sampling.min_p) & (ahead < sampling.top_p * weights.sum())
    stays[0] = True
    ids = ids[best[stays]]
    return int(ids[_winner(exponents[stays], sampling.seed, position, ids)])


def logprobs(
    logits: Floats, counts: NDArray[np.integer], sampling: Sampling, token: int, mask: Mask | None = None
) -> Logprobs:
    """Return the logprobs of the sample that gave `token`, which `counts` does not include yet."""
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
    """Sample an index by the Gumbel-max trick, with a probability in proportion to `exp(logs)`."""
    return int(np.argmax(logs - np.log(-np.log(uniform(seed, position, ids)))))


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


def penalise_repeats(logits: Floats, seen: NDArray[np.int32], sampling: Sampling, position: int) -> Floats:
    """Apply the repetition penalty to the logits of the tokenizer's ids. `seen` is what `last_seen` gives."""
    own, penalty = logits[: len(seen)], np.float32(sampling.repetition_penalty)
    if penalty == 1:
        return own
    return np.where(seen > sampling.window_start(position), np.where(own > 0, own / penalty, own * penalty), own)


@dataclass
class _History:
    """What the penalties know of each of the tokenizer's ids."""

    counts: NDArray[np.integer]
    seen: NDArray[np.int32]

    def add(self, token: int, index: int) -> None:
        if token < len(self.counts):
            self.counts[token] += 1
            self.seen[token] = index + 1


class Sampler:
    def __init__(self, tokenizer_size: int) -> None:
        self.drafts = {drafted(number): 0 for number in range(1, MAX_DRAFTS + 1)}
        """The slot's drafts, keyed by the input token that stands for each."""
        self._size = tokenizer_size
        self._last = 0

    def open(self, sampling: Sampling, sampled: Sequence[int], tokens: Sequence[int]) -> None:
        self.sampling = sampling
        counts = np.bincount(np.array(sampled, int), minlength=self._size)
        self._history = _History(counts, last_seen(tokens, self._size))

    def held(self, token: int) -> int:
        """Return the id that `LAST_SAMPLED` or a `drafted` token stands for."""
        return self._last if token == LAST_SAMPLED else self.drafts[token]

    def sample(self, logits: Floats, span: Span) -> tuple[int, Logprobs | None]:
        """Sample the token after a span's last."""
        mask, position = span.masks[0] if span.masks else None, span.start + len(span.tokens)
        token, own = self._sample(logits, self._history, position, mask)
        self._keep([token], position)
        return token, own

    def verify(self, logits: Floats, span: Span, ids: Sequence[int]) -> tuple[list[int], list[Logprobs | None]]:
        """Sample after each of a span's tokens, which are `ids`. Returns the accepted samples, and all logprobs."""
        history, samples = deepcopy(self._history), []
        for index, row in enumerate(logits):
            if index:
                history.add(ids[index], span.start + index)
            mask = span.masks[index] if index < len(span.masks) else None
            samples.append(self._sample(row, history, span.start + index + 1, mask))
        accepted = 0
        while accepted < span.usable and samples[accepted][0] == ids[accepted + 1]:
            accepted += 1
        tokens = [token for token, _ in samples[: accepted + 1]]
        self._keep(tokens, span.start + 1)
        return tokens, [own for _, own in samples]

    def _sample(
        self, logits: Floats, history: _History, position: int, mask: Mask | None
    ) -> tuple[int, Logprobs | None]:
        logits = penalise_repeats(logits, history.seen, self.sampling, position)
        token = sample(logits, history.counts, self.sampling, position, mask)
        if token == NOT_FINITE or self.sampling.top_logprobs is None:
            return token, None
        return token, logprobs(logits, history.counts, self.sampling, token, mask)

    def _keep(self, tokens: Sequence[int], position: int) -> None:
        for index, token in enumerate(tokens, position):
            if token != NOT_FINITE:
                self._history.add(token, index)
                self._last = token

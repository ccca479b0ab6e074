"""Computes the logprobs of given tokens, without sampling."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.ops.backend import Baseline, Scores
from ninfer_cli.text.tokens.length_check import check_ids


@dataclass(frozen=True)
class Passage:
    """Tokens that run from an empty state. Scoring starts at index `first_target`, which is 1 or more."""

    token_ids: Sequence[int]
    first_target: int = 1


_Queued = tuple[Callable[[], Scores], bool]
"""A function that waits for a pass's scores, and whether that pass ends its passage."""


def score_passages(runtime: Runtime, passages: Iterable[Passage], baseline: Runtime | None = None) -> Iterator[Scores]:
    """Yield each passage's scores. Each pass is queued before the previous one's result is read.

    `baseline` is another runtime on the same device, with the same tokenizer. Each needs a free slot.
    """
    parts: list[Scores] = []
    for queued, _ in pairwise(chain(_queue_passes(runtime, passages, baseline), [None])):
        assert queued is not None
        read, ends_passage = queued
        parts.append(read())
        if ends_passage:
            yield _finite(Scores.joined(parts))
            parts.clear()


def _queue_passes(runtime: Runtime, passages: Iterable[Passage], baseline: Runtime | None) -> Iterator[_Queued]:
    chunk = min(runtime.prefill_chunk, (baseline or runtime).prefill_chunk)
    for passage in passages:
        ids = passage.token_ids
        if not 1 <= passage.first_target < len(ids):
            raise NinferError(f"{len(ids):,} tokens leave nothing to score from token {passage.first_target:,} on")
        check_ids("token id", ids, runtime.tokenizer_size, whose="tokenizer")
        inputs = ids[:-1]  # Nothing follows the last token.
        with ExitStack() as borrowed:
            span = borrowed.enter_context(runtime.borrow(inputs))
            baseline_span = baseline and borrowed.enter_context(baseline.borrow(inputs))
            for start in range(0, len(inputs), chunk):
                end = min(start + chunk, len(inputs))
                targets = ids[max(start + 1, passage.first_target) : end + 1]
                against = Baseline(baseline.backend, baseline_span(start, end)) if baseline and baseline_span else None
                yield runtime.backend.score(span(start, end), targets, against), end == len(inputs)


def _finite(scores: Scores) -> Scores:
    for whose, values in (("baseline's", scores.baseline_log_probabilities), ("model's", scores.log_probabilities)):
        if not np.isfinite(values).all():
            raise NinferError(f"the {whose} logits hold a NaN or an infinity; download or convert it again")
    return scores

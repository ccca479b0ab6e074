"""Times a runtime by the wall clock, through the calls that generation makes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter

import numpy as np

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.runtime import Runtime, Sequence
from ninfer_cli.engine.scoring import score_passages
from ninfer_cli.evaluate.windows import Window
from ninfer_cli.ops.batch import NOT_FINITE, Sampling

SAMPLING = Sampling(temperature=1.0, top_k=20, top_p=0.95)
"""The thinking preset."""
WARM_UP_STEPS = 8
"""Enough for a decode graph to be captured, and for the queue to fill."""


def decode_draws(steps: int, repeat: int) -> int:
    """The tokens that `time_decode` draws for each sequence. The last keeps a pass queued behind the last timed."""
    return 1 + WARM_UP_STEPS + steps * repeat + 1


def last_context(depth: int, steps: int, repeat: int) -> int:
    """The tokens that each sequence has cached before the last pass of `time_decode`."""
    return max(depth, 1) + decode_draws(steps, repeat) - 2


def time_prefill(runtime: Runtime, tokens: int, repeat: int, tick: Callable[[], None]) -> list[float]:
    """Seconds from adding a prompt to having its first token, for each run after one that warms up."""
    seconds = []
    for _ in range(1 + repeat):
        prompts = _random_prompts(runtime, 1, tokens)
        began = perf_counter()
        with _running(runtime, prompts, limit=1):
            _collect(runtime, 1)
            seconds.append(perf_counter() - began)
        tick()
    return seconds[1:]


def time_decode(
    runtime: Runtime, batch: int, depth: int, steps: int, repeat: int, tick: Callable[[], None]
) -> list[float]:
    """Seconds for each of `repeat` runs of decode steps, one after the other, behind prompts of `depth` tokens."""
    seconds = []
    with _running(runtime, _random_prompts(runtime, batch, max(depth, 1)), limit=1) as sequences:
        _collect(runtime, batch)  # None decodes before all have been prefilled, so every timed pass is full.
        for sequence in sequences:
            runtime.extend(sequence, (), decode_draws(steps, repeat) - 1)
        _collect(runtime, batch * WARM_UP_STEPS)
        tick()
        for _ in range(repeat):
            began = perf_counter()
            _collect(runtime, batch * steps)
            seconds.append(perf_counter() - began)
            tick()
        _collect(runtime, batch)
    return seconds


def time_scoring(runtime: Runtime, windows: list[Window], repeat: int, tick: Callable[[], None]) -> list[float]:
    """Seconds to score all the windows of one stream, for each run after one that warms up."""
    [token_ids], seconds = _random_prompts(runtime, 1, windows[-1].end), []
    for _ in range(1 + repeat):
        began = perf_counter()
        list(score_passages(runtime, (window.of(token_ids) for window in windows)))
        seconds.append(perf_counter() - began)
        tick()
    return seconds[1:]


def _random_prompts(runtime: Runtime, count: int, tokens: int) -> list[list[int]]:
    prompts: list[list[int]] = np.random.default_rng(0).integers(runtime.vocab_size, size=(count, tokens)).tolist()
    return prompts


@contextmanager
def _running(runtime: Runtime, prompts: list[list[int]], limit: int) -> Iterator[list[Sequence]]:
    sequences: list[Sequence] = []
    try:
        for seed, prompt in enumerate(prompts):
            sequences.append(runtime.add(prompt, replace(SAMPLING, seed=seed), limit))
        yield sequences
    finally:
        for sequence in sequences:
            runtime.release(sequence)


def _collect(runtime: Runtime, tokens: int) -> None:
    while tokens > 0:
        for _, token in runtime.step():
            if token == NOT_FINITE:
                raise NinferError("the model's logits are not finite, so a timing would mean nothing; check the file")
            tokens -= 1

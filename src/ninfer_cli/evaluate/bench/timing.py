"""Times a runtime by the wall clock, through the calls that generation makes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions, Sequence
from ninfer_cli.engine.scoring import score_passages
from ninfer_cli.evaluate.perplexity.windows import Window
from ninfer_cli.ops.batch import MAX_DRAFTS, NOT_FINITE, PAGE_TOKENS, Sampling

SAMPLING = Sampling(temperature=1.0, top_k=20, top_p=0.95)
"""The sampling of Qwen's thinking preset."""
WARM_UP_STEPS = 8
"""The number of steps that it takes to capture a decode graph and fill the queue."""
REAL_TOKENS = 4096
"""About this many tokens of a context are prefilled. The rest are copies of their pages, which read as fast."""


@dataclass
class RoundsRun:
    """One run of speculative rounds. The last three are sums over its sequences."""

    seconds: float = 0.0
    rounds: int = 0
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0


def sized_for(loads: list[tuple[int, int]], options: RuntimeOptions) -> RuntimeOptions:
    """Size the options to just fit each (sequences, length) of `loads`, one at a time.

    A sequence is admitted only if each running one has a page to spare.
    """
    return replace(
        options,
        slots=max(batch for batch, _ in loads),
        max_context=max(length for _, length in loads),
        kv_capacity=max(batch * (pages_for(length) + 1) - 1 for batch, length in loads) * PAGE_TOKENS,
    )


def round_samples(tokens: int, repeat: int) -> int:
    """The most tokens that `time_rounds` samples per sequence, plus a round so that no timed round is cut short."""
    return 1 + (WARM_UP_STEPS + 2) * (1 + MAX_DRAFTS) + repeat * (tokens + MAX_DRAFTS)


def decode_samples(steps: int, repeat: int) -> int:
    """The tokens that `time_decode` samples per sequence. The last keeps a pass queued behind the timed ones."""
    return 1 + WARM_UP_STEPS + steps * repeat + 1


def last_context(depth: int, steps: int, repeat: int) -> int:
    """The tokens that each sequence has cached before the last pass of `time_decode`."""
    return max(depth, 1) + decode_samples(steps, repeat) - 2


def time_prefill(runtime: Runtime, tokens: int, repeat: int, tick: Callable[[], None]) -> list[float]:
    """The TTFT in seconds for each run, after one that warms up."""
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
    runtime: Runtime, batch: int, depth: int, steps: int, repeat: int, tick: Callable[[], None], whole: bool = False
) -> list[float]:
    """The seconds of `repeat` consecutive runs of decode steps, after prompts of `depth` tokens.

    With `whole`, the prompts are prefilled in full, even past `REAL_TOKENS`.
    """
    seconds = []
    with _decoding(runtime, batch, depth, decode_samples(steps, repeat), whole):
        _collect(runtime, batch * WARM_UP_STEPS)
        tick()
        for _ in range(repeat):
            began = perf_counter()
            _collect(runtime, batch * steps)
            seconds.append(perf_counter() - began)
            tick()
        _collect(runtime, batch)
    return seconds


def time_rounds(
    runtime: Runtime, batch: int, depth: int, tokens: int, repeat: int, tick: Callable[[], None]
) -> list[RoundsRun]:
    """As `time_decode`, with speculation. A run ends with the round in which some sequence has gained `tokens`."""
    runs = []
    with _decoding(runtime, batch, depth, round_samples(tokens, repeat)) as sequences:
        for _ in range(WARM_UP_STEPS):
            _collect(runtime, 1)
        tick()
        for _ in range(repeat):
            runs.append(_time_run(runtime, sequences, tokens))
            tick()
    return runs


def time_scoring(runtime: Runtime, windows: list[Window], repeat: int, tick: Callable[[], None]) -> list[float]:
    """The seconds to score all the windows of one document, for each run after one that warms up."""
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


def _skip_prompt(runtime: Runtime, sequence: Sequence) -> None:
    """Advance to the prompt's last token, filling the skipped pages with copies of the sequence's full ones."""
    whole, sequence.cached = sequence.cached // PAGE_TOKENS, sequence.given - 1
    skipped = sequence.table[whole : pages_for(sequence.cached)]
    runtime.backend.copy_pages(np.resize(sequence.table[:whole], len(skipped)).tolist(), skipped.tolist())


@contextmanager
def _decoding(runtime: Runtime, batch: int, depth: int, samples: int, whole: bool = False) -> Iterator[list[Sequence]]:
    with _running(runtime, _random_prompts(runtime, batch, max(depth, 1)), limit=1) as sequences:
        # None decodes before all have been prefilled, so every timed pass is full.
        while any(sequence.remaining for sequence in sequences):
            _step(runtime)
            for sequence in sequences:
                if not whole and REAL_TOKENS <= sequence.cached < sequence.given - 1:
                    _skip_prompt(runtime, sequence)
        for sequence in sequences:
            runtime.extend(sequence, (), samples - 1)
        yield sequences


def _time_run(runtime: Runtime, sequences: list[Sequence], tokens: int) -> RoundsRun:
    before = [(each, len(each.tokens), deepcopy(each.acceptance)) for each in sequences]
    run, began = RoundsRun(), perf_counter()
    while all(len(each.tokens) - length < tokens for each, length, _ in before):
        _collect(runtime, 1)
        run.rounds += 1
    run.seconds = perf_counter() - began
    for each, length, acceptance in before:
        run.tokens += len(each.tokens) - length
        run.drafted += each.acceptance.drafted - acceptance.drafted
        run.accepted += each.acceptance.accepted - acceptance.accepted
    return run


def _collect(runtime: Runtime, tokens: int) -> None:
    """Step until `tokens` tokens have been delivered."""
    while tokens > 0:
        tokens -= _step(runtime)


def _step(runtime: Runtime) -> int:
    """Run one step, and return how many tokens it delivered."""
    tokens = [token for _, token in runtime.step()]
    if NOT_FINITE in tokens:
        raise NinferError("the model's logits are not finite, so a timing would mean nothing; check the file")
    return len(tokens)

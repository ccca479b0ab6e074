"""Calibrates the width from which a pass streams all uncached experts, in place of fetching those that it chooses."""

from collections import deque
from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import TypeVar

MIN_TOKENS, MAX_TOKENS = 128, 1024
"""The bounds of a calibrated crossover. It starts at the upper one."""
REMEMBERED_PASSES = 32
SLOW_PASSES = 2
"""One slow pass may have waited for something else, such as cuBLAS loading."""

Result = TypeVar("Result")


class Crossover:
    """Streaming hides a pass's compute behind the copies, so it wins wherever fetching takes longer than those alone.

    That depends on how many experts real text leaves unused, so the passes that are timed are the user's own. The
    crossover falls to the width at which recent ones were too slow, and rises again as they are forgotten.
    """

    def __init__(self, stream_seconds: float, clock: Callable[[], float] = perf_counter) -> None:
        self._stream_seconds = stream_seconds
        self._clock = clock
        self._last_end = clock()
        self._slow_widths: deque[int] = deque([MAX_TOKENS] * SLOW_PASSES, REMEMBERED_PASSES)
        """For each recent pass within the bounds: its width if it fetched and was too slow, or else `MAX_TOKENS`."""

    @property
    def tokens(self) -> int:
        return sorted(self._slow_widths)[SLOW_PASSES - 1]

    def timed(self, tokens: int, submit: Callable[[], Callable[[], Result]]) -> Callable[[], Result]:
        """Submit a pass, and time it from when the GPU is free for it until its result is first read."""
        fetches, submitted = tokens < self.tokens, self._clock()
        read = submit()

        @cache
        def read_and_time() -> Result:
            result, began = read(), max(submitted, self._last_end)
            self._last_end = self._clock()
            if MIN_TOKENS <= tokens < MAX_TOKENS:
                slow = fetches and self._last_end - began > self._stream_seconds
                self._slow_widths.append(tokens if slow else MAX_TOKENS)
            return result

        return read_and_time

"""The arrival times of an answer's tokens by the client's clock, and the TTFT, rates and gaps that follow."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf


@dataclass
class TokenTimes:
    sent: float = 0.0
    times: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    """The tokens that had come by each of `times`."""
    cached_tokens: int = 0
    new_tokens: int = 0
    """The prompt tokens that were not cached."""

    def add(self, time: float, count: int) -> None:
        if count > self.tokens:
            self.times.append(time)
            self.counts.append(count)

    @property
    def tokens(self) -> int:
        return self.counts[-1] if self.counts else 0

    @property
    def first_token_seconds(self) -> float:
        return self.times[0] - self.sent

    def tokens_by(self, time: float) -> int:
        index = bisect_right(self.times, time)
        return self.counts[index - 1] if index else 0

    def rate(self, begin: float, end: float) -> float | None:
        """Tokens a second between the window's first and last arrivals, or None if it has fewer than two."""
        first, last = bisect_left(self.times, begin), bisect_right(self.times, end) - 1
        if last <= first or self.times[last] == self.times[first]:
            return None
        return (self.counts[last] - self.counts[first]) / (self.times[last] - self.times[first])

    def largest_gap(self, begin: float = -inf, end: float = inf) -> float:
        """The largest inter-token latency that overlaps the window, in seconds."""
        return max((b - a for a, b in pairwise(self.times) if b > begin and a < end), default=0.0)


def joint_rate(traces: Sequence[TokenTimes], until: float = inf) -> float | None:
    """Tokens a second in all while every stream was decoding, or None if they never all were."""
    begin = max(trace.times[0] for trace in traces)
    end = min(until, *(trace.times[-1] for trace in traces))
    rates = [rate for trace in traces if (rate := trace.rate(begin, end))]
    return sum(rates) if len(rates) == len(traces) else None


def overall_rate(traces: Sequence[TokenTimes]) -> float:
    """Tokens a second from the first request to the last token, so with the queue and prefill."""
    seconds = max(trace.times[-1] for trace in traces) - min(trace.sent for trace in traces)
    return sum(trace.tokens for trace in traces) / seconds

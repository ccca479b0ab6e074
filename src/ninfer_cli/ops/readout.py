"""What a prefill may read from the final hidden states of a prompt's tokens, besides sampling after the last."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Readout(NamedTuple):
    """The ranges hold indices of tokens in their sequence."""

    scored: range = range(0)
    """Each of these tokens gives the logprobs of the one that follows it, which must be known."""
    top_logprobs: int = 0
    pooled: range = range(0)
    """The hidden states of these tokens are summed, after the final norm."""

    def within(self, start: int, end: int) -> "Readout | None":
        """The part that reads the tokens from `start` up to `end`, if there is one."""
        scored, pooled = (range(max(each.start, start), min(each.stop, end)) for each in (self.scored, self.pooled))
        return Readout(scored, self.top_logprobs, pooled) if scored or pooled else None


class PromptLogprobs(NamedTuple):
    """Natural logarithms of the model's own softmax over the tokenizer's ids. All are NaN if a logit is not finite."""

    log_probability: float
    rank: int
    """The token's place among all ids, from 1. Of equal logits the lower id is the better."""
    best: tuple[tuple[int, float], ...]
    """(id, logprob) pairs, the best first."""


@dataclass
class ReadoutResult:
    logprobs: list[PromptLogprobs] = field(default_factory=list)
    hidden_sum: NDArray[np.float64] | None = None

    @property
    def finite(self) -> bool:
        scored = all(math.isfinite(each.log_probability) for each in self.logprobs)
        return scored and (self.hidden_sum is None or bool(np.isfinite(self.hidden_sum).all()))

    def add(self, later: "ReadoutResult") -> None:
        self.logprobs += later.logprobs
        if later.hidden_sum is not None:
            self.hidden_sum = later.hidden_sum if self.hidden_sum is None else self.hidden_sum + later.hidden_sum

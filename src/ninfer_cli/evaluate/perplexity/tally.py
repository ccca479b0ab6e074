"""Sums of per-token metrics, which add up from windows to documents, domains and the whole corpus."""

import math
import sys
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import ArrayLike

from ninfer_cli.ops.backend import Scores

MAX_EXPONENT = math.log(sys.float_info.max)


def exp(value: float) -> float:
    """Like `math.exp`, but infinite where that would raise."""
    return math.exp(value) if value < MAX_EXPONENT else math.inf


@dataclass(frozen=True)
class Sample:
    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    @classmethod
    def of(cls, values: ArrayLike) -> "Sample":
        exact = np.asarray(values, np.float64)
        return cls(exact.size, float(exact.sum()), float(np.square(exact).sum()))

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(self.count + other.count, self.total + other.total, self.squares + other.squares)

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def standard_error(self) -> float:
        """The standard error of the mean, assuming independent values. NaN for a single value."""
        if self.count < 2:
            return math.nan
        return math.sqrt(max(self.squares - self.total * self.mean, 0) / (self.count - 1) / self.count)


@dataclass(frozen=True)
class Tally:
    """Without a baseline, all but `nll` are empty."""

    nll: Sample = Sample()
    baseline_nll: Sample = Sample()
    extra_nll: Sample = Sample()
    """The model's NLL minus the baseline's, token by token."""
    divergence: Sample = Sample()
    same_best: Sample = Sample()

    @classmethod
    def of(cls, scores: Scores) -> "Tally":
        own, baseline = scores.log_probabilities, scores.baseline_log_probabilities
        if not baseline.size:
            return cls(Sample.of(-own))
        return cls(*map(Sample.of, (-own, -baseline, baseline - own, scores.divergences, scores.same_best)))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    @property
    def perplexity(self) -> float:
        return exp(self.nll.mean)

"""Chooses the best quant of a model that fits the GPU, by reading few headers."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.hub.quants import Quant
from ninfer_cli.base.errors import NinferError

USUAL_TAGS = ("q8", "Q4_K_M", "Q8_0")
"""Without a GPU to fit: the default recipe, or else the quants that llama.cpp takes."""
MAX_BITS = 8
"""More bits are slower and hardly better."""
GOOD_BITS = 4
"""Fewer bits cost so much accuracy that a shorter context, or experts on the host, are the better trade."""
SLACK = 1.03
"""Quants divide their bytes a little differently, so one that is estimated to miss by this much is still tried."""
MAX_UNREADABLE = 3

log = logging.getLogger("ninfer")


@dataclass(frozen=True)
class Budget:
    """How many times as large a model's weights could be and still fit. Below 1, they do not fit as they are."""

    whole: float
    """With the full context, and all but the embedding on the GPU."""
    tight: float
    concession: str
    """What `tight` gives up, in words that follow "fits"."""


Measure = Callable[[Artifact, Mapping[str, int]], Budget | None]
"""Gives the budget of a model beside sidecars of these kinds and sizes, or None if there is no GPU."""


def choose(
    quants: Sequence[Quant], preview: Callable[[Quant], Artifact], measure: Measure | None, sidecars: Sequence[str]
) -> tuple[Quant, str]:
    """Return one of `quants`, which go from small to large, and the reason for it."""
    if len(quants) == 1:
        return quants[0], "the only one"
    fitting = _Fitting(preview, measure, sidecars)
    try:
        whole = next(fitting.largest(_up_to(MAX_BITS, quants), lambda budget: budget.whole), None)
        if whole is None or (whole[0].bits or GOOD_BITS) < GOOD_BITS:
            tight = next(fitting.largest(_up_to(GOOD_BITS, quants), lambda budget: budget.tight), None)
            if tight and (whole is None or tight[0].bytes > whole[0].bytes):
                return tight[0], f"which fits the GPU {tight[1].concession}"
    except _UnmeasuredError:
        usual = (quant for tag in USUAL_TAGS for quant in quants if quant.has_tag(tag))
        return next(usual, _up_to(GOOD_BITS, quants)[-1]), "the usual one, as there is no GPU to fit"
    if whole:
        return whole[0], "the best that fits the GPU"
    return fitting.smallest_readable(quants), "the smallest, as none fits the GPU"


def _up_to(bits: int, quants: Sequence[Quant]) -> Sequence[Quant]:
    return [quant for quant in quants if (quant.bits or 0) <= bits] or quants[:1]


class _UnmeasuredError(Exception):
    """There is no GPU."""


class _Fitting:
    """Measures each quant at most once, and passes over a few that cannot be read, as for a fork's types."""

    def __init__(self, preview: Callable[[Quant], Artifact], measure: Measure | None, sidecars: Sequence[str]) -> None:
        self._preview, self._measure, self._sidecars = preview, measure, sidecars
        self._budgets: dict[str, Budget] = {}
        self._errors: dict[str, NinferError] = {}

    def largest(self, quants: Sequence[Quant], scale: Callable[[Budget], float]) -> Iterator[tuple[Quant, Budget]]:
        """Yield those that fit, largest first. One that misses shows how much smaller the next must be."""
        limit = float("inf")
        for quant in reversed(quants):
            if quant.bytes <= limit and (budget := self._budget(quant)):
                if scale(budget) >= 1:
                    yield quant, budget
                limit = quant.bytes * scale(budget) * SLACK

    def smallest_readable(self, quants: Sequence[Quant]) -> Quant:
        for quant in quants:
            if self._budget(quant):
                return quant
        raise next(iter(self._errors.values()))

    def _budget(self, quant: Quant) -> Budget | None:
        tag = quant.tags[0]
        if self._measure is None:
            raise _UnmeasuredError
        if tag not in self._budgets and tag not in self._errors:
            try:
                artifact = self._preview(quant)
            except NinferError as error:
                self._errors[tag] = error
                if len(self._errors) >= MAX_UNREADABLE or quant.recipe:
                    raise next(iter(self._errors.values())) from None
                log.info("passing over %s: %s", tag, error)
                return None
            with artifact:
                beside = {kind: file.size for kind, file in quant.sidecars.items() if kind in self._sidecars}
                if (budget := self._measure(artifact, beside)) is None:
                    raise _UnmeasuredError
            self._budgets[tag] = budget
        return self._budgets.get(tag)

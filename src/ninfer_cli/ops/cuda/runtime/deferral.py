"""Decides when a decode step writes DeltaNet's state. In between, it leaves its update *pending* beside the state."""

from collections.abc import Iterable
from typing import NamedTuple

from ninfer_cli.ops.batch import Batch
from ninfer_cli.ops.config import BackendConfig

PERIOD = 6
"""A sequence's state is written at one step in this many."""
MIN_SPANS = 4
"""The fewest sequences whose steps defer. With fewer, the kernel is bound by latency and not by memory."""


class Deferral(NamedTuple):
    """What a step does with one span's state; see `kernels/delta/step.cu`."""

    pending: int
    stores: bool


class Commit(NamedTuple):
    """Updates to apply to a slot's stored state; see `kernels/delta/commit.cu`."""

    slot: int
    first_row: int
    tokens: int


def max_pending(config: BackendConfig) -> int:
    """The most pending updates of one slot. An fp16 state has none: rounding them again costs what they would save."""
    return PERIOD - 1 if config.slots >= MIN_SPANS and not config.numerics.gdn_state_fp16 else 0


class PendingUpdates:
    """Counts each slot's pending updates. The caller must apply the commits that it is given, before anything else."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._slots: dict[int, tuple[int, int]] = {}
        """For each slot that has any: how many, and its sequence's length after the last."""

    def plan(self, batch: Batch, deferring: int, verifies: bool) -> tuple[list[Commit], list[Deferral]]:
        """Return what to commit before a pass, and a deferral for each of its first `deferring` spans.

        A verifying pass records its own updates in the same memory, so it takes every slot's away.
        """
        for span in batch:
            if span.slot in self._slots and self._slots[span.slot][1] != span.start:
                self.discard(span.slot)  # Another sequence has the slot now.
        deferrals = []
        for span in batch[:deferring]:
            pending, _ = self._slots.pop(span.slot, (0, 0))
            # Slots store in turn, so that all steps take equally long. At position 0 they hold another's state.
            stores = span.start == 0 or (span.start + span.slot) % (self._most + 1) == 0
            if not stores:
                self._slots[span.slot] = pending + 1, span.start + 1
            deferrals.append(Deferral(pending, stores))
        return self.flush(list(self._slots) if verifies else (span.slot for span in batch[deferring:])), deferrals

    def flush(self, slots: Iterable[int]) -> list[Commit]:
        """Return the commits that bring these slots' stored state up to date."""
        return [Commit(slot, slot * self._most, self._slots.pop(slot)[0]) for slot in slots if slot in self._slots]

    def discard(self, slot: int) -> None:
        self._slots.pop(slot, None)

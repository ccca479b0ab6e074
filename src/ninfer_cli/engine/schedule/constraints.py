"""Fills in what a pass's sampling needs and its layers do not: grammar masks, and how many drafts are usable."""

from collections.abc import Callable
from dataclasses import replace

from ninfer_cli.engine.schedule.scheduler import Pass
from ninfer_cli.ops.batch import Batch, Mask, Span

ReadDrafts = Callable[[int], list[int]]


def is_constrained(work: Pass) -> bool:
    return any(sequence.matcher or (work.round and sequence.pause_after) for sequence in work.sampled)


def constrain(work: Pass, read_drafts: ReadDrafts) -> Batch:
    """Return the pass's batch, complete. Each matcher must have been told of every token before the pass's samples."""
    spans = dict(zip(work.sequences, work.batch, strict=True))
    guided, requests = [], []
    for sequence in (sequence for sequence in work.sampled if sequence.matcher or sequence.pause_after):
        drafts = _drafts(spans[sequence], read_drafts)
        # A draft that pauses is still verified, and the round ends there.
        usable = next((at for at, draft in enumerate(drafts) if draft in sequence.pause_after), len(drafts))
        if sequence.matcher:
            guided.append(sequence)
            requests.append((sequence.matcher, drafts[:usable]))
        else:
            spans[sequence] = replace(spans[sequence], usable=usable)
    for sequence, found in zip(guided, requests[0][0].masks_of(requests) if requests else (), strict=True):
        samples = len(spans[sequence].tokens) if work.round else 1
        masks: list[Mask | None] = [*found, *[None] * (samples - len(found))]
        spans[sequence] = replace(spans[sequence], masks=masks, usable=max(len(found) - 1, 0))
    return list(spans.values())


def _drafts(span: Span, read_drafts: ReadDrafts) -> list[int]:
    """The ids of a span's usable drafts. The drafter's are on the backend."""
    drafts = list(span.tokens[1 : 1 + span.usable])
    return read_drafts(span.slot)[: span.usable] if drafts and drafts[0] < 0 else drafts

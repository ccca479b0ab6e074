"""Puts a batch on the device in one copy, as the structs of `kernels/pass.cuh`."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.formats import round_up
from ninfer_cli.gpu.device import Bytes, Pointer
from ninfer_cli.ops.batch import MAX_BIASES, MAX_TOP_LOGPROBS, PAGE_TOKENS, Batch, Limits, Sampling, Span
from ninfer_cli.ops.cuda.workspace import Workspace, ceil_div

SPAN = struct.Struct("<4i")
REACH = struct.Struct("<if")
DRAW = struct.Struct("<Q3i5f4i")
TOKEN = struct.Struct("<6i")
INT = struct.Struct("<i")
ROW_SCORE = np.dtype([("log_probability", "<f4"), ("best_id", "<i4"), ("log_total", "<f4"), ("divergence", "<f4")])
"""What comes back for a target; see `kernels/scores.cuh`."""
BIAS = np.dtype([("id", "<i4"), ("value", "<f4")])
ODDS = np.dtype(
    [("own", "<f4"), ("listed", "<i4"), ("ids", "<i4", MAX_TOP_LOGPROBS), ("theirs", "<f4", MAX_TOP_LOGPROBS)]
)
"""What comes back for a draw; see `kernels/sample_odds.cu`."""
NO_MASK = NO_ODDS = -1
MASK_WORD_BITS = 32
UNEVEN_TOKENS = 2048
TURNS = 4
"""Passes whose host buffers may be in use at once."""
SMALLEST_TEMPERATURE = 1e-30
"""Dividing by it is safe in fp32, and anything lower draws the same tokens."""


@dataclass(frozen=True)
class PassShape:
    """All that a pass's launches depend on. Whatever else differs between passes is read on the device."""

    spans: int
    tokens: int
    longest: int
    draws: int
    targets: int = 0
    uneven: bool = False
    """Whether one context is `UNEVEN_TOKENS` longer than twice their mean."""

    @classmethod
    def of(cls, batch: Batch, targets: int = 0) -> "PassShape":
        lengths = [len(span.tokens) for span in batch]
        starts = [span.start for span in batch]
        uneven = max(starts) > 2 * sum(starts) / len(batch) + UNEVEN_TOKENS
        return cls(len(batch), sum(lengths), max(lengths), sum(span.sample for span in batch), targets, uneven)

    def offsets(self) -> list[int]:
        """Where each field of `Inputs` starts. The tables come last, as only their size varies within a shape."""
        sizes = (
            self.spans * SPAN.size,
            self.draws * DRAW.size,
            self.tokens * TOKEN.size,
            self.draws * INT.size,
            self.targets * INT.size,
            (self.spans + 1) * REACH.size,
        )
        offsets = [0]
        for size in sizes:
            offsets.append(offsets[-1] + round_up(size, SPAN.size))
        return offsets


@dataclass(frozen=True)
class Inputs:
    """A pass's arrays on the device."""

    shape: PassShape
    spans: Pointer
    draws: Pointer
    tokens: Pointer
    drawn_rows: Pointer
    targets: Pointer
    reaches: Pointer
    tables: Pointer
    """Each span's pages, and each draw's mask and biases."""

    @classmethod
    def at(cls, base: Pointer, shape: PassShape) -> "Inputs":
        return cls(shape, *(base + offset for offset in shape.offsets()))


@dataclass
class _Turn:
    inputs: Bytes
    results: Bytes
    odds: Bytes
    wait: Callable[[], None] = lambda: None


@dataclass
class _Tables:
    ints: NDArray[np.int32]
    used: int = 0

    def append(self, values: NDArray[np.int32]) -> int:
        """Returns where they start."""
        start, self.used = self.used, self.used + len(values)
        self.ints[start : self.used] = values
        return start


class Mailbox:
    """The device buffer that passes read their inputs from, and the pinned ones that inputs and results go through."""

    def __init__(self, workspace: Workspace) -> None:
        device, limits = workspace.device, workspace.limits
        size = self.size(limits)
        self.pointer = self.place(workspace)
        self._mask_words = ceil_div(limits.public_tokens, MASK_WORD_BITS)
        self.samplings = [Sampling()] * limits.slots
        self._device = device
        self._public_tokens = limits.public_tokens
        odds = size + limits.pass_tokens * ROW_SCORE.itemsize
        hosts = device.pinned(TURNS * (odds + limits.slots * ODDS.itemsize)).reshape(TURNS, -1)
        self._turns = [_Turn(host[:size], host[size:odds], host[odds:]) for host in hosts]

    @classmethod
    def place(cls, workspace: Workspace) -> Pointer:
        return workspace.scratch("inputs", cls.size(workspace.limits))

    @staticmethod
    def size(limits: Limits) -> int:
        largest = PassShape(limits.slots, limits.pass_tokens, limits.pass_tokens, limits.slots, limits.pass_tokens)
        ints = limits.span_pages + ceil_div(limits.public_tokens, MASK_WORD_BITS)
        return round_up(
            largest.offsets()[-1] + limits.slots * (ints * INT.size + MAX_BIASES * BIAS.itemsize), SPAN.size
        )

    def send(self, batch: Batch, shape: PassShape, target_ids: Sequence[int] = ()) -> None:
        self._turns.append(self._turns.pop(0))
        turn = self._turns[-1]
        turn.wait()
        host = turn.inputs
        spans, draws, tokens, drawn_rows, targets, reaches, tables_at = shape.offsets()
        if shape.targets:
            host[targets:].view(np.int32)[: shape.targets] = target_ids
        tables = _Tables(host[tables_at:].view(np.int32))
        all_keys = shape.tokens + sum(span.start for span in batch)
        row = draw = keys = 0
        for index, span in enumerate(batch):
            length = len(span.tokens)
            SPAN.pack_into(host.data, spans + index * SPAN.size, row, length, span.start, span.slot)
            _write_tokens(host, tokens + row * TOKEN.size, span)
            REACH.pack_into(host.data, reaches + index * REACH.size, tables.append(span.pages), keys / all_keys)
            keys += span.start + length
            row += length
            if span.sample:
                DRAW.pack_into(host.data, draws + draw * DRAW.size, *self._draw(span, tables))
                INT.pack_into(host.data, drawn_rows + draw * INT.size, row - 1)
                draw += 1
        REACH.pack_into(host.data, reaches + len(batch) * REACH.size, 0, 1.0)
        self._device.upload(self.pointer, host[: tables_at + tables.used * INT.size])

    def receive(self, results: Pointer, count: int) -> Callable[[], list[int]]:
        """As `receive_bytes`, for `count` ints."""
        read = self.receive_bytes(results, count * INT.size)
        return lambda: read().view(np.int32).tolist()

    def receive_bytes(self, results: Pointer, size: int) -> Callable[[], Bytes]:
        """Ends the pass that `send` began. The result waits for it, and gives bytes that a later pass overwrites."""
        return self._receive(self._turns[-1].results[:size], results)

    def receive_odds(self, odds: Pointer, draws: int) -> Callable[[], Bytes]:
        """May follow `receive`."""
        return self._receive(self._turns[-1].odds[: draws * ODDS.itemsize], odds)

    def _receive(self, host: Bytes, source: Pointer) -> Callable[[], Bytes]:
        if host.size:
            self._device.download(host, source)
        wait = self._turns[-1].wait = self._device.mark()

        def read() -> Bytes:
            wait()
            return host

        return read

    def _draw(self, span: Span, tables: _Tables) -> tuple[float, ...]:
        sampling, mask = self.samplings[span.slot], span.masks[0] if span.masks else None
        return (
            sampling.seed % 2**64,
            span.slot,
            span.start + len(span.tokens),
            sampling.top_k if sampling.top_k < self._public_tokens else 0,
            sampling.temperature and max(sampling.temperature, SMALLEST_TEMPERATURE),
            sampling.top_p,
            sampling.min_p,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            NO_MASK if mask is None else tables.append(mask[: self._mask_words].view(np.int32)),
            tables.append(np.array(list(sampling.biases), BIAS).view(np.int32)) if sampling.biases else 0,
            len(sampling.biases),
            NO_ODDS if sampling.top_logprobs is None else sampling.top_logprobs,
        )


def _write_tokens(host: Bytes, offset: int, span: Span) -> None:
    if len(span.tokens) == 1 and span.positions is None:  # a decode step, for which NumPy would be slow
        page, place = divmod(span.start, PAGE_TOKENS)
        cache_row = int(span.pages[page]) * PAGE_TOKENS + place
        TOKEN.pack_into(host.data, offset, span.tokens[0], span.slot, cache_row, *[span.start] * 3)
        return
    indices = np.arange(span.start, span.start + len(span.tokens))
    table = host[offset : offset + len(indices) * TOKEN.size].view(np.int32).reshape(len(indices), -1)
    table[:, 0] = span.tokens
    table[:, 1] = span.slot
    table[:, 2] = span.pages[indices // PAGE_TOKENS] * PAGE_TOKENS + indices % PAGE_TOKENS
    table[:, 3:] = indices[:, None] if span.positions is None else span.positions.T

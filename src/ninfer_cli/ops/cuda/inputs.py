"""Puts a batch on the device in one copy, as the structs of `kernels/pass.cuh`."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ninfer_cli.artifact.formats import round_up
from ninfer_cli.gpu.device import Bytes, Device, Pointer
from ninfer_cli.ops.batch import PAGE_TOKENS, Batch, Limits, Sampling, Span

SPAN = struct.Struct("<4i")
DRAW = struct.Struct("<Q3i5f")
TOKEN = struct.Struct("<6i")
INT = struct.Struct("<i")
ROW_SCORE = np.dtype([("log_probability", "<f4"), ("best_id", "<i4"), ("log_total", "<f4"), ("divergence", "<f4")])
"""What comes back for a target; see `kernels/scores.cuh`."""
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

    @classmethod
    def of(cls, batch: Batch, targets: int = 0) -> "PassShape":
        lengths = [len(span.tokens) for span in batch]
        return cls(len(batch), sum(lengths), max(lengths), sum(span.sample for span in batch), targets)

    def offsets(self) -> list[int]:
        """Where each field of `Inputs` starts. Pages come last, as only their number depends on the context."""
        sizes = (
            self.spans * SPAN.size,
            self.draws * DRAW.size,
            self.tokens * TOKEN.size,
            self.draws * INT.size,
            self.targets * INT.size,
            self.spans * INT.size,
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
    page_starts: Pointer
    pages: Pointer

    @classmethod
    def at(cls, base: Pointer, shape: PassShape) -> "Inputs":
        return cls(shape, *(base + offset for offset in shape.offsets()))


@dataclass
class _Turn:
    inputs: Bytes
    results: Bytes
    wait: Callable[[], None] = lambda: None


class Mailbox:
    """The device buffer that passes read their inputs from, and the pinned ones that inputs and results go through."""

    def __init__(self, device: Device, limits: Limits, pages: int) -> None:
        largest = PassShape(limits.slots, limits.pass_tokens, limits.pass_tokens, limits.slots, limits.pass_tokens)
        size = round_up(largest.offsets()[-1] + limits.slots * pages * INT.size, SPAN.size)
        self.pointer = device.allocate(size)
        self.samplings = [Sampling()] * limits.slots
        self._device = device
        self._public_tokens = limits.public_tokens
        hosts = device.pinned(TURNS * (size + limits.pass_tokens * ROW_SCORE.itemsize)).reshape(TURNS, -1)
        self._turns = [_Turn(host[:size], host[size:]) for host in hosts]

    def send(self, batch: Batch, shape: PassShape, target_ids: Sequence[int] = ()) -> None:
        self._turns.append(self._turns.pop(0))
        turn = self._turns[-1]
        turn.wait()
        host = turn.inputs
        spans, draws, tokens, drawn_rows, targets, page_starts, pages = shape.offsets()
        if shape.targets:
            host[targets:].view(np.int32)[: shape.targets] = target_ids
        row = draw = page = 0
        for index, span in enumerate(batch):
            length = len(span.tokens)
            SPAN.pack_into(host.data, spans + index * SPAN.size, row, length, span.start, span.slot)
            _write_tokens(host, tokens + row * TOKEN.size, span)
            INT.pack_into(host.data, page_starts + index * INT.size, page)
            host[pages:].view(np.int32)[page : page + len(span.pages)] = span.pages
            page += len(span.pages)
            row += length
            if span.sample:
                DRAW.pack_into(host.data, draws + draw * DRAW.size, *self._draw(span))
                INT.pack_into(host.data, drawn_rows + draw * INT.size, row - 1)
                draw += 1
        self._device.upload(self.pointer, host[: pages + page * INT.size])

    def receive(self, results: Pointer, count: int) -> Callable[[], list[int]]:
        """As `receive_bytes`, for `count` ints."""
        read = self.receive_bytes(results, count * INT.size)
        return lambda: read().view(np.int32).tolist()

    def receive_bytes(self, results: Pointer, size: int) -> Callable[[], Bytes]:
        """Ends the pass that `send` began. The result waits for it, and gives bytes that a later pass overwrites."""
        turn = self._turns[-1]
        host = turn.results[:size]
        if size:
            self._device.download(host, results)
        wait = turn.wait = self._device.mark()

        def read() -> Bytes:
            wait()
            return host

        return read

    def _draw(self, span: Span) -> tuple[float, ...]:
        sampling = self.samplings[span.slot]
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

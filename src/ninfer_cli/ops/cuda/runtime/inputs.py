"""Lays a batch out as the structs of `kernels/common/pass.cuh`, for one copy to the device."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.quant.formats import round_up
from ninfer_cli.gpu.device import NULL, Bytes, Pointer
from ninfer_cli.ops.batch import MAX_BIASES, PAGE_TOKENS, Batch, Sampling, Span
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.runtime.deferral import Deferral
from ninfer_cli.ops.cuda.runtime.workspace import ceil_div

SPAN = struct.Struct("<4i")
CONTEXT = struct.Struct("<if")
DEFERRAL = struct.Struct("<2i")
SAMPLE = struct.Struct("<Q3i6f7i")
SAMPLING_SPAN = struct.Struct("<4i")
TOKEN = struct.Struct("<9i")
INT = struct.Struct("<i")
BIAS = np.dtype([("id", "<i4"), ("value", "<f4")])
NO_MASK = NO_LOGPROBS = -1
MASK_WORD_BITS = 32
UNEVEN_TOKENS = 2048
MIN_WIDE_TOKENS = 64
MIN_CONTEXT = 4096
"""Shorter contexts share one shape, and so one graph."""
MAX_REPLAYED_MIXED_TOKENS = 256
"""A wider pass with riders hides its own launches, and they would wait for the capture of each new shape."""
FEW_TOKENS = 16
"""Up to this many tokens a loop in Python is quicker than NumPy."""
MIN_TEMPERATURE = 1e-30
"""Dividing by this is safe in fp32, and any lower temperature samples the same tokens."""


@dataclass(frozen=True)
class PassShape:
    """All that a pass's launches depend on. Whatever else differs between passes is read on the device."""

    spans: int
    tokens: int
    longest: int
    samples: int
    targets: int = 0
    uneven: bool = False
    """Whether one context is `UNEVEN_TOKENS` longer than twice their mean."""
    verifies: bool = False
    riders: int = 0
    """The spans of one token that come before all longer ones, if there are any. They take the decode kernels."""
    context: int = 0
    """A power of two that no span but a rider ends after. It is 0 unless a span has `MIN_WIDE_TOKENS` tokens."""
    abridged: bool = False
    """Whether it is of a dry run that needs each kind of layer only once."""

    @classmethod
    def of(cls, batch: Batch, targets: int = 0, verifies: bool = False) -> "PassShape":
        lengths = [len(span.tokens) for span in batch]
        starts = [span.start for span in batch]
        uneven = max(starts) > 2 * sum(starts) / len(batch) + UNEVEN_TOKENS
        samples = sum(lengths) if verifies else sum(span.sample for span in batch)
        riders = next((index for index, length in enumerate(lengths) if length > 1), 0)
        context = 0
        if max(lengths) >= MIN_WIDE_TOKENS:
            end = max(span.start + len(span.tokens) for span in batch[riders:])
            context = max(1 << (end - 1).bit_length(), MIN_CONTEXT)
        return cls(len(batch), sum(lengths), max(lengths), samples, targets, uneven, verifies, riders, context)

    @property
    def sampling_spans(self) -> int:
        return self.spans if self.verifies else self.samples

    @property
    def steps(self) -> int:
        """How many of the first spans are decode steps of one token."""
        return self.spans if self.longest == 1 and not self.verifies else self.riders

    def offsets(self) -> list[int]:
        """Return where each array of `Inputs` starts. The tables come last, as only their size varies in a shape."""
        sizes = (
            self.spans * SPAN.size,
            self.samples * SAMPLE.size,
            self.sampling_spans * SAMPLING_SPAN.size,
            self.tokens * TOKEN.size,
            self.samples * INT.size,
            self.targets * INT.size,
            (self.spans + 1) * CONTEXT.size,
            (self.spans + 2) * CONTEXT.size if self.riders else 0,
            self.spans * DEFERRAL.size,
        )
        return list(accumulate((round_up(size, SPAN.size) for size in sizes), initial=0))


@dataclass(frozen=True)
class Inputs:
    """The CUDA backend's `ForwardBatch`: the addresses of a pass's arrays on the device."""

    shape: PassShape
    spans: Pointer
    samples: Pointer
    sampling_spans: Pointer
    tokens: Pointer
    sampled_rows: Pointer
    targets: Pointer
    contexts: Pointer
    tables: Pointer
    """Each span's pages and biases, and each sample's mask."""
    host_spans: Batch = ()
    """The batch on the host, which is read only for its images. It is empty in dry runs and in a drafter's passes."""
    part_contexts: Pointer = NULL
    """With riders, the `contexts` of each of `parts` in turn."""
    deferrals: Pointer = NULL

    @classmethod
    def at(cls, base: Pointer, shape: PassShape, host_spans: Batch = ()) -> "Inputs":
        spans, samples, sampling, tokens, rows, targets, contexts, *rest, tables = (base + at for at in shape.offsets())
        return cls(shape, spans, samples, sampling, tokens, rows, targets, contexts, tables, host_spans, *rest)

    @property
    def parts(self) -> tuple["Inputs", ...]:
        """The riders and the other spans, which attention takes one after the other. Both have all the pass's rows."""
        shape, riders = self.shape, self.shape.riders
        if not riders:
            return (self,)
        return (
            replace(self, shape=replace(shape, spans=riders, longest=1, riders=0), contexts=self.part_contexts),
            replace(
                self,
                shape=replace(shape, spans=shape.spans - riders, riders=0),
                spans=self.spans + riders * SPAN.size,
                contexts=self.part_contexts + (riders + 1) * CONTEXT.size,
            ),
        )

    @property
    def replayable(self) -> bool:
        """Whether a CUDA graph may serve the pass. Image features are uploaded between its launches."""
        wide_and_mixed = self.shape.riders and self.shape.tokens > MAX_REPLAYED_MIXED_TOKENS
        return not wide_and_mixed and not any(span.embedded for span in self.host_spans)


def max_samples(config: BackendConfig) -> int:
    return max(config.slots, config.verified_tokens)


def max_bytes(config: BackendConfig) -> int:
    tokens, samples = config.pass_tokens, max_samples(config)
    tables = config.slots * (config.span_pages * INT.size + MAX_BIASES * BIAS.itemsize)
    masks = samples * ceil_div(config.tokenizer_size, MASK_WORD_BITS) * INT.size
    largest = PassShape(config.slots, tokens, tokens, samples, tokens, riders=1)
    return round_up(largest.offsets()[-1] + tables + masks, SPAN.size)


class Packer:
    """Writes one pass into `host`."""

    def __init__(self, host: Bytes, shape: PassShape, tokenizer_size: int) -> None:
        self._host = host
        self._data = host.data
        self._shape = shape
        self._tokenizer_size = tokenizer_size
        self._at = Inputs.at(Pointer(0), shape)
        self._tables = host[self._at.tables :].view(np.int32)
        self._listed = self._sampling_spans = self._samples = 0

    def pack(self, batch: Batch, samplings: Sequence[Sampling], targets: Sequence[int]) -> int:
        """Return the bytes written. `samplings` is by slot."""
        at, data = self._at, self._data
        if targets:
            self._host[at.targets :].view(np.int32)[: len(targets)] = targets
        spans, row, contexts = int(at.spans), 0, []
        for index, span in enumerate(batch):
            length = len(span.tokens)
            SPAN.pack_into(data, spans + index * SPAN.size, row, length, span.start, span.slot)
            contexts.append((self._list(span.pages), span.start + length))
            self._pack_tokens(row, span)
            if span.sample or self._shape.verifies:
                self._pack_samples(index, row, span, samplings[span.slot])
            row += length
        self._pack_contexts(int(at.contexts), contexts)
        if riders := self._shape.riders:
            self._pack_contexts(self._pack_contexts(int(at.part_contexts), contexts[:riders]), contexts[riders:])
        return int(at.tables) + self._listed * INT.size

    def pack_deferrals(self, deferrals: Sequence[Deferral]) -> None:
        for index, deferral in enumerate(deferrals):
            DEFERRAL.pack_into(self._data, int(self._at.deferrals) + index * DEFERRAL.size, *deferral)

    def _pack_contexts(self, offset: int, contexts: list[tuple[int, int]]) -> int:
        """Each context is (where its pages are listed, its keys). Returns the offset that follows them."""
        before, all_keys = 0, sum(keys for _, keys in contexts)
        for pages_at, keys in (*contexts, (0, 0)):
            CONTEXT.pack_into(self._data, offset, pages_at, before / all_keys)
            before += keys
            offset += CONTEXT.size
        return offset

    def _list(self, values: NDArray[np.int32]) -> int:
        """Append to the tables, and return the index of the first value."""
        start, self._listed = self._listed, self._listed + len(values)
        self._tables[start : self._listed] = values
        return start

    def _pack_tokens(self, row: int, span: Span) -> None:
        offset, count = int(self._at.tokens) + row * TOKEN.size, len(span.tokens)
        if count <= FEW_TOKENS and span.positions is None:
            for nth, token in enumerate(span.tokens):
                index, later = span.start + nth, count - 1 - nth
                cache_row = int(span.pages[index // PAGE_TOKENS]) * PAGE_TOKENS + index % PAGE_TOKENS
                following = span.tokens[nth + 1] if later else span.following
                fields = (token, following, span.slot, cache_row, index, later, *(index + span.shift,) * 3)
                TOKEN.pack_into(self._data, offset + nth * TOKEN.size, *fields)
            return
        indices = np.arange(span.start, span.start + count)
        table = self._host[offset : offset + count * TOKEN.size].view(np.int32).reshape(count, -1)
        ids, nexts, slots, cache_rows, own_indices, laters, *_ = table.T
        ids[:] = span.tokens
        nexts[:] = np.append(ids[1:], span.following)
        slots[:] = span.slot
        cache_rows[:] = span.pages[indices // PAGE_TOKENS] * PAGE_TOKENS + indices % PAGE_TOKENS
        own_indices[:] = indices
        laters[:] = indices[-1] - indices
        table[:, -3:] = indices[:, None] + span.shift if span.positions is None else span.positions.T

    def _pack_samples(self, index: int, row: int, span: Span, sampling: Sampling) -> None:
        at, length = self._at, len(span.tokens)
        count = length if self._shape.verifies else 1
        sampling_span = (index, self._samples, count, min(span.usable, count - 1))
        offset = int(at.sampling_spans) + self._sampling_spans * SAMPLING_SPAN.size
        SAMPLING_SPAN.pack_into(self._data, offset, *sampling_span)
        self._sampling_spans += 1
        cuts = (
            sampling.top_k if sampling.top_k < self._tokenizer_size else 0,
            sampling.temperature and max(sampling.temperature, MIN_TEMPERATURE),
            *(sampling.top_p, sampling.min_p, sampling.presence_penalty, sampling.frequency_penalty),
            sampling.repetition_penalty,
        )
        biases_at = self._list(np.array(list(sampling.biases), BIAS).view(np.int32)) if sampling.biases else 0
        listed = NO_LOGPROBS if sampling.top_logprobs is None else sampling.top_logprobs
        for before, nth in enumerate(range(length - count, length)):
            position = span.start + nth + 1
            SAMPLE.pack_into(
                self._data,
                int(at.samples) + self._samples * SAMPLE.size,
                *(sampling.seed % 2**64, span.slot, position, *cuts, sampling.window_start(position)),
                *(self._list_mask(span, before), biases_at, len(sampling.biases), listed),
                *(row + nth, before),
            )
            INT.pack_into(self._data, int(at.sampled_rows) + self._samples * INT.size, row + nth)
            self._samples += 1

    def _list_mask(self, span: Span, sample: int) -> int:
        if sample >= len(span.masks) or (mask := span.masks[sample]) is None:
            return NO_MASK
        return self._list(mask[: ceil_div(self._tokenizer_size, MASK_WORD_BITS)].view(np.int32))

"""Launches attention over the paged KV cache."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from math import e, log2
from typing import NamedTuple, Protocol

import numpy as np

from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import NULL, Argument, Grid, Kernel, Pointer
from ninfer_cli.ops.batch import MAX_VERIFIED_TOKENS, PAGE_TOKENS
from ninfer_cli.ops.config import check_kv_dtype
from ninfer_cli.ops.cuda.attention.configs import (
    MAX_DECODE_TOKENS,
    AttentionOperation,
    AttentionShape,
    DecodeConfig,
    widened,
)
from ninfer_cli.ops.cuda.attention.slices import Slices, dequantise, plan_slices
from ninfer_cli.ops.cuda.runtime.dispatch import Dispatcher
from ninfer_cli.ops.cuda.runtime.inputs import Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, WARP, Rows, Workspace, ceil_div
from ninfer_cli.ops.protocol import Attention, Floats
from ninfer_cli.ops.stale_bytes import Flags, Region

HEAD_ALIGNMENT = 16
MAX_HEAD_SIZE = 256
PREPARE_WARPS = 4
MIN_MULTI_HEAD_TOKENS = 256
"""This many tokens fill the GPU, so a warp of `attention_prepare` takes several heads with one set of RoPE angles."""
MERGE_WARPS = 8
MAX_SPLITS = 40
"""The split-KV limit for one span, as in `kernels/attention/split_kv.cuh`."""
PARTIAL_HEADER_BYTES = CARRY_BYTES = 16
MIN_WINDOW_SPLIT_KEYS = 128
"""Split-KV leaves each split this much of a sliding window."""
RING_STORE_THREADS = 512


class FlashConfig(Hashable, Protocol):
    """What a launch needs of a kernel config."""

    @property
    def path(self) -> str: ...
    @property
    def threads(self) -> int: ...
    @property
    def block_m(self) -> int: ...
    @property
    def block_n(self) -> int: ...
    @property
    def stages(self) -> int: ...
    @property
    def blocks_per_sm(self) -> int: ...

    def shared_bytes(self, geometry: AttentionShape) -> int: ...


class FlashCall(NamedTuple):
    """What all launches for one part of a pass share."""

    inputs: Inputs
    query: Rows
    gate: Rows | None
    output: Rows
    last: Sequence[Argument] = (NULL,)

    @property
    def gates(self) -> Pointer:
        return NULL if self.gate is None else self.gate.pointer


class FlashAttention:
    """Launches attention, and the split-KV merge, once the queries and the KV cache are prepared."""

    _max_splits = MAX_SPLITS

    def __init__(
        self,
        workspace: Workspace,
        dispatcher: Dispatcher,
        geometry: AttentionShape,
        score_factor: float,
        sinks: Floats | None = None,
        parameters: tuple[tuple[str, int], ...] = (),
    ) -> None:
        """`parameters` are any that only a subclass's kernel has."""
        self._workspace = workspace
        self._dispatcher = dispatcher
        self._geometry = geometry
        self._scale = log2(e) * score_factor
        self._sinks = None if sinks is None else workspace.constant(sinks)
        self._parameters = parameters

    def attend(
        self, inputs: Inputs, cache: Pointer, query: Rows, gate: Rows | None, last: Sequence[Argument] = (NULL,)
    ) -> Rows:
        """`last` are the kernel's last arguments. For most, that is the overflow of `attention/ring.cuh`."""
        output = self._workspace.rows(Scratch.ACTIVATIONS, inputs.shape.tokens, query.width)
        for part in inputs.parts:
            call = FlashCall(part, query, gate, output, last)
            if slices := plan_slices(self._workspace, self._geometry, part.shape):
                fill = partial(dequantise, self._workspace, self._geometry, part, cache, slices)
                self.attend_in_slices(call, slices, fill)
            else:
                self._attend_in_splits(call, cache)
        return output

    def attend_in_slices(self, call: FlashCall, slices: Slices, fill: Callable[[int], None]) -> None:
        """`fill` takes the index of a slice, and launches what writes it to the buffer."""
        workspace, geometry, shape = self._workspace, self._geometry, call.inputs.shape
        config = self._dispatcher.pick(AttentionOperation(geometry.dequantised, decode=False), shape.spans)
        carries = workspace.scratch(Scratch.ATTENTION_PARTIALS, shape.tokens * geometry.heads * CARRY_BYTES)
        for index in range(slices.count):
            fill(index)
            self._launch(config, call, slices.buffer, carries, slice_index=index, slice_pages=slices.pages)

    def _attend_in_splits(self, call: FlashCall, cache: Pointer) -> None:
        workspace, geometry, inputs, shape = self._workspace, self._geometry, call.inputs, call.inputs.shape
        config = self._config(shape)
        wanted_blocks = workspace.card.sm_count * config.blocks_per_sm
        extra_splits = self._extra_splits(shape, wanted_blocks // geometry.kv_heads, self._row_blocks(config, shape))
        # Partial results need rows for one wave of blocks, and for what one span or an uneven pass adds to that.
        beyond = max(self._max_splits * MAX_DECODE_TOKENS, workspace.config.slots) * geometry.heads
        partial_rows = wanted_blocks * config.block_m + beyond
        partials = workspace.scratch(
            Scratch.ATTENTION_PARTIALS, partial_rows * (geometry.head_size * FP32_BYTES + PARTIAL_HEADER_BYTES)
        )
        self._launch(config, call, cache, partials, extra_splits)
        if extra_splits:
            shared_bytes = MERGE_WARPS * (min(geometry.head_size, MAX_HEAD_SIZE) + 2) * FP32_BYTES
            features = {**geometry.parameters, "GATED": call.gate is not None, "SINKS": self._sinks is not None}
            workspace.launch(
                Kernel.of("attention/merge", MERGE_WARPS * WARP, shared_bytes, **features),
                (geometry.heads * ceil_div(geometry.head_size, MAX_HEAD_SIZE), shape.longest, shape.spans),
                *(inputs.spans, inputs.contexts, extra_splits, partials, call.gates, call.query.stride),
                *(call.output.pointer, self._sinks.pointer if self._sinks else NULL),
            )

    def _launch(
        self,
        config: FlashConfig,
        call: FlashCall,
        pages: Pointer,
        partials: Pointer,
        extra_splits: int = 0,
        slice_index: int = 0,
        slice_pages: int = 0,
    ) -> None:
        geometry, inputs, shape = self._geometry, call.inputs, call.inputs.shape
        gated, has_sinks = call.gate is not None, self._sinks is not None
        self._workspace.launch(
            _attention_kernel(geometry, gated, config, has_sinks, self._parameters, sliced=slice_pages > 0),
            (geometry.kv_heads, self._row_blocks(config, shape), shape.spans + extra_splits),
            *(inputs.spans, inputs.contexts, extra_splits, shape.longest, inputs.tables),
            *(call.query.pointer, call.gates, call.query.stride),
            *(pages, self._scale, partials, call.output.pointer, slice_index, slice_pages),
            *(self._sinks.pointer if self._sinks else NULL, *call.last),
        )

    def _row_blocks(self, config: FlashConfig, shape: PassShape) -> int:
        return ceil_div(shape.longest * self._geometry.heads // self._geometry.kv_heads, config.block_m)

    def _config(self, shape: PassShape) -> FlashConfig:
        """A decode config divides keys in the same way for any number of rows, so drafts do not change its sums.

        Only the decode kernel reads a quantised cache.
        """
        steps = shape.longest <= MAX_DECODE_TOKENS
        operation = AttentionOperation(self._geometry, decode=steps or self._geometry.codec.quantised)
        config = self._dispatcher.pick(operation, shape.spans if steps else 1)
        if not isinstance(config, DecodeConfig):
            return config
        return widened(config, self._geometry, shape.longest, self._workspace.card)

    def _extra_splits(self, shape: PassShape, wave: int, row_blocks: int) -> int:
        """Count the split-KV splits beyond one a span. `wave` blocks for each KV head fill the card."""
        decode = shape.longest <= MAX_DECODE_TOKENS
        if shape.spans > 1 or not decode:
            wave //= row_blocks
        if window := self._geometry.window:
            return (
                min(max(wave // shape.spans, 1), ceil_div(window, MIN_WINDOW_SPLIT_KEYS), MAX_SPLITS) - 1
            ) * shape.spans
        few_tokens = shape.spans * shape.longest <= max(self._workspace.config.slots, MAX_VERIFIED_TOKENS)
        if shape.uneven and wave < 2 * shape.spans and decode and few_tokens:
            return wave
        return (min(max(wave // shape.spans, 1), self._max_splits) - 1) * shape.spans


class AttentionLayer:
    def __init__(
        self, workspace: Workspace, dispatcher: Dispatcher, spec: Attention, kv_dtype: str, by_index: bool = False
    ) -> None:
        """With `by_index`, RoPE uses a token's index in the sequence in place of its M-RoPE positions."""
        if spec.head_size % HEAD_ALIGNMENT or spec.rotated % HEAD_ALIGNMENT or spec.head_size > MAX_HEAD_SIZE:
            raise NinferError(
                f"heads of {spec.head_size} with {spec.rotated} rotated need --backend cpu; "
                f"the GPU takes multiples of {HEAD_ALIGNMENT} up to {MAX_HEAD_SIZE}"
            )
        check_kv_dtype(kv_dtype, spec.head_size)
        self._workspace = workspace
        self._spec = spec
        self._by_index = by_index
        geometry = AttentionShape(spec.heads, spec.kv_heads, spec.head_size, kv_dtype, spec.causal, spec.window or 0)
        self._geometry = geometry
        self._flash = FlashAttention(workspace, dispatcher, geometry, spec.score_factor, spec.sinks)
        self._rotation = [workspace.constant(spec.frequencies), workspace.constant(spec.axes)]
        self._norms = [workspace.constant(norm) for norm in (spec.query_norm, spec.key_norm) if norm is not None]
        self._biases = None if spec.biases is None else workspace.constant(spec.biases)
        self._value_norm = None if spec.value_norm is None else workspace.constant(spec.value_norm)
        self.cache = (workspace.state if spec.window else workspace.pages)(cache_region(geometry))

    def attend(self, inputs: Inputs, query: Rows, key: Rows, value: Rows, gate: Rows | None) -> Rows:
        """The four inputs are columns of one GEMM's output, so they share a stride."""
        workspace, geometry, shape = self._workspace, self._geometry, inputs.shape
        overflows, overflow = geometry.window and shape.longest > PAGE_TOKENS + 1, NULL
        if overflows:
            overflow = workspace.scratch(
                Scratch.RING_OVERFLOW, ceil_div(shape.tokens, PAGE_TOKENS) * geometry.page_bytes
            )
        self.prepare(inputs, query, key, value, overflow)
        output = self._flash.attend(inputs, self.cache.pointer, query, gate, (overflow,))
        if overflows:
            grid = (geometry.kv_heads, geometry.ring_pages, shape.spans)
            workspace.launch(_ring_store_kernel(geometry), grid, inputs.spans, overflow, self.cache.pointer)
        return output

    def prepare(self, inputs: Inputs, query: Rows | None, key: Rows, value: Rows, overflow: Pointer = NULL) -> None:
        spec, tokens = self._spec, inputs.shape.tokens
        first_head = spec.heads if query is None else 0
        grid, warp_heads = prepare_grid(tokens, spec.heads + spec.kv_heads - first_head)
        features = (self._by_index, self._biases is not None, bool(self._norms), self._value_norm is not None)
        self._workspace.launch(
            _prepare_kernel(self._geometry, spec.rotated, *features, warp_heads, first_head),
            grid,
            *(inputs.tokens, NULL if query is None else query.pointer, key.pointer, value.pointer, key.stride),
            *(table.pointer for table in self._rotation),
            *([norm.pointer for norm in self._norms] or [NULL, NULL]),
            *(spec.eps, spec.amplitude, self._biases.pointer if self._biases else NULL, self.cache.pointer),
            *(self._value_norm.pointer if self._value_norm else NULL, overflow),
        )


def prepare_grid(tokens: int, heads: int) -> tuple[Grid, int]:
    """Return the grid of `attention_prepare`, and the heads that each warp takes."""
    warp_heads = ceil_div(heads, PREPARE_WARPS) if tokens >= MIN_MULTI_HEAD_TOKENS else 1
    return (tokens, ceil_div(heads, PREPARE_WARPS * warp_heads), 1), warp_heads


def cache_region(geometry: AttentionShape) -> Region:
    """Describe one page of a layer's cache, or with a sliding window one slot's ring buffer of pages."""
    pages, reach = geometry.ring_pages or 1, geometry.window or PAGE_TOKENS
    return Region(pages * geometry.page_bytes, pages * PAGE_TOKENS, reach, partial(_byte_flags, geometry))


def _byte_flags(geometry: AttentionShape, tokens: Flags) -> Flags:
    head = geometry.codec.byte_flags(geometry.head_size, tokens.reshape(-1, PAGE_TOKENS))
    return np.tile(head, geometry.kv_heads).reshape(-1)


@cache
def _prepare_kernel(
    geometry: AttentionShape,
    rotated: int,
    by_index: bool,
    biased: bool,
    normed: bool,
    values_normed: bool,
    warp_heads: int,
    first_head: int,
) -> Kernel:
    return Kernel.of(
        "attention/prepare",
        PREPARE_WARPS * WARP,
        **geometry.parameters,
        **geometry.cache_parameters,
        ROTATED=rotated,
        BY_INDEX=by_index,
        BIASED=biased,
        NORMED=normed,
        VALUES_NORMED=values_normed,
        WARP_HEADS=warp_heads,
        FIRST_HEAD=first_head,
    )


@cache
def _ring_store_kernel(geometry: AttentionShape) -> Kernel:
    sizes = {"KV_HEADS": geometry.kv_heads, "PAGE_BYTES": geometry.codec.page_bytes(geometry.head_size)}
    return Kernel.of("attention/ring_store", RING_STORE_THREADS, **sizes, RING_PAGES=geometry.ring_pages)


@cache
def _attention_kernel(
    geometry: AttentionShape,
    gated: bool,
    config: FlashConfig,
    sinks: bool = False,
    own: tuple[tuple[str, int], ...] = (),
    sliced: bool = False,
) -> Kernel:
    return Kernel.of(
        config.path,
        config.threads,
        config.shared_bytes(geometry),
        **geometry.parameters,
        **(geometry.dequantised if sliced else geometry).cache_parameters,
        CAUSAL=geometry.causal,
        WINDOW=geometry.window,
        SINKS=sinks,
        GATED=gated,
        SLICED=sliced,
        ROTATED_VALUES=geometry.codec.rotates_values,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        STAGES=config.stages,
        **dict(own),
    )

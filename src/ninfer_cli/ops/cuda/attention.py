"""Launches attention over the paged KV cache."""

from dataclasses import dataclass, replace
from functools import cache
from math import e, log2, sqrt

from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import NULL, Card, Kernel
from ninfer_cli.ops.batch import MAX_DRAFTS, MAX_VERIFIED_TOKENS, PAGE_TOKENS, check_kv_dtype
from ninfer_cli.ops.cuda.attention_codecs import CODECS, OPERANDS, Codec
from ninfer_cli.ops.cuda.inputs import Inputs, PassShape
from ninfer_cli.ops.cuda.routes import ANY_WIDTH, Routes
from ninfer_cli.ops.cuda.workspace import BF16_BYTES, FP32_BYTES, VECTOR, WARP, Rows, Workspace, ceil_div
from ninfer_cli.ops.protocol import Attention
from ninfer_cli.ops.yarn import stretched

MMA_ROWS = 16
HEAD_STEP = 16
LARGEST_HEAD = 256
PREPARE_WARPS = 4
WIDE_PREPARE_TOKENS = 256
"""From here on there are enough tokens to fill the GPU, and a warp takes several heads with one set of sines."""
MERGE_WARPS = 8
MOST_SPLITS = 40
"""As in `kernels/attention_partial.cuh`."""
PARTIAL_HEADER_BYTES = 16


@dataclass(frozen=True)
class _Geometry:
    heads: int
    kv_heads: int
    head_size: int
    kv_dtype: str = "bf16"
    causal: bool = True
    window: int = 0

    @property
    def ring_pages(self) -> int:
        """A window starts anywhere in a page, and rejected drafts reach past its end."""
        return self.window and ceil_div(self.window, PAGE_TOKENS) + 2

    @property
    def cache_parameters(self) -> dict[str, bool | int | str]:
        return {"KV": self.codec.parameter, "RING_PAGES": self.ring_pages, "CAUSAL": self.causal}

    @property
    def suits_warpgroups(self) -> bool:
        return self.causal and not self.codec.coded and self.head_size % SLAB_COLUMNS == 0

    @property
    def codec(self) -> Codec:
        return CODECS[self.kv_dtype]

    @property
    def parameters(self) -> dict[str, int]:
        return {"HEADS": self.heads, "KV_HEADS": self.kv_heads, "HEAD_SIZE": self.head_size}


@dataclass(frozen=True)
class AttentionSchedule:
    row_warps: int
    key_warps: int
    keys: int
    depth: int
    blocks_per_multiprocessor: int = 1
    """The context is split until the grid is this large."""
    warpgroups: bool = False
    """Whether it is `attention_hopper.cu`."""

    @property
    def name(self) -> str:
        if self.warpgroups:
            return "wgmma"
        return f"w{self.row_warps}x{self.key_warps}-k{self.keys}-d{self.depth}-b{self.blocks_per_multiprocessor}"


DECODE_SCHEDULES = (
    AttentionSchedule(1, 4, 64, 5),
    AttentionSchedule(1, 2, 32, 5),
    AttentionSchedule(1, 2, 32, 3),
    AttentionSchedule(1, 4, 64, 3),
    AttentionSchedule(1, 4, 64, 3, 2),
    AttentionSchedule(1, 2, 32, 3, 3),
)
CODED_DECODE_SCHEDULES = (
    AttentionSchedule(1, 4, 64, 5),
    AttentionSchedule(1, 4, 64, 3),
    AttentionSchedule(1, 4, 64, 7),
    AttentionSchedule(1, 4, 64, 5, 2),
    AttentionSchedule(1, 4, 64, 3, 2),
    AttentionSchedule(1, 2, 32, 5, 3),
)
"""Tiles of codes are smaller, so a deeper ring keeps as many bytes on their way."""
PREFILL_SCHEDULES = (
    AttentionSchedule(4, 1, 64, 2),
    AttentionSchedule(8, 1, 64, 3),
    AttentionSchedule(4, 1, 32, 3),
    AttentionSchedule(3, 1, 32, 2),
)
"""In each list, the first that fits the card is the default."""
HOPPER = 90
HOPPER_SCHEDULE = AttentionSchedule(8, 1, 64, 4, warpgroups=True)
SLAB_COLUMNS = 64
SWIZZLE_BYTES = 1024
DECODE_TOKENS = 1 + MAX_DRAFTS
"""The most of a span that counts as decode."""


@dataclass(frozen=True)
class AttentionOperation:
    """An `Operation` whose width is the number of spans."""

    geometry: _Geometry
    decode: bool

    @property
    def key(self) -> str:
        shape, phase = self.geometry, "decode" if self.decode else "prefill"
        return f"attention/{phase}/{shape.kv_dtype}/{shape.heads}x{shape.kv_heads}x{shape.head_size}"

    @property
    def bands(self) -> tuple[int, ...]:
        return (1, 8, ANY_WIDTH) if self.decode else (ANY_WIDTH,)

    def candidates(self, card: Card, band: int) -> dict[str, AttentionSchedule]:
        geometry, schedules = self.geometry, list(PREFILL_SCHEDULES)
        if self.decode:
            schedules = list(CODED_DECODE_SCHEDULES if geometry.codec.coded else DECODE_SCHEDULES)
        elif card.capability == card.tier == HOPPER and geometry.suits_warpgroups:
            schedules.insert(0, HOPPER_SCHEDULE)
        return {
            schedule.name: schedule
            for schedule in schedules
            if _shared_bytes(self.geometry, schedule) <= card.block_shared_bytes
        }


class AttentionLayer:
    def __init__(self, workspace: Workspace, routes: Routes, spec: Attention) -> None:
        if spec.head_size % HEAD_STEP or spec.rotated % HEAD_STEP or spec.head_size > LARGEST_HEAD:
            raise NinferError(
                f"heads of {spec.head_size} with {spec.rotated} rotated need --backend cpu; "
                f"the GPU takes multiples of {HEAD_STEP} up to {LARGEST_HEAD}"
            )
        kv_dtype = workspace.limits.kv_dtype if spec.causal else "bf16"
        check_kv_dtype(kv_dtype, spec.head_size)
        self._workspace = workspace
        self._routes = routes
        self._spec = spec = stretched(spec, workspace.limits.yarn)
        self._geometry = _Geometry(spec.heads, spec.kv_heads, spec.head_size, kv_dtype, spec.causal, spec.window or 0)
        self._rotation = [workspace.constant(spec.frequencies), workspace.constant(spec.axes)]
        self._norms = [workspace.constant(norm) for norm in (spec.query_norm, spec.key_norm) if norm is not None]
        page_bytes, ring = spec.kv_heads * self._geometry.codec.page_bytes(spec.head_size), self._geometry.ring_pages
        self.cache = workspace.state(ring * page_bytes) if ring else workspace.pages(page_bytes)

    def attend(self, inputs: Inputs, query: Rows, key: Rows, value: Rows, gate: Rows | None) -> Rows:
        """All four are columns of one projection, so they share a stride."""
        workspace, spec, shape = self._workspace, self._spec, inputs.shape
        self.prepare(inputs, query, key, value)

        rows = shape.longest * spec.heads // spec.kv_heads
        schedule = self._schedule(shape, rows)
        row_blocks = ceil_div(rows, schedule.row_warps * MMA_ROWS)
        wanted_blocks = workspace.card.multiprocessors * schedule.blocks_per_multiprocessor
        extra_parts = self._extra_parts(shape, wanted_blocks // spec.kv_heads, row_blocks)
        # A wave's worth, and what one span or an uneven pass may have beyond it.
        beyond = max(MOST_SPLITS * DECODE_TOKENS, workspace.limits.slots) * spec.heads
        partial_rows = wanted_blocks * schedule.row_warps * MMA_ROWS + beyond
        partials = workspace.scratch("partials", partial_rows * (spec.head_size * FP32_BYTES + PARTIAL_HEADER_BYTES))

        output = workspace.rows("mixed", shape.tokens, query.width)
        gates = NULL if gate is None else gate.pointer
        workspace.launch(
            _attention_kernel(self._geometry, gate is not None, schedule),
            (spec.kv_heads, row_blocks, shape.spans + extra_parts),
            *(inputs.spans, inputs.reaches, extra_parts, shape.longest, inputs.tables),
            *(query.pointer, gates, query.stride),
            *(self.cache.pointer, log2(e) / sqrt(spec.head_size), partials, output.pointer),
        )
        if extra_parts:
            workspace.launch(
                _merge_kernel(self._geometry, gate is not None),
                (spec.heads, shape.longest, shape.spans),
                *(inputs.spans, inputs.reaches, extra_parts, partials, gates, query.stride, output.pointer),
            )
        return output

    def _schedule(self, shape: PassShape, rows: int) -> AttentionSchedule:
        """A decode schedule divides keys in the same way for any number of rows, so drafts do not change its sums."""
        decode = shape.longest <= DECODE_TOKENS
        schedule = self._routes.pick(AttentionOperation(self._geometry, decode), shape.spans)
        if decode and rows > MMA_ROWS:
            doubled = replace(schedule, row_warps=2)
            if _shared_bytes(self._geometry, doubled) <= self._workspace.card.block_shared_bytes:
                return doubled
        return schedule

    def _extra_parts(self, shape: PassShape, wave: int, row_blocks: int) -> int:
        """`wave` is the blocks for each KV head that fill the card."""
        decode = shape.longest <= DECODE_TOKENS
        if shape.spans > 1 or not decode:
            wave //= row_blocks
        if shape.uneven and wave < 2 * shape.spans and decode and self._is_narrow(shape):
            return wave
        return (min(max(wave // shape.spans, 1), MOST_SPLITS) - 1) * shape.spans

    def _is_narrow(self, shape: PassShape) -> bool:
        return shape.spans * shape.longest <= max(self._workspace.limits.slots, MAX_VERIFIED_TOKENS)

    def prepare(self, inputs: Inputs, query: Rows | None, key: Rows, value: Rows) -> None:
        spec, tokens = self._spec, inputs.shape.tokens
        first_head = spec.heads if query is None else 0
        heads = spec.heads + spec.kv_heads - first_head
        warp_heads = ceil_div(heads, PREPARE_WARPS) if tokens >= WIDE_PREPARE_TOKENS else 1
        self._workspace.launch(
            _prepare_kernel(self._geometry, spec.rotated, bool(self._norms), warp_heads, first_head),
            (tokens, ceil_div(heads, PREPARE_WARPS * warp_heads), 1),
            *(inputs.tokens, NULL if query is None else query.pointer, key.pointer, value.pointer, key.stride),
            *(table.pointer for table in self._rotation),
            *([norm.pointer for norm in self._norms] or [NULL, NULL]),
            *(spec.eps, spec.amplitude, self.cache.pointer),
        )


def _shared_bytes(geometry: _Geometry, schedule: AttentionSchedule) -> int:
    head_size = geometry.head_size
    if schedule.warpgroups:
        return (schedule.row_warps * MMA_ROWS + schedule.depth * schedule.keys) * head_size * BF16_BYTES + SWIZZLE_BYTES
    slot = geometry.codec.tile_bytes(head_size, schedule.keys)
    being_read = OPERANDS.tile_bytes(head_size, schedule.keys) if schedule.key_warps == 1 else slot
    ring = (schedule.depth - 1) * slot + being_read
    handovers = max((schedule.key_warps - 1) * schedule.row_warps, 1) * (head_size + VECTOR) * MMA_ROWS * FP32_BYTES
    return OPERANDS.tile_bytes(head_size, schedule.row_warps * MMA_ROWS) + max(ring, handovers)


@cache
def _prepare_kernel(geometry: _Geometry, rotated: int, normed: bool, warp_heads: int, first_head: int) -> Kernel:
    return Kernel.of(
        "attention_prepare",
        PREPARE_WARPS * WARP,
        0,
        **geometry.parameters,
        **geometry.cache_parameters,
        ROTATED=rotated,
        NORMED=normed,
        WARP_HEADS=warp_heads,
        FIRST_HEAD=first_head,
    )


@cache
def _attention_kernel(geometry: _Geometry, gated: bool, schedule: AttentionSchedule) -> Kernel:
    return Kernel.of(
        "attention_hopper" if schedule.warpgroups else "attention",
        schedule.row_warps * schedule.key_warps * WARP,
        _shared_bytes(geometry, schedule),
        **geometry.parameters,
        **geometry.cache_parameters,
        WINDOW=geometry.window,
        GATED=gated,
        ROW_WARPS=schedule.row_warps,
        KEYS=schedule.keys,
        DEPTH=schedule.depth,
    )


@cache
def _merge_kernel(geometry: _Geometry, gated: bool) -> Kernel:
    shared_bytes = MERGE_WARPS * (geometry.head_size + 2) * FP32_BYTES
    return Kernel.of("attention_merge", MERGE_WARPS * WARP, shared_bytes, **geometry.parameters, GATED=gated)

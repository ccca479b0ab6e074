"""What a schedule of `gemm/mma.cu` comes to for a matrix."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ninfer_cli.artifact.quant.formats import round_up
from ninfer_cli.gpu.device import NULL, Card, Kernel, Pointer
from ninfer_cli.gpu.tiers import TIERS
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, VECTOR, WARP, ceil_div
from ninfer_cli.ops.cuda.weights.decoders import CODE_BITS
from ninfer_cli.ops.cuda.weights.layout import SIDE_ROWS, TILE_COLUMNS, MatrixShape, Segment, tile_bytes

# The epilogue types of `kernels/gemm/epilogues.cuh`.
STORE_BF16 = "StoreBf16"
STORE_FP32 = "StoreFp32"
STORE_FP32_NO_NORM = "StoreFp32NoNorm"
STORE_SWIGLU = "StoreSwiglu"
ADD_RESIDUAL = "AddResidual"

LINE_BYTES = 128
MIN_CODE_BITS = 2
ROW_PADDING_BYTES = 64
BLOCK_OVERHEAD_BYTES = 1024
"""Shared memory that the driver takes for each block."""
MAX_SCALED_TILES = ROW_PADDING_BYTES // FP32_BYTES
"""In a stage whose operands are fp16."""


@dataclass(frozen=True)
class Schedule:
    """Strips and tiles are for the format that holds most of a matrix. Other formats get about as many bytes."""

    tokens: int
    """Of a block. More tokens take more blocks."""
    row_warps: int
    column_warps: int
    warp_strips: int
    warp_tiles: int
    """Of each strip in a stage."""
    resident: int
    """Blocks that share a multiprocessor's registers and shared memory. The ring is as deep as that allows."""
    splits: int = 1

    @property
    def name(self) -> str:
        warps = f"w{self.row_warps}x{self.column_warps}"
        return f"n{self.tokens}-{warps}-t{self.warp_strips}x{self.warp_tiles}-b{self.resident}-s{self.splits}"

    @property
    def threads(self) -> int:
        return self.row_warps * self.column_warps * WARP


class Form(NamedTuple):
    """A `Schedule` but for its tokens and splits. Lists of forms have the best first."""

    row_warps: int
    column_warps: int
    warp_strips: int
    warp_tiles: int
    resident: int


def forms(*rows: tuple[int, int, int, int, int]) -> list[Form]:
    return [Form(*row) for row in rows]


class Ring(NamedTuple):
    """A segment's template arguments."""

    block_strips: int
    stage_tiles: int
    depth: int
    code_bits: int = 0
    """If not 0, it is multiplied as integers."""


class Lines(NamedTuple):
    """Runs of cache lines at even distances in a matrix, as in `kernels/gemm/mma_block.cuh`."""

    pointer: Pointer
    runs: int
    run_lines: int
    stride: int


NO_LINES = Lines(NULL, 0, 0, 0)


@dataclass(frozen=True, eq=False)
class Tiling:
    schedule: Schedule
    shape: MatrixShape
    rings: tuple[Ring, ...]
    shares: int
    shared_bytes: int
    wave: int
    """Blocks that the card runs at once; 0 if one does not fit."""
    pdl: bool

    @property
    def main_ring(self) -> Ring:
        return self.rings[main_index(self.shape)]

    def lines(self, weights: Pointer, size: int, past_rings: bool) -> Lines:
        """About `size` bytes that the first blocks read first, or first once their rings are spent."""
        shape, segment, ring = self.shape, main_segment(self.shape), self.main_ring
        index, strip_bytes = main_index(shape), shape.strip_bytes(segment.format)
        skipped = min(ring.depth * ring.stage_tiles * tile_bytes(segment.format), strip_bytes) if past_rings else 0
        runs = min(segment.strips, self.wave * ring.block_strips)
        lines = min(size // runs, strip_bytes - skipped) // LINE_BYTES
        offset = sum(map(shape.segment_bytes, shape.segments[:index])) + skipped
        return Lines(weights + offset, runs if lines else 0, lines, strip_bytes)


def main_segment(shape: MatrixShape) -> Segment:
    return max(shape.segments, key=shape.segment_bytes)


def main_index(shape: MatrixShape) -> int:
    return shape.segments.index(main_segment(shape))


def code_bits(shape: MatrixShape, segment: Segment) -> int:
    """0 unless it can share the main segment's 8-bit inputs, whose order is different for the slimmest codes."""
    bits, main_bits = (CODE_BITS.get(each.format, 0) for each in (segment, main_segment(shape)))
    return bits if main_bits and (bits == MIN_CODE_BITS) == (main_bits == MIN_CODE_BITS) else 0


def byte_tile_bytes(block_tokens: int) -> int:
    """As in `kernels/inputs/int8.cuh`."""
    return block_tokens * TILE_COLUMNS + round_up(block_tokens * FP32_BYTES, VECTOR * BF16_BYTES)


@cache
def mma_kernel(tiling: Tiling, epilogue: str) -> Kernel:
    schedule = tiling.schedule
    return Kernel.of(
        "gemm/mma",
        schedule.threads,
        tiling.shared_bytes,
        Weights=tiling.shape.type_name(tiling.rings),
        Epilogue=epilogue,
        TILE_M=schedule.tokens,
        WARPS_N=schedule.row_warps,
        SPLIT_K=schedule.splits,
        BLOCKS_PER_SM=schedule.resident,
        PDL=tiling.pdl,
    )


@cache
def tile(card: Card, shape: MatrixShape, schedule: Schedule, integers: bool = False) -> Tiling:
    """With `integers`, the segments that can take 8-bit inputs do."""
    tokens, all_shared = schedule.tokens, card.block_shared_bytes + BLOCK_OVERHEAD_BYTES
    scales_bytes = round_up(tokens * FP32_BYTES, LINE_BYTES)
    room = all_shared // schedule.resident - BLOCK_OVERHEAD_BYTES - scales_bytes
    rings = []
    shares = largest = 0
    for segment in shape.segments:
        ring = _ring(card, shape, segment, schedule, room, code_bits(shape, segment) if integers else 0)
        sums_bytes = schedule.column_warps * tokens * (ring.block_strips * SIDE_ROWS + 1) * 2 * FP32_BYTES
        ring_bytes = ring.depth * _stage_bytes(segment, tokens, ring.block_strips, ring.stage_tiles, ring.code_bits)
        largest = max(largest, ring_bytes, round_up(sums_bytes, LINE_BYTES))
        shares += ceil_div(segment.strips, ring.block_strips)
        rings.append(ring)
    shared_bytes = largest + scales_bytes
    fitting = min(all_shared // (shared_bytes + BLOCK_OVERHEAD_BYTES), TIERS[card.tier].threads // schedule.threads)
    resident = min(schedule.resident, fitting)
    return Tiling(schedule, shape, tuple(rings), shares, shared_bytes, resident * card.sm_count, card.pdl)


def _ring(card: Card, shape: MatrixShape, segment: Segment, schedule: Schedule, room: int, bits: int) -> Ring:
    ratio = tile_bytes(main_segment(shape).format) / tile_bytes(segment.format)
    block_strips = schedule.row_warps * max(int(schedule.warp_strips * min(ratio, 1) + 0.25), 1)
    warp_tiles = min(schedule.warp_tiles, ceil_div(shape.strip_tiles, schedule.column_warps))
    if not card.has_bf16:
        warp_tiles = min(warp_tiles, MAX_SCALED_TILES // schedule.column_warps)

    def depth() -> int:
        return room // _stage_bytes(segment, schedule.tokens, block_strips, warp_tiles * schedule.column_warps, bits)

    wanted = 3 if card.has_bf16 else 2
    while warp_tiles > 1 and depth() < wanted:
        warp_tiles = ceil_div(warp_tiles, 2)
    stage_tiles = warp_tiles * schedule.column_warps
    # Where copies are not asynchronous, a deeper ring would hold nothing more in flight.
    useful = ceil_div(shape.strip_tiles, stage_tiles * schedule.splits) if card.has_bf16 else wanted
    return Ring(block_strips, stage_tiles, max(min(depth(), useful), 2), bits)


def _stage_bytes(segment: Segment, tokens: int, block_strips: int, stage_tiles: int, bits: int) -> int:
    if bits:
        inputs = stage_tiles * byte_tile_bytes(tokens)
    else:
        inputs = tokens * (stage_tiles * TILE_COLUMNS * BF16_BYTES + ROW_PADDING_BYTES)
    return round_up(block_strips * stage_tiles * tile_bytes(segment.format) + inputs, LINE_BYTES)

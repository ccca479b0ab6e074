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

    tile_m: int
    """Of a block. More tokens take more blocks."""
    warps_n: int
    warps_k: int
    warp_strips: int
    warp_tiles: int
    """Of each strip in a stage."""
    blocks_per_sm: int
    """Blocks that share a multiprocessor's registers and shared memory. The ring is as deep as that allows."""
    split_k: int = 1

    @property
    def name(self) -> str:
        warps = f"w{self.warps_n}x{self.warps_k}"
        return f"n{self.tile_m}-{warps}-t{self.warp_strips}x{self.warp_tiles}-b{self.blocks_per_sm}-s{self.split_k}"

    @property
    def threads(self) -> int:
        return self.warps_n * self.warps_k * WARP


class Form(NamedTuple):
    """A `Schedule` but for its tokens and splits. Lists of forms have the best first."""

    warps_n: int
    warps_k: int
    warp_strips: int
    warp_tiles: int
    blocks_per_sm: int


def forms(*rows: tuple[int, int, int, int, int]) -> list[Form]:
    return [Form(*row) for row in rows]


class SegmentPipeline(NamedTuple):
    """A segment's template arguments."""

    block_strips: int
    stage_tiles: int
    depth: int
    code_bits: int = 0
    """If not 0, it is multiplied as integers."""


class L2Prefetch(NamedTuple):
    """Runs of cache lines at even distances in a matrix, as in `kernels/gemm/mma_block.cuh`."""

    pointer: Pointer
    runs: int
    run_lines: int
    stride: int


NO_PREFETCH = L2Prefetch(NULL, 0, 0, 0)


@dataclass(frozen=True, eq=False)
class MmaPlan:
    config: Schedule
    shape: MatrixShape
    pipelines: tuple[SegmentPipeline, ...]
    blocks_n: int
    shared_bytes: int
    wave: int
    """Blocks that the card runs at once; 0 if one does not fit."""
    pdl: bool

    @property
    def main_pipeline(self) -> SegmentPipeline:
        return self.pipelines[main_index(self.shape)]

    def lines(self, weights: Pointer, size: int, past_pipeline: bool) -> L2Prefetch:
        """About `size` bytes that the first blocks read first, or first once their rings are spent."""
        shape, segment, pipeline = self.shape, main_segment(self.shape), self.main_pipeline
        index, strip_bytes = main_index(shape), shape.strip_bytes(segment.format)
        skipped = (
            min(pipeline.depth * pipeline.stage_tiles * tile_bytes(segment.format), strip_bytes) if past_pipeline else 0
        )
        runs = min(segment.strips, self.wave * pipeline.block_strips)
        lines = min(size // runs, strip_bytes - skipped) // LINE_BYTES
        offset = sum(map(shape.segment_bytes, shape.segments[:index])) + skipped
        return L2Prefetch(weights + offset, runs if lines else 0, lines, strip_bytes)


def main_segment(shape: MatrixShape) -> Segment:
    return max(shape.segments, key=shape.segment_bytes)


def main_index(shape: MatrixShape) -> int:
    return shape.segments.index(main_segment(shape))


def code_bits(shape: MatrixShape, segment: Segment) -> int:
    """0 unless it can share the main segment's 8-bit inputs, whose order is different for the slimmest codes."""
    bits, main_bits = (CODE_BITS.get(each.format, 0) for each in (segment, main_segment(shape)))
    return bits if main_bits and (bits == MIN_CODE_BITS) == (main_bits == MIN_CODE_BITS) else 0


def int8_tile_bytes(tile_m: int) -> int:
    """As in `kernels/inputs/int8.cuh`."""
    return tile_m * TILE_COLUMNS + round_up(tile_m * FP32_BYTES, VECTOR * BF16_BYTES)


@cache
def mma_kernel(plan: MmaPlan, epilogue: str) -> Kernel:
    config = plan.config
    return Kernel.of(
        "gemm/mma",
        config.threads,
        plan.shared_bytes,
        Weights=plan.shape.type_name(plan.pipelines),
        Epilogue=epilogue,
        TILE_M=config.tile_m,
        WARPS_N=config.warps_n,
        SPLIT_K=config.split_k,
        BLOCKS_PER_SM=config.blocks_per_sm,
        PDL=plan.pdl,
    )


@cache
def plan_mma(card: Card, shape: MatrixShape, config: Schedule, int8: bool = False) -> MmaPlan:
    """With `int8`, the segments that can take 8-bit inputs do."""
    tokens, all_shared = config.tile_m, card.block_shared_bytes + BLOCK_OVERHEAD_BYTES
    scales_bytes = round_up(tokens * FP32_BYTES, LINE_BYTES)
    budget = all_shared // config.blocks_per_sm - BLOCK_OVERHEAD_BYTES - scales_bytes
    pipelines = []
    blocks_n = largest = 0
    for segment in shape.segments:
        pipeline = _pipeline(card, shape, segment, config, budget, code_bits(shape, segment) if int8 else 0)
        sums_bytes = config.warps_k * tokens * (pipeline.block_strips * SIDE_ROWS + 1) * 2 * FP32_BYTES
        pipeline_bytes = pipeline.depth * _stage_bytes(
            segment, tokens, pipeline.block_strips, pipeline.stage_tiles, pipeline.code_bits
        )
        largest = max(largest, pipeline_bytes, round_up(sums_bytes, LINE_BYTES))
        blocks_n += ceil_div(segment.strips, pipeline.block_strips)
        pipelines.append(pipeline)
    shared_bytes = largest + scales_bytes
    fitting = min(all_shared // (shared_bytes + BLOCK_OVERHEAD_BYTES), TIERS[card.tier].threads // config.threads)
    blocks_per_sm = min(config.blocks_per_sm, fitting)
    return MmaPlan(config, shape, tuple(pipelines), blocks_n, shared_bytes, blocks_per_sm * card.sm_count, card.pdl)


def _pipeline(
    card: Card, shape: MatrixShape, segment: Segment, config: Schedule, budget: int, bits: int
) -> SegmentPipeline:
    ratio = tile_bytes(main_segment(shape).format) / tile_bytes(segment.format)
    block_strips = config.warps_n * max(int(config.warp_strips * min(ratio, 1) + 0.25), 1)
    warp_tiles = min(config.warp_tiles, ceil_div(shape.strip_tiles, config.warps_k))
    if not card.has_bf16:
        warp_tiles = min(warp_tiles, MAX_SCALED_TILES // config.warps_k)

    def depth() -> int:
        return budget // _stage_bytes(segment, config.tile_m, block_strips, warp_tiles * config.warps_k, bits)

    wanted = 3 if card.has_bf16 else 2
    while warp_tiles > 1 and depth() < wanted:
        warp_tiles = ceil_div(warp_tiles, 2)
    stage_tiles = warp_tiles * config.warps_k
    # Where copies are not asynchronous, a deeper ring would hold nothing more in flight.
    useful = ceil_div(shape.strip_tiles, stage_tiles * config.split_k) if card.has_bf16 else wanted
    return SegmentPipeline(block_strips, stage_tiles, max(min(depth(), useful), 2), bits)


def _stage_bytes(segment: Segment, tokens: int, block_strips: int, stage_tiles: int, bits: int) -> int:
    if bits:
        inputs = stage_tiles * int8_tile_bytes(tokens)
    else:
        inputs = tokens * (stage_tiles * TILE_COLUMNS * BF16_BYTES + ROW_PADDING_BYTES)
    return round_up(block_strips * stage_tiles * tile_bytes(segment.format) + inputs, LINE_BYTES)

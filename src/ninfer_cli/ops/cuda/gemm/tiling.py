"""Tile configs and launch plans of `gemm/mma.cu`. M counts tokens, N a matrix's rows and K its columns."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ninfer_cli.artifact.quant.formats import round_up
from ninfer_cli.gpu.device import NULL, Card, Kernel, Pointer
from ninfer_cli.gpu.tiers import HOPPER, TIERS
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, VECTOR, WARP, ceil_div
from ninfer_cli.ops.cuda.weights.decoders import CODE_BITS, HEADER_BYTES
from ninfer_cli.ops.cuda.weights.layout import SIDE_ROWS, TILE_COLUMNS, MatrixShape, Segment, range_bytes, tile_bytes
from ninfer_cli.ops.protocol import Activation

# The epilogue types of `kernels/gemm/epilogues.cuh`.
STORE_BF16 = "StoreBf16"
STORE_FP32 = "StoreFp32"
STORE_FP32_NO_NORM = "StoreFp32NoNorm"
STORE_SWIGLU = "StoreSwiglu"
STORE_BRANCH = "StoreBranch"
ADD_RESIDUAL = "AddResidual"
ACTIVATIONS = {Activation.SILU: "Silu", Activation.GELU: "Gelu", Activation.CLAMPED_SWIGLU: "ClampedSwiglu"}
"""The types of `kernels/common/activations.cuh`."""
GATED_STORES = {each: f"StoreGated<{name}>" for each, name in ACTIVATIONS.items()} | {Activation.SILU: STORE_SWIGLU}

LINE_BYTES = 128
MIN_CODE_BITS = 2
COMPUTE_BOUND_TILE_M, COMPUTE_BOUND_PRELOADED = 8, 3
"""Up to this `tile_m`, a compute-bound GEMM loads only so many stages before its PDL wait, and prefetches nothing."""
ROW_PADDING_BYTES = 64
BLOCK_OVERHEAD_BYTES = 1024
"""Shared memory that the driver takes for each block."""
MAX_FP16_STAGE_TILES = ROW_PADDING_BYTES // FP32_BYTES
"""With fp16 operands, a row's padding must hold a scale for each tile of a pipeline stage."""


class GemmOutput(NamedTuple):
    epilogue: str
    pointer: Pointer
    stride: int

    @property
    def value_bytes(self) -> int:
        return BF16_BYTES if self.epilogue in (STORE_BF16, *GATED_STORES.values()) else FP32_BYTES


class TileConfig(NamedTuple):
    """Strips and tiles are counted in the matrix's main format. Other segments get about as many bytes."""

    warps_n: int
    warps_k: int
    warp_strips: int
    warp_tiles: int
    """Tiles along K that a warp multiplies in each pipeline stage."""
    blocks_per_sm: int
    """The occupancy to compile for. The pipeline is as deep as a block's share of shared memory allows."""
    tile_m: int = 1
    """Tokens a block. The tables of configs leave this and `split_k` to be set for each bucket."""
    split_k: int = 1

    @property
    def name(self) -> str:
        """The candidate's name in device profiles."""
        warps, warp_tile = f"{self.warps_n}x{self.warps_k}", f"{self.warp_strips}x{self.warp_tiles}"
        return f"n{self.tile_m}-w{warps}-t{warp_tile}-b{self.blocks_per_sm}-s{self.split_k}"

    @property
    def threads(self) -> int:
        return self.warps_n * self.warps_k * WARP


class SegmentPipeline(NamedTuple):
    """The arguments that follow a `Segment`'s format and strips in `kernels/formats/matrix.cuh`."""

    block_strips: int
    stage_tiles: int
    depth: int
    code_bits: int = 0
    """If not 0, the segment is multiplied on the INT8 tensor cores."""


class L2Prefetch(NamedTuple):
    """Evenly spaced runs of cache lines in a matrix, as in `kernels/gemm/mma_block.cuh`."""

    pointer: Pointer
    runs: int
    run_lines: int
    stride: int


NO_PREFETCH = L2Prefetch(NULL, 0, 0, 0)


@dataclass(frozen=True, eq=False)
class MmaPlan:
    """A tile config resolved for one matrix and card."""

    config: TileConfig
    shape: MatrixShape
    pipelines: tuple[SegmentPipeline, ...]
    blocks_n: int
    shared_bytes: int
    wave: int
    """Blocks that the card runs at once; 0 if a block does not fit."""
    pdl: bool
    compute_bound: bool
    """See `is_compute_bound`."""

    @property
    def main_pipeline(self) -> SegmentPipeline:
        return self.pipelines[main_index(self.shape)]

    def prefetch(self, weights: Pointer, size: int, past_pipeline: bool) -> L2Prefetch:
        """Returns about `size` bytes that the first wave reads first, or first after filling its pipelines."""
        if self.compute_bound:
            return NO_PREFETCH
        shape, segment, pipeline = self.shape, main_segment(self.shape), self.main_pipeline
        index, strip_bytes = main_index(shape), shape.strip_bytes(segment.format)
        preloaded_tiles = pipeline.depth * pipeline.stage_tiles if past_pipeline else 0
        skipped = min(preloaded_tiles * tile_bytes(segment.format), strip_bytes)
        runs = min(segment.strips, self.wave * pipeline.block_strips)
        lines = min(size // runs, strip_bytes - skipped) // LINE_BYTES
        offset = sum(map(shape.segment_bytes, shape.segments[:index])) + skipped
        return L2Prefetch(weights + offset, runs if lines else 0, lines, strip_bytes)


@cache
def main_segment(shape: MatrixShape) -> Segment:
    return max(shape.segments, key=shape.segment_bytes)


def main_index(shape: MatrixShape) -> int:
    return shape.segments.index(main_segment(shape))


def is_compute_bound(card: Card, shape: MatrixShape) -> bool:
    """Whether dequantising takes about as long as reading. Only Hopper has so much bandwidth for each SM.

    Loading many weights early then gains nothing, and delays the activations that the previous kernel waits for.
    """
    format = main_segment(shape).format
    return card.tier == HOPPER and (format in HEADER_BYTES or format.bits <= MIN_CODE_BITS)


def _int8_code_bits(shape: MatrixShape, segment: Segment) -> int:
    """Returns 0 unless the segment can share the main one's INT8 inputs, which 2-bit codes need in another order."""
    bits, main_bits = (CODE_BITS.get(each.format, 0) for each in (segment, main_segment(shape)))
    return bits if main_bits and (bits == MIN_CODE_BITS) == (main_bits == MIN_CODE_BITS) else 0


def int8_tile_bytes(tile_m: int) -> int:
    """Mirrors the function of this name in `kernels/inputs/int8.cuh`."""
    return tile_m * TILE_COLUMNS + round_up(tile_m * FP32_BYTES, VECTOR * BF16_BYTES)


@cache
def mma_kernel(plan: MmaPlan, epilogue: str) -> Kernel:
    config = plan.config
    return Kernel.of(
        "gemm/mma",
        config.threads,
        plan.shared_bytes,
        Weights=plan.shape.tuned_type_name(plan.pipelines),
        Epilogue=epilogue,
        TILE_M=config.tile_m,
        WARPS_N=config.warps_n,
        SPLIT_K=config.split_k,
        BLOCKS_PER_SM=config.blocks_per_sm,
        PDL=plan.pdl,
        MAX_PRELOADED=COMPUTE_BOUND_PRELOADED if plan.compute_bound else max(each.depth for each in plan.pipelines),
    )


@cache
def plan_mma(card: Card, shape: MatrixShape, config: TileConfig, int8: bool = False) -> MmaPlan:
    """With `int8`, every segment that can take INT8 activations does."""
    tokens, all_shared = config.tile_m, card.block_shared_bytes + BLOCK_OVERHEAD_BYTES
    scales_bytes = round_up(tokens * FP32_BYTES, LINE_BYTES)
    budget = all_shared // config.blocks_per_sm - BLOCK_OVERHEAD_BYTES - scales_bytes
    pipelines = []
    blocks_n = largest = 0
    for segment in shape.segments:
        pipeline = _pipeline(card, shape, segment, config, budget, _int8_code_bits(shape, segment) if int8 else 0)
        sums_bytes = config.warps_k * tokens * (pipeline.block_strips * SIDE_ROWS + 1) * 2 * FP32_BYTES
        stage_bytes = _stage_bytes(segment, tokens, pipeline.block_strips, pipeline.stage_tiles, pipeline.code_bits)
        largest = max(largest, pipeline.depth * stage_bytes, round_up(sums_bytes, LINE_BYTES))
        blocks_n += ceil_div(segment.strips, pipeline.block_strips)
        pipelines.append(pipeline)
    shared_bytes = largest + scales_bytes
    fitting = min(all_shared // (shared_bytes + BLOCK_OVERHEAD_BYTES), TIERS[card.tier].threads // config.threads)
    blocks_per_sm = min(config.blocks_per_sm, fitting)
    wave = blocks_per_sm * card.sm_count
    compute_bound = tokens <= COMPUTE_BOUND_TILE_M and is_compute_bound(card, shape)
    return MmaPlan(config, shape, tuple(pipelines), blocks_n, shared_bytes, wave, card.pdl, compute_bound)


def _pipeline(
    card: Card, shape: MatrixShape, segment: Segment, config: TileConfig, budget: int, bits: int
) -> SegmentPipeline:
    ratio = tile_bytes(main_segment(shape).format) / tile_bytes(segment.format)
    block_strips = config.warps_n * max(int(config.warp_strips * min(ratio, 1) + 0.25), 1)
    warp_tiles = min(config.warp_tiles, ceil_div(shape.strip_tiles, config.warps_k))
    if not card.has_bf16:
        warp_tiles = min(warp_tiles, MAX_FP16_STAGE_TILES // config.warps_k)

    def depth() -> int:
        return budget // _stage_bytes(segment, config.tile_m, block_strips, warp_tiles * config.warps_k, bits)

    wanted = 3 if card.has_bf16 else 2
    while warp_tiles > 1 and depth() < wanted:
        warp_tiles = ceil_div(warp_tiles, 2)
    stage_tiles = warp_tiles * config.warps_k
    # Without cp.async, a deeper pipeline would hold nothing more in flight.
    useful = ceil_div(shape.strip_tiles, stage_tiles * config.split_k) if card.has_bf16 else wanted
    return SegmentPipeline(block_strips, stage_tiles, max(min(depth(), useful), 2), bits)


def _stage_bytes(segment: Segment, tokens: int, block_strips: int, stage_tiles: int, bits: int) -> int:
    if bits:
        inputs = stage_tiles * int8_tile_bytes(tokens)
    else:
        inputs = tokens * (stage_tiles * TILE_COLUMNS * BF16_BYTES + ROW_PADDING_BYTES)
    return round_up(block_strips * range_bytes(segment.format, stage_tiles) + inputs, LINE_BYTES)

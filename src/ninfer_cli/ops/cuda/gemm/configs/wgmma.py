"""Tile configs of `gemm/wgmma.cu`, and a cost model that is fitted to a sweep on an H100."""

from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import NamedTuple

from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import HOPPER, TIERS
from ninfer_cli.ops.cuda.gemm.tiling import BLOCK_OVERHEAD_BYTES, SegmentPipeline, main_index, main_segment
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, WARP, ceil_div
from ninfer_cli.ops.cuda.weights.layout import TILE_COLUMNS, TILE_ROWS, MatrixShape, Segment, range_bytes, tile_bytes

WARPGROUP_WARPS = 4
INPUT_ROW_BYTES = TILE_COLUMNS * BF16_BYTES
SMEM_OVERHEAD_BYTES = 1024 + 128
"""Shared memory for aligning the swizzled tiles, and for the mbarriers."""
MIN_DEPTH, MAX_DEPTH = 3, 8
MIN_WEIGHTS = 1 << 17
"""Weights for each SM. A smaller matrix does not repay the swizzle before its GEMM and the reduction after."""


class WgmmaConfig(NamedTuple):
    tile_m: int
    warpgroups: int
    stage_tiles: int
    blocks_per_sm: int = 1


TILE_CONFIGS = [
    WgmmaConfig(tile_m=32, warpgroups=2, stage_tiles=2, blocks_per_sm=2),
    WgmmaConfig(tile_m=32, warpgroups=2, stage_tiles=4),
    WgmmaConfig(tile_m=32, warpgroups=4, stage_tiles=4),
    WgmmaConfig(tile_m=32, warpgroups=5, stage_tiles=2),
    WgmmaConfig(tile_m=48, warpgroups=2, stage_tiles=4),
    WgmmaConfig(tile_m=48, warpgroups=4, stage_tiles=4),
    WgmmaConfig(tile_m=48, warpgroups=5, stage_tiles=2),
    WgmmaConfig(tile_m=64, warpgroups=2, stage_tiles=4),
    WgmmaConfig(tile_m=64, warpgroups=3, stage_tiles=4),
    WgmmaConfig(tile_m=64, warpgroups=5, stage_tiles=2),
    WgmmaConfig(tile_m=96, warpgroups=2, stage_tiles=4),
    WgmmaConfig(tile_m=96, warpgroups=5, stage_tiles=2),
    WgmmaConfig(tile_m=128, warpgroups=2, stage_tiles=2),
    WgmmaConfig(tile_m=128, warpgroups=3, stage_tiles=2),
    WgmmaConfig(tile_m=128, warpgroups=4, stage_tiles=2),
    WgmmaConfig(tile_m=192, warpgroups=2, stage_tiles=2),
    WgmmaConfig(tile_m=192, warpgroups=3, stage_tiles=2),
    WgmmaConfig(tile_m=256, warpgroups=2, stage_tiles=2),
    WgmmaConfig(tile_m=256, warpgroups=3, stage_tiles=2),
]
"""Each config is the best, or nearly, for some matrix of the 27B at some M."""
TILE_MS = (32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256)
"""The values of `tile_m` that `kernels/arch/ptx/wgmma.cuh` has instructions for."""
MAX_SPLIT_K = 8
MIN_SPLIT_TILES = 8
"""Split-K leaves each block at least this many tiles along K."""
MAX_SUMS_BYTES = 64 << 20
"""The limit on the partial sums of all splits together."""

TOKEN_CYCLES, DECODE_CYCLES = 1.5, 84  # a warpgroup's cycles for a tile: for each token, and once
HALF_TILE_FROM, HALF_TILE_COST = 3 * 256, 1.1
"""From this `warpgroups * tile_m` on, registers hold only half a tile's operands, and a tile takes longer."""
TILE_WAIT_CYCLES, STAGE_WAIT_CYCLES = 4.1, 380  # the stalls that other warpgroups do not hide
BLOCK_CYCLES, REDUCTION_CYCLES = 8200, 11000
# The bytes a cycle that an SM moves while all others do too: weights, all reads, and partial sums out and back.
MEMORY_BYTES, CACHE_BYTES, SUMS_BYTES = 15, 96, 5.6


@dataclass(frozen=True, eq=False)
class WgmmaPlan:
    config: WgmmaConfig
    split_k: int
    shape: MatrixShape
    pipelines: tuple[SegmentPipeline, ...]
    shared_bytes: int

    @property
    def name(self) -> str:
        return "wgmma-n{}-g{}-t{}-b{}".format(*self.config) + f"-s{self.split_k}"

    @property
    def threads(self) -> int:
        return self.config.warpgroups * WARPGROUP_WARPS * WARP

    @property
    def blocks_n(self) -> int:
        return sum(ceil_div(part.strips, self.config.warpgroups * WARPGROUP_WARPS) for part in self.shape.segments)


def wgmma_plans(card: Card, shape: MatrixShape, bucket: int) -> list[WgmmaPlan]:
    if not card.capability == card.tier == HOPPER or card.block_shared_bytes < TIERS[HOPPER].block_shared_bytes:
        return []
    if shape.columns % TILE_COLUMNS or shape.rows * shape.columns < MIN_WEIGHTS * card.sm_count:
        return []
    sums_bytes = bucket * shape.rows * FP32_BYTES
    max_split_k = min(MAX_SPLIT_K, shape.strip_tiles // MIN_SPLIT_TILES, MAX_SUMS_BYTES // sums_bytes)
    configs = (config for config in TILE_CONFIGS if bucket % config.tile_m == 0)
    splits = range(1, max(max_split_k, 1) + 1)
    return [plan for config in configs for split_k in splits if (plan := _plan(card, shape, config, split_k))]


def shrink_wgmma(card: Card, plan: WgmmaPlan, tokens: int) -> WgmmaPlan:
    """Returns the plan with the smallest `tile_m` that is at least `tokens`."""
    config = plan.config._replace(tile_m=next(size for size in TILE_MS if tokens <= size))
    return _plan(card, plan.shape, config, plan.split_k) or plan


@cache
def _plan(card: Card, shape: MatrixShape, config: WgmmaConfig, split_k: int) -> WgmmaPlan | None:
    block_bytes = (card.block_shared_bytes + BLOCK_OVERHEAD_BYTES) // config.blocks_per_sm
    budget = block_bytes - BLOCK_OVERHEAD_BYTES - SMEM_OVERHEAD_BYTES
    strips = config.warpgroups * WARPGROUP_WARPS

    def stage_bytes(segment: Segment, tiles: int) -> int:
        weights = min(strips, segment.strips) * range_bytes(segment.format, tiles)
        return tiles * config.tile_m * INPUT_ROW_BYTES + weights

    pipelines, needed = [], config.tile_m * (strips * TILE_ROWS + 4) * FP32_BYTES
    for segment in shape.segments:
        tiles = gcd(config.stage_tiles, shape.strip_tiles)
        while tiles > 1 and budget < MIN_DEPTH * stage_bytes(segment, tiles):
            tiles //= 2
        pipelines.append(SegmentPipeline(strips, tiles, min(budget // stage_bytes(segment, tiles), MAX_DEPTH)))
        needed = max(needed, pipelines[-1].depth * stage_bytes(segment, tiles))
    if needed > budget or min(pipeline.depth for pipeline in pipelines) < MIN_DEPTH:
        return None
    return WgmmaPlan(config, split_k, shape, tuple(pipelines), needed + SMEM_OVERHEAD_BYTES)


def wgmma_cycles(card: Card, plan: WgmmaPlan, tokens: int) -> float:
    """Estimates the busiest SM's cycles."""
    config, shape = plan.config, plan.shape
    token_blocks = ceil_div(tokens, config.tile_m)
    blocks = plan.blocks_n * plan.split_k * token_blocks
    sm_blocks = ceil_div(blocks, card.sm_count)
    utilisation = blocks / (sm_blocks * card.sm_count)
    weight_bytes = config.warpgroups * WARPGROUP_WARPS * tile_bytes(main_segment(shape).format)
    half_tile = config.warpgroups * config.tile_m >= HALF_TILE_FROM
    wgmmas = (config.tile_m * TOKEN_CYCLES + DECODE_CYCLES) * (HALF_TILE_COST if half_tile else 1)
    stage_tiles = plan.pipelines[main_index(shape)].stage_tiles
    waits = (TILE_WAIT_CYCLES + STAGE_WAIT_CYCLES / stage_tiles) / min(config.blocks_per_sm, sm_blocks)
    tile_cycles = max(
        config.warpgroups * wgmmas + waits,
        utilisation * weight_bytes / token_blocks / MEMORY_BYTES,
        utilisation * (weight_bytes + config.tile_m * INPUT_ROW_BYTES) / CACHE_BYTES,
    )
    sums_bytes = plan.split_k * tokens * shape.rows * FP32_BYTES / card.sm_count
    reduction = REDUCTION_CYCLES * (plan.split_k > 1) + sums_bytes / SUMS_BYTES
    main_loop = sm_blocks * tile_cycles * shape.strip_tiles / plan.split_k
    return main_loop + ceil_div(sm_blocks, config.blocks_per_sm) * BLOCK_CYCLES + reduction

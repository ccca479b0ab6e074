"""The schedules of `gemm/wgmma.cu`, and a model of their costs that is fitted to a sweep on an H100."""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import HOPPER, TIERS
from ninfer_cli.ops.cuda.gemm.tiling import BLOCK_OVERHEAD_BYTES, SegmentPipeline, main_index, main_segment
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, WARP, ceil_div
from ninfer_cli.ops.cuda.weights.layout import TILE_COLUMNS, TILE_ROWS, MatrixShape, Segment, tile_bytes

WARPGROUP_WARPS = 4
INPUT_ROW_BYTES = TILE_COLUMNS * BF16_BYTES
SMEM_OVERHEAD_BYTES = 1024 + 128
"""For aligning the slabs, and for the barriers."""
MIN_DEPTH, MAX_DEPTH = 3, 8
MIN_WEIGHTS = 1 << 17
"""For each multiprocessor. A smaller matrix does not repay the kernels before and after its product."""


class WgmmaConfig(NamedTuple):
    tile_m: int
    warpgroups: int
    stage_tiles: int
    blocks_per_sm: int


TILE_CONFIGS = [
    WgmmaConfig(32, 2, 2, 2),
    WgmmaConfig(32, 2, 4, 1),
    WgmmaConfig(32, 4, 4, 1),
    WgmmaConfig(32, 5, 2, 1),
    WgmmaConfig(48, 2, 4, 1),
    WgmmaConfig(48, 4, 4, 1),
    WgmmaConfig(48, 5, 2, 1),
    WgmmaConfig(64, 2, 4, 1),
    WgmmaConfig(64, 3, 4, 1),
    WgmmaConfig(64, 5, 2, 1),
    WgmmaConfig(96, 2, 4, 1),
    WgmmaConfig(96, 5, 2, 1),
    WgmmaConfig(128, 2, 2, 1),
    WgmmaConfig(128, 3, 2, 1),
    WgmmaConfig(128, 4, 2, 1),
    WgmmaConfig(192, 2, 2, 1),
    WgmmaConfig(192, 3, 2, 1),
    WgmmaConfig(256, 2, 2, 1),
    WgmmaConfig(256, 3, 2, 1),
]
"""Each is the best, or nearly, for some matrix and width of the 27B."""
TILE_MS = (32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256)
"""The tokens of a block that `kernels/arch/ptx/wgmma.cuh` has products for."""
MAX_SPLIT_K = 8
MIN_SPLIT_TILES = 8
"""The fewest tiles of a strip that are worth a block of their own."""
MAX_SUMS_BYTES = 64 << 20
"""Of all splits together."""

# A warpgroup's cycles for a tile: for each token, and once.
TOKEN_CYCLES, DECODE_CYCLES = 1.5, 84
HALF_TILE_FROM, HALF_TILE_COST = 3 * 256, 1.1
"""With this many warpgroups times tokens, registers hold only half a tile's operands, and products take longer."""
# What other warpgroups do not hide, for each tile and each stage.
TILE_WAIT_CYCLES, STAGE_WAIT_CYCLES = 4.1, 380
BLOCK_CYCLES, REDUCTION_CYCLES = 8200, 11000
# The bytes that a multiprocessor moves in a cycle while all others do too: weights, all reads, and sums out and back.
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
        return sum(
            ceil_div(segment.strips, self.config.warpgroups * WARPGROUP_WARPS) for segment in self.shape.segments
        )


def wgmma_plans(card: Card, shape: MatrixShape, bucket: int) -> list[WgmmaPlan]:
    if not card.capability == card.tier == HOPPER or card.block_shared_bytes < TIERS[HOPPER].block_shared_bytes:
        return []
    if shape.columns % TILE_COLUMNS or shape.rows * shape.columns < MIN_WEIGHTS * card.sm_count:
        return []
    sums_bytes = bucket * shape.rows * FP32_BYTES
    max_split_k = min(MAX_SPLIT_K, shape.strip_tiles // MIN_SPLIT_TILES, MAX_SUMS_BYTES // sums_bytes)
    configs = (config for config in TILE_CONFIGS if bucket % config.tile_m == 0)
    plans = (_plan(card, shape, config, split_k) for config in configs for split_k in range(1, max(max_split_k, 1) + 1))
    return list(filter(None, plans))


def shrink_wgmma(card: Card, plan: WgmmaPlan, tokens: int) -> WgmmaPlan:
    """Its blocks take as few tokens as they can, and at least these."""
    config = plan.config._replace(tile_m=next(width for width in TILE_MS if tokens <= width))
    return _plan(card, plan.shape, config, plan.split_k) or plan


def _plan(card: Card, shape: MatrixShape, config: WgmmaConfig, split_k: int) -> WgmmaPlan | None:
    budget = (
        (card.block_shared_bytes + BLOCK_OVERHEAD_BYTES) // config.blocks_per_sm
        - BLOCK_OVERHEAD_BYTES
        - SMEM_OVERHEAD_BYTES
    )
    strips = config.warpgroups * WARPGROUP_WARPS

    def bytes_per_tile(segment: Segment) -> int:
        return config.tile_m * INPUT_ROW_BYTES + min(strips, segment.strips) * tile_bytes(segment.format)

    pipelines, needed = [], config.tile_m * (strips * TILE_ROWS + 4) * FP32_BYTES
    for segment in shape.segments:
        held, tiles = budget // bytes_per_tile(segment), gcd(config.stage_tiles, shape.strip_tiles)
        while tiles > 1 and held < MIN_DEPTH * tiles:
            tiles //= 2
        pipelines.append(SegmentPipeline(strips, tiles, min(held // tiles, MAX_DEPTH)))
        needed = max(needed, pipelines[-1].depth * tiles * bytes_per_tile(segment))
    if needed > budget or min(pipeline.depth for pipeline in pipelines) < MIN_DEPTH:
        return None
    return WgmmaPlan(config, split_k, shape, tuple(pipelines), needed + SMEM_OVERHEAD_BYTES)


def wgmma_cycles(card: Card, plan: WgmmaPlan, tokens: int) -> float:
    """Those of the busiest multiprocessor."""
    config, shape = plan.config, plan.shape
    token_blocks = ceil_div(tokens, config.tile_m)
    blocks = plan.blocks_n * plan.split_k * token_blocks
    sm_blocks = ceil_div(blocks, card.sm_count)
    utilisation = blocks / (sm_blocks * card.sm_count)
    weight_bytes = config.warpgroups * WARPGROUP_WARPS * tile_bytes(main_segment(shape).format)
    half_tile = config.warpgroups * config.tile_m >= HALF_TILE_FROM
    products = (config.tile_m * TOKEN_CYCLES + DECODE_CYCLES) * (HALF_TILE_COST if half_tile else 1)
    stage_tiles = plan.pipelines[main_index(shape)].stage_tiles
    waits = (TILE_WAIT_CYCLES + STAGE_WAIT_CYCLES / stage_tiles) / min(config.blocks_per_sm, sm_blocks)
    tile_cycles = max(
        config.warpgroups * products + waits,
        utilisation * weight_bytes / token_blocks / MEMORY_BYTES,
        utilisation * (weight_bytes + config.tile_m * INPUT_ROW_BYTES) / CACHE_BYTES,
    )
    sums_bytes = plan.split_k * tokens * shape.rows * FP32_BYTES / card.sm_count
    reduction = REDUCTION_CYCLES * (plan.split_k > 1) + sums_bytes / SUMS_BYTES
    products_cycles = sm_blocks * tile_cycles * shape.strip_tiles / plan.split_k
    return products_cycles + ceil_div(sm_blocks, config.blocks_per_sm) * BLOCK_CYCLES + reduction

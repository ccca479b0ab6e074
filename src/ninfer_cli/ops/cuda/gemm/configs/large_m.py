"""Tile configs of `gemm/mma.cu` for more than 16 tokens, and their cost model. Each table has the fastest first."""

from collections.abc import Iterator

from ninfer_cli.artifact.quant.formats import GGUF_BLOCKS, round_up
from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import VOLTA
from ninfer_cli.ops.cuda.gemm.tiling import MIN_CODE_BITS, MmaPlan, TileConfig, main_segment, plan_mma
from ninfer_cli.ops.cuda.runtime.workspace import WARP, ceil_div
from ninfer_cli.ops.cuda.weights.layout import MatrixShape

MMA_TOKENS = 8
SMALL_TILE_M, MEDIUM_TILE_M, LARGE_TILE_M = 32, 64, 96
"""The largest `tile_m` of `SMALL_TILES`, of `TILES`, and of configs with at most `FULL_REGISTER_THREADS` an SM."""
SMALL_TILES = [
    TileConfig(warps_n=2, warps_k=4, warp_strips=2, warp_tiles=2, blocks_per_sm=2),
    TileConfig(warps_n=2, warps_k=2, warp_strips=3, warp_tiles=2, blocks_per_sm=3),
    TileConfig(warps_n=3, warps_k=2, warp_strips=3, warp_tiles=1, blocks_per_sm=2),
    TileConfig(warps_n=4, warps_k=2, warp_strips=1, warp_tiles=2, blocks_per_sm=2),
    TileConfig(warps_n=4, warps_k=2, warp_strips=2, warp_tiles=2, blocks_per_sm=1),
    TileConfig(warps_n=3, warps_k=4, warp_strips=2, warp_tiles=2, blocks_per_sm=1),
    TileConfig(warps_n=4, warps_k=2, warp_strips=1, warp_tiles=2, blocks_per_sm=1),
    TileConfig(warps_n=2, warps_k=2, warp_strips=1, warp_tiles=2, blocks_per_sm=1),
]
TILES = [
    TileConfig(warps_n=2, warps_k=2, warp_strips=2, warp_tiles=2, blocks_per_sm=2),
    TileConfig(warps_n=6, warps_k=2, warp_strips=2, warp_tiles=2, blocks_per_sm=1),
    TileConfig(warps_n=4, warps_k=2, warp_strips=2, warp_tiles=2, blocks_per_sm=1),
    TileConfig(warps_n=3, warps_k=4, warp_strips=2, warp_tiles=2, blocks_per_sm=1),
    TileConfig(warps_n=4, warps_k=2, warp_strips=1, warp_tiles=2, blocks_per_sm=2),
    TileConfig(warps_n=2, warps_k=2, warp_strips=1, warp_tiles=2, blocks_per_sm=1),
]
LARGE_TILES = [
    TileConfig(warps_n=4, warps_k=1, warp_strips=2, warp_tiles=2, blocks_per_sm=2),
    TileConfig(warps_n=8, warps_k=1, warp_strips=2, warp_tiles=2, blocks_per_sm=1),
    TileConfig(warps_n=4, warps_k=2, warp_strips=1, warp_tiles=2, blocks_per_sm=1),
]
LARGE_TILE_TIERS = (86, 89, 90, 120)
"""On other tiers `LARGE_TILE_M` and `LARGE_TILES` run out of registers, or on Turing of shared memory."""
HEAVY_BITS = 8
FULL_REGISTER_THREADS = 256
"""With more threads on an SM, each has fewer than the full 255 registers."""
MAX_INT8_TILE_M, MAX_INT8_TILE_M_FEW_REGISTERS = 80, 48
"""The limits for a warp that multiplies several strips by INT8 activations."""
MAX_WARP_TOKENS = 22
"""A warp has registers for the fused norm's sums of squares of this many tokens."""
MAX_SPLIT_K = 4
MIN_SPLIT_TILES = 24
"""Split-K leaves each block at least this many tiles along K."""
SPLIT_K_TILES = 80
"""The cost of the split-K reduction, in tiles that a block could have multiplied instead."""
RANK_COST = 0.03
"""Each config of a table is assumed to be this much slower than the one before it."""

# The cost model, in an SM's cycles, is fitted to a sweep on an H100 as tier 86.
DECODE_CYCLES, MMA_CYCLES = 4.4, 0.87  # a weight tile: for each bit of its codes, and for each token
READ_CYCLES, COPY_CYCLES = 0.42, 1.27  # a token's 64 activations: into a warp's registers, and into shared memory
STAGE_WAIT_CYCLES = 95
STORE_CYCLES, REDUCE_CYCLES = 4.9, 1.7  # a token's sums of a strip: from each warp along K, and from each split
SPLIT_K_CYCLES = 10_500


def is_register_heavy(shape: MatrixShape) -> bool:
    """Whether decoding takes many registers: for 8 bits a weight or more, or for ggml's scales and offsets."""
    blocks = any(segment.format.layout == GGUF_BLOCKS for segment in shape.segments)
    return blocks or main_segment(shape).format.bits >= HEAVY_BITS


def even_tile_m(tokens: int, limit: int) -> int:
    """Returns the smallest `tile_m` that covers `tokens` in as few blocks as a `tile_m` of `limit` does."""
    return round_up(ceil_div(tokens, ceil_div(tokens, limit)), MMA_TOKENS)


def balanced_configs(card: Card, shape: MatrixShape, bucket: int, max_split_k: int) -> list[TileConfig]:
    """Ranks the configs by the weight tiles that the busiest SM multiplies."""
    tokens, costs = even_tile_m(bucket, MEDIUM_TILE_M), {}
    for rank, base in enumerate(SMALL_TILES if tokens <= SMALL_TILE_M else TILES):
        for config in _split_k_variants(card, shape, base._replace(tile_m=tokens), bucket, max_split_k):
            strips = _sm_blocks(card, plan_mma(card, shape, config), bucket) * config.warps_n * config.warp_strips
            tiles = strips * shape.strip_tiles / config.split_k + (config.split_k > 1) * SPLIT_K_TILES
            costs[config] = tiles * (1 + RANK_COST * rank)
    return sorted(costs, key=costs.__getitem__)


def cost_model_configs(card: Card, shape: MatrixShape, bucket: int, max_split_k: int) -> Iterator[TileConfig]:
    """Yields configs for `mma_cycles` to rank. Large tiles decode less often; smaller may fill the card better."""
    for tokens in dict.fromkeys(even_tile_m(bucket, limit) for limit in (LARGE_TILE_M, MEDIUM_TILE_M)):
        for base in TILES + LARGE_TILES:
            yield from _split_k_variants(card, shape, base._replace(tile_m=tokens), bucket, max_split_k)


def mma_cycles(card: Card, plan: MmaPlan, tokens: int) -> float:
    """Estimates the busiest SM's cycles. Memory traffic is left out, so it does not hold for a small `tile_m`."""
    config, shape, pipeline = plan.config, plan.shape, plan.main_pipeline
    sm_blocks = _sm_blocks(card, plan, tokens)
    waves = ceil_div(sm_blocks, config.blocks_per_sm)
    strip_cycles = main_segment(shape).format.bits * DECODE_CYCLES + config.tile_m * MMA_CYCLES
    compute = pipeline.block_strips * strip_cycles
    moves = config.tile_m * (config.warps_n * READ_CYCLES + COPY_CYCLES)
    tile_cycles = sm_blocks * (compute + moves) + waves * STAGE_WAIT_CYCLES / pipeline.stage_tiles
    sums = waves * config.tile_m * pipeline.block_strips
    cycles = tile_cycles * shape.strip_tiles / config.split_k + sums * config.warps_k * STORE_CYCLES
    if config.split_k > 1:
        cycles += SPLIT_K_CYCLES + sums * config.split_k * REDUCE_CYCLES
    return cycles


def has_registers_for_int8(config: TileConfig) -> bool:
    limit = MAX_INT8_TILE_M_FEW_REGISTERS if _has_few_registers(config) else MAX_INT8_TILE_M
    return config.warp_strips == 1 or config.tile_m <= limit


def _has_registers(card: Card, shape: MatrixShape, config: TileConfig) -> bool:
    """With few registers or a large tile, a warp can hold only one strip of a register-heavy format.

    Volta's mma takes more registers. There a medium tile is as limited, and 2-bit codes are heavy and need them all.
    """
    few, large, volta = _has_few_registers(config), config.tile_m > MEDIUM_TILE_M, card.tier == VOLTA
    if (large and few) or config.tile_m > MAX_WARP_TOKENS * config.threads // WARP:
        return False
    if volta and few and main_segment(shape).format.bits <= MIN_CODE_BITS:
        return False
    light_on_volta = all(MIN_CODE_BITS < part.format.bits < HEAVY_BITS for part in shape.segments)
    heavy = is_register_heavy(shape) or (volta and not light_on_volta)
    limited = few or large or (volta and config.tile_m > SMALL_TILE_M)
    return not (heavy and limited and config.warp_strips > 1)


def _has_few_registers(config: TileConfig) -> bool:
    return config.threads * config.blocks_per_sm > FULL_REGISTER_THREADS


def _split_k_variants(card: Card, shape: MatrixShape, base: TileConfig, m: int, max_split_k: int) -> list[TileConfig]:
    """Splits K only until the card is full. Returns nothing if the threads would run out of registers."""
    if not _has_registers(card, shape, base):
        return []
    blocks = plan_mma(card, shape, base).blocks_n * ceil_div(m, base.tile_m)
    filling = ceil_div(base.blocks_per_sm * card.sm_count, blocks)
    limit = min(max_split_k, filling, shape.strip_tiles // MIN_SPLIT_TILES)
    return [base, *(base._replace(split_k=split_k) for split_k in range(2, limit + 1))]


def _sm_blocks(card: Card, plan: MmaPlan, tokens: int) -> int:
    """Counts the busiest SM's blocks, at least `blocks_per_sm`: with fewer it would only stall more."""
    blocks = plan.blocks_n * plan.config.split_k * ceil_div(tokens, plan.config.tile_m)
    return max(ceil_div(blocks, card.sm_count), plan.config.blocks_per_sm)

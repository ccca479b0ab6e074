"""Tile configs of `gemm/mma.cu` for at most 16 tokens. Each table has the fastest first, as swept on an H100."""

from ninfer_cli.gpu.device import Card
from ninfer_cli.ops.cuda.gemm.tiling import MIN_CODE_BITS, TileConfig, is_compute_bound, main_segment, plan_mma
from ninfer_cli.ops.cuda.runtime.workspace import ceil_div
from ninfer_cli.ops.cuda.weights.layout import MatrixShape

MAX_SMALL_M = 16
"""Up to here all configs of a matrix have the same `warps_k` and no split-K, so results are batch-invariant."""
LARGE_N_STRIPS_PER_SM = 5
"""From this N on, a block's warps can divide the rows, and so read the activations less often."""
MAX_WARP_TILES = 4
"""With 2-bit codes a stage can have twice the tiles, up to this, which halves the pipeline's overhead."""
FULL_WAVE = 0.8
"""A grid that fills this much of one wave has no tail, which matters more than a config's rank."""

# GEMV tables are for one token. A card that lacks cp.async as well as PDL takes a NO_PDL table in reverse order.
LARGE_N = [
    TileConfig(warps_n=2, warps_k=4, warp_strips=2, warp_tiles=1, blocks_per_sm=2),
    TileConfig(warps_n=2, warps_k=4, warp_strips=4, warp_tiles=1, blocks_per_sm=2),
    TileConfig(warps_n=2, warps_k=4, warp_strips=1, warp_tiles=4, blocks_per_sm=2),
    TileConfig(warps_n=2, warps_k=4, warp_strips=2, warp_tiles=2, blocks_per_sm=1),
    TileConfig(warps_n=1, warps_k=4, warp_strips=1, warp_tiles=1, blocks_per_sm=1),
]
LARGE_N_UP_TO_M8 = [
    TileConfig(warps_n=3, warps_k=4, warp_strips=3, warp_tiles=1, blocks_per_sm=2),
    TileConfig(warps_n=2, warps_k=4, warp_strips=3, warp_tiles=1, blocks_per_sm=3),
    TileConfig(warps_n=2, warps_k=4, warp_strips=2, warp_tiles=1, blocks_per_sm=3),
]
"""Configs that have too few registers a thread for 16 tokens."""
LARGE_N_GEMV = [TileConfig(warps_n=1, warps_k=4, warp_strips=2, warp_tiles=1, blocks_per_sm=4)]
LARGE_N_GEMV_NO_PDL = [
    TileConfig(warps_n=1, warps_k=4, warp_strips=1, warp_tiles=4, blocks_per_sm=3),
    TileConfig(warps_n=2, warps_k=4, warp_strips=1, warp_tiles=4, blocks_per_sm=2),
]
MIXED_FORMAT_GEMV_NO_PDL = [
    TileConfig(warps_n=1, warps_k=4, warp_strips=3, warp_tiles=2, blocks_per_sm=3),
    TileConfig(warps_n=1, warps_k=4, warp_strips=1, warp_tiles=2, blocks_per_sm=4),
    TileConfig(warps_n=2, warps_k=4, warp_strips=2, warp_tiles=2, blocks_per_sm=1),
]
SMALL_N = [
    TileConfig(warps_n=1, warps_k=8, warp_strips=3, warp_tiles=2, blocks_per_sm=1),
    TileConfig(warps_n=1, warps_k=8, warp_strips=2, warp_tiles=2, blocks_per_sm=2),
    TileConfig(warps_n=2, warps_k=8, warp_strips=1, warp_tiles=2, blocks_per_sm=2),
    TileConfig(warps_n=1, warps_k=8, warp_strips=2, warp_tiles=1, blocks_per_sm=2),
    TileConfig(warps_n=1, warps_k=8, warp_strips=2, warp_tiles=1, blocks_per_sm=1),
    TileConfig(warps_n=1, warps_k=8, warp_strips=1, warp_tiles=1, blocks_per_sm=1),
]
SMALL_N_GEMV = [
    TileConfig(warps_n=1, warps_k=8, warp_strips=1, warp_tiles=2, blocks_per_sm=3),
    TileConfig(warps_n=1, warps_k=8, warp_strips=1, warp_tiles=3, blocks_per_sm=3),
    TileConfig(warps_n=1, warps_k=8, warp_strips=1, warp_tiles=2, blocks_per_sm=2),
    TileConfig(warps_n=1, warps_k=8, warp_strips=1, warp_tiles=1, blocks_per_sm=4),
]
SMALL_N_GEMV_NO_PDL = [
    TileConfig(warps_n=1, warps_k=8, warp_strips=1, warp_tiles=3, blocks_per_sm=2),
    TileConfig(warps_n=1, warps_k=8, warp_strips=1, warp_tiles=2, blocks_per_sm=2),
]
COMPUTE_BOUND_LARGE_N = {
    1: TileConfig(warps_n=1, warps_k=4, warp_strips=1, warp_tiles=4, blocks_per_sm=6),
    8: TileConfig(warps_n=2, warps_k=4, warp_strips=1, warp_tiles=2, blocks_per_sm=3),
}
"""By tokens. Small blocks in several waves keep all SMs busy to the end; one wave is placed unevenly under PDL."""
COMPUTE_BOUND_LONG_K = TileConfig(warps_n=1, warps_k=8, warp_strips=1, warp_tiles=4, blocks_per_sm=2)
"""For a GEMV of one wave: an SM has no room to take more than its share of the blocks."""
LONG_K_TILES = 128


def small_m_configs(card: Card, shape: MatrixShape, tokens: int) -> list[TileConfig]:
    configs = (_large_n if shape.strips >= LARGE_N_STRIPS_PER_SM * card.sm_count else _small_n)(card, shape, tokens)
    if tokens == MAX_SMALL_M and not any(plan_mma(card, shape, config).wave for config in configs):
        return small_m_configs(card, shape, tokens // 2)  # two blocks of half the tokens sum as one would
    return configs


def _small_n(card: Card, shape: MatrixShape, tokens: int) -> list[TileConfig]:
    gemv = SMALL_N_GEMV if card.pdl else _without_pdl(card, SMALL_N_GEMV_NO_PDL) + SMALL_N_GEMV
    sm_strips, long_k = ceil_div(shape.strips, card.sm_count), shape.strip_tiles >= LONG_K_TILES
    if is_compute_bound(card, shape) and long_k and sm_strips == COMPUTE_BOUND_LONG_K.blocks_per_sm:
        gemv = [COMPUTE_BOUND_LONG_K, *gemv]
    if card.pdl and sm_strips == 1:  # A strip that is all loaded before the PDL wait leaves no load after it.
        gemv = sorted(gemv, key=lambda config: _holds_a_strip(card, shape, config), reverse=True)
    table = gemv + SMALL_N if tokens == 1 else SMALL_N
    return [config._replace(tile_m=tokens) for config in table if config.warps_n * config.warp_strips <= sm_strips]


def _holds_a_strip(card: Card, shape: MatrixShape, config: TileConfig) -> bool:
    pipeline = plan_mma(card, shape, config).main_pipeline
    return pipeline.depth * pipeline.stage_tiles >= shape.strip_tiles


def _large_n(card: Card, shape: MatrixShape, tokens: int) -> list[TileConfig]:
    def fills_one_wave(config: TileConfig) -> bool:
        plan = plan_mma(card, shape, config)
        return FULL_WAVE * plan.wave <= plan.blocks_n <= plan.wave

    table = LARGE_N if tokens == MAX_SMALL_M else LARGE_N + LARGE_N_UP_TO_M8
    if tokens == 1:
        no_pdl = LARGE_N_GEMV_NO_PDL if len(shape.segments) == 1 else MIXED_FORMAT_GEMV_NO_PDL
        table = (LARGE_N_GEMV if card.pdl else _without_pdl(card, no_pdl)) + table
    if main_segment(shape).format.bits <= MIN_CODE_BITS and card.has_bf16 and tokens < MAX_SMALL_M:
        doubled = [config._replace(warp_tiles=min(2 * config.warp_tiles, MAX_WARP_TILES)) for config in table]
        table = [config for both in zip(doubled, table, strict=True) for config in both]
    configs = [config._replace(tile_m=tokens) for config in table]
    if card.pdl:
        configs.sort(key=fills_one_wave, reverse=True)
    if is_compute_bound(card, shape) and tokens in COMPUTE_BOUND_LARGE_N:
        configs.insert(0, COMPUTE_BOUND_LARGE_N[tokens]._replace(tile_m=tokens))
    return configs


def _without_pdl(card: Card, table: list[TileConfig]) -> list[TileConfig]:
    return table if card.has_bf16 else table[::-1]

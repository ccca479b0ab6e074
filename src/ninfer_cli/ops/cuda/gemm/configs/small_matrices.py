"""Tile configs of `gemm/mma.cu` for more than 16 tokens and the small matrices of an MoE model.

The tables of `large_m` suit matrices that keep every SM busy for long. These would leave them idle or waiting.
"""

from ninfer_cli.gpu.device import Card
from ninfer_cli.ops.cuda.gemm.configs.large_m import SMALL_TILE_M, is_register_heavy
from ninfer_cli.ops.cuda.gemm.tiling import MmaPlan, TileConfig, plan_mma
from ninfer_cli.ops.cuda.runtime.workspace import ceil_div
from ninfer_cli.ops.cuda.weights.layout import MatrixShape

SHORT_K_TILES = 32
FEW_STRIPS = [
    TileConfig(warps_n=1, warps_k=8, warp_strips=1, warp_tiles=2, blocks_per_sm=1, tile_m=8),
    TileConfig(warps_n=1, warps_k=8, warp_strips=1, warp_tiles=1, blocks_per_sm=2, tile_m=16),
]
"""Blocks of one strip and few tokens, for as long as they make one wave. Their warps divide K, so it cannot be less."""
ROUTER_STRIPS = 33
ROUTER = TileConfig(warps_n=2, warps_k=4, warp_strips=1, warp_tiles=2, blocks_per_sm=1, tile_m=SMALL_TILE_M)
"""For more tokens, and up to the strips of a router for 512 experts. It saves dequantising them for cuBLAS."""
SHORT_K = TileConfig(warps_n=2, warps_k=2, warp_strips=1, warp_tiles=2, blocks_per_sm=3, tile_m=SMALL_TILE_M)
"""For many short strips of a register-heavy format. An SM's blocks overlap one another's starts and ends."""


def small_matrix_plan(card: Card, shape: MatrixShape, bucket: int) -> MmaPlan | None:
    """Returns the default for a bucket of at most 512 tokens, or None to leave that to the general tables."""

    def waves(config: TileConfig) -> float:
        plan = plan_mma(card, shape, config)
        return plan.blocks_n * ceil_div(bucket, config.tile_m) / (config.blocks_per_sm * card.sm_count)

    configs = []
    if shape.strip_tiles >= SHORT_K_TILES:
        configs += [config for config in FEW_STRIPS if waves(config) <= 1]
        configs += [ROUTER] if shape.strips <= ROUTER_STRIPS else []
    if shape.strip_tiles <= SHORT_K_TILES and bucket == SMALL_TILE_M and is_register_heavy(shape):
        configs += [SHORT_K] if waves(SHORT_K) * SHORT_K.blocks_per_sm >= 2 else []
    plans = (plan_mma(card, shape, config) for config in configs)
    return next((plan for plan in plans if plan.wave == plan.config.blocks_per_sm * card.sm_count), None)

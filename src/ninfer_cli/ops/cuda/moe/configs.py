"""The candidates of an MoE layer for each bucket: grouped GEMMs, or a GEMV for each (token, expert) pair."""

from dataclasses import dataclass

from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import VOLTA
from ninfer_cli.ops.cuda.gemm.configs.large_m import is_register_heavy
from ninfer_cli.ops.cuda.gemm.configs.select import GemmOperation
from ninfer_cli.ops.cuda.gemm.configs.small_m import MAX_SMALL_M
from ninfer_cli.ops.cuda.gemm.tiling import MmaPlan, TileConfig, plan_mma
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET
from ninfer_cli.ops.cuda.weights.layout import MatrixShape

GEMV = "direct"
MAX_GEMV_TOKENS = 64
"""With more tokens, the GEMVs never beat a grouped GEMM."""
LONG_PROMPT = 4096
"""The M that stands for the last bucket, which has no end."""
GROUP_SIZES = (8, 32, 64)
GROUP_HEADROOM = 1.5
"""A group should hold this many times an expert's mean share of the pairs."""
TILES = [
    TileConfig(warps_n=4, warps_k=1, warp_strips=2, warp_tiles=2, blocks_per_sm=2),
    TileConfig(warps_n=2, warps_k=2, warp_strips=2, warp_tiles=2, blocks_per_sm=2),
    TileConfig(warps_n=4, warps_k=2, warp_strips=1, warp_tiles=2, blocks_per_sm=2),
    TileConfig(warps_n=4, warps_k=1, warp_strips=1, warp_tiles=2, blocks_per_sm=3),
    TileConfig(warps_n=2, warps_k=2, warp_strips=1, warp_tiles=2, blocks_per_sm=1),
]


@dataclass(frozen=True)
class GroupedPlan:
    up: MmaPlan
    down: MmaPlan

    @property
    def group_size(self) -> int:
        return self.up.config.tile_m


@dataclass(frozen=True)
class MoeOperation:
    """An `Operation` that is dispatched on M, with one expert's shapes. The candidate None stands for GEMVs."""

    up: MatrixShape
    down: MatrixShape
    experts: int
    top_k: int
    buckets = (MAX_SMALL_M, 32, MAX_GEMV_TOKENS, 256, 512, LAST_BUCKET)

    @property
    def key(self) -> str:
        shapes = (GemmOperation(shape).key.partition("/")[2] for shape in (self.up, self.down))
        return f"experts/{self.top_k}of{self.experts}/{'/'.join(shapes)}"

    def candidates(self, card: Card, bucket: int) -> dict[str, GroupedPlan | None]:
        if bucket <= MAX_SMALL_M:
            return {GEMV: None}
        share = GROUP_HEADROOM * min(bucket, LONG_PROMPT) * self.top_k / self.experts
        pairs = next((size for size in GROUP_SIZES if size >= share), GROUP_SIZES[-1])
        one_strip = card.tier == VOLTA or is_register_heavy(self.up) or is_register_heavy(self.down)
        found: dict[str, GroupedPlan | None] = {}
        for config in (base._replace(tile_m=pairs) for base in TILES if base.warp_strips == 1 or not one_strip):
            grouped = GroupedPlan(plan_mma(card, self.up, config), plan_mma(card, self.down, config))
            if grouped.up.wave == grouped.down.wave == config.blocks_per_sm * card.sm_count:
                found[config.name] = grouped
        return {**found, GEMV: None} if bucket <= MAX_GEMV_TOKENS else found

"""The candidates of an MoE layer for each bucket: grouped GEMMs, or a GEMV for each (token, expert) pair."""

from dataclasses import dataclass

from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import HOPPER, TURING, VOLTA
from ninfer_cli.ops.cuda.gemm.configs.large_m import is_register_heavy
from ninfer_cli.ops.cuda.gemm.configs.select import GemmOperation
from ninfer_cli.ops.cuda.gemm.configs.small_m import MAX_SMALL_M
from ninfer_cli.ops.cuda.gemm.tiling import TileConfig
from ninfer_cli.ops.cuda.moe.grouped import GroupedGemm, Projection, WgmmaTile, mma_gemm, wgmma_gemm
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET
from ninfer_cli.ops.cuda.weights.layout import MatrixShape
from ninfer_cli.ops.protocol import Activation

GEMV = "direct"
MAX_GEMV_TOKENS = 64
"""With more tokens, the GEMVs never beat a grouped GEMM."""
LONG_PROMPT = 4096
"""The M that stands for the last bucket, which has no end."""
GROUP_SIZES = (8, 16, 32, 64)
GROUP_HEADROOM = 1.5
"""A group should hold this many times an expert's mean share of the pairs."""
TILES = [
    TileConfig(warps_n=4, warps_k=1, warp_strips=2, warp_tiles=2, blocks_per_sm=2),
    TileConfig(warps_n=2, warps_k=2, warp_strips=2, warp_tiles=2, blocks_per_sm=2),
    TileConfig(warps_n=4, warps_k=2, warp_strips=1, warp_tiles=2, blocks_per_sm=2),
    TileConfig(warps_n=4, warps_k=1, warp_strips=1, warp_tiles=2, blocks_per_sm=3),
    TileConfig(warps_n=2, warps_k=2, warp_strips=1, warp_tiles=2, blocks_per_sm=1),
]
HOPPER_SMALL_TILE = TileConfig(warps_n=4, warps_k=1, warp_strips=1, warp_tiles=4, blocks_per_sm=4)
"""For the smallest groups on Hopper, where it beats `TILES` and wgmma."""
TURING_LARGE_TILE = TileConfig(warps_n=8, warps_k=1, warp_strips=1, warp_tiles=2, blocks_per_sm=1)
"""For the largest groups on Turing. Every block converts its activations to fp16, so it should take many rows."""
WGMMA_TILES = {
    32: [WgmmaTile(32, stage_tiles=4), WgmmaTile(32, stage_tiles=2)],
    64: [WgmmaTile(64, stage_tiles=2), WgmmaTile(64, stage_tiles=1)],
    128: [WgmmaTile(128, stage_tiles=2), WgmmaTile(128, stage_tiles=1)],
}
SPILLING_TIERS, MAX_BIASED_THREADS = (80,), 384
"""On these tiers, the largest groups with biases run out of registers if an SM has more threads."""
MAX_SHARED_BUCKET = 512
"""Beyond this, `gemm/grouped.cu` leaves the shared expert to the dense GEMMs, which are faster there."""


@dataclass(frozen=True)
class GroupedPlan:
    gemms: tuple[GroupedGemm, ...]
    """The up projection and the down."""
    group_size: int
    with_shared: bool
    """Whether the shared expert's tokens make groups too."""
    permuted: bool = False
    """Whether the GEMMs take their inputs in wgmma's column order."""


@dataclass(frozen=True)
class MoeOperation:
    """An `Operation` that is dispatched on M, with one expert's shapes. The candidate None stands for GEMVs."""

    up: MatrixShape
    down: MatrixShape
    experts: int
    top_k: int
    shared: tuple[MatrixShape, ...] = ()
    """The up and the down of any shared expert."""
    activation: Activation = Activation.SILU
    biased: bool = False
    buckets = (MAX_SMALL_M, 32, MAX_GEMV_TOKENS, 256, 512, 1024, LAST_BUCKET)

    @property
    def key(self) -> str:
        shapes = (GemmOperation(shape).key.partition("/")[2] for shape in (self.up, self.down))
        return f"experts/{self.top_k}of{self.experts}/{'/'.join(shapes)}"

    def candidates(self, card: Card, bucket: int) -> dict[str, GroupedPlan | None]:
        if bucket <= MAX_SMALL_M:
            return {GEMV: None}
        share = GROUP_HEADROOM * min(bucket, LONG_PROMPT) * self.top_k / self.experts
        wgmma = self._wgmma_plans(card, share) if share > GROUP_SIZES[0] else {}
        gemv = {GEMV: None} if bucket <= MAX_GEMV_TOKENS else {}
        return {**wgmma, **self._mma_plans(card, bucket, share), **gemv}

    @property
    def _shared_is_alike(self) -> bool:
        """Whether there is a shared expert that differs from the others only in its formats."""
        return bool(self.shared) and all(
            len(own.segments) == len(shared.segments) == 1
            and (own.rows, own.columns, own.paired) == (shared.rows, shared.columns, shared.paired)
            for own, shared in zip((self.up, self.down), self.shared, strict=True)
        )

    def _projections(self, with_shared: bool) -> list[Projection]:
        up, down = self.shared if with_shared else (None, None)
        common = (self.activation, self.biased)
        return [Projection(self.up, up, True, *common), Projection(self.down, down, False, *common)]

    def _mma_plans(self, card: Card, bucket: int, share: float) -> dict[str, GroupedPlan]:
        pairs = next((size for size in GROUP_SIZES if size >= share), GROUP_SIZES[-1])
        with_shared = self._shared_is_alike and self.up.paired and bucket <= MAX_SHARED_BUCKET
        one_strip = card.tier == VOLTA or is_register_heavy(self.up) or is_register_heavy(self.down)
        own = {(HOPPER, GROUP_SIZES[0]): [HOPPER_SMALL_TILE], (TURING, GROUP_SIZES[-1]): [TURING_LARGE_TILE]}
        tiles = own.get((card.tier, pairs), []) + TILES
        if self.biased and pairs == GROUP_SIZES[-1] and card.tier in SPILLING_TIERS:
            tiles = [tile for tile in tiles if tile.threads * tile.blocks_per_sm <= MAX_BIASED_THREADS]
        found = {}
        for config in (base._replace(tile_m=pairs) for base in tiles if base.warp_strips == 1 or not one_strip):
            up, down = (mma_gemm(card, each, config) for each in self._projections(with_shared))
            if up and down:
                found[config.name] = GroupedPlan((up, down), pairs, with_shared)
        return found

    def _wgmma_plans(self, card: Card, share: float) -> dict[str, GroupedPlan]:
        if not self.up.paired or (self.shared and not self._shared_is_alike):
            return {}
        found = {}
        for tile in WGMMA_TILES[next((size for size in WGMMA_TILES if size >= share), max(WGMMA_TILES))]:
            up, down = (wgmma_gemm(card, each, tile) for each in self._projections(bool(self.shared)))
            if up and down:
                found[tile.name] = GroupedPlan((up, down), tile.tile_m, bool(self.shared), permuted=True)
        return found

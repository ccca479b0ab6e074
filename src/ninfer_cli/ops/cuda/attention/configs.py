"""The candidate kernel configs of attention. In each list, the first that fits the card is the default."""

from dataclasses import dataclass

from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import HOPPER, VOLTA
from ninfer_cli.ops.batch import MAX_DRAFTS, PAGE_TOKENS
from ninfer_cli.ops.cuda.attention.codecs import CODECS, OPERANDS, Codec
from ninfer_cli.ops.cuda.gemm.configs.wgmma import SMEM_OVERHEAD_BYTES, WARPGROUP_WARPS
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, VECTOR, WARP, ceil_div

MMA_M = 16
SWIZZLE_COLUMNS = 64
MAX_DECODE_TOKENS = 1 + MAX_DRAFTS
"""A pass uses the decode configs if no span has more tokens than this."""


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_size: int
    kv_dtype: str = "bf16"
    causal: bool = True
    window: int = 0

    @property
    def codec(self) -> Codec:
        return CODECS[self.kv_dtype]

    @property
    def ring_pages(self) -> int:
        """Pages in a sliding window's ring buffer. A window starts mid-page, and rejected drafts reach past its end."""
        return self.window and ceil_div(self.window, PAGE_TOKENS) + 2

    @property
    def page_bytes(self) -> int:
        return self.kv_heads * self.codec.page_bytes(self.head_size)

    @property
    def cache_parameters(self) -> dict[str, bool | int | str]:
        return {"KV": self.codec.parameter, "RING_PAGES": self.ring_pages}

    @property
    def supports_wgmma(self) -> bool:
        return self.causal and not self.window and not self.codec.quantised and self.head_size % SWIZZLE_COLUMNS == 0

    @property
    def parameters(self) -> dict[str, int]:
        return {"HEADS": self.heads, "KV_HEADS": self.kv_heads, "HEAD_SIZE": self.head_size}


@dataclass(frozen=True)
class AttentionTileConfig:
    """Each of `warps_m` warps takes 16 query rows, and `warps_n` warps divide a tile of `block_n` keys."""

    warps_m: int
    warps_n: int
    block_n: int
    stages: int
    blocks_per_sm: int = 1
    """Split-KV adds splits until the grid has this many blocks for each SM."""
    wgmma: bool = False

    @property
    def threads(self) -> int:
        return (self.warps_m * self.warps_n + self.wgmma * WARPGROUP_WARPS) * WARP

    @property
    def name(self) -> str:
        if self.wgmma:
            return "wgmma"
        return f"w{self.warps_m}x{self.warps_n}-k{self.block_n}-d{self.stages}-b{self.blocks_per_sm}"

    def shared_bytes(self, geometry: AttentionShape) -> int:
        head_size, block_m = geometry.head_size, self.warps_m * MMA_M
        if self.wgmma:
            return (block_m + self.stages * self.block_n) * head_size * BF16_BYTES + SMEM_OVERHEAD_BYTES
        stage = geometry.codec.tile_bytes(head_size, self.block_n)
        being_read = OPERANDS.tile_bytes(head_size, self.block_n) if self.warps_n == 1 else stage
        pipeline = (self.stages - 1) * stage + being_read
        warp_partials = max((self.warps_n - 1) * self.warps_m, 1) * (head_size + VECTOR) * MMA_M * FP32_BYTES
        return OPERANDS.tile_bytes(head_size, block_m) + max(pipeline, warp_partials)


DECODE_CONFIGS = (
    AttentionTileConfig(warps_m=1, warps_n=4, block_n=64, stages=5),
    AttentionTileConfig(warps_m=1, warps_n=2, block_n=32, stages=5),
    AttentionTileConfig(warps_m=1, warps_n=2, block_n=32, stages=3),
    AttentionTileConfig(warps_m=1, warps_n=4, block_n=64, stages=3),
    AttentionTileConfig(warps_m=1, warps_n=4, block_n=64, stages=3, blocks_per_sm=2),
    AttentionTileConfig(warps_m=1, warps_n=2, block_n=32, stages=3, blocks_per_sm=3),
)
QUANTISED_DECODE_CONFIGS = (
    AttentionTileConfig(warps_m=1, warps_n=4, block_n=64, stages=5),
    AttentionTileConfig(warps_m=1, warps_n=4, block_n=64, stages=3),
    AttentionTileConfig(warps_m=1, warps_n=4, block_n=64, stages=7),
    AttentionTileConfig(warps_m=1, warps_n=4, block_n=64, stages=5, blocks_per_sm=2),
    AttentionTileConfig(warps_m=1, warps_n=4, block_n=64, stages=3, blocks_per_sm=2),
    AttentionTileConfig(warps_m=1, warps_n=2, block_n=32, stages=5, blocks_per_sm=3),
)
"""Quantised tiles are smaller, so it takes more stages to keep as many bytes in flight."""
PREFILL_CONFIGS = (
    AttentionTileConfig(warps_m=4, warps_n=1, block_n=64, stages=2),
    AttentionTileConfig(warps_m=8, warps_n=1, block_n=64, stages=3),
    AttentionTileConfig(warps_m=4, warps_n=1, block_n=32, stages=3),
    AttentionTileConfig(warps_m=3, warps_n=1, block_n=32, stages=2),
)
VOLTA_QUANTISED_CONFIG = AttentionTileConfig(warps_m=2, warps_n=2, block_n=32, stages=3)
"""Volta's MMA leaves too few registers to dequantise a tile for the whole block."""
HOPPER_CONFIG = AttentionTileConfig(warps_m=8, warps_n=1, block_n=64, stages=5, wgmma=True)


@dataclass(frozen=True)
class AttentionOperation:
    """An `Operation` whose buckets count spans."""

    geometry: AttentionShape
    decode: bool

    @property
    def key(self) -> str:
        shape, phase = self.geometry, "decode" if self.decode else "prefill"
        return f"attention/{phase}/{shape.kv_dtype}/{shape.heads}x{shape.kv_heads}x{shape.head_size}"

    @property
    def buckets(self) -> tuple[int, ...]:
        return (1, 8, LAST_BUCKET) if self.decode else (LAST_BUCKET,)

    def candidates(self, card: Card, bucket: int) -> dict[str, AttentionTileConfig]:
        geometry, configs = self.geometry, list(PREFILL_CONFIGS)
        if self.decode:
            configs = list(QUANTISED_DECODE_CONFIGS if geometry.codec.quantised else DECODE_CONFIGS)
        elif card.capability == card.tier == HOPPER and geometry.supports_wgmma:
            configs.insert(0, HOPPER_CONFIG)
        elif card.tier == VOLTA and geometry.codec.quantised:
            configs.insert(0, VOLTA_QUANTISED_CONFIG)
        return {config.name: config for config in configs if config.shared_bytes(geometry) <= card.block_shared_bytes}

"""The candidate schedules of attention, and which is the default."""

from dataclasses import dataclass

from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import HOPPER, VOLTA
from ninfer_cli.ops.batch import MAX_DRAFTS, PAGE_TOKENS
from ninfer_cli.ops.cuda.attention.codecs import CODECS, OPERANDS, Codec
from ninfer_cli.ops.cuda.gemm.configs.wgmma import SMEM_OVERHEAD_BYTES, WARPGROUP_WARPS
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, VECTOR, WARP, ceil_div

MMA_M = 16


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
        """A window starts anywhere in a page, and rejected drafts reach past its end."""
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
class AttentionConfig:
    warps_m: int
    warps_n: int
    block_n: int
    stages: int
    blocks_per_sm: int = 1
    """The context is split until the grid is this large."""
    wgmma: bool = False
    """Whether it is `attention/flash_wgmma.cu`."""

    @property
    def threads(self) -> int:
        return (self.warps_m * self.warps_n + self.wgmma * WARPGROUP_WARPS) * WARP

    @property
    def name(self) -> str:
        if self.wgmma:
            return "wgmma"
        return f"w{self.warps_m}x{self.warps_n}-k{self.block_n}-d{self.stages}-b{self.blocks_per_sm}"


DECODE_CONFIGS = (
    AttentionConfig(1, 4, 64, 5),
    AttentionConfig(1, 2, 32, 5),
    AttentionConfig(1, 2, 32, 3),
    AttentionConfig(1, 4, 64, 3),
    AttentionConfig(1, 4, 64, 3, 2),
    AttentionConfig(1, 2, 32, 3, 3),
)
QUANTISED_DECODE_CONFIGS = (
    AttentionConfig(1, 4, 64, 5),
    AttentionConfig(1, 4, 64, 3),
    AttentionConfig(1, 4, 64, 7),
    AttentionConfig(1, 4, 64, 5, 2),
    AttentionConfig(1, 4, 64, 3, 2),
    AttentionConfig(1, 2, 32, 5, 3),
)
"""Tiles of codes are smaller, so a deeper ring keeps as many bytes on their way."""
PREFILL_CONFIGS = (
    AttentionConfig(4, 1, 64, 2),
    AttentionConfig(8, 1, 64, 3),
    AttentionConfig(4, 1, 32, 3),
    AttentionConfig(3, 1, 32, 2),
)
"""In each list, the first that fits the card is the default."""
VOLTA_QUANTISED_CONFIG = AttentionConfig(2, 2, 32, 3)
"""Volta's products leave too few registers to decode a tile for the whole block."""
HOPPER_CONFIG = AttentionConfig(8, 1, 64, 5, wgmma=True)
SWIZZLE_COLUMNS = 64
MAX_DECODE_TOKENS = 1 + MAX_DRAFTS
"""The most of a span that counts as decode."""


@dataclass(frozen=True)
class AttentionOperation:
    """An `Operation` whose width is the number of spans."""

    geometry: AttentionShape
    decode: bool

    @property
    def key(self) -> str:
        shape, phase = self.geometry, "decode" if self.decode else "prefill"
        return f"attention/{phase}/{shape.kv_dtype}/{shape.heads}x{shape.kv_heads}x{shape.head_size}"

    @property
    def buckets(self) -> tuple[int, ...]:
        return (1, 8, LAST_BUCKET) if self.decode else (LAST_BUCKET,)

    def candidates(self, card: Card, bucket: int) -> dict[str, AttentionConfig]:
        geometry, configs = self.geometry, list(PREFILL_CONFIGS)
        if self.decode:
            configs = list(QUANTISED_DECODE_CONFIGS if geometry.codec.quantised else DECODE_CONFIGS)
        elif card.capability == card.tier == HOPPER and geometry.supports_wgmma:
            configs.insert(0, HOPPER_CONFIG)
        elif card.tier == VOLTA and geometry.codec.quantised:
            configs.insert(0, VOLTA_QUANTISED_CONFIG)
        return {
            config.name: config
            for config in configs
            if shared_bytes_of(self.geometry, config) <= card.block_shared_bytes
        }


def shared_bytes_of(geometry: AttentionShape, config: AttentionConfig) -> int:
    head_size = geometry.head_size
    if config.wgmma:
        return (
            config.warps_m * MMA_M + config.stages * config.block_n
        ) * head_size * BF16_BYTES + SMEM_OVERHEAD_BYTES
    slot = geometry.codec.tile_bytes(head_size, config.block_n)
    being_read = OPERANDS.tile_bytes(head_size, config.block_n) if config.warps_n == 1 else slot
    ring = (config.stages - 1) * slot + being_read
    handovers = max((config.warps_n - 1) * config.warps_m, 1) * (head_size + VECTOR) * MMA_M * FP32_BYTES
    return OPERANDS.tile_bytes(head_size, config.warps_m * MMA_M) + max(ring, handovers)

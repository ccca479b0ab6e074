"""The candidate kernel configs of attention. In each list, the first that fits the card is the default."""

from dataclasses import dataclass, replace
from functools import cache

from ninfer_cli.artifact.quant.formats import round_up
from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import HOPPER, TURING, VOLTA
from ninfer_cli.ops.batch import MAX_DRAFTS, PAGE_TOKENS
from ninfer_cli.ops.cuda.attention.codecs import CODECS, OPERANDS, Codec
from ninfer_cli.ops.cuda.gemm.configs.wgmma import SMEM_OVERHEAD_BYTES, WARPGROUP_WARPS
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, VECTOR, WARP, ceil_div

MMA_M, MMA_N = 16, 8
SWIZZLE_COLUMNS = 64
MAX_DECODE_TOKENS = 1 + MAX_DRAFTS
"""A pass uses the decode configs if no span has more tokens than this."""
FEW_TOKENS, MANY_TOKENS = 4, 8
"""Decode kernels are compiled for spans of one token, and of so many. Longer spans take more blocks."""
MAX_DECODE_ROWS = 64
MAX_ROW_REGISTERS, MAX_VOLTA_ROW_REGISTERS = 144, 80
"""The registers that a decode thread can spare for its rows. Volta's MMA takes many for itself."""
PATCH = 32
"""The columns that a decode warp takes at a time, as in `kernels/kv/patch.cuh`."""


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
    def dequantised(self) -> "AttentionShape":
        return replace(self, kv_dtype="bf16")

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
        return self.causal and self.head_size % SWIZZLE_COLUMNS == 0

    @property
    def parameters(self) -> dict[str, int]:
        return {"HEADS": self.heads, "KV_HEADS": self.kv_heads, "HEAD_SIZE": self.head_size}


@dataclass(frozen=True)
class PrefillConfig:
    """Each of `warps` warps takes 16 query rows, and all of a tile of `block_n` keys."""

    warps: int
    block_n: int
    stages: int
    wgmma: bool = False
    blocks_per_sm = 1

    @property
    def path(self) -> str:
        return "attention/flash_wgmma" if self.wgmma else "attention/flash"

    @property
    def block_m(self) -> int:
        return self.warps * MMA_M

    @property
    def threads(self) -> int:
        return (self.warps + self.wgmma * WARPGROUP_WARPS) * WARP

    @property
    def name(self) -> str:
        return "wgmma" if self.wgmma else f"w{self.warps}x1-k{self.block_n}-d{self.stages}-b1"

    def shared_bytes(self, geometry: AttentionShape) -> int:
        rows = self.block_m + self.stages * self.block_n
        if self.wgmma:
            return rows * geometry.head_size * BF16_BYTES + SMEM_OVERHEAD_BYTES
        return OPERANDS.tile_bytes(geometry.head_size, rows)


@dataclass(frozen=True)
class DecodeConfig:
    """Each of `warps` warps takes 16 keys of a tile. Neither `stages` nor `block_m` changes a row's sums."""

    warps: int
    stages: int
    blocks_per_sm: int = 1
    """Split-KV adds splits until the grid has this many blocks for each SM."""
    block_m: int = MMA_N
    path = "attention/flash_decode"

    @property
    def block_n(self) -> int:
        return self.warps * MMA_M

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def name(self) -> str:
        return f"w1x{self.warps}-k{self.block_n}-d{self.stages}-b{self.blocks_per_sm}"

    def shared_bytes(self, geometry: AttentionShape) -> int:
        head_size, rows = geometry.head_size, self.block_m
        pipeline = self.stages * geometry.codec.tile_bytes(head_size, self.block_n)
        loop = OPERANDS.tile_bytes(head_size, rows) + pipeline + rows * self.block_n * BF16_BYTES
        key_warps = self.warps // self._column_warps(head_size)
        results = rows * (key_warps * (head_size + VECTOR) + self.warps) * FP32_BYTES
        return max(loop, results) + (rows * self.warps + VECTOR) * FP32_BYTES

    def row_registers(self, geometry: AttentionShape) -> int:
        """A row takes one for each of the warp's patches of outputs, and one for its softmax."""
        return (ceil_div(geometry.head_size, PATCH * self._column_warps(geometry.head_size)) + 1) * self.block_m

    def _column_warps(self, head_size: int) -> int:
        return min(self.warps, next(warps for warps in (2, 4, 8) if warps * PATCH >= head_size))


AttentionConfig = PrefillConfig | DecodeConfig


@cache
def widened(config: DecodeConfig, geometry: AttentionShape, longest: int, card: Card) -> DecodeConfig:
    """Fit the rows of a span of `longest` tokens into as few blocks as can be, giving up stages if need be."""
    tokens = next((size for size in (1, FEW_TOKENS) if longest <= size), MANY_TOKENS)
    if longest > MAX_DECODE_TOKENS:
        tokens = MAX_DECODE_TOKENS
    rows = tokens * geometry.heads // geometry.kv_heads
    registers = MAX_VOLTA_ROW_REGISTERS if card.tier == VOLTA else MAX_ROW_REGISTERS
    for blocks in range(ceil_div(rows, MAX_DECODE_ROWS), ceil_div(rows, MMA_N)):
        for stages in range(config.stages, 1, -1):
            wide = replace(config, stages=stages, block_m=round_up(ceil_div(rows, blocks), MMA_N))
            if wide.shared_bytes(geometry) <= card.block_shared_bytes and wide.row_registers(geometry) <= registers:
                return wide
    return config


DECODE_CONFIGS = (
    DecodeConfig(warps=4, stages=5),
    DecodeConfig(warps=2, stages=5),
    DecodeConfig(warps=2, stages=3),
    DecodeConfig(warps=4, stages=3),
    DecodeConfig(warps=4, stages=3, blocks_per_sm=2),
    DecodeConfig(warps=2, stages=3, blocks_per_sm=3),
)
QUANTISED_DECODE_CONFIGS = (
    DecodeConfig(warps=8, stages=6),
    DecodeConfig(warps=8, stages=4),
    DecodeConfig(warps=4, stages=5),
    DecodeConfig(warps=4, stages=3),
    DecodeConfig(warps=4, stages=3, blocks_per_sm=2),
)
"""Decoding codes takes more warps to hide its latency. A block should have over half of its SM's shared memory, as PDL
otherwise puts two on some SMs and none on others."""
PREFILL_CONFIGS = (
    PrefillConfig(warps=4, block_n=64, stages=2),
    PrefillConfig(warps=8, block_n=64, stages=3),
    PrefillConfig(warps=4, block_n=32, stages=3),
    PrefillConfig(warps=3, block_n=32, stages=2),
)
VOLTA_CONFIGS = (PREFILL_CONFIGS[0], PrefillConfig(warps=4, block_n=32, stages=2))
TURING_CONFIGS = (*PREFILL_CONFIGS[:-1], PrefillConfig(warps=4, block_n=16, stages=2), PREFILL_CONFIGS[-1])
"""With heads of 256, only the shortest tiles leave room for a warp on each of an SM's four schedulers."""
HOPPER_CONFIG = PrefillConfig(warps=8, block_n=64, stages=5, wgmma=True)


@dataclass(frozen=True)
class AttentionOperation:
    """An `Operation` whose buckets count spans. That of prefill is for an unquantised cache, or a slice of operands."""

    geometry: AttentionShape
    decode: bool

    @property
    def key(self) -> str:
        shape, phase = self.geometry, "decode" if self.decode else "prefill"
        window = f"/window{shape.window}" if shape.window else ""
        return f"attention/{phase}/{shape.kv_dtype}/{shape.heads}x{shape.kv_heads}x{shape.head_size}{window}"

    @property
    def buckets(self) -> tuple[int, ...]:
        return (1, 8, LAST_BUCKET) if self.decode else (LAST_BUCKET,)

    def candidates(self, card: Card, bucket: int) -> dict[str, AttentionConfig]:
        geometry = self.geometry
        configs: tuple[AttentionConfig, ...] = PREFILL_CONFIGS
        if self.decode:
            configs = QUANTISED_DECODE_CONFIGS if geometry.codec.quantised else DECODE_CONFIGS
        elif card.capability == card.tier == HOPPER and geometry.supports_wgmma:
            configs = (HOPPER_CONFIG, *configs)
        elif card.tier == VOLTA:
            configs = VOLTA_CONFIGS
        elif card.tier == TURING:
            configs = TURING_CONFIGS
        return {config.name: config for config in configs if config.shared_bytes(geometry) <= card.block_shared_bytes}

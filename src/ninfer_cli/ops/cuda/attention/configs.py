"""The candidate schedules of attention, and which is the default."""

from dataclasses import dataclass

from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import HOPPER, VOLTA
from ninfer_cli.ops.batch import MAX_DRAFTS, PAGE_TOKENS
from ninfer_cli.ops.cuda.attention.codecs import CODECS, OPERANDS, Codec
from ninfer_cli.ops.cuda.gemm.configs.wgmma import SMEM_OVERHEAD_BYTES, WARPGROUP_WARPS
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, VECTOR, WARP, ceil_div

MMA_ROWS = 16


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
    def suits_warpgroups(self) -> bool:
        return self.causal and not self.window and not self.codec.coded and self.head_size % SLAB_COLUMNS == 0

    @property
    def parameters(self) -> dict[str, int]:
        return {"HEADS": self.heads, "KV_HEADS": self.kv_heads, "HEAD_SIZE": self.head_size}


@dataclass(frozen=True)
class AttentionSchedule:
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


DECODE_SCHEDULES = (
    AttentionSchedule(1, 4, 64, 5),
    AttentionSchedule(1, 2, 32, 5),
    AttentionSchedule(1, 2, 32, 3),
    AttentionSchedule(1, 4, 64, 3),
    AttentionSchedule(1, 4, 64, 3, 2),
    AttentionSchedule(1, 2, 32, 3, 3),
)
CODED_DECODE_SCHEDULES = (
    AttentionSchedule(1, 4, 64, 5),
    AttentionSchedule(1, 4, 64, 3),
    AttentionSchedule(1, 4, 64, 7),
    AttentionSchedule(1, 4, 64, 5, 2),
    AttentionSchedule(1, 4, 64, 3, 2),
    AttentionSchedule(1, 2, 32, 5, 3),
)
"""Tiles of codes are smaller, so a deeper ring keeps as many bytes on their way."""
PREFILL_SCHEDULES = (
    AttentionSchedule(4, 1, 64, 2),
    AttentionSchedule(8, 1, 64, 3),
    AttentionSchedule(4, 1, 32, 3),
    AttentionSchedule(3, 1, 32, 2),
)
"""In each list, the first that fits the card is the default."""
VOLTA_CODED_SCHEDULE = AttentionSchedule(2, 2, 32, 3)
"""Volta's products leave too few registers to decode a tile for the whole block."""
HOPPER_SCHEDULE = AttentionSchedule(8, 1, 64, 5, wgmma=True)
SLAB_COLUMNS = 64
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

    def candidates(self, card: Card, bucket: int) -> dict[str, AttentionSchedule]:
        geometry, schedules = self.geometry, list(PREFILL_SCHEDULES)
        if self.decode:
            schedules = list(CODED_DECODE_SCHEDULES if geometry.codec.coded else DECODE_SCHEDULES)
        elif card.capability == card.tier == HOPPER and geometry.suits_warpgroups:
            schedules.insert(0, HOPPER_SCHEDULE)
        elif card.tier == VOLTA and geometry.codec.coded:
            schedules.insert(0, VOLTA_CODED_SCHEDULE)
        return {
            schedule.name: schedule
            for schedule in schedules
            if shared_bytes_of(self.geometry, schedule) <= card.block_shared_bytes
        }


def shared_bytes_of(geometry: AttentionShape, schedule: AttentionSchedule) -> int:
    head_size = geometry.head_size
    if schedule.wgmma:
        return (
            schedule.warps_m * MMA_ROWS + schedule.stages * schedule.block_n
        ) * head_size * BF16_BYTES + SMEM_OVERHEAD_BYTES
    slot = geometry.codec.tile_bytes(head_size, schedule.block_n)
    being_read = OPERANDS.tile_bytes(head_size, schedule.block_n) if schedule.warps_n == 1 else slot
    ring = (schedule.stages - 1) * slot + being_read
    handovers = max((schedule.warps_n - 1) * schedule.warps_m, 1) * (head_size + VECTOR) * MMA_ROWS * FP32_BYTES
    return OPERANDS.tile_bytes(head_size, schedule.warps_m * MMA_ROWS) + max(ring, handovers)

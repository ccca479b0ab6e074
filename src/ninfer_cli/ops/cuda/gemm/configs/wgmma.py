"""The schedules of `gemm/wgmma.cu`, and a model of their costs that is fitted to a sweep on an H100."""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import HOPPER, TIERS
from ninfer_cli.ops.cuda.gemm.tiling import BLOCK_OVERHEAD_BYTES, Ring, main_index, main_segment
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, WARP, ceil_div
from ninfer_cli.ops.cuda.weights.layout import TILE_COLUMNS, TILE_ROWS, MatrixShape, Segment, tile_bytes

WARPGROUP_WARPS = 4
SLAB_ROW_BYTES = TILE_COLUMNS * BF16_BYTES
SMEM_OVERHEAD_BYTES = 1024 + 128
"""For aligning the slabs, and for the barriers."""
MIN_DEPTH, MAX_DEPTH = 3, 8
MIN_WEIGHTS = 1 << 17
"""For each multiprocessor. A smaller matrix does not repay the kernels before and after its product."""


class Form(NamedTuple):
    tokens: int
    warpgroups: int
    stage_tiles: int
    resident: int


FORMS = [
    Form(32, 2, 2, 2),
    Form(32, 2, 4, 1),
    Form(32, 4, 4, 1),
    Form(32, 5, 2, 1),
    Form(48, 2, 4, 1),
    Form(48, 4, 4, 1),
    Form(48, 5, 2, 1),
    Form(64, 2, 4, 1),
    Form(64, 3, 4, 1),
    Form(64, 5, 2, 1),
    Form(96, 2, 4, 1),
    Form(96, 5, 2, 1),
    Form(128, 2, 2, 1),
    Form(128, 3, 2, 1),
    Form(128, 4, 2, 1),
    Form(192, 2, 2, 1),
    Form(192, 3, 2, 1),
    Form(256, 2, 2, 1),
    Form(256, 3, 2, 1),
]
"""Each is the best, or nearly, for some matrix and width of the 27B."""
BLOCK_WIDTHS = (32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256)
"""The tokens of a block that `kernels/arch/ptx/wgmma.cuh` has products for."""
MAX_SPLITS = 8
SPLIT_TILES = 8
"""The fewest tiles of a strip that are worth a block of their own."""
MAX_SUMS_BYTES = 64 << 20
"""Of all splits together."""

# A warpgroup's cycles for a tile: for each token, and once.
TOKEN_CYCLES, DECODE_CYCLES = 1.5, 84
CRAMPED_SUMS, CRAMPED_COST = 3 * 256, 1.1
"""With this many warpgroups times tokens, registers hold only half a tile's operands, and products take longer."""
# What other warpgroups do not hide, for each tile and each stage.
TILE_WAIT_CYCLES, STAGE_WAIT_CYCLES = 4.1, 380
BLOCK_CYCLES, JOIN_CYCLES = 8200, 11000
# The bytes that a multiprocessor moves in a cycle while all others do too: weights, all reads, and sums out and back.
MEMORY_BYTES, CACHE_BYTES, SUMS_BYTES = 15, 96, 5.6


@dataclass(frozen=True, eq=False)
class HopperTiling:
    form: Form
    splits: int
    shape: MatrixShape
    rings: tuple[Ring, ...]
    shared_bytes: int

    @property
    def name(self) -> str:
        return "wgmma-n{}-g{}-t{}-b{}".format(*self.form) + f"-s{self.splits}"

    @property
    def threads(self) -> int:
        return self.form.warpgroups * WARPGROUP_WARPS * WARP

    @property
    def shares(self) -> int:
        return sum(ceil_div(segment.strips, self.form.warpgroups * WARPGROUP_WARPS) for segment in self.shape.segments)


def hopper_tilings(card: Card, shape: MatrixShape, bucket: int) -> list[HopperTiling]:
    if not card.capability == card.tier == HOPPER or card.block_shared_bytes < TIERS[HOPPER].block_shared_bytes:
        return []
    if shape.columns % TILE_COLUMNS or shape.rows * shape.columns < MIN_WEIGHTS * card.sm_count:
        return []
    sums_bytes = bucket * shape.rows * FP32_BYTES
    max_splits = min(MAX_SPLITS, shape.strip_tiles // SPLIT_TILES, MAX_SUMS_BYTES // sums_bytes)
    forms = (form for form in FORMS if bucket % form.tokens == 0)
    tilings = (_tile(card, shape, form, splits) for form in forms for splits in range(1, max(max_splits, 1) + 1))
    return list(filter(None, tilings))


def narrowed(card: Card, tiling: HopperTiling, tokens: int) -> HopperTiling:
    """Its blocks take as few tokens as they can, and at least these."""
    form = tiling.form._replace(tokens=next(width for width in BLOCK_WIDTHS if tokens <= width))
    return _tile(card, tiling.shape, form, tiling.splits) or tiling


def _tile(card: Card, shape: MatrixShape, form: Form, splits: int) -> HopperTiling | None:
    room = (
        (card.block_shared_bytes + BLOCK_OVERHEAD_BYTES) // form.resident - BLOCK_OVERHEAD_BYTES - SMEM_OVERHEAD_BYTES
    )
    strips = form.warpgroups * WARPGROUP_WARPS

    def tile_room(segment: Segment) -> int:
        return form.tokens * SLAB_ROW_BYTES + min(strips, segment.strips) * tile_bytes(segment.format)

    rings, needed = [], form.tokens * (strips * TILE_ROWS + 4) * FP32_BYTES
    for segment in shape.segments:
        held, tiles = room // tile_room(segment), gcd(form.stage_tiles, shape.strip_tiles)
        while tiles > 1 and held < MIN_DEPTH * tiles:
            tiles //= 2
        rings.append(Ring(strips, tiles, min(held // tiles, MAX_DEPTH)))
        needed = max(needed, rings[-1].depth * tiles * tile_room(segment))
    if needed > room or min(ring.depth for ring in rings) < MIN_DEPTH:
        return None
    return HopperTiling(form, splits, shape, tuple(rings), needed + SMEM_OVERHEAD_BYTES)


def hopper_cycles(card: Card, tiling: HopperTiling, tokens: int) -> float:
    """Those of the busiest multiprocessor."""
    form, shape = tiling.form, tiling.shape
    token_blocks = ceil_div(tokens, form.tokens)
    blocks = tiling.shares * tiling.splits * token_blocks
    turns = ceil_div(blocks, card.sm_count)
    crowding = blocks / (turns * card.sm_count)
    weight_bytes = form.warpgroups * WARPGROUP_WARPS * tile_bytes(main_segment(shape).format)
    cramped = form.warpgroups * form.tokens >= CRAMPED_SUMS
    products = (form.tokens * TOKEN_CYCLES + DECODE_CYCLES) * (CRAMPED_COST if cramped else 1)
    stage_tiles = tiling.rings[main_index(shape)].stage_tiles
    waits = (TILE_WAIT_CYCLES + STAGE_WAIT_CYCLES / stage_tiles) / min(form.resident, turns)
    tile_cycles = max(
        form.warpgroups * products + waits,
        crowding * weight_bytes / token_blocks / MEMORY_BYTES,
        crowding * (weight_bytes + form.tokens * SLAB_ROW_BYTES) / CACHE_BYTES,
    )
    sums_bytes = tiling.splits * tokens * shape.rows * FP32_BYTES / card.sm_count
    joining = JOIN_CYCLES * (tiling.splits > 1) + sums_bytes / SUMS_BYTES
    products_cycles = turns * tile_cycles * shape.strip_tiles / tiling.splits
    return products_cycles + ceil_div(turns, form.resident) * BLOCK_CYCLES + joining

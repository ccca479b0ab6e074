"""The candidate schedules of a projection, and which is the default."""

from dataclasses import dataclass, replace
from functools import cache

from ninfer_cli.gpu.device import Card
from ninfer_cli.ops.cuda.matrices import Shape
from ninfer_cli.ops.cuda.routes import ANY_WIDTH
from ninfer_cli.ops.cuda.tiling import Schedule, Tiling, tile
from ninfer_cli.ops.cuda.workspace import ceil_div

BANDS = (1, 8, 16, 32, 64, 128, 192, 256, 512, ANY_WIDTH)
NARROW_TOKENS = 16
"""Up to here a matrix's schedules all sum in the same order, so a token's result does not depend on the width."""
BLOCK_TOKENS = 64
LIBRARY = "cublas"
LIBRARY_FROM = 256
"""The first band whose default is to dequantise and call cuBLAS."""
MOST_CANDIDATES = 10

# Narrow forms, best first: row warps, warp strips, warp tiles, resident blocks.
TALL_STRIPS = 5
"""For each multiprocessor. In a taller matrix a block's warps can divide rows, and read the activations less often."""
TALL_COLUMN_WARPS = 4
TALL_FORMS = (
    (1, 2, 1, 4),
    (2, 2, 1, 2),
    (2, 3, 1, 3),
    (3, 3, 1, 2),
    (2, 2, 1, 3),
    (2, 4, 1, 2),
    (2, 1, 4, 2),
    (2, 2, 2, 1),
)
FLAT_COLUMN_WARPS = 8
FLAT_FORMS = ((1, 3, 2, 1), (1, 2, 2, 2), (2, 1, 2, 2), (1, 2, 1, 2), (1, 4, 1, 1), (1, 2, 1, 1), (1, 1, 1, 2))
FLAT_ONE_TOKEN_FORMS = ((1, 1, 2, 3), (1, 1, 2, 2), (1, 1, 3, 3), (1, 2, 2, 2), (1, 3, 1, 1), (1, 1, 1, 4))
SERIAL_TALL_FORM, SERIAL_FLAT_FORM = (2, 1, 4, 2), (1, 1, 2, 2)
"""The best for one token where kernels do not overlap."""
SMALLEST_FORM = (1, 1, 1, 1)
FULL_WAVE = 0.8
"""A grid that fills this much of the card at once has no stragglers, which beats the order of the forms."""

# Wide forms by a block's tokens, best first: row warps, column warps, warp strips, resident blocks.
WIDE_FORMS = {
    32: ((2, 4, 2, 2), (3, 2, 3, 2), (4, 2, 1, 2), (2, 2, 3, 3), (4, 2, 2, 1), (3, 4, 3, 1), (2, 2, 1, 1)),
    64: ((2, 2, 2, 2), (6, 2, 2, 1), (4, 2, 2, 1), (3, 4, 2, 1), (4, 2, 1, 2), (2, 2, 1, 1)),
}
WIDE_WARP_TILES = 2
SPLITS = (1, 2, 3, 4)
SPLIT_TILES = 24
"""The fewest tiles of a strip that are worth a block of their own."""
SPLIT_COST_TILES = 80
"""What it costs blocks to meet, as tiles that one of them could have multiplied instead."""
RANK_COST = 0.03
"""How much slower a form is taken to be than the one before it."""


@dataclass(frozen=True)
class Projection:
    """An `Operation` whose width is tokens. The candidate None stands for cuBLAS."""

    shape: Shape
    bands = BANDS

    @property
    def key(self) -> str:
        rows = "+".join(f"{part.format.name.split('_')[0]}:{part.strips}" for part in self.shape.segments)
        return f"{'swiglu' if self.shape.paired else 'project'}/{self.shape.columns}/{rows}"

    def candidates(self, card: Card, band: int) -> dict[str, Tiling | None]:
        if band == ANY_WIDTH and card.has_bf16:
            return {LIBRARY: None}
        direct = _direct(card, self.shape, band)
        if band < BLOCK_TOKENS or not card.has_bf16:
            return {**direct}
        return {LIBRARY: None, **direct} if band >= LIBRARY_FROM else {**direct, LIBRARY: None}


@cache
def _direct(card: Card, shape: Shape, band: int) -> dict[str, Tiling]:
    schedules = _narrow(card, shape, band) if band <= NARROW_TOKENS else _wide(card, shape, band)
    tilings: dict[str, Tiling] = {}
    for schedule in schedules:
        tiling = tile(card, shape, schedule)
        if tiling.wave == schedule.resident * card.multiprocessors and len(tilings) < MOST_CANDIDATES:
            tilings[schedule.name] = tiling
    return tilings


def _narrow(card: Card, shape: Shape, tokens: int) -> list[Schedule]:
    tall = shape.strips >= TALL_STRIPS * card.multiprocessors
    forms = [*(TALL_FORMS if tall else FLAT_FORMS if tokens > 1 else FLAT_ONE_TOKEN_FORMS), SMALLEST_FORM]
    if tokens == 1 and not card.overlaps:
        forms.insert(0, SERIAL_TALL_FORM if tall else SERIAL_FLAT_FORM)
    schedules = [
        Schedule(tokens, row_warps, TALL_COLUMN_WARPS if tall else FLAT_COLUMN_WARPS, strips, tiles, resident)
        for row_warps, strips, tiles, resident in forms
        if row_warps * strips <= ceil_div(shape.strips, card.multiprocessors)
        and (tokens == 1 or not tall or row_warps > 1 or resident == 1)
    ]

    def fills_one_wave(schedule: Schedule) -> bool:
        tiling = tile(card, shape, schedule)
        return FULL_WAVE * tiling.wave <= tiling.shares <= tiling.wave

    if tall and card.overlaps:
        schedules.sort(key=fills_one_wave, reverse=True)
    # Two blocks of half the tokens sum as one would, and fit the cards with least shared memory.
    return schedules + (_narrow(card, shape, tokens // 2) if tokens == NARROW_TOKENS else [])


def _wide(card: Card, shape: Shape, band: int) -> list[Schedule]:
    """These are bound by arithmetic, so the best is the one that leaves its busiest multiprocessor the least work."""
    tokens = min(band, BLOCK_TOKENS)
    costs = {}
    for rank, (row_warps, column_warps, strips, resident) in enumerate(WIDE_FORMS[tokens]):
        whole = Schedule(tokens, row_warps, column_warps, strips, WIDE_WARP_TILES, resident)
        blocks = tile(card, shape, whole).shares * ceil_div(band, tokens)
        for splits in SPLITS:
            spare_room = blocks * (splits - 1) < resident * card.multiprocessors
            if splits == 1 or (spare_room and band <= LIBRARY_FROM and shape.strip_tiles >= splits * SPLIT_TILES):
                turns = max(ceil_div(blocks * splits, card.multiprocessors), resident)
                tiles = turns * row_warps * strips * shape.strip_tiles / splits + (splits > 1) * SPLIT_COST_TILES
                costs[replace(whole, splits=splits)] = tiles * (1 + RANK_COST * rank)
    return sorted(costs, key=costs.__getitem__)

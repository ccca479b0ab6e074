"""The candidate schedules of a projection, and which is the default."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from ninfer_cli.gpu.device import Card
from ninfer_cli.ops.cuda.matrices import Shape
from ninfer_cli.ops.cuda.routes import ANY_WIDTH
from ninfer_cli.ops.cuda.tiling import Schedule, Tiling, tile
from ninfer_cli.ops.cuda.workspace import ceil_div

BANDS = (1, 8, 16, 32, 64, 128, 192, 256, 512, ANY_WIDTH)
NARROW_TOKENS = 16
NARROW_WARPS = 8
"""Up to `NARROW_TOKENS` all schedules sum in the same order, so a token's result does not depend on the width."""
BLOCK_TOKENS = 64
LIBRARY = "cublas"
LIBRARY_FROM = 256
"""The first band whose default is to dequantise and call cuBLAS."""
MOST_CANDIDATES = 10

# Narrow forms, best first: row warps, warp strips, warp tiles, resident blocks.
MANY_STRIPS = 5
"""For each multiprocessor. With fewer, blocks must be small, or some multiprocessors would have none."""
NARROW_FORMS = {
    "many": ((1, 4, 1, 2), (1, 2, 1, 2), (1, 3, 1, 3), (1, 2, 2, 3), (1, 5, 1, 2), (1, 1, 2, 3), (1, 4, 1, 1)),
    "few, one token": ((1, 1, 2, 3), (1, 1, 2, 2), (1, 1, 3, 3), (1, 2, 2, 2), (1, 3, 1, 1), (1, 1, 1, 4)),
    "few": ((1, 3, 2, 1), (1, 2, 2, 2), (1, 2, 1, 2), (1, 4, 1, 1), (1, 2, 1, 1), (1, 1, 1, 2)),
}
SMALLEST_NARROW_FORM = (1, 1, 1, 1)

# Wide forms by a block's tokens, best first: row warps, column warps, warp strips, resident blocks.
WIDE_FORMS = {
    32: ((2, 4, 2, 2), (6, 2, 3, 1), (4, 2, 2, 1), (3, 4, 3, 1), (4, 2, 1, 2), (2, 2, 3, 3), (2, 4, 1, 1)),
    64: ((4, 2, 2, 1), (3, 4, 2, 1), (2, 2, 2, 2), (6, 2, 2, 1), (4, 2, 1, 2), (2, 2, 1, 1)),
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


def _narrow(card: Card, shape: Shape, tokens: int) -> Iterator[Schedule]:
    many = shape.strips >= MANY_STRIPS * card.multiprocessors
    forms = NARROW_FORMS["many" if many else "few" if tokens > 1 else "few, one token"]
    for row_warps, strips, tiles, resident in (*forms, SMALLEST_NARROW_FORM):
        if many or row_warps * strips <= ceil_div(shape.strips, card.multiprocessors):
            yield Schedule(tokens, row_warps, NARROW_WARPS, strips, tiles, resident)


def _wide(card: Card, shape: Shape, band: int) -> list[Schedule]:
    """These are bound by arithmetic, so the best is the one that leaves its busiest multiprocessor the least work."""
    tokens = min(band, BLOCK_TOKENS)
    costs = {}
    for rank, (row_warps, column_warps, strips, resident) in enumerate(WIDE_FORMS[tokens]):
        for splits in SPLITS:
            if splits == 1 or (band <= LIBRARY_FROM and shape.strip_tiles >= splits * SPLIT_TILES):
                schedule = Schedule(tokens, row_warps, column_warps, strips, WIDE_WARP_TILES, resident, splits)
                blocks = tile(card, shape, schedule).shares * splits * ceil_div(band, tokens)
                tiles = row_warps * strips * shape.strip_tiles / splits + (splits > 1) * SPLIT_COST_TILES
                costs[schedule] = max(ceil_div(blocks, card.multiprocessors), resident) * tiles * (1 + RANK_COST * rank)
    return sorted(costs, key=costs.__getitem__)

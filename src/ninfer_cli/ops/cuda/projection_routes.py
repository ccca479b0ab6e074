"""The candidate schedules of a projection, and which is the default."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from ninfer_cli.gpu.device import Card
from ninfer_cli.ops.cuda.matrices import Shape
from ninfer_cli.ops.cuda.routes import ANY_WIDTH
from ninfer_cli.ops.cuda.tiling import Schedule, Tiling, tile

BANDS = (1, 8, 16, 32, 64, 128, 192, 256, 512, ANY_WIDTH)
NARROW_TOKENS = 16
"""Up to here every schedule sums in the same order, so a token's result does not depend on the width."""
BLOCK_TOKENS = 64
LIBRARY = "cublas"
LIBRARY_FROM = 256
"""The first band whose default is to dequantise and call cuBLAS."""


@dataclass(frozen=True)
class Projection:
    """An `Operation` whose width is tokens. The candidate None stands for cuBLAS."""

    shape: Shape
    bands = BANDS

    @property
    def key(self) -> str:
        rows = "+".join(f"{part.format.name.split('_')[0]}:{part.strips}" for part in self.shape.segments)
        kind = "swiglu" if self.shape.paired else "project"
        return f"{kind}/{self.shape.columns}/{rows}"

    def candidates(self, card: Card, band: int) -> dict[str, Tiling | None]:
        direct = _direct(card, self.shape, band)
        if not card.has_bf16 or band < BLOCK_TOKENS:
            return {**direct}
        if band == ANY_WIDTH:
            return {LIBRARY: None}
        return {LIBRARY: None, **direct} if band >= LIBRARY_FROM else {**direct, LIBRARY: None}


@cache
def _direct(card: Card, shape: Shape, band: int) -> dict[str, Tiling]:
    tilings = (tile(card, shape, schedule) for schedule in _schedules(card, shape, band))
    return {tiling.schedule.name: tiling for tiling in tilings if tiling.wave}


def _schedules(card: Card, shape: Shape, band: int) -> Iterator[Schedule]:
    many = shape.strips > 4 * card.multiprocessors
    if band == 1:
        first = Schedule(
            1, 1, 8, 4 if shape.strips > 12 * card.multiprocessors else 2 if many else 1, 1 if many else 2, 3
        )
    elif band <= NARROW_TOKENS:
        first = Schedule(band, 1, 8, 2, 1, 2)
    else:
        splits = 1 if many or band > 256 else min(3, max(shape.strip_tiles // 16, 1))
        first = Schedule(min(band, BLOCK_TOKENS), 4, 2, 2, 2, 1, splits)
    yield first
    yield replace(first, warp_strips=1, resident=1)
    yield replace(first, warp_strips=1, resident=1, warp_tiles=1)

"""Which schedule runs each operation, by shape and width, on a given card."""

from dataclasses import dataclass, replace

from ninfer_cli.gpu.device import Card
from ninfer_cli.ops.cuda.matrices import Shape
from ninfer_cli.ops.cuda.schedules import Schedule, Tiling, tile

BLOCK_TOKENS = (1, 8, 16, 32, 64)
"""The widths that `project.cu` is compiled for. More tokens take several blocks."""
DIRECT_TOKENS = 192
"""Beyond this it is faster to dequantise and call cuBLAS."""


@dataclass(frozen=True)
class AttentionSchedule:
    row_warps: int
    key_warps: int
    keys: int
    depth: int
    blocks_per_multiprocessor: int = 1
    """The context is split until the grid is this large."""


DECODE_ATTENTION = (AttentionSchedule(1, 4, 64, 3), AttentionSchedule(1, 2, 32, 5))
PREFILL_ATTENTION = (AttentionSchedule(8, 1, 64, 3), AttentionSchedule(4, 1, 64, 2))
"""Best first. The first that fits the card's shared memory is used."""


class Routes:
    def __init__(self, card: Card) -> None:
        self._card = card
        self.direct_tokens = DIRECT_TOKENS
        self.decode_attention = DECODE_ATTENTION
        self.prefill_attention = PREFILL_ATTENTION
        self.chosen: dict[tuple[Shape, int], Tiling] = {}
        """By shape and block width. Defaults are filled in as they are asked for."""

    def tiling(self, shape: Shape, tokens: int) -> Tiling:
        width = next((width for width in BLOCK_TOKENS if tokens <= width), BLOCK_TOKENS[-1])
        tiling = self.chosen.get((shape, width))
        if tiling is None:
            tiling = self.chosen[shape, width] = self._default(shape, width)
        return tiling

    def _default(self, shape: Shape, width: int) -> Tiling:
        many = shape.strips > 4 * self._card.multiprocessors
        if width == 1:
            schedule = Schedule(1, 8, 2 if many else 1, 1 if many else 2, 38, 4)
        elif width <= 16:
            schedule = Schedule(1, 8, 2 if many else 1, 1, 72, 2)
        else:
            schedule = Schedule(4, 2, 2, 2, 96, 1, splits=1 if many else 3)
        schedule = replace(schedule, splits=min(schedule.splits, max(shape.strip_tiles // 16, 1)))
        tiling = tile(shape, width, schedule)
        if tiling.shared_bytes > self._card.block_shared_bytes:
            tiling = tile(shape, width, replace(schedule, warp_strips=1))
        return tiling

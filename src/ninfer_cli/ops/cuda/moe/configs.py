"""The candidate ways to multiply by a mixture's experts, and which is the default."""

from dataclasses import dataclass

from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import VOLTA
from ninfer_cli.ops.cuda.gemm.configs.large_m import is_bulky
from ninfer_cli.ops.cuda.gemm.configs.select import MAX_SMALL_M, GemmOperation
from ninfer_cli.ops.cuda.gemm.tiling import Form, Schedule, Tiling, tile
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET
from ninfer_cli.ops.cuda.weights.layout import MatrixShape

GEMV = "direct"
DIRECT_TOKENS = 64
"""The most for which reading each pair's expert on its own may pay."""
LONG_PROMPT = 4096
"""Stands for the band that has no end."""
GROUP_SIZES = (8, 32, 64)
GROUP_ROOM = 1.5
"""A group should hold this many times an expert's mean share of the pairs."""
FORMS = (Form(4, 1, 2, 2, 2), Form(2, 2, 2, 2, 2), Form(4, 2, 1, 2, 2), Form(4, 1, 1, 2, 3), Form(2, 2, 1, 2, 1))


@dataclass(frozen=True)
class Grouping:
    up: Tiling
    down: Tiling

    @property
    def pairs(self) -> int:
        """The most in a group."""
        return self.up.schedule.tokens


@dataclass(frozen=True)
class MoeOperation:
    """An `Operation` whose width is tokens. The candidate None stands for reading the banks directly."""

    up: MatrixShape
    """One expert's."""
    down: MatrixShape
    experts: int
    top: int
    buckets = (MAX_SMALL_M, 32, DIRECT_TOKENS, 256, 512, LAST_BUCKET)

    @property
    def key(self) -> str:
        shapes = (GemmOperation(shape).key.partition("/")[2] for shape in (self.up, self.down))
        return f"experts/{self.top}of{self.experts}/{'/'.join(shapes)}"

    def candidates(self, card: Card, bucket: int) -> dict[str, Grouping | None]:
        if bucket <= MAX_SMALL_M:
            return {GEMV: None}
        share = GROUP_ROOM * min(bucket, LONG_PROMPT) * self.top / self.experts
        pairs = next((size for size in GROUP_SIZES if size >= share), GROUP_SIZES[-1])
        tight = card.tier == VOLTA or is_bulky(self.up) or is_bulky(self.down)
        found: dict[str, Grouping | None] = {}
        for schedule in (Schedule(pairs, *form) for form in FORMS if form.warp_strips == 1 or not tight):
            grouping = Grouping(tile(card, self.up, schedule), tile(card, self.down, schedule))
            if grouping.up.wave == grouping.down.wave == schedule.resident * card.sm_count:
                found[schedule.name] = grouping
        return {**found, GEMV: None} if bucket <= DIRECT_TOKENS else found

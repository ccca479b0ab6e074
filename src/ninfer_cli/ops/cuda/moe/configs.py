"""The candidate ways to multiply by a mixture's experts, and which is the default."""

from dataclasses import dataclass

from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import VOLTA
from ninfer_cli.ops.cuda.gemm.configs.large_m import is_register_heavy
from ninfer_cli.ops.cuda.gemm.configs.select import MAX_SMALL_M, GemmOperation
from ninfer_cli.ops.cuda.gemm.tiling import Form, MmaPlan, Schedule, plan_mma
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET
from ninfer_cli.ops.cuda.weights.layout import MatrixShape

GEMV = "direct"
MAX_GEMV_TOKENS = 64
"""The most for which reading each pair's expert on its own may pay."""
LONG_PROMPT = 4096
"""Stands for the band that has no end."""
GROUP_SIZES = (8, 32, 64)
GROUP_HEADROOM = 1.5
"""A group should hold this many times an expert's mean share of the pairs."""
FORMS = (Form(4, 1, 2, 2, 2), Form(2, 2, 2, 2, 2), Form(4, 2, 1, 2, 2), Form(4, 1, 1, 2, 3), Form(2, 2, 1, 2, 1))


@dataclass(frozen=True)
class GroupedPlan:
    up: MmaPlan
    down: MmaPlan

    @property
    def pairs(self) -> int:
        """The most in a group."""
        return self.up.config.tile_m


@dataclass(frozen=True)
class MoeOperation:
    """An `Operation` whose width is tokens. The candidate None stands for reading the banks directly."""

    up: MatrixShape
    """One expert's."""
    down: MatrixShape
    experts: int
    top: int
    buckets = (MAX_SMALL_M, 32, MAX_GEMV_TOKENS, 256, 512, LAST_BUCKET)

    @property
    def key(self) -> str:
        shapes = (GemmOperation(shape).key.partition("/")[2] for shape in (self.up, self.down))
        return f"experts/{self.top}of{self.experts}/{'/'.join(shapes)}"

    def candidates(self, card: Card, bucket: int) -> dict[str, GroupedPlan | None]:
        if bucket <= MAX_SMALL_M:
            return {GEMV: None}
        share = GROUP_HEADROOM * min(bucket, LONG_PROMPT) * self.top / self.experts
        pairs = next((size for size in GROUP_SIZES if size >= share), GROUP_SIZES[-1])
        one_strip = card.tier == VOLTA or is_register_heavy(self.up) or is_register_heavy(self.down)
        found: dict[str, GroupedPlan | None] = {}
        for config in (Schedule(pairs, *form) for form in FORMS if form.warp_strips == 1 or not one_strip):
            grouped = GroupedPlan(plan_mma(card, self.up, config), plan_mma(card, self.down, config))
            if grouped.up.wave == grouped.down.wave == config.blocks_per_sm * card.sm_count:
                found[config.name] = grouped
        return {**found, GEMV: None} if bucket <= MAX_GEMV_TOKENS else found

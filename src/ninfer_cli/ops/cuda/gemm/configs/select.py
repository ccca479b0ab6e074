"""The candidate schedules of a projection, and which is the default. The orders come from sweeps on an H100."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias, TypeVar

from ninfer_cli.gpu.device import Card
from ninfer_cli.ops.cuda.gemm.configs.large_m import (
    LARGE_TILE_TIERS,
    MAX_SPLIT_K,
    MEDIUM_TILE_M,
    SMALL_TILE_M,
    balanced_configs,
    cost_model_configs,
    even_tile_m,
    has_registers_for_int8,
    mma_cycles,
)
from ninfer_cli.ops.cuda.gemm.configs.wgmma import WgmmaPlan, shrink_wgmma, wgmma_cycles, wgmma_plans
from ninfer_cli.ops.cuda.gemm.tiling import MIN_CODE_BITS, Form, MmaPlan, Schedule, forms, main_segment, plan_mma
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET, bucket_start
from ninfer_cli.ops.cuda.runtime.workspace import ceil_div
from ninfer_cli.ops.cuda.weights.layout import MatrixShape

M_BUCKETS = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 768, 1024, LAST_BUCKET)
M_SUB_BUCKETS = tuple(
    sorted((*M_BUCKETS, 24, 40, 56, 72, 80, 112, 144, 160, 216, 240, 288, 320, 384, 448, 576, 672, 896))
)
"""The bands, cut further. A band's route serves all its steps, with blocks of only as many tokens as each needs."""
MAX_SMALL_M = 16
"""Up to here a matrix's schedules all sum in the same order, so a token's result does not depend on the width."""
CUBLAS = "cublas"
CUBLAS_ABOVE = 256
"""The default of wider bands is to dequantise and call cuBLAS."""
LAST_MMA_BUCKET = 512
"""The last with `gemm/mma.cu` among its candidates, on a card that can call cuBLAS."""
WGMMA_FROM = 48
"""The first band in which `gemm/wgmma.cu` replaces `gemm/mma.cu`, where the card and the matrix suit it."""
MAX_CANDIDATES, MAX_WGMMA_CANDIDATES = 10, 8

GemmPlan: TypeAlias = MmaPlan | WgmmaPlan | None
Plan = TypeVar("Plan", MmaPlan, WgmmaPlan)

LARGE_N_STRIPS_PER_SM = 5
"""For each multiprocessor. In a taller matrix a block's warps can divide rows, and read the activations less often."""
TALL_SINGLE_FORM = Form(1, 4, 2, 1, 4)
"""The best for a single token where kernels overlap."""
TALL_SERIAL_FORMS = forms((1, 4, 1, 4, 3), (2, 4, 1, 4, 2))
"""Where they do not. The last is the best where copies are not asynchronous either."""
MIXED_SERIAL_FORMS = forms((1, 4, 3, 2, 3), (1, 4, 1, 2, 4), (2, 4, 2, 2, 1))
"""The same for a matrix of several formats."""
TALL_FORMS = forms((2, 4, 2, 1, 2), (2, 4, 4, 1, 2), (2, 4, 1, 4, 2), (2, 4, 2, 2, 1), (1, 4, 1, 1, 1))
TALL_CROWDED_FORMS = forms((3, 4, 3, 1, 2), (2, 4, 3, 1, 3), (2, 4, 2, 1, 3))
"""Their threads have registers for eight tokens, and not for sixteen."""
MAX_WARP_TILES = 4
"""With the slimmest codes a stage can have twice the tiles, and what it costs to turn the ring counts half as much."""
FLAT_SERIAL_FORMS = forms((1, 8, 1, 3, 2), (1, 8, 1, 2, 2))
FLAT_SINGLE_FORMS = forms((1, 8, 1, 2, 3), (1, 8, 1, 3, 3), (1, 8, 1, 2, 2), (1, 8, 1, 1, 4))
FLAT_FORMS = forms((1, 8, 3, 2, 1), (1, 8, 2, 2, 2), (2, 8, 1, 2, 2), (1, 8, 2, 1, 2), (1, 8, 2, 1, 1), (1, 8, 1, 1, 1))
FULL_WAVE = 0.8
"""A grid that fills this much of the card at once has no stragglers, which beats the order of the forms."""


@dataclass(frozen=True)
class GemmOperation:
    """An `Operation` whose width is tokens. The candidate None stands for cuBLAS."""

    shape: MatrixShape
    buckets = M_BUCKETS

    @property
    def key(self) -> str:
        rows = "+".join(f"{part.format.short_name}:{part.strips}" for part in self.shape.segments)
        return f"{'swiglu' if self.shape.paired else 'project'}/{self.shape.columns}/{rows}"

    def candidates(self, card: Card, bucket: int) -> dict[str, GemmPlan]:
        cublas = {CUBLAS: None} if bucket >= MEDIUM_TILE_M and card.has_bf16 else {}
        wgmma = _wgmma_candidates(card, self.shape, bucket) if bucket < LAST_BUCKET else {}
        if wgmma and bucket >= WGMMA_FROM:
            return {**wgmma, **cublas}
        mma = _mma_candidates(card, self.shape, bucket) if bucket <= LAST_MMA_BUCKET or not card.has_bf16 else {}
        return {**cublas, **mma} if bucket > CUBLAS_ABOVE else {**mma, **cublas, **wgmma}


@cache
def shrink_tile_m(card: Card, plan: MmaPlan | WgmmaPlan, sub_bucket: int) -> MmaPlan | WgmmaPlan:
    """With the narrowest blocks that take the step's tokens in no more of them."""
    if isinstance(plan, WgmmaPlan):
        return shrink_wgmma(card, plan, even_tile_m(sub_bucket, plan.config.tile_m))
    return _shrink_mma(card, plan, sub_bucket)


def _shrink_mma(card: Card, plan: MmaPlan, sub_bucket: int) -> MmaPlan:
    tokens = even_tile_m(sub_bucket, plan.config.tile_m)
    if tokens >= plan.config.tile_m:
        return plan
    # The room that is freed deepens the ring. Longer stages would take more registers than the form was chosen for.
    warp_tiles = plan.main_pipeline.stage_tiles // plan.config.warps_k
    return plan_mma(card, plan.shape, replace(plan.config, tile_m=tokens, warp_tiles=warp_tiles))


@cache
def with_int8(card: Card, plan: MmaPlan, sub_bucket: int) -> MmaPlan:
    """Its schedule for 8-bit inputs, or the next best if that would run out of registers."""
    config = plan.config
    if not has_registers_for_int8(config):
        others = _mma_candidates(
            card, plan.shape, next(bucket for bucket in M_BUCKETS if sub_bucket <= bucket)
        ).values()
        configs = (_shrink_mma(card, each, sub_bucket).config for each in others)
        config = next(filter(has_registers_for_int8, configs), config)
    return plan_mma(card, plan.shape, config, int8=True)


def _cheapest_first(card: Card, plans: Iterable[Plan], bucket: int) -> list[Plan]:
    """By the cost of a token at both ends of the band, so that a band's first step is no cliff."""
    first = bucket_start(M_BUCKETS, bucket)
    ends = (next(sub_bucket for sub_bucket in M_SUB_BUCKETS if first <= sub_bucket), bucket)

    def token_cycles(plan: Plan, sub_bucket: int) -> float:
        own = shrink_tile_m(card, plan, sub_bucket)
        cycles = (
            wgmma_cycles(card, own, sub_bucket) if isinstance(own, WgmmaPlan) else mma_cycles(card, own, sub_bucket)
        )
        return cycles / sub_bucket

    return sorted(plans, key=lambda plan: sum(token_cycles(plan, sub_bucket) for sub_bucket in ends))


@cache
def _wgmma_candidates(card: Card, shape: MatrixShape, bucket: int) -> dict[str, WgmmaPlan]:
    plans = _cheapest_first(card, wgmma_plans(card, shape, bucket), bucket)
    return {plan.name: plan for plan in plans[:MAX_WGMMA_CANDIDATES]}


@cache
def _mma_candidates(card: Card, shape: MatrixShape, bucket: int) -> dict[str, MmaPlan]:
    max_split_k = MAX_SPLIT_K if bucket <= CUBLAS_ABOVE else 1
    if bucket <= MAX_SMALL_M:
        plans = _fitting(card, shape, _small_m(card, shape, bucket))
    elif bucket <= SMALL_TILE_M or card.tier not in LARGE_TILE_TIERS:
        plans = _fitting(card, shape, balanced_configs(card, shape, bucket, max_split_k))
    else:
        plans = _cheapest_first(
            card, _fitting(card, shape, cost_model_configs(card, shape, bucket, max_split_k)), bucket
        )
    return {plan.config.name: plan for plan in plans[:MAX_CANDIDATES]}


def _fitting(card: Card, shape: MatrixShape, configs: Iterable[Schedule]) -> list[MmaPlan]:
    """Those whose blocks are as many to a multiprocessor as they are meant to be."""
    plans = (plan_mma(card, shape, config) for config in dict.fromkeys(configs))
    return [plan for plan in plans if plan.wave == plan.config.blocks_per_sm * card.sm_count]


def _small_m(card: Card, shape: MatrixShape, tokens: int) -> list[Schedule]:
    if shape.strips >= LARGE_N_STRIPS_PER_SM * card.sm_count:
        configs = _large_n(card, shape, tokens)
    else:
        single = FLAT_SINGLE_FORMS if card.pdl else _without_pdl(card, FLAT_SERIAL_FORMS) + FLAT_SINGLE_FORMS
        configs = [
            Schedule(tokens, *form)
            for form in (single + FLAT_FORMS if tokens == 1 else FLAT_FORMS)
            if form.warps_n * form.warp_strips <= ceil_div(shape.strips, card.sm_count)
        ]
    if tokens == MAX_SMALL_M and not any(plan_mma(card, shape, config).wave for config in configs):
        return _small_m(card, shape, tokens // 2)  # two blocks of half the tokens sum as one would
    return configs


def _without_pdl(card: Card, serial: list[Form]) -> list[Form]:
    return serial if card.has_bf16 else serial[::-1]


def _large_n(card: Card, shape: MatrixShape, tokens: int) -> list[Schedule]:
    def fills_one_wave(config: Schedule) -> bool:
        plan = plan_mma(card, shape, config)
        return FULL_WAVE * plan.wave <= plan.blocks_n <= plan.wave

    offered = TALL_FORMS if tokens == MAX_SMALL_M else TALL_FORMS + TALL_CROWDED_FORMS
    if tokens == 1:
        serial = TALL_SERIAL_FORMS if len(shape.segments) == 1 else MIXED_SERIAL_FORMS
        offered = ([TALL_SINGLE_FORM] if card.pdl else _without_pdl(card, serial)) + offered
    if main_segment(shape).format.bits <= MIN_CODE_BITS and card.has_bf16 and tokens < MAX_SMALL_M:
        doubled = [form._replace(warp_tiles=min(2 * form.warp_tiles, MAX_WARP_TILES)) for form in offered]
        offered = [form for both in zip(doubled, offered, strict=True) for form in both]
    configs = [Schedule(tokens, *form) for form in offered]
    return sorted(configs, key=fills_one_wave, reverse=True) if card.pdl else configs

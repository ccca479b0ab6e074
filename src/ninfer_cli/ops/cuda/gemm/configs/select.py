"""The candidates of a GEMM for each bucket of M, with the default first."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias, TypeVar

from ninfer_cli.gpu.device import Card
from ninfer_cli.ops.cuda.gemm.configs import large_m
from ninfer_cli.ops.cuda.gemm.configs.large_m import even_tile_m, has_registers_for_int8, mma_cycles
from ninfer_cli.ops.cuda.gemm.configs.small_m import MAX_SMALL_M, small_m_configs
from ninfer_cli.ops.cuda.gemm.configs.small_matrices import small_matrix_plan
from ninfer_cli.ops.cuda.gemm.configs.wgmma import WgmmaPlan, shrink_wgmma, wgmma_cycles, wgmma_plans
from ninfer_cli.ops.cuda.gemm.tiling import MmaPlan, TileConfig, plan_mma
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET, bucket_start
from ninfer_cli.ops.cuda.weights.layout import MatrixShape

M_BUCKETS = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 768, 1024, LAST_BUCKET)
M_SUB_BUCKETS = tuple(
    sorted((*M_BUCKETS, 24, 40, 56, 72, 80, 112, 144, 160, 216, 240, 288, 320, 384, 448, 576, 672, 896))
)
"""A bucket's config serves all its sub-buckets, each with a `tile_m` only as large as it needs."""
CUBLAS = "cublas"
CUBLAS_FROM, CUBLAS_ABOVE = 64, 256
"""Dequantise + cuBLAS is a candidate from the first of these buckets on, and the default above the second."""
FP16_CUBLAS_ABOVE = 64
"""Without bf16 it is the default sooner, as `gemm/mma.cu` then has no asynchronous copies and scales every tile."""
LAST_MMA_BUCKET = 512
"""The last bucket with `gemm/mma.cu` among its candidates."""
WGMMA_FROM = 48
"""The first bucket in which `gemm/wgmma.cu` replaces `gemm/mma.cu`, where the card and the matrix suit it."""
MAX_CANDIDATES, MAX_WGMMA_CANDIDATES = 10, 8

GemmPlan: TypeAlias = MmaPlan | WgmmaPlan | None
Plan = TypeVar("Plan", MmaPlan, WgmmaPlan)


@dataclass(frozen=True)
class GemmOperation:
    """An `Operation` that is dispatched on M. The candidate None stands for dequantise + cuBLAS."""

    shape: MatrixShape
    buckets = M_BUCKETS

    @property
    def key(self) -> str:
        rows = "+".join(f"{part.format.short_name}:{part.strips}" for part in self.shape.segments)
        return f"{'swiglu' if self.shape.paired else 'project'}/{self.shape.columns}/{rows}"

    def candidates(self, card: Card, bucket: int) -> dict[str, GemmPlan]:
        cublas = {CUBLAS: None} if bucket >= CUBLAS_FROM else {}
        wgmma = _wgmma_candidates(card, self.shape, bucket) if bucket < LAST_BUCKET else {}
        if wgmma and bucket >= WGMMA_FROM:
            return {**wgmma, **cublas}
        mma = _mma_candidates(card, self.shape, bucket) if bucket <= LAST_MMA_BUCKET else {}
        cublas_first = bucket > (CUBLAS_ABOVE if card.has_bf16 else FP16_CUBLAS_ABOVE)
        general: dict[str, GemmPlan] = {**cublas, **mma} if cublas_first else {**mma, **cublas, **wgmma}
        small = small_matrix_plan(card, self.shape, bucket) if MAX_SMALL_M < bucket <= LAST_MMA_BUCKET else None
        return {small.config.name: small, **general} if small else general


def without_cublas(card: Card, shape: MatrixShape, bucket: int) -> GemmPlan:
    """Returns the first candidate that is a kernel of our own, if the bucket has any."""
    return next(filter(None, GemmOperation(shape).candidates(card, bucket).values()), None)


@cache
def shrink_tile_m(card: Card, plan: MmaPlan | WgmmaPlan, sub_bucket: int) -> MmaPlan | WgmmaPlan:
    """Returns the plan with the smallest `tile_m` that covers the sub-bucket in as many blocks."""
    if isinstance(plan, WgmmaPlan):
        return shrink_wgmma(card, plan, even_tile_m(sub_bucket, plan.config.tile_m))
    return _shrink_mma(card, plan, sub_bucket)


def _shrink_mma(card: Card, plan: MmaPlan, sub_bucket: int) -> MmaPlan:
    tokens = even_tile_m(sub_bucket, plan.config.tile_m)
    if tokens >= plan.config.tile_m:
        return plan
    # The freed shared memory deepens the pipeline. Longer stages would take more registers than the config has.
    warp_tiles = plan.main_pipeline.stage_tiles // plan.config.warps_k
    return plan_mma(card, plan.shape, plan.config._replace(tile_m=tokens, warp_tiles=warp_tiles))


@cache
def with_int8(card: Card, plan: MmaPlan, sub_bucket: int) -> MmaPlan:
    """Returns the plan for INT8 activations, from the next best config if this one would run out of registers."""
    config = plan.config
    if not has_registers_for_int8(config):
        bucket = next(bucket for bucket in M_BUCKETS if sub_bucket <= bucket)
        others = _mma_candidates(card, plan.shape, bucket).values()
        configs = (_shrink_mma(card, each, sub_bucket).config for each in others)
        config = next(filter(has_registers_for_int8, configs), config)
    return plan_mma(card, plan.shape, config, int8=True)


def _cheapest_first(card: Card, plans: Iterable[Plan], bucket: int) -> list[Plan]:
    """Sorts by modelled cycles a token at both ends of the bucket, so that its first sub-bucket is no cliff."""
    first = bucket_start(M_BUCKETS, bucket)
    ends = (next(sub_bucket for sub_bucket in M_SUB_BUCKETS if first <= sub_bucket), bucket)

    def token_cycles(plan: Plan, m: int) -> float:
        own = shrink_tile_m(card, plan, m)
        return (wgmma_cycles(card, own, m) if isinstance(own, WgmmaPlan) else mma_cycles(card, own, m)) / m

    return sorted(plans, key=lambda plan: sum(token_cycles(plan, m) for m in ends))


@cache
def _wgmma_candidates(card: Card, shape: MatrixShape, bucket: int) -> dict[str, WgmmaPlan]:
    plans = _cheapest_first(card, wgmma_plans(card, shape, bucket), bucket)
    return {plan.name: plan for plan in plans[:MAX_WGMMA_CANDIDATES]}


@cache
def _mma_candidates(card: Card, shape: MatrixShape, bucket: int) -> dict[str, MmaPlan]:
    max_split_k = large_m.MAX_SPLIT_K if bucket <= CUBLAS_ABOVE else 1
    if bucket <= MAX_SMALL_M:
        plans = _fitting(card, shape, small_m_configs(card, shape, bucket))
    elif bucket <= large_m.SMALL_TILE_M or card.tier not in large_m.LARGE_TILE_TIERS:
        plans = _fitting(card, shape, large_m.balanced_configs(card, shape, bucket, max_split_k))
    else:
        configs = large_m.cost_model_configs(card, shape, bucket, max_split_k)
        plans = _cheapest_first(card, _fitting(card, shape, configs), bucket)
    return {plan.config.name: plan for plan in plans[:MAX_CANDIDATES]}


def _fitting(card: Card, shape: MatrixShape, configs: Iterable[TileConfig]) -> list[MmaPlan]:
    """Returns the plans of the configs that reach their `blocks_per_sm`."""
    plans = (plan_mma(card, shape, config) for config in dict.fromkeys(configs))
    return [plan for plan in plans if plan.wave == plan.config.blocks_per_sm * card.sm_count]

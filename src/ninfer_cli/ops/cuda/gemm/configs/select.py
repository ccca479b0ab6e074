"""The candidate schedules of a projection, and which is the default. The orders come from sweeps on an H100."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias, TypeVar

from ninfer_cli.gpu.device import Card
from ninfer_cli.ops.cuda.gemm.configs.large_m import (
    MAX_SPLITS,
    MEDIUM_TILE_M,
    ROOMY_TIERS,
    SMALL_TILE_M,
    balanced_schedules,
    block_tokens,
    has_registers_for_integers,
    roomy_cycles,
    roomy_schedules,
)
from ninfer_cli.ops.cuda.gemm.configs.wgmma import HopperTiling, hopper_cycles, hopper_tilings, narrowed
from ninfer_cli.ops.cuda.gemm.tiling import MIN_CODE_BITS, Form, Schedule, Tiling, forms, main_segment, tile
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
LAST_DIRECT_BUCKET = 512
"""The last with `gemm/mma.cu` among its candidates, on a card that can call cuBLAS."""
HOPPER_FROM = 48
"""The first band in which `gemm/wgmma.cu` replaces `gemm/mma.cu`, where the card and the matrix suit it."""
MAX_CANDIDATES, HOPPER_CANDIDATES = 10, 8

Route: TypeAlias = Tiling | HopperTiling | None
Tiled = TypeVar("Tiled", Tiling, HopperTiling)

TALL_STRIPS = 5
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

    def candidates(self, card: Card, bucket: int) -> dict[str, Route]:
        library = {CUBLAS: None} if bucket >= MEDIUM_TILE_M and card.has_bf16 else {}
        hopper = _hopper(card, self.shape, bucket) if bucket < LAST_BUCKET else {}
        if hopper and bucket >= HOPPER_FROM:
            return {**hopper, **library}
        direct = _direct(card, self.shape, bucket) if bucket <= LAST_DIRECT_BUCKET or not card.has_bf16 else {}
        return {**library, **direct} if bucket > CUBLAS_ABOVE else {**direct, **library, **hopper}


@cache
def shrink_tile_m(card: Card, tiling: Tiling | HopperTiling, step: int) -> Tiling | HopperTiling:
    """With the narrowest blocks that take the step's tokens in no more of them."""
    if isinstance(tiling, HopperTiling):
        return narrowed(card, tiling, block_tokens(step, tiling.form.tokens))
    return _narrowed(card, tiling, step)


def _narrowed(card: Card, tiling: Tiling, step: int) -> Tiling:
    tokens = block_tokens(step, tiling.schedule.tokens)
    if tokens >= tiling.schedule.tokens:
        return tiling
    # The room that is freed deepens the ring. Longer stages would take more registers than the form was chosen for.
    warp_tiles = tiling.main_ring.stage_tiles // tiling.schedule.column_warps
    return tile(card, tiling.shape, replace(tiling.schedule, tokens=tokens, warp_tiles=warp_tiles))


@cache
def with_integers(card: Card, tiling: Tiling, step: int) -> Tiling:
    """Its schedule for 8-bit inputs, or the next best if that would run out of registers."""
    schedule = tiling.schedule
    if not has_registers_for_integers(schedule):
        others = _direct(card, tiling.shape, next(bucket for bucket in M_BUCKETS if step <= bucket)).values()
        schedules = (_narrowed(card, each, step).schedule for each in others)
        schedule = next(filter(has_registers_for_integers, schedules), schedule)
    return tile(card, tiling.shape, schedule, integers=True)


def _cheapest_first(card: Card, tilings: Iterable[Tiled], bucket: int) -> list[Tiled]:
    """By the cost of a token at both ends of the band, so that a band's first step is no cliff."""
    first = bucket_start(M_BUCKETS, bucket)
    ends = (next(step for step in M_SUB_BUCKETS if first <= step), bucket)

    def token_cycles(tiling: Tiled, step: int) -> float:
        own = shrink_tile_m(card, tiling, step)
        cycles = hopper_cycles(card, own, step) if isinstance(own, HopperTiling) else roomy_cycles(card, own, step)
        return cycles / step

    return sorted(tilings, key=lambda tiling: sum(token_cycles(tiling, step) for step in ends))


@cache
def _hopper(card: Card, shape: MatrixShape, bucket: int) -> dict[str, HopperTiling]:
    tilings = _cheapest_first(card, hopper_tilings(card, shape, bucket), bucket)
    return {tiling.name: tiling for tiling in tilings[:HOPPER_CANDIDATES]}


@cache
def _direct(card: Card, shape: MatrixShape, bucket: int) -> dict[str, Tiling]:
    max_splits = MAX_SPLITS if bucket <= CUBLAS_ABOVE else 1
    if bucket <= MAX_SMALL_M:
        tilings = _fitting(card, shape, _narrow(card, shape, bucket))
    elif bucket <= SMALL_TILE_M or card.tier not in ROOMY_TIERS:
        tilings = _fitting(card, shape, balanced_schedules(card, shape, bucket, max_splits))
    else:
        tilings = _cheapest_first(card, _fitting(card, shape, roomy_schedules(card, shape, bucket, max_splits)), bucket)
    return {tiling.schedule.name: tiling for tiling in tilings[:MAX_CANDIDATES]}


def _fitting(card: Card, shape: MatrixShape, schedules: Iterable[Schedule]) -> list[Tiling]:
    """Those whose blocks are as many to a multiprocessor as they are meant to be."""
    tilings = (tile(card, shape, schedule) for schedule in dict.fromkeys(schedules))
    return [tiling for tiling in tilings if tiling.wave == tiling.schedule.resident * card.sm_count]


def _narrow(card: Card, shape: MatrixShape, tokens: int) -> list[Schedule]:
    if shape.strips >= TALL_STRIPS * card.sm_count:
        schedules = _tall(card, shape, tokens)
    else:
        single = FLAT_SINGLE_FORMS if card.pdl else _serial(card, FLAT_SERIAL_FORMS) + FLAT_SINGLE_FORMS
        schedules = [
            Schedule(tokens, *form)
            for form in (single + FLAT_FORMS if tokens == 1 else FLAT_FORMS)
            if form.row_warps * form.warp_strips <= ceil_div(shape.strips, card.sm_count)
        ]
    if tokens == MAX_SMALL_M and not any(tile(card, shape, schedule).wave for schedule in schedules):
        return _narrow(card, shape, tokens // 2)  # two blocks of half the tokens sum as one would
    return schedules


def _serial(card: Card, serial: list[Form]) -> list[Form]:
    return serial if card.has_bf16 else serial[::-1]


def _tall(card: Card, shape: MatrixShape, tokens: int) -> list[Schedule]:
    def fills_one_wave(schedule: Schedule) -> bool:
        tiling = tile(card, shape, schedule)
        return FULL_WAVE * tiling.wave <= tiling.shares <= tiling.wave

    offered = TALL_FORMS if tokens == MAX_SMALL_M else TALL_FORMS + TALL_CROWDED_FORMS
    if tokens == 1:
        serial = TALL_SERIAL_FORMS if len(shape.segments) == 1 else MIXED_SERIAL_FORMS
        offered = ([TALL_SINGLE_FORM] if card.pdl else _serial(card, serial)) + offered
    if main_segment(shape).format.bits <= MIN_CODE_BITS and card.has_bf16 and tokens < MAX_SMALL_M:
        doubled = [form._replace(warp_tiles=min(2 * form.warp_tiles, MAX_WARP_TILES)) for form in offered]
        offered = [form for both in zip(doubled, offered, strict=True) for form in both]
    schedules = [Schedule(tokens, *form) for form in offered]
    return sorted(schedules, key=fills_one_wave, reverse=True) if card.pdl else schedules

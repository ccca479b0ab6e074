"""The candidate schedules of a projection, and which is the default. The orders come from sweeps on an H100."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import NamedTuple, TypeAlias

from ninfer_cli.artifact.formats import GGUF_BLOCKS
from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import VOLTA
from ninfer_cli.ops.cuda.hopper_routes import HopperTiling, hopper_tilings, narrowed
from ninfer_cli.ops.cuda.matrices import Shape
from ninfer_cli.ops.cuda.routes import ANY_WIDTH
from ninfer_cli.ops.cuda.tiling import SLIM_BITS, Schedule, Tiling, main_segment, tile
from ninfer_cli.ops.cuda.workspace import ceil_div

BANDS = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1024, ANY_WIDTH)
STEPS = tuple(sorted((*BANDS, 24, 40, 56, 80, 112, 144, 168, 224, 320, 384, 448, 576, 768)))
"""The bands, cut further. A band's route serves all its steps, with blocks of only as many tokens as each needs."""
NARROW_TOKENS = 16
"""Up to here a matrix's schedules all sum in the same order, so a token's result does not depend on the width."""
BLOCK_TOKENS = 64
LIBRARY = "cublas"
LIBRARY_PAST = 256
"""The default of wider bands is to dequantise and call cuBLAS."""
LAST_DIRECT_BAND = 512
"""The last with `project.cu` among its candidates, on a card that can call cuBLAS."""
HOPPER_FROM = 48
"""The first band whose default is `project_hopper.cu`, where the card and the matrix suit it."""
MOST_CANDIDATES, HOPPER_CANDIDATES = 10, 8

Route: TypeAlias = Tiling | HopperTiling | None


class Form(NamedTuple):
    """A `Schedule` but for its tokens and splits. Lists of forms have the best first."""

    row_warps: int
    column_warps: int
    warp_strips: int
    warp_tiles: int
    resident: int


def _forms(*rows: tuple[int, int, int, int, int]) -> list[Form]:
    return [Form(*row) for row in rows]


TALL_STRIPS = 5
"""For each multiprocessor. In a taller matrix a block's warps can divide rows, and read the activations less often."""
TALL_SINGLE_FORM = Form(1, 4, 2, 1, 4)
TALL_SERIAL_FORM = Form(2, 4, 1, 4, 2)
"""The best for a single token where kernels overlap, and where they do not."""
MIXED_SERIAL_FORM = Form(2, 4, 2, 2, 1)
"""The latter for a matrix of several formats."""
TALL_FORMS = _forms((2, 4, 2, 1, 2), (2, 4, 4, 1, 2), (2, 4, 1, 4, 2), (2, 4, 2, 2, 1), (1, 4, 1, 1, 1))
TALL_CROWDED_FORMS = _forms((3, 4, 3, 1, 2), (2, 4, 3, 1, 3), (2, 4, 2, 1, 3))
"""Their threads have registers for eight tokens, and not for sixteen."""
MOST_WARP_TILES = 4
"""With the slimmest codes a stage can have twice the tiles, and what it costs to turn the ring counts half as much."""
FLAT_SERIAL_FORM = Form(1, 8, 1, 2, 2)
FLAT_SINGLE_FORMS = _forms((1, 8, 1, 2, 3), (1, 8, 1, 3, 3), FLAT_SERIAL_FORM, (1, 8, 1, 1, 4))
FLAT_FORMS = _forms(
    (1, 8, 3, 2, 1), (1, 8, 2, 2, 2), (2, 8, 1, 2, 2), (1, 8, 2, 1, 2), (1, 8, 2, 1, 1), (1, 8, 1, 1, 1)
)
FULL_WAVE = 0.8
"""A grid that fills this much of the card at once has no stragglers, which beats the order of the forms."""

WIDEST_FORMS = _forms(
    (2, 2, 2, 2, 2), (6, 2, 2, 2, 1), (4, 2, 2, 2, 1), (3, 4, 2, 2, 1), (4, 2, 1, 2, 2), (2, 2, 1, 2, 1)
)
WIDE_FORMS = {
    32: _forms((2, 4, 2, 2, 2), (3, 2, 3, 1, 2), (4, 2, 1, 2, 2), (4, 2, 2, 2, 1), (3, 4, 2, 2, 1), (2, 2, 1, 2, 1)),
    **dict.fromkeys((48, 64), WIDEST_FORMS),
}
BLOCK_WIDTHS = (24, 32, 40, 48, 56, 64)
BULKY_BITS = 8
ROOMY_THREADS = 256
"""With more on a multiprocessor, a warp has registers for only one strip of a bulky format. Volta's products take
more registers, so there the slimmest codes count too, and in its widest blocks however few the threads."""
CROWDED_INTEGER_TOKENS = 48
"""In wider blocks every format is bulky when it is multiplied as integers."""
SPLITS = (1, 2, 3, 4)
SPLIT_TILES = 24
"""The fewest tiles of a strip that are worth a block of their own."""
SPLIT_COST_TILES = 80
"""What it costs blocks to meet, as tiles that one of them could have multiplied instead."""
RANK_COST = 0.03
"""How much slower a wide form is taken to be than the one before it."""


@dataclass(frozen=True)
class Projection:
    """An `Operation` whose width is tokens. The candidate None stands for cuBLAS."""

    shape: Shape
    bands = BANDS

    @property
    def key(self) -> str:
        rows = "+".join(f"{part.format.short_name}:{part.strips}" for part in self.shape.segments)
        return f"{'swiglu' if self.shape.paired else 'project'}/{self.shape.columns}/{rows}"

    def candidates(self, card: Card, band: int) -> dict[str, Route]:
        direct = _direct(card, self.shape, band) if band <= LAST_DIRECT_BAND or not card.has_bf16 else {}
        library = {LIBRARY: None} if band >= BLOCK_TOKENS and card.has_bf16 else {}
        tilings = hopper_tilings(card, self.shape, band) if band < ANY_WIDTH else []
        hopper = {tiling.name: tiling for tiling in tilings[:HOPPER_CANDIDATES]}
        if hopper and band >= HOPPER_FROM:
            return {**hopper, **dict(islice(direct.items(), 1)), **library}
        return {**library, **direct, **hopper} if band > LIBRARY_PAST else {**direct, **library, **hopper}


@cache
def fitted(card: Card, tiling: Tiling | HopperTiling, step: int) -> Tiling | HopperTiling:
    """With the narrowest blocks that take the step's tokens in no more of them."""
    most = tiling.form.tokens if isinstance(tiling, HopperTiling) else tiling.schedule.tokens
    needed = ceil_div(step, ceil_div(step, most))
    if isinstance(tiling, HopperTiling):
        return narrowed(card, tiling, needed)
    tokens = next(width for width in BLOCK_WIDTHS if needed <= width)
    if tokens >= most:
        return tiling
    # The room that is freed deepens the ring. Longer stages would take more registers than the form was chosen for.
    warp_tiles = tiling.main_ring.stage_tiles // tiling.schedule.column_warps
    return tile(card, tiling.shape, replace(tiling.schedule, tokens=tokens, warp_tiles=warp_tiles))


@cache
def with_integers(card: Card, tiling: Tiling, tokens: int) -> Tiling:
    """Its schedule for 8-bit inputs, or the next best if that would run out of registers."""
    schedule = tiling.schedule
    if schedule.tokens > CROWDED_INTEGER_TOKENS:
        others = _direct(card, tiling.shape, next(band for band in BANDS if tokens <= band)).values()
        schedules = (replace(each.schedule, tokens=schedule.tokens) for each in (tiling, *others))
        schedule = next((each for each in schedules if each.warp_strips == 1 or not _is_crowded(each)), schedule)
    return tile(card, tiling.shape, schedule, integers=True)


def _is_crowded(schedule: Schedule) -> bool:
    return schedule.threads * schedule.resident > ROOMY_THREADS


@cache
def _direct(card: Card, shape: Shape, band: int) -> dict[str, Tiling]:
    """Those whose blocks are as many to a multiprocessor as they are meant to be."""
    schedules = _narrow(card, shape, band) if band <= NARROW_TOKENS else _wide(card, shape, band)
    tilings: dict[str, Tiling] = {}
    for schedule in schedules:
        tiling = tile(card, shape, schedule)
        if tiling.wave == schedule.resident * card.multiprocessors and len(tilings) < MOST_CANDIDATES:
            tilings[schedule.name] = tiling
    return tilings


def _narrow(card: Card, shape: Shape, tokens: int) -> list[Schedule]:
    if shape.strips >= TALL_STRIPS * card.multiprocessors:
        schedules = _tall(card, shape, tokens)
    else:
        single = FLAT_SINGLE_FORMS if card.overlaps else [FLAT_SERIAL_FORM, *FLAT_SINGLE_FORMS]
        schedules = [
            Schedule(tokens, *form)
            for form in (single + FLAT_FORMS if tokens == 1 else FLAT_FORMS)
            if form.row_warps * form.warp_strips <= ceil_div(shape.strips, card.multiprocessors)
        ]
    if tokens == NARROW_TOKENS and not any(tile(card, shape, schedule).wave for schedule in schedules):
        return _narrow(card, shape, tokens // 2)  # two blocks of half the tokens sum as one would
    return schedules


def _tall(card: Card, shape: Shape, tokens: int) -> list[Schedule]:
    def fills_one_wave(schedule: Schedule) -> bool:
        tiling = tile(card, shape, schedule)
        return FULL_WAVE * tiling.wave <= tiling.shares <= tiling.wave

    forms = TALL_FORMS if tokens == NARROW_TOKENS else TALL_FORMS + TALL_CROWDED_FORMS
    if tokens == 1:
        serial = TALL_SERIAL_FORM if len(shape.segments) == 1 else MIXED_SERIAL_FORM
        forms = [TALL_SINGLE_FORM if card.overlaps else serial, *forms]
    if main_segment(shape).format.bits <= SLIM_BITS and card.has_bf16 and tokens < NARROW_TOKENS:
        doubled = [form._replace(warp_tiles=min(2 * form.warp_tiles, MOST_WARP_TILES)) for form in forms]
        forms = [form for both in zip(doubled, forms, strict=True) for form in both]
    schedules = [Schedule(tokens, *form) for form in forms]
    return sorted(schedules, key=fills_one_wave, reverse=True) if card.overlaps else schedules


def is_bulky(shape: Shape) -> bool:
    """Whether decoding takes many registers: for wide codes, or for the steps and offsets of ggml's blocks."""
    blocks = any(segment.format.layout == GGUF_BLOCKS for segment in shape.segments)
    return blocks or main_segment(shape).format.bits >= BULKY_BITS


def _wide(card: Card, shape: Shape, band: int) -> list[Schedule]:
    """These are bound by arithmetic, so the best is the one that leaves its busiest multiprocessor the least work."""
    tokens = band // ceil_div(band, BLOCK_TOKENS) if band <= LIBRARY_PAST else BLOCK_TOKENS
    middling = all(SLIM_BITS < part.format.bits < BULKY_BITS for part in shape.segments)
    bulky = is_bulky(shape) or (card.tier == VOLTA and not middling)
    costs = {}
    for rank, form in enumerate(WIDE_FORMS[tokens]):
        whole = Schedule(tokens, *form)
        crowded = _is_crowded(whole) or (card.tier == VOLTA and tokens > min(WIDE_FORMS))
        if bulky and form.warp_strips > 1 and crowded:
            continue
        blocks = tile(card, shape, whole).shares * ceil_div(band, tokens)
        for splits in SPLITS:
            spare_room = blocks * (splits - 1) < form.resident * card.multiprocessors
            if splits == 1 or (spare_room and band <= LIBRARY_PAST and shape.strip_tiles >= splits * SPLIT_TILES):
                turns = max(ceil_div(blocks * splits, card.multiprocessors), form.resident)
                tiles = turns * form.row_warps * form.warp_strips * shape.strip_tiles / splits
                costs[replace(whole, splits=splits)] = (tiles + (splits > 1) * SPLIT_COST_TILES) * (
                    1 + RANK_COST * rank
                )
    return sorted(costs, key=costs.__getitem__)

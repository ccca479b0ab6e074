"""The schedules of `gemm/mma.cu` past 16 tokens, and what they are expected to cost."""

from collections.abc import Iterator
from dataclasses import replace

from ninfer_cli.artifact.quant.formats import GGUF_BLOCKS, round_up
from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import VOLTA
from ninfer_cli.ops.cuda.gemm.tiling import MIN_CODE_BITS, Schedule, Tiling, forms, main_segment, tile
from ninfer_cli.ops.cuda.runtime.workspace import WARP, ceil_div
from ninfer_cli.ops.cuda.weights.layout import MatrixShape

MMA_TOKENS = 8
SMALL_TILE_M, MEDIUM_TILE_M, LARGE_TILE_M = 32, 64, 96
"""The most in a block of `SMALL_FORMS`, of `FORMS`, and of those that are not crowded on `ROOMY_TIERS`."""
SMALL_FORMS = forms(
    (2, 4, 2, 2, 2),
    (2, 2, 3, 2, 3),
    (3, 2, 3, 1, 2),
    (4, 2, 1, 2, 2),
    (4, 2, 2, 2, 1),
    (3, 4, 2, 2, 1),
    (4, 2, 1, 2, 1),
    (2, 2, 1, 2, 1),
)
FORMS = forms((2, 2, 2, 2, 2), (6, 2, 2, 2, 1), (4, 2, 2, 2, 1), (3, 4, 2, 2, 1), (4, 2, 1, 2, 2), (2, 2, 1, 2, 1))
ROOMY_FORMS = forms((4, 1, 2, 2, 2), (8, 1, 2, 2, 1), (4, 2, 1, 2, 1))
ROOMY_TIERS = (86, 89, 90, 120)
"""On the others, large blocks and teams of one warp run out of registers, or on Turing of shared memory."""
BULKY_BITS = 8
ROOMY_THREADS = 256
"""With more on a multiprocessor, or in a large block, a warp has registers for only one strip of a bulky format.
Volta's products take more registers, so there the slimmest codes count too, and every block that is not small."""
CROWDED_INTEGER_TOKENS, ROOMY_INTEGER_TOKENS = 48, 80
"""The most for a warp that multiplies several strips as integers."""
WARP_TOKENS = 22
"""The most whose squares a warp has registers for."""
MAX_SPLITS = 4
SPLIT_TILES = 24
"""The fewest tiles of a strip that are worth a block of their own."""
MEETING_TILES = 80
"""What it costs blocks to meet, as tiles that one of them could have multiplied instead."""
RANK_COST = 0.03
"""How much slower a form is taken to be than the one before it."""

# These are fitted to a sweep on an H100 as tier 86.
# A multiprocessor's cycles for a tile: for each bit of a strip's codes, and for each token of a strip.
DECODE_CYCLES, PRODUCT_CYCLES = 4.4, 0.87
# For each token of a tile: to bring it into a team's registers, and into the block's shared memory.
READ_CYCLES, COPY_CYCLES = 0.42, 1.27
STAGE_WAIT_CYCLES = 95
# For each token of a strip, when a column warp or a split hands over its sums. And once, for splits to meet.
STORE_CYCLES, JOIN_CYCLES, MEETING_CYCLES = 4.9, 1.7, 10_500


def is_bulky(shape: MatrixShape) -> bool:
    """Whether decoding takes many registers: for wide codes, or for the steps and offsets of ggml's blocks."""
    blocks = any(segment.format.layout == GGUF_BLOCKS for segment in shape.segments)
    return blocks or main_segment(shape).format.bits >= BULKY_BITS


def block_tokens(tokens: int, most: int) -> int:
    """Of the narrowest blocks that take these tokens in no more of them than blocks of `most` do."""
    return round_up(ceil_div(tokens, ceil_div(tokens, most)), MMA_TOKENS)


def balanced_schedules(card: Card, shape: MatrixShape, bucket: int, max_splits: int) -> list[Schedule]:
    """The first is the one that leaves its busiest multiprocessor the fewest tiles."""
    tokens, costs = block_tokens(bucket, MEDIUM_TILE_M), {}
    for rank, form in enumerate(SMALL_FORMS if tokens <= SMALL_TILE_M else FORMS):
        for schedule in _splittings(card, shape, Schedule(tokens, *form), bucket, max_splits):
            strips = _turns(card, tile(card, shape, schedule), bucket) * form.row_warps * form.warp_strips
            tiles = strips * shape.strip_tiles / schedule.splits + (schedule.splits > 1) * MEETING_TILES
            costs[schedule] = tiles * (1 + RANK_COST * rank)
    return sorted(costs, key=costs.__getitem__)


def roomy_schedules(card: Card, shape: MatrixShape, bucket: int, max_splits: int) -> Iterator[Schedule]:
    """For `roomy_cycles` to rank. Large blocks decode less often, and smaller ones may fill the card better."""
    for tokens in dict.fromkeys(block_tokens(bucket, most) for most in (LARGE_TILE_M, MEDIUM_TILE_M)):
        for form in FORMS + ROOMY_FORMS:
            yield from _splittings(card, shape, Schedule(tokens, *form), bucket, max_splits)


def roomy_cycles(card: Card, tiling: Tiling, tokens: int) -> float:
    """Those of the busiest multiprocessor. Memory is left out, so it does not hold for small blocks."""
    schedule, shape, ring = tiling.schedule, tiling.shape, tiling.main_ring
    turns = _turns(card, tiling, tokens)
    waves = ceil_div(turns, schedule.resident)
    products = ring.block_strips * (main_segment(shape).format.bits * DECODE_CYCLES + schedule.tokens * PRODUCT_CYCLES)
    moves = schedule.tokens * (schedule.row_warps * READ_CYCLES + COPY_CYCLES)
    tile_cycles = turns * (products + moves) + waves * STAGE_WAIT_CYCLES / ring.stage_tiles
    sums = waves * schedule.tokens * ring.block_strips
    cycles = tile_cycles * shape.strip_tiles / schedule.splits + sums * schedule.column_warps * STORE_CYCLES
    if schedule.splits > 1:
        cycles += MEETING_CYCLES + sums * schedule.splits * JOIN_CYCLES
    return cycles


def has_registers_for_integers(schedule: Schedule) -> bool:
    most = CROWDED_INTEGER_TOKENS if _is_crowded(schedule) else ROOMY_INTEGER_TOKENS
    return schedule.warp_strips == 1 or schedule.tokens <= most


def _has_registers(card: Card, shape: MatrixShape, schedule: Schedule) -> bool:
    crowded, large, volta = _is_crowded(schedule), schedule.tokens > MEDIUM_TILE_M, card.tier == VOLTA
    if (large and crowded) or schedule.tokens > WARP_TOKENS * schedule.threads // WARP:
        return False
    middling = all(MIN_CODE_BITS < part.format.bits < BULKY_BITS for part in shape.segments)
    bulky = is_bulky(shape) or (volta and not middling)
    tight = crowded or large or (volta and schedule.tokens > SMALL_TILE_M)
    return not (bulky and tight and schedule.warp_strips > 1)


def _is_crowded(schedule: Schedule) -> bool:
    return schedule.threads * schedule.resident > ROOMY_THREADS


def _splittings(card: Card, shape: MatrixShape, whole: Schedule, tokens: int, max_splits: int) -> list[Schedule]:
    """Columns are split only until the card is full. Empty if the threads would run out of registers."""
    if not _has_registers(card, shape, whole):
        return []
    blocks = tile(card, shape, whole).shares * ceil_div(tokens, whole.tokens)
    filling = ceil_div(whole.resident * card.sm_count, blocks)
    most = min(max_splits, filling, shape.strip_tiles // SPLIT_TILES)
    return [whole, *(replace(whole, splits=splits) for splits in range(2, most + 1))]


def _turns(card: Card, tiling: Tiling, tokens: int) -> int:
    """The blocks of the busiest multiprocessor. With fewer than are resident, it would only wait more."""
    blocks = tiling.shares * tiling.schedule.splits * ceil_div(tokens, tiling.schedule.tokens)
    return max(ceil_div(blocks, card.sm_count), tiling.schedule.resident)

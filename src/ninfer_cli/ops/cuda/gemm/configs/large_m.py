"""The schedules of `gemm/mma.cu` past 16 tokens, and what they are expected to cost."""

from collections.abc import Iterator
from dataclasses import replace

from ninfer_cli.artifact.quant.formats import GGUF_BLOCKS, round_up
from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import VOLTA
from ninfer_cli.ops.cuda.gemm.tiling import MIN_CODE_BITS, MmaPlan, Schedule, forms, main_segment, plan_mma
from ninfer_cli.ops.cuda.runtime.workspace import WARP, ceil_div
from ninfer_cli.ops.cuda.weights.layout import MatrixShape

MMA_TOKENS = 8
SMALL_TILE_M, MEDIUM_TILE_M, LARGE_TILE_M = 32, 64, 96
"""The most in a block of `SMALL_FORMS`, of `FORMS`, and of those that are not crowded on `LARGE_TILE_TIERS`."""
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
LARGE_TILE_TIERS = (86, 89, 90, 120)
"""On the others, large blocks and teams of one warp run out of registers, or on Turing of shared memory."""
BULKY_BITS = 8
ROOMY_THREADS = 256
"""With more on a multiprocessor, or in a large block, a warp has registers for only one strip of a bulky format.
Volta's products take more registers, so there the slimmest codes count too, and every block that is not small."""
CROWDED_INTEGER_TOKENS, ROOMY_INTEGER_TOKENS = 48, 80
"""The most for a warp that multiplies several strips as integers."""
WARP_TOKENS = 22
"""The most whose squares a warp has registers for."""
MAX_SPLIT_K = 4
MIN_SPLIT_TILES = 24
"""The fewest tiles of a strip that are worth a block of their own."""
SPLIT_K_TILES = 80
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
STORE_CYCLES, JOIN_CYCLES, SPLIT_K_CYCLES = 4.9, 1.7, 10_500


def is_register_heavy(shape: MatrixShape) -> bool:
    """Whether decoding takes many registers: for wide codes, or for the steps and offsets of ggml's blocks."""
    blocks = any(segment.format.layout == GGUF_BLOCKS for segment in shape.segments)
    return blocks or main_segment(shape).format.bits >= BULKY_BITS


def even_tile_m(tokens: int, most: int) -> int:
    """Of the narrowest blocks that take these tokens in no more of them than blocks of `most` do."""
    return round_up(ceil_div(tokens, ceil_div(tokens, most)), MMA_TOKENS)


def balanced_configs(card: Card, shape: MatrixShape, bucket: int, max_split_k: int) -> list[Schedule]:
    """The first is the one that leaves its busiest multiprocessor the fewest tiles."""
    tokens, costs = even_tile_m(bucket, MEDIUM_TILE_M), {}
    for rank, form in enumerate(SMALL_FORMS if tokens <= SMALL_TILE_M else FORMS):
        for config in _splittings(card, shape, Schedule(tokens, *form), bucket, max_split_k):
            strips = _sm_blocks(card, plan_mma(card, shape, config), bucket) * form.warps_n * form.warp_strips
            tiles = strips * shape.strip_tiles / config.split_k + (config.split_k > 1) * SPLIT_K_TILES
            costs[config] = tiles * (1 + RANK_COST * rank)
    return sorted(costs, key=costs.__getitem__)


def cost_model_configs(card: Card, shape: MatrixShape, bucket: int, max_split_k: int) -> Iterator[Schedule]:
    """For `mma_cycles` to rank. Large blocks decode less often, and smaller ones may fill the card better."""
    for tokens in dict.fromkeys(even_tile_m(bucket, most) for most in (LARGE_TILE_M, MEDIUM_TILE_M)):
        for form in FORMS + ROOMY_FORMS:
            yield from _splittings(card, shape, Schedule(tokens, *form), bucket, max_split_k)


def mma_cycles(card: Card, plan: MmaPlan, tokens: int) -> float:
    """Those of the busiest multiprocessor. Memory is left out, so it does not hold for small blocks."""
    config, shape, pipeline = plan.config, plan.shape, plan.main_pipeline
    sm_blocks = _sm_blocks(card, plan, tokens)
    waves = ceil_div(sm_blocks, config.blocks_per_sm)
    products = pipeline.block_strips * (
        main_segment(shape).format.bits * DECODE_CYCLES + config.tile_m * PRODUCT_CYCLES
    )
    moves = config.tile_m * (config.warps_n * READ_CYCLES + COPY_CYCLES)
    tile_cycles = sm_blocks * (products + moves) + waves * STAGE_WAIT_CYCLES / pipeline.stage_tiles
    sums = waves * config.tile_m * pipeline.block_strips
    cycles = tile_cycles * shape.strip_tiles / config.split_k + sums * config.warps_k * STORE_CYCLES
    if config.split_k > 1:
        cycles += SPLIT_K_CYCLES + sums * config.split_k * JOIN_CYCLES
    return cycles


def has_registers_for_int8(config: Schedule) -> bool:
    most = CROWDED_INTEGER_TOKENS if _is_crowded(config) else ROOMY_INTEGER_TOKENS
    return config.warp_strips == 1 or config.tile_m <= most


def _has_registers(card: Card, shape: MatrixShape, config: Schedule) -> bool:
    crowded, large, volta = _is_crowded(config), config.tile_m > MEDIUM_TILE_M, card.tier == VOLTA
    if (large and crowded) or config.tile_m > WARP_TOKENS * config.threads // WARP:
        return False
    middling = all(MIN_CODE_BITS < part.format.bits < BULKY_BITS for part in shape.segments)
    bulky = is_register_heavy(shape) or (volta and not middling)
    tight = crowded or large or (volta and config.tile_m > SMALL_TILE_M)
    return not (bulky and tight and config.warp_strips > 1)


def _is_crowded(config: Schedule) -> bool:
    return config.threads * config.blocks_per_sm > ROOMY_THREADS


def _splittings(card: Card, shape: MatrixShape, whole: Schedule, tokens: int, max_split_k: int) -> list[Schedule]:
    """Columns are split only until the card is full. Empty if the threads would run out of registers."""
    if not _has_registers(card, shape, whole):
        return []
    blocks = plan_mma(card, shape, whole).blocks_n * ceil_div(tokens, whole.tile_m)
    filling = ceil_div(whole.blocks_per_sm * card.sm_count, blocks)
    most = min(max_split_k, filling, shape.strip_tiles // MIN_SPLIT_TILES)
    return [whole, *(replace(whole, split_k=split_k) for split_k in range(2, most + 1))]


def _sm_blocks(card: Card, plan: MmaPlan, tokens: int) -> int:
    """The blocks of the busiest multiprocessor. With fewer than are resident, it would only wait more."""
    blocks = plan.blocks_n * plan.config.split_k * ceil_div(tokens, plan.config.tile_m)
    return max(ceil_div(blocks, card.sm_count), plan.config.blocks_per_sm)

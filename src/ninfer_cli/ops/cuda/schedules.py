"""The ways to run `project.cu`, and what each comes to for a matrix."""

from dataclasses import dataclass
from functools import cache

from ninfer_cli.artifact.formats import round_up
from ninfer_cli.gpu.device import Kernel
from ninfer_cli.ops.cuda.matrices import SIDE_ROWS, TILE_COLUMNS, Segment, Shape, tile_bytes
from ninfer_cli.ops.cuda.workspace import BF16_BYTES, FP32_BYTES, WARP, ceil_div

KIB = 1024
INPUT_PADDING = 32
SHARED_ALIGNMENT = 16


@dataclass(frozen=True)
class Schedule:
    """Strips and tiles are for the format that holds most of a matrix. Other formats get as many bytes."""

    row_warps: int
    column_warps: int
    warp_strips: int
    warp_tiles: int
    """Of each strip in a stage."""
    ring_kib: int
    resident: int
    """Blocks whose registers must fit a multiprocessor."""
    splits: int = 1
    prefetch_kib: int = 0
    """How much of the matrix the previous projection brings into L2."""
    prefetch_skip: int = 1
    line_bytes: int = 128


@dataclass(frozen=True)
class Ring:
    """A segment's template arguments."""

    block_strips: int
    stage_tiles: int
    depth: int


@dataclass(frozen=True)
class Tiling:
    """A schedule worked out for one shape and width."""

    schedule: Schedule
    shape: Shape
    tokens: int
    rings: tuple[Ring, ...]
    shares: int
    shared_bytes: int

    @cache  # noqa: B019 (tilings are cached for good themselves)
    def kernel(self, epilogue: str) -> Kernel:
        schedule = self.schedule
        return Kernel.of(
            "project",
            schedule.row_warps * schedule.column_warps * WARP,
            self.shared_bytes,
            Weights=self.shape.type_name([(ring.block_strips, ring.stage_tiles, ring.depth) for ring in self.rings]),
            Epilogue=epilogue,
            TOKENS=self.tokens,
            ROW_WARPS=schedule.row_warps,
            SPLITS=schedule.splits,
            RESIDENT=schedule.resident,
        )


def main_segment(shape: Shape) -> Segment:
    return max(shape.segments, key=shape.segment_bytes)


@cache
def tile(shape: Shape, tokens: int, schedule: Schedule) -> Tiling:
    rings = []
    shares = shared_bytes = 0
    for segment in shape.segments:
        ring = _ring(shape, segment, tokens, schedule)
        sums_bytes = schedule.column_warps * tokens * (ring.block_strips * SIDE_ROWS + 1) * 2 * FP32_BYTES
        ring_bytes = ring.depth * _stage_bytes(segment, tokens, ring.block_strips, ring.stage_tiles)
        shared_bytes = max(shared_bytes, ring_bytes, sums_bytes)
        shares += ceil_div(segment.strips, ring.block_strips)
        rings.append(ring)
    shared_bytes = round_up(shared_bytes + tokens * FP32_BYTES, SHARED_ALIGNMENT)
    return Tiling(schedule, shape, tokens, tuple(rings), shares, shared_bytes)


def _ring(shape: Shape, segment: Segment, tokens: int, schedule: Schedule) -> Ring:
    ratio = tile_bytes(main_segment(shape).format) / tile_bytes(segment.format)
    warp_strips = max(int(schedule.warp_strips * ratio + 0.25), 1)
    block_strips = schedule.row_warps * warp_strips
    warp_tiles = min(schedule.warp_tiles, ceil_div(shape.strip_tiles, schedule.column_warps))

    def depth() -> int:
        stage_bytes = _stage_bytes(segment, tokens, block_strips, warp_tiles * schedule.column_warps)
        return schedule.ring_kib * KIB // stage_bytes

    while warp_tiles > 1 and depth() < 3:
        warp_tiles -= 1
    stage_tiles = warp_tiles * schedule.column_warps
    stages = ceil_div(shape.strip_tiles, stage_tiles * schedule.splits)
    return Ring(block_strips, stage_tiles, max(min(depth(), stages), 2))


def _stage_bytes(segment: Segment, tokens: int, block_strips: int, stage_tiles: int) -> int:
    inputs = tokens * (stage_tiles * TILE_COLUMNS + INPUT_PADDING) * BF16_BYTES
    return block_strips * stage_tiles * tile_bytes(segment.format) + inputs

"""The kernel and the grid of one grouped GEMM: `gemm/grouped.cu`, or on Hopper `gemm/grouped_wgmma.cu`."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import NamedTuple

from ninfer_cli.gpu.device import Card, Grid, Kernel
from ninfer_cli.gpu.tiers import HOPPER, TIERS
from ninfer_cli.ops.cuda.gemm.configs.wgmma import INPUT_ROW_BYTES, MIN_DEPTH, WARPGROUP_WARPS
from ninfer_cli.ops.cuda.gemm.tiling import (
    ACTIVATIONS,
    BLOCK_OVERHEAD_BYTES,
    GATED_STORES,
    STORE_BF16,
    SegmentPipeline,
    TileConfig,
    mma_kernel,
    plan_mma,
)
from ninfer_cli.ops.cuda.runtime.workspace import WARP, ceil_div
from ninfer_cli.ops.cuda.weights.layout import TILE_COLUMNS, MatrixShape, range_bytes, tile_bytes
from ninfer_cli.ops.protocol import Activation

CONSUMERS = 4
"""The warpgroups that multiply. One more loads."""
SHARED_SLACK = 1.25
"""A stage may grow by this factor to hold more of a shared expert's larger tiles."""
MAX_DEPTH = 12
SMEM_OVERHEAD_BYTES = 1024 + 2 * MAX_DEPTH * 8
"""Shared memory for aligning the swizzled tiles, and for the mbarriers."""


class Projection(NamedTuple):
    """The up or the down of the experts."""

    shape: MatrixShape
    shared: MatrixShape | None
    """The shared expert's, if the same launch multiplies by it."""
    gathers: bool
    """Whether the input has a row for each token, rather than for each pair."""
    activation: Activation
    biased: bool

    @property
    def shapes(self) -> tuple[MatrixShape, MatrixShape]:
        return self.shape, self.shared or self.shape

    @property
    def switches(self) -> dict[str, bool]:
        return {"HAS_SHARED": self.shared is not None, "GATHERS": self.gathers}


class WgmmaTile(NamedTuple):
    tile_m: int
    stage_tiles: int

    @property
    def name(self) -> str:
        return "wgmma-n{}-t{}".format(*self)


@dataclass(frozen=True)
class GroupedGemm:
    resident: Kernel
    """The kernel for experts that are all on the GPU."""
    blocks_n: int
    persistent_blocks: int = 0
    """If not 0, this many blocks share all the work."""

    def kernel(self, cached: bool) -> Kernel:
        return self._cached if cached else self.resident

    def grid(self, groups: int) -> Grid:
        if self.persistent_blocks:
            return min(self.persistent_blocks, self.blocks_n * groups), 1, 1
        return self.blocks_n, groups, 1

    @cached_property
    def _cached(self) -> Kernel:
        return replace(self.resident, parameters=tuple((dict(self.resident.parameters) | {"CACHED": True}).items()))


def mma_gemm(card: Card, projection: Projection, config: TileConfig) -> GroupedGemm | None:
    """Returns None unless the config reaches its `blocks_per_sm`."""
    own = shared = plan_mma(card, projection.shape, config)
    if projection.shared:
        # Its pipeline keeps within the others' shared memory if it can, so that no fewer blocks fit on an SM.
        share = replace(card, block_shared_bytes=own.shared_bytes)
        shared = plan_mma(share, projection.shared, config._replace(blocks_per_sm=1))
    shared_bytes = max(own.shared_bytes, shared.shared_bytes)
    fitting = (card.block_shared_bytes + BLOCK_OVERHEAD_BYTES) // (shared_bytes + BLOCK_OVERHEAD_BYTES)
    if min(own.wave // card.sm_count, fitting) < config.blocks_per_sm:
        return None
    store = GATED_STORES[projection.activation] if own.shape.paired else STORE_BF16
    epilogue = f"Biased<{store}>" if projection.biased else store
    dense = mma_kernel(replace(own, pdl=own.pdl and not projection.gathers), epilogue)
    parameters = dict(dense.parameters) | projection.switches
    parameters |= {"SharedWeights": shared.shape.tuned_type_name(shared.pipelines), "CACHED": False}
    parameters["PAIRED"] = own.shape.paired
    return GroupedGemm(Kernel.of("gemm/grouped", config.threads, shared_bytes, **parameters), own.blocks_n)


def wgmma_gemm(card: Card, projection: Projection, tile: WgmmaTile) -> GroupedGemm | None:
    """Returns None unless the card is a Hopper, and whole warpgroups and tiles cover the matrix."""
    shape, strips = projection.shape, CONSUMERS * WARPGROUP_WARPS
    if not card.capability == card.tier == HOPPER or card.block_shared_bytes < TIERS[HOPPER].block_shared_bytes:
        return None
    if len(shape.segments) > 1 or shape.strips % WARPGROUP_WARPS or shape.columns % TILE_COLUMNS:
        return None
    own_format, shared_format = (each.segments[0].format for each in projection.shapes)
    tiles = gcd(tile.stage_tiles, shape.strip_tiles)
    shared_tiles = tiles
    while shared_tiles > 1 and shared_tiles * tile_bytes(shared_format) > SHARED_SLACK * tiles * tile_bytes(own_format):
        shared_tiles //= 2
    strip_bytes = max(range_bytes(own_format, tiles), range_bytes(shared_format, shared_tiles))
    stage_bytes = tiles * tile.tile_m * INPUT_ROW_BYTES + strips * strip_bytes
    depth = min((card.block_shared_bytes - SMEM_OVERHEAD_BYTES) // stage_bytes, MAX_DEPTH)
    if depth < MIN_DEPTH:
        return None
    own, shared = (
        each.tuned_type_name((SegmentPipeline(strips, count, depth),))
        for each, count in zip(projection.shapes, (tiles, shared_tiles), strict=True)
    )
    kernel = Kernel.of(
        "gemm/grouped_wgmma",
        (CONSUMERS + 1) * WARPGROUP_WARPS * WARP,
        depth * stage_bytes + SMEM_OVERHEAD_BYTES,
        Weights=own,
        SharedWeights=shared,
        Activation=ACTIVATIONS[projection.activation],
        BIASED=projection.biased,
        TILE_M=tile.tile_m,
        STAGE_TILES=tiles,
        STRIP_BYTES=strip_bytes,
        DEPTH=depth,
        CACHED=False,
        **projection.switches,
    )
    return GroupedGemm(kernel, ceil_div(shape.strips, strips), card.sm_count)

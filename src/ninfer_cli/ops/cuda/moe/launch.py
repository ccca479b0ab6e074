"""Launches an MoE layer; see `kernels/moe/common.cuh`. The host never learns which experts are chosen."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from ninfer_cli.artifact.quant.formats import round_up
from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import NULL, Card, Kernel, Pointer
from ninfer_cli.gpu.tiers import HOPPER, VOLTA
from ninfer_cli.ops.cuda.gemm.epilogues import Norm
from ninfer_cli.ops.cuda.gemm.launch import THREADS, GemmLauncher, Hidden
from ninfer_cli.ops.cuda.gemm.tiling import ACTIVATIONS, STORE_BF16, STORE_FP32
from ninfer_cli.ops.cuda.moe.configs import GroupedPlan, MoeOperation
from ninfer_cli.ops.cuda.moe.tables import BiasTables, RoutingTable
from ninfer_cli.ops.cuda.offload.expert_cache import DOWN, LOOKUP_WARPS, UP, ExpertCache
from ninfer_cli.ops.cuda.runtime.dispatch import Dispatcher
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, VECTOR, WARP, Rows, Workspace, ceil_div
from ninfer_cli.ops.cuda.weights.decoders import HEADER_BYTES
from ninfer_cli.ops.cuda.weights.layout import (
    HEADER_TILES,
    SIDE_ROWS,
    TILE_COLUMNS,
    TILE_ROWS,
    Matrix,
    MatrixShape,
    coalesce,
    range_bytes,
)
from ninfer_cli.ops.protocol import Moe

ROUTE_WARPS = 4
UP_WARPS = 4
MIN_DOWN_TILES, MAX_DOWN_WARPS = 8, 16
"""Several warps of `moe/down.cu` divide a wide expert's strip, within these limits."""
SORT_WARPS = 8
MAX_EXPERTS = 2048
MAX_TOP_K = 23
MAX_BUFFERS_BYTES, MAX_DIVIDED_BUFFERS_BYTES = 80 << 10, 88 << 10
VECTOR_BYTES = 16
INT_BYTES = 4
CHOICE_BYTES = 8
GROUP_BYTES = 16
COUNTER_BYTES = 32
WARP_BYTES = SIDE_ROWS * 2 * FP32_BYTES + VECTOR_BYTES
"""Shared memory for one warp's sums and choice in `moe/up.cu` and `moe/down.cu`."""
LONE_MARGIN_BYTES = 2560
"""A block that asks for this much more than half of the shared memory has an SM to itself."""
SELF_ROUTED_TOKENS = 1
"""Up to here those two kernels do the top-k themselves, which saves a launch. With more tokens it gains nothing."""


@dataclass(frozen=True)
class ExpertWeights:
    """One projection of all experts. `matrix` stacks them for loading; kernels are given one expert's `shape`."""

    matrix: Matrix
    shape: MatrixShape

    @classmethod
    def of(cls, experts: Sequence[Matrix]) -> "ExpertWeights":
        shape = experts[0].shape
        if any(expert.shape != shape for expert in experts):
            raise NinferError("the experts of one layer are stored in different formats; only --backend cpu can run it")
        pieces = coalesce(piece for expert in experts for piece in expert.pieces)
        return cls(Matrix(replace(shape, segments=shape.segments * len(experts)), pieces, ()), shape)


class SharedWeights(NamedTuple):
    up: Matrix
    down: Matrix


@dataclass(frozen=True)
class MoeWeights:
    router: Matrix
    """With a gated shared expert, the router's second output is its score."""
    ups: ExpertWeights
    """Each expert's gate and up, paired if they are stored alike."""
    downs: ExpertWeights
    shared: SharedWeights | None
    top_k: int


class SortedPairs(NamedTuple):
    """The outputs of `moe/sort.cu`."""

    ranks: Pointer
    starts: Pointer
    members: Pointer
    groups: Pointer
    max_groups: int


class MoeLayer:
    def __init__(
        self,
        workspace: Workspace,
        dispatcher: Dispatcher,
        gemms: GemmLauncher,
        moe: Moe,
        weights: MoeWeights,
        cache: ExpertCache | None,
    ) -> None:
        """With a `cache`, the routed experts are on the host."""
        (_, experts), (shared_at, _) = weights.router.outputs[0], weights.router.outputs[-1]
        if weights.top_k > MAX_TOP_K or experts > MAX_EXPERTS:
            raise NinferError(
                f"{weights.top_k} of {experts:,} experts need --backend cpu; "
                f"the GPU takes {MAX_TOP_K} of {MAX_EXPERTS:,}"
            )
        self._workspace = workspace
        self._dispatcher = dispatcher
        self._gemms = gemms
        self._weights = weights
        card, top_k, up, down = workspace.card, weights.top_k, weights.ups.shape, weights.downs.shape
        self._table = RoutingTable(workspace, moe.routing, experts)
        self._biases = moe.expert_biases and BiasTables(workspace, moe.expert_biases, up)
        shared, biased = tuple(each.shape for each in weights.shared or ()), self._biases is not None
        self._operation = MoeOperation(up, down, experts, top_k, shared, moe.activation, biased)

        stride = weights.router.shape.rows
        routing = {"EXPERTS": experts, "TOP_K": top_k, "STRIDE": stride, "SHARED_SCORE_COLUMN": shared_at}
        routing |= self._table.parameters
        self._route = Kernel.of("moe/route", ROUTE_WARPS * WARP, **routing)
        host = (weights.ups.matrix.buffer, weights.downs.matrix.buffer)
        self._cached = cache and cache.layer(host, (up.size, down.size), routing)
        up_tiles, common = (
            ceil_div(up.strip_tiles, UP_WARPS),
            {**routing, "CACHED": cache is not None, "BIASED": biased},
        )
        has_shared = weights.shared is not None
        shared_up, shared_down = (each.shape for each in weights.shared) if weights.shared else (up, down)
        runs, shared_runs = down.columns // SIDE_ROWS, has_shared * shared_down.columns // SIDE_ROWS
        self._token_runs = shared_runs + top_k * runs
        own = {"RUNS": runs, "PAIRED": up.paired, "SHARED_RUNS": shared_runs, "SHARED_PAIRED": shared_up.paired}
        activation = {"Activation": ACTIVATIONS[moe.activation]}
        self._up = _gemv_kernel(card, "moe/up", UP_WARPS, up, shared_up, up_tiles, {**common, **own, **activation})
        common["HAS_SHARED"] = has_shared
        parts = max(min(down.strip_tiles // MIN_DOWN_TILES, MAX_DOWN_WARPS // (top_k + has_shared)), 1)
        down_warps, down_tiles = parts * (top_k + has_shared), ceil_div(down.strip_tiles, parts)
        self._down = _gemv_kernel(card, "moe/down", down_warps, down, shared_down, down_tiles, common, parts > 1)
        # PDL places blocks wherever earlier kernels leave room, and one token's GEMVs last as long as the busiest SM.
        self._spreads = card.tier == HOPPER and down.strips <= card.sm_count and cache is None
        lone_bytes = max(self._down.shared_bytes, card.block_shared_bytes // 2 + LONE_MARGIN_BYTES)
        self._lone_down = replace(self._down, shared_bytes=lone_bytes)
        self._sorter = Kernel.of("moe/sort", SORT_WARPS * WARP, SORT_WARPS * 2 * INT_BYTES, WIDTH=up.columns, **routing)
        self._combine = Kernel.of(
            "moe/combine", THREADS, THREADS // WARP * FP32_BYTES, WIDTH=up.columns, TOP_K=top_k, HAS_SHARED=has_shared
        )

    def add(self, hidden: Hidden, norm: Norm) -> Hidden:
        return self.add_to(hidden.residual, hidden, hidden, norm, self.pick(hidden.normed.tokens))

    def pick(self, tokens: int) -> GroupedPlan | None:
        """Choose the experts' config. Call it before any GEMM, as autotuning credits a call to its first pick."""
        return self._dispatcher.pick(self._operation, tokens)

    def add_to(
        self, target: Pointer, hidden: Hidden, router_input: Hidden, norm: Norm, plan: GroupedPlan | None
    ) -> Hidden:
        """Adds the experts' output for `hidden` to the fp32 rows at `target`, and normalises those."""
        workspace, router, tokens = self._workspace, self._weights.router, hidden.normed.tokens
        scores = workspace.scratch(Scratch.MOE_SCORES, tokens * router.shape.rows * FP32_BYTES)
        self._gemms.store(router_input, router, STORE_FP32, scores)
        choices, cached = NULL, self._cached
        if plan or cached or tokens > SELF_ROUTED_TOKENS:
            choices = workspace.scratch(Scratch.MOE_CHOICES, tokens * (self._weights.top_k + 1) * CHOICE_BYTES)
        table = self._table.pointer
        if plan:
            found = self._sort(hidden, scores, choices, plan)
            with cached.cache.fetching(cached, NULL, table, choices, tokens, gemv=False) if cached else nullcontext():
                return self._grouped(target, hidden, choices, norm, plan, found)
        if routed := tokens > (LOOKUP_WARPS if cached else SELF_ROUTED_TOKENS):
            workspace.launch(self._route, (ceil_div(tokens, ROUTE_WARPS), 1, 1), scores, tokens, choices, table)
        unrouted = NULL if routed else scores
        with cached.cache.fetching(cached, unrouted, table, choices, tokens, gemv=True) if cached else nullcontext():
            return self._gemv(target, hidden, scores, choices, norm)

    def _experts(self, projection: int) -> tuple[Pointer, int]:
        """The array and the stride that `locate` in `moe/cache.cuh` takes."""
        stacked = (self._weights.ups, self._weights.downs)[projection]
        return (
            self._cached.locations(projection) if self._cached else (stacked.matrix.buffer.pointer, stacked.shape.size)
        )

    def _bias_table(self, projection: int) -> Pointer:
        return self._biases.pointer(projection) if self._biases else NULL

    def _gemv(self, target: Pointer, hidden: Hidden, scores: Pointer, choices: Pointer, norm: Norm) -> Hidden:
        workspace, weights, normed = self._workspace, self._weights, hidden.normed
        shared_up, shared_down = (each.buffer.pointer for each in weights.shared) if weights.shared else (NULL, NULL)
        rows = workspace.rows(Scratch.ACTIVATIONS, normed.tokens, self._token_runs * SIDE_ROWS)
        spreads = self._spreads and normed.tokens == 1
        workspace.launch(
            self._up,
            (self._token_runs, normed.tokens, 1),
            *(*self._experts(UP), shared_up, scores, choices),
            *(normed.pointer, hidden.squares or NULL, hidden.norm.eps, rows.pointer),
            *(self._table.pointer, self._bias_table(UP)),
            pdl=not spreads,
        )
        squares = workspace.scratch(Scratch.SQUARES, normed.tokens * normed.width // TILE_ROWS * FP32_BYTES)
        workspace.launch(
            self._lone_down if spreads else self._down,
            (normed.width // TILE_ROWS, normed.tokens, 1),
            *(*self._experts(DOWN), shared_down, scores, choices, rows.pointer),
            *(target, norm.factor.pointer, normed.pointer, squares, self._table.pointer, self._bias_table(DOWN)),
        )
        return Hidden(target, norm, normed, squares)

    def _sort(self, hidden: Hidden, scores: Pointer, choices: Pointer, plan: GroupedPlan) -> SortedPairs:
        """Routes the tokens, and leaves `hidden.normed` as the plan's GEMMs read it."""
        workspace, tokens, experts = self._workspace, hidden.normed.tokens, self._operation.experts
        pairs = tokens * self._weights.top_k
        max_groups = min(pairs // plan.group_size + experts, pairs) + plan.with_shared * ceil_div(
            tokens, plan.group_size
        )
        found = SortedPairs(
            ranks=workspace.scratch(Scratch.MOE_RANKS, pairs * INT_BYTES),
            starts=workspace.scratch(Scratch.MOE_STARTS, experts * INT_BYTES),
            members=workspace.scratch(Scratch.MOE_MEMBERS, (experts + 1) * tokens * INT_BYTES),
            groups=workspace.scratch(Scratch.MOE_GROUPS, max_groups * GROUP_BYTES),
            max_groups=max_groups,
        )
        counters = workspace.scratch(Scratch.MOE_COUNTERS, (experts + 1) * COUNTER_BYTES)
        normalises = plan.permuted or hidden.squares is not None
        workspace.launch(
            self._sorter,
            (ceil_div(tokens, SORT_WARPS), 1 + normalises, 1),
            *(scores, tokens, choices, counters, *found, plan.group_size, int(plan.with_shared)),
            *(hidden.residual, hidden.norm.factor.pointer, hidden.norm.eps, hidden.normed.pointer, int(plan.permuted)),
            self._table.pointer,
        )
        return found

    def _grouped(
        self, target: Pointer, hidden: Hidden, choices: Pointer, norm: Norm, plan: GroupedPlan, found: SortedPairs
    ) -> Hidden:
        workspace, weights, gemms, normed = self._workspace, self._weights, self._gemms, hidden.normed
        tokens, pairs = normed.tokens, normed.tokens * weights.top_k
        outputs = workspace.rows(Scratch.LINEAR_OUTPUT, pairs + tokens, normed.width)
        if weights.shared and not plan.with_shared:
            inner = gemms.swiglu(Hidden(NULL, norm, normed), weights.shared.up, self._operation.activation)
            last_rows = outputs.pointer + pairs * normed.width * BF16_BYTES
            gemms.store(Hidden(NULL, norm, inner), weights.shared.down, STORE_BF16, last_rows)
        inner = workspace.rows(Scratch.ACTIVATIONS, pairs + plan.with_shared * tokens, weights.downs.shape.columns)

        def multiply(projection: int, source: Rows, output: Rows) -> None:
            gemm = plan.gemms[projection]
            shared = weights.shared[projection].buffer.pointer if weights.shared else NULL
            with self._cached.cache.reading() if self._cached else nullcontext():
                workspace.launch(
                    gemm.kernel(cached=self._cached is not None),
                    gemm.grid(found.max_groups),
                    *(*self._experts(projection), shared, found.groups, found.max_groups, found.members),
                    *(source.pointer, output.pointer, self._bias_table(projection)),
                )

        if weights.ups.shape.paired:
            multiply(UP, normed, inner)
        else:
            both = workspace.rows(Scratch.TRANSIENT, pairs, weights.ups.shape.rows)
            multiply(UP, normed, both)
            gemms.gate(both.pointer, both.stride, VECTOR, both.width // 2, inner, self._operation.activation)
        multiply(DOWN, inner, outputs)
        workspace.launch(
            self._combine,
            (tokens, 1, 1),
            *(choices, found.ranks, found.starts, outputs.pointer),
            *(target, norm.factor.pointer, norm.eps, normed.pointer),
        )
        return Hidden(target, norm, normed)


def _gemv_kernel(
    card: Card,
    path: str,
    warps: int,
    shape: MatrixShape,
    shared: MatrixShape,
    warp_tiles: int,
    own: Mapping[str, int | str],
    divided: bool = False,
) -> Kernel:
    """Each warp's buffer holds `warp_tiles` of an expert's tiles if they fit, and at least one tile of either shape."""
    limit = (
        min(MAX_DIVIDED_BUFFERS_BYTES if divided else MAX_BUFFERS_BYTES, card.block_shared_bytes) // warps - WARP_BYTES
    )
    if divided:  # Its many warps take no more than their equal chunks need.
        warp_tiles = ceil_div(warp_tiles, ceil_div(_staged_bytes(shape, warp_tiles), limit))
    least = max(_staged_bytes(shape, 1), _staged_bytes(shared, 1))
    buffer_bytes = max(min(_staged_bytes(shape, warp_tiles), limit), least) // VECTOR_BYTES * VECTOR_BYTES
    types = {"Weights": shape.type_name, "SharedWeights": shared.type_name}
    shared_bytes = warps * (buffer_bytes + WARP_BYTES)
    # Volta's mma spills unless a block has all the registers. Elsewhere, one that is alone on its SM may need them.
    alone = (divided or not card.has_bf16) and 2 * shared_bytes > card.block_shared_bytes
    blocks_per_sm = 1 if card.tier == VOLTA or alone else 0
    sizes = {"WARP_BUFFER_BYTES": buffer_bytes, "BLOCKS_PER_SM": blocks_per_sm}
    return Kernel.of(path, warps * WARP, shared_bytes, **types, **own, **sizes)


def _staged_bytes(shape: MatrixShape, tiles: int) -> int:
    """Returns the shared memory for tiles and their activations. Tiles that share a header stay together."""
    whole = {
        part.format: round_up(tiles, HEADER_TILES if part.format in HEADER_BYTES else 1) for part in shape.segments
    }
    return max(range_bytes(format, count) + count * TILE_COLUMNS * BF16_BYTES for format, count in whole.items())

"""Launches an MoE layer; see `kernels/moe/common.cuh`. The host never learns which experts are chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import NULL, Card, Kernel, Pointer
from ninfer_cli.gpu.tiers import VOLTA
from ninfer_cli.ops.cuda.gemm.launch import THREADS, GemmLauncher, Hidden, Norm
from ninfer_cli.ops.cuda.gemm.tiling import STORE_BF16, STORE_FP32, STORE_SWIGLU, MmaPlan, mma_kernel
from ninfer_cli.ops.cuda.moe.configs import GroupedPlan, MoeOperation
from ninfer_cli.ops.cuda.runtime.dispatch import Dispatcher
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, WARP, Rows, Workspace, ceil_div
from ninfer_cli.ops.cuda.weights.layout import SIDE_ROWS, TILE_COLUMNS, TILE_ROWS, Matrix, MatrixShape, tile_bytes

ROUTE_WARPS = 4
UP_WARPS = 4
GROUP_THREADS = 1024
MAX_EXPERTS = 2048
MAX_TOP_K = 23
MAX_BUFFERS_BYTES = 80 << 10
VECTOR_BYTES = 16
INT_BYTES = 4
CHOICE_BYTES = 8
GROUP_BYTES = 12
WARP_BYTES = SIDE_ROWS * 2 * FP32_BYTES + VECTOR_BYTES
"""Shared memory for one warp's sums and choice in `moe/up.cu` and `moe/down.cu`."""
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
        pieces = tuple(piece for expert in experts for piece in expert.pieces)
        return cls(Matrix(replace(shape, segments=shape.segments * len(experts)), pieces, ()), shape)

    @property
    def arguments(self) -> tuple[Pointer, int]:
        return self.matrix.buffer.pointer, self.shape.size


@dataclass(frozen=True)
class MoeWeights:
    router: Matrix
    """The router's second output is the shared expert's score."""
    ups: ExpertWeights
    """Each expert's gate and up, paired."""
    downs: ExpertWeights
    shared_up: Matrix
    shared_down: Matrix
    top_k: int


@dataclass(frozen=True)
class _Kernels:
    route: Kernel
    up: Kernel
    down: Kernel
    scatter: Kernel
    combine: Kernel


class MoeLayer:
    def __init__(self, workspace: Workspace, dispatcher: Dispatcher, gemms: GemmLauncher, weights: MoeWeights) -> None:
        (_, experts), (shared_at, _) = weights.router.outputs
        if not (weights.ups.shape.paired and weights.shared_up.shape.paired):
            raise NinferError("an expert's gate and up are stored in different formats; only --backend cpu can run it")
        if weights.top_k > MAX_TOP_K or experts > MAX_EXPERTS:
            raise NinferError(
                f"{weights.top_k} of {experts:,} experts need --backend cpu; "
                f"the GPU takes {MAX_TOP_K} of {MAX_EXPERTS:,}"
            )
        self._workspace = workspace
        self._dispatcher = dispatcher
        self._gemms = gemms
        self._weights = weights
        self._operation = MoeOperation(weights.ups.shape, weights.downs.shape, experts, weights.top_k)
        shared = weights.shared_up.shape, weights.shared_down.shape
        self._kernels = _kernels(workspace.card, self._operation, *shared, weights.router.shape.rows, shared_at)

    def add(self, hidden: Hidden, norm: Norm) -> Hidden:
        workspace, router, tokens = self._workspace, self._weights.router, hidden.normed.tokens
        scores = workspace.scratch(Scratch.MOE_SCORES, tokens * router.shape.rows * FP32_BYTES)
        self._gemms.store(hidden, router, STORE_FP32, scores)
        choices = self._route(scores, tokens) if tokens > SELF_ROUTED_TOKENS else NULL
        if grouped := self._dispatcher.pick(self._operation, tokens):
            return self._grouped(hidden, choices, norm, grouped)
        return self._gemv(hidden, scores, choices, norm)

    def _route(self, scores: Pointer, tokens: int) -> Pointer:
        workspace = self._workspace
        choices = workspace.scratch(Scratch.MOE_CHOICES, tokens * (self._weights.top_k + 1) * CHOICE_BYTES)
        workspace.launch(self._kernels.route, (ceil_div(tokens, ROUTE_WARPS), 1, 1), scores, tokens, choices)
        return choices

    def _gemv(self, hidden: Hidden, scores: Pointer, choices: Pointer, norm: Norm) -> Hidden:
        workspace, weights, normed = self._workspace, self._weights, hidden.normed
        strips = weights.shared_up.shape.strips + weights.top_k * weights.ups.shape.strips
        rows = workspace.rows(Scratch.ACTIVATIONS, normed.tokens, strips * SIDE_ROWS)
        workspace.launch(
            self._kernels.up,
            (strips, normed.tokens, 1),
            *(*weights.ups.arguments, weights.shared_up.buffer.pointer, scores, choices),
            *(normed.pointer, hidden.squares or NULL, hidden.norm.eps, rows.pointer),
        )
        squares = workspace.scratch(Scratch.SQUARES, normed.tokens * normed.width // TILE_ROWS * FP32_BYTES)
        workspace.launch(
            self._kernels.down,
            (normed.width // TILE_ROWS, normed.tokens, 1),
            *(*weights.downs.arguments, weights.shared_down.buffer.pointer, scores, choices, rows.pointer),
            *(hidden.residual, norm.factor.pointer, normed.pointer, squares),
        )
        return Hidden(hidden.residual, norm, normed, squares)

    def _grouped(self, hidden: Hidden, choices: Pointer, norm: Norm, grouped: GroupedPlan) -> Hidden:
        workspace, weights, gemms = self._workspace, self._weights, self._gemms
        normed = gemms.scaled(hidden)
        tokens, pairs, experts = normed.tokens, normed.tokens * weights.top_k, self._operation.experts
        shared = workspace.rows(Scratch.MOE_SHARED, tokens, normed.width)
        inner = gemms.swiglu(Hidden(NULL, norm, normed), weights.shared_up)
        gemms.store(Hidden(NULL, norm, inner), weights.shared_down, STORE_BF16, shared.pointer)

        max_groups = min(pairs // grouped.group_size + experts, pairs)
        positions = workspace.scratch(Scratch.MOE_POSITIONS, pairs * INT_BYTES)
        groups = workspace.scratch(Scratch.MOE_GROUPS, max_groups * GROUP_BYTES)
        kernel = _group_kernel(experts, weights.top_k, grouped.group_size)
        workspace.launch(kernel, (1, 1, 1), choices, tokens, max_groups, positions, groups)
        sorted_rows = workspace.rows(Scratch.LINEAR_OUTPUT, pairs, normed.width)
        sorted_inner = workspace.rows(Scratch.ACTIVATIONS, pairs, weights.downs.shape.columns)
        workspace.launch(self._kernels.scatter, (tokens, 1, 1), normed.pointer, positions, sorted_rows.pointer)

        def multiply(stacked: ExpertWeights, plan: MmaPlan, epilogue: str, source: Rows, target: Rows) -> None:
            arguments = (*stacked.arguments, groups, source.pointer, source.stride, target.pointer, target.stride)
            workspace.launch(_grouped_kernel(plan, epilogue), (plan.blocks_n, max_groups, 1), *arguments)

        multiply(weights.ups, grouped.up, STORE_SWIGLU, sorted_rows, sorted_inner)
        multiply(weights.downs, grouped.down, STORE_BF16, sorted_inner, sorted_rows)
        workspace.launch(
            self._kernels.combine,
            (tokens, 1, 1),
            *(choices, positions, sorted_rows.pointer, shared.pointer),
            *(hidden.residual, norm.factor.pointer, norm.eps, hidden.normed.pointer),
        )
        return Hidden(hidden.residual, norm, hidden.normed)


@cache
def _kernels(
    card: Card, operation: MoeOperation, shared_up: MatrixShape, shared_down: MatrixShape, stride: int, shared_at: int
) -> _Kernels:
    top_k, width = operation.top_k, operation.up.columns
    routing = {"EXPERTS": operation.experts, "TOP_K": top_k, "STRIDE": stride, "SHARED_SCORE_COLUMN": shared_at}
    blocks_per_sm = 1 if card.tier == VOLTA else 0  # Volta's mma spills unless a block has all the registers

    def gemv(path: str, warps: int, shapes: tuple[MatrixShape, MatrixShape], wanted_bytes: int) -> Kernel:
        limit = min(MAX_BUFFERS_BYTES, card.block_shared_bytes) // warps - WARP_BYTES
        buffer_bytes = max(min(wanted_bytes, limit), *map(_staged_tile_bytes, shapes)) // VECTOR_BYTES * VECTOR_BYTES
        types = {"Weights": shapes[0].type_name(), "SharedWeights": shapes[1].type_name()}
        shared_bytes = warps * (buffer_bytes + WARP_BYTES)
        sizes = {"WARP_BUFFER_BYTES": buffer_bytes, "BLOCKS_PER_SM": blocks_per_sm}
        return Kernel.of(path, warps * WARP, shared_bytes, **types, **routing, **sizes)

    up_bytes = ceil_div(operation.up.strip_tiles, UP_WARPS) * _staged_tile_bytes(operation.up)
    down_bytes = operation.down.strip_tiles * _staged_tile_bytes(operation.down)
    return _Kernels(
        route=Kernel.of("moe/route", ROUTE_WARPS * WARP, 0, **routing),
        up=gemv("moe/up", UP_WARPS, (operation.up, shared_up), up_bytes),
        down=gemv("moe/down", top_k + 1, (operation.down, shared_down), down_bytes),
        scatter=Kernel.of("moe/scatter", THREADS, 0, WIDTH=width, TOP_K=top_k),
        combine=Kernel.of("moe/combine", THREADS, THREADS // WARP * FP32_BYTES, WIDTH=width, TOP_K=top_k),
    )


def _staged_tile_bytes(shape: MatrixShape) -> int:
    """Returns the shared memory that the matrix's largest tile takes with its activations."""
    return max(tile_bytes(segment.format) for segment in shape.segments) + TILE_COLUMNS * BF16_BYTES


@cache
def _group_kernel(experts: int, top_k: int, pairs: int) -> Kernel:
    shared_bytes = (3 * experts + 1) * INT_BYTES
    return Kernel.of("moe/group", GROUP_THREADS, shared_bytes, EXPERTS=experts, TOP_K=top_k, GROUP_PAIRS=pairs)


@cache
def _grouped_kernel(plan: MmaPlan, epilogue: str) -> Kernel:
    return replace(mma_kernel(replace(plan, pdl=False), epilogue), path="gemm/grouped")

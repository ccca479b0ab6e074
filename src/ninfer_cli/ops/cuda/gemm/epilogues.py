"""Launches the steps of an `Epilogue` that no GEMM fuses: those that need a whole row, and those after a table."""

from dataclasses import dataclass
from typing import NamedTuple

from ninfer_cli.gpu.device import NULL, Argument, Kernel, Pointer
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, VECTOR, WARP, Buffer, Rows, Workspace, ceil_div
from ninfer_cli.ops.cuda.support import OF_A_BRANCH, OF_A_TABLE, require_steps
from ninfer_cli.ops.cuda.weights.layout import Matrix, MatrixShape
from ninfer_cli.ops.protocol import Epilogue, RmsNorm

THREADS = 256
BRANCH_THREADS = 512
BRANCH_NORMS = 4


@dataclass(frozen=True)
class Norm:
    factor: Buffer
    eps: float

    @classmethod
    def of(cls, workspace: Workspace, norm: RmsNorm) -> "Norm":
        return cls(workspace.constant(norm.factor), float(norm.eps))


class Part(NamedTuple):
    """A branch, or one of the two that add up to it: fp32 rows, each as wide as the residual stream."""

    values: Pointer
    norm: Norm | None = None


class Finisher:
    """An epilogue with its constants on the device."""

    def __init__(self, workspace: Workspace, epilogue: Epilogue) -> None:
        self.epilogue = epilogue
        self._workspace = workspace
        self._bias = None if epilogue.bias is None else workspace.constant(epilogue.bias)
        self._norm = epilogue.norm and Norm.of(workspace, epilogue.norm)

    def rescale(self, values: Pointer, rows: int, width: int) -> None:
        """Applies the scale and the soft cap to fp32 values, in place."""
        require_steps(self.epilogue, OF_A_TABLE, "a table of tokens")
        scale, cap = self.epilogue.scale, self.epilogue.soft_cap
        kernel = Kernel.of("residual/rescale", THREADS, CAPPED=cap is not None)
        grid = (rows, ceil_div(width, THREADS * VECTOR), 1)
        self._workspace.launch(kernel, grid, values, width, float(scale), float(cap or 0))

    def add(self, residual: Pointer, norm: Norm, normed: Rows, first: Part, second: Part | None = None) -> None:
        """Adds the finished branch to the residual stream, and normalises the sum. Only two parts have norms."""
        require_steps(self.epilogue, OF_A_BRANCH, "a branch")
        features = {"BIASED": self._bias is not None, "NORMED": self._norm is not None, "TWO_PARTS": second is not None}
        shared_bytes = BRANCH_NORMS * BRANCH_THREADS // WARP * FP32_BYTES
        second = second or Part(NULL)
        self._workspace.launch(
            Kernel.of("residual/add_branch", BRANCH_THREADS, shared_bytes, WIDTH=normed.width, **features),
            (normed.tokens, 1, 1),
            *(first.values, *norm_arguments(first.norm), second.values, *norm_arguments(second.norm)),
            *(
                self._bias.pointer if self._bias else NULL,
                *norm_arguments(self._norm),
                float(self.epilogue.residual_scale),
            ),
            *(residual, *norm_arguments(norm), normed.pointer),
        )


@dataclass(frozen=True, eq=False)
class FinishedMatrix:
    """A use of a matrix with an epilogue."""

    matrix: Matrix
    finisher: Finisher

    @property
    def shape(self) -> MatrixShape:
        return self.matrix.shape

    @property
    def outputs(self) -> tuple[tuple[int, int], ...]:
        return self.matrix.outputs


AnyMatrix = Matrix | FinishedMatrix


def norm_arguments(norm: Norm | None) -> tuple[Argument, Argument]:
    return (norm.factor.pointer, norm.eps) if norm else (NULL, 0.0)

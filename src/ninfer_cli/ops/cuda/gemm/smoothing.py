"""The smoothing factors of INT8 GEMMs; see `kernels/scaled/smooth.cu`.

A model's outlier columns hardly depend on its input, so one pass of random tokens finds them when the backend starts.
The factors then stay as they are, and no token's rounding depends on the others in its pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import ml_dtypes
import numpy as np

from ninfer_cli.gpu.device import Kernel, Pointer
from ninfer_cli.ops.batch import PAGE_TOKENS, Span
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, Buffer, Rows, Workspace
from ninfer_cli.ops.cuda.weights.layout import TILE_COLUMNS, Matrix

THREADS = 512
SAMPLE_TOKENS = PAGE_TOKENS
SCATTER = 0x9E3779B1
"""A prime near 2**32 over the golden ratio, whose multiples spread evenly over any vocabulary."""


def sample_span(config: BackendConfig) -> Span:
    """Returns the span that the factors are found from. It overwrites slot 0 and page 0."""
    ids = [SCATTER * (index + 1) % config.tokenizer_size for index in range(min(SAMPLE_TOKENS, config.pass_tokens))]
    return Span(ids, 0, 0, np.zeros(1, np.int32))


class Smoothing:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._factors: dict[Matrix, Buffer] = {}
        self._observing = False

    @property
    def is_used(self) -> bool:
        return bool(self._factors)

    def factors(self, matrix: Matrix) -> Pointer:
        """Returns a bf16 for each column, padded to whole tiles. All are 1 until the matrix's input is observed."""
        if self._workspace.in_dry_run and matrix not in self._factors:
            ones = np.ones(matrix.shape.strip_tiles * TILE_COLUMNS, ml_dtypes.bfloat16)
            self._factors[matrix] = self._workspace.constant(ones.view(np.int32))
            self._workspace.kernels[_kernel(matrix)] = None
        return self._factors[matrix].pointer

    @contextmanager
    def observing(self) -> Iterator[None]:
        """The body launches the pass of `sample_span`."""
        self._observing = True
        try:
            yield
        finally:
            self._observing = False

    def observe(self, rows: Rows, matrix: Matrix) -> None:
        """Call with every GEMM's input, after any transform."""
        if self._observing and matrix in self._factors:
            arguments = (rows.pointer, rows.stride, min(rows.tokens, SAMPLE_TOKENS), self._factors[matrix].pointer)
            self._workspace.launch(_kernel(matrix), (1, 1, 1), *arguments)
            self._workspace.forbid_pdl()  # `scaled/weights.cu` reads the factors before its wait.


def _kernel(matrix: Matrix) -> Kernel:
    return Kernel.of("scaled/smooth", THREADS, SAMPLE_TOKENS * FP32_BYTES, WIDTH=matrix.shape.columns)

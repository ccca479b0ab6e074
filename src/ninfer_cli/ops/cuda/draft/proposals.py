"""Launches the kernels that turn a drafter's residual stream into drafts."""

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import NULL, Kernel, Pointer
from ninfer_cli.ops.batch import MAX_DRAFTS
from ninfer_cli.ops.cuda.gemm.launch import Hidden
from ninfer_cli.ops.cuda.ops import CudaOps
from ninfer_cli.ops.cuda.runtime.inputs import TOKEN, Inputs
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, VECTOR, WARP, ceil_div
from ninfer_cli.ops.cuda.sampling import RANK_BYTES, SAMPLE_THREADS, SCORE_WARPS, SLICE, ranking_bytes, slot_ints
from ninfer_cli.ops.cuda.weights.layout import Matrix
from ninfer_cli.ops.drafting import SELECTOR_CANDIDATES, Selector


class DraftHead:
    def __init__(self, ops: CudaOps, matrix: Matrix, token_ids: NDArray[np.int32] | None) -> None:
        self._ops = ops
        self._workspace = workspace = ops.workspace
        tokenizer_size = workspace.config.tokenizer_size
        rows = tokenizer_size if token_ids is None else len(token_ids)
        self._matrix = matrix
        self._slices = ceil_div(rows, SLICE)
        self._ids = None if token_ids is None else workspace.constant(token_ids.astype(np.int32))
        sizes = {"TOKENIZER_SIZE": rows, "STRIDE": matrix.shape.rows, "VOCABULARY": tokenizer_size}
        self._find_slices = Kernel.of("draft/slices", SCORE_WARPS * WARP, 0, **sizes)
        self._find_best = Kernel.of("draft/best", SAMPLE_THREADS, ranking_bytes(self._slices), **sizes)
        self._find_candidates = Kernel.of("draft/candidates", SAMPLE_THREADS, ranking_bytes(self._slices), **sizes)

    @property
    def ids(self) -> Pointer:
        return NULL if self._ids is None else self._ids.pointer

    def propose_best(self, inputs: Inputs, hidden: Hidden, first: int) -> None:
        _, ranks = self._rank(hidden)
        arguments = (inputs.sampling_spans, inputs.samples, ranks, self.ids, first, self._ops.upcoming)
        self._workspace.launch(self._find_best, _grid(inputs, hidden), *arguments)

    def propose_chain(self, inputs: Inputs, hidden: Hidden, selector: Selector) -> None:
        workspace, upcoming = self._workspace, self._ops.upcoming
        count, rank = hidden.normed.tokens * SELECTOR_CANDIDATES, selector.successor.shape.columns
        if rank % VECTOR:
            raise NinferError(
                f"the selector's rank {rank} is not a multiple of {VECTOR}; only --backend cpu can run it"
            )
        logits, ranks = self._rank(hidden)
        candidates = workspace.scratch(Scratch.CANDIDATES, count * TOKEN.size)
        candidate_logits = workspace.scratch(Scratch.CANDIDATE_LOGITS, count * FP32_BYTES)
        width, spans, _ = grid = _grid(inputs, hidden)
        workspace.launch(
            self._find_candidates,
            grid,
            *(inputs.sampling_spans, inputs.samples, logits, ranks, self.ids, upcoming, candidates, candidate_logits),
        )

        [projected] = self._ops.gemms.linear(hidden, selector.projection)
        codes = [
            workspace.scratch(name, count * rank * FP32_BYTES) for name in (Scratch.PREDECESSORS, Scratch.SUCCESSORS)
        ]
        for table, output in zip((selector.predecessor, selector.successor), codes, strict=True):
            self._ops.gemms.look_up(table, candidates, count, upcoming, output)
        anchors = slot_ints(workspace, Scratch.ANCHORS)
        shared_bytes = (1 + MAX_DRAFTS) * SELECTOR_CANDIDATES * FP32_BYTES
        workspace.launch(
            Kernel.of("draft/chain", SELECTOR_CANDIDATES * WARP, shared_bytes, RANK=rank),
            (spans, 1, 1),
            *(inputs.sampling_spans, inputs.samples, anchors, width, candidates, candidate_logits),
            *(projected.pointer, projected.stride, *codes, upcoming),
        )

    def _rank(self, hidden: Hidden) -> tuple[Pointer, Pointer]:
        """Compute the logits, and the best rank in each of their slices."""
        rows = hidden.normed.tokens
        logits = self._ops.gemms.logits(hidden, self._matrix, 0, rows)
        ranks = self._workspace.scratch(Scratch.DRAFT_RANKS, rows * self._slices * RANK_BYTES)
        self._workspace.launch(
            self._find_slices, (ceil_div(self._slices, SCORE_WARPS), rows, 1), logits, self.ids, ranks
        )
        return logits, ranks


def _grid(inputs: Inputs, hidden: Hidden) -> tuple[int, int, int]:
    spans = inputs.shape.sampling_spans
    return hidden.normed.tokens // spans, spans, 1

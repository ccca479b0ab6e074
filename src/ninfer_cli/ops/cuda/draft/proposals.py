"""Launches the kernels that turn a drafter's stream into drafts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import NULL, Kernel, Pointer
from ninfer_cli.ops.batch import MAX_DRAFTS
from ninfer_cli.ops.cuda.gemm.launch import GemmLauncher, Hidden
from ninfer_cli.ops.cuda.runtime.inputs import TOKEN, Inputs
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, VECTOR, WARP, Workspace, ceil_div
from ninfer_cli.ops.cuda.sampling import RANK_BYTES, SAMPLE_THREADS, SCORE_WARPS, SLICE, Sampler, ranking_bytes
from ninfer_cli.ops.cuda.weights.layout import Matrix
from ninfer_cli.ops.drafting import SELECTOR_CANDIDATES, Selector


class DraftHead:
    def __init__(self, workspace: Workspace, matrix: Matrix, token_ids: NDArray[np.int32] | None) -> None:
        public = workspace.config.tokenizer_size
        rows = public if token_ids is None else len(token_ids)
        self.matrix = matrix
        self.slices = ceil_div(rows, SLICE)
        self._ids = None if token_ids is None else workspace.constant(token_ids.astype(np.int32))
        sizes = {"TOKENIZER_SIZE": rows, "STRIDE": matrix.shape.rows, "VOCABULARY": public}
        self.find_slices = Kernel.of("draft/slices", SCORE_WARPS * WARP, 0, **sizes)
        self.find_best = Kernel.of("draft/best", SAMPLE_THREADS, ranking_bytes(self.slices), **sizes)
        self.find_candidates = Kernel.of("draft/candidates", SAMPLE_THREADS, ranking_bytes(self.slices), **sizes)

    @property
    def ids(self) -> Pointer:
        return NULL if self._ids is None else self._ids.pointer


@dataclass(frozen=True)
class Proposer:
    """For the spans that drew in the model's pass `inputs`."""

    workspace: Workspace
    gemms: GemmLauncher
    sampler: Sampler
    inputs: Inputs

    def best(self, hidden: Hidden, head: DraftHead, first: int) -> None:
        inputs, (_, ranks) = self.inputs, self._rank(hidden, head)
        arguments = (inputs.sampling_spans, inputs.samples, ranks, head.ids, first, self.sampler.upcoming)
        self.workspace.launch(head.find_best, self._grid(hidden), *arguments)

    def chain(self, hidden: Hidden, head: DraftHead, selector: Selector) -> None:
        workspace, inputs, upcoming = self.workspace, self.inputs, self.sampler.upcoming
        count, rank = hidden.normed.tokens * SELECTOR_CANDIDATES, selector.successor.shape.columns
        if rank % VECTOR:
            raise NinferError(
                f"the selector's rank {rank} is not a multiple of {VECTOR}; only --backend cpu can run it"
            )
        logits, ranks = self._rank(hidden, head)
        candidates = workspace.scratch(Scratch.CANDIDATES, count * TOKEN.size)
        their_logits = workspace.scratch(Scratch.CANDIDATE_LOGITS, count * FP32_BYTES)
        width, spans, _ = grid = self._grid(hidden)
        workspace.launch(
            head.find_candidates,
            grid,
            *(inputs.sampling_spans, inputs.samples, logits, ranks, head.ids, upcoming, candidates, their_logits),
        )

        [projected] = self.gemms.linear(hidden, selector.projection)
        codes = [
            workspace.scratch(name, count * rank * FP32_BYTES) for name in (Scratch.PREDECESSORS, Scratch.SUCCESSORS)
        ]
        for table, output in zip((selector.predecessor, selector.successor), codes, strict=True):
            self.gemms.look_up(table, candidates, count, upcoming, output)
        shared_bytes = (1 + MAX_DRAFTS) * SELECTOR_CANDIDATES * FP32_BYTES
        workspace.launch(
            Kernel.of("draft/chain", SELECTOR_CANDIDATES * WARP, shared_bytes, RANK=rank),
            (spans, 1, 1),
            *(inputs.sampling_spans, inputs.samples, self.sampler.anchors, width, candidates, their_logits),
            *(projected.pointer, projected.stride, *codes, upcoming),
        )

    def _grid(self, hidden: Hidden) -> tuple[int, int, int]:
        spans = self.inputs.shape.sampling_spans
        return hidden.normed.tokens // spans, spans, 1

    def _rank(self, hidden: Hidden, head: DraftHead) -> tuple[Pointer, Pointer]:
        """The logits, and the best rank of each of their slices."""
        rows = hidden.normed.tokens
        logits = self.gemms.logits(hidden, head.matrix, 0, rows)
        ranks = self.workspace.scratch(Scratch.DRAFT_RANKS, rows * head.slices * RANK_BYTES)
        self.workspace.launch(head.find_slices, (ceil_div(head.slices, SCORE_WARPS), rows, 1), logits, head.ids, ranks)
        return logits, ranks

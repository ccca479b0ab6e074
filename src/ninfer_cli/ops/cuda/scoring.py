"""Turns the end of a pass into log-probabilities, a slice of rows at a time, so that logits stay on the device."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ninfer_cli.gpu.device import NULL, Bytes, Kernel, Pointer
from ninfer_cli.ops.backend import Scores
from ninfer_cli.ops.cuda.gemm.configs.select import CUBLAS_ABOVE, M_SUB_BUCKETS
from ninfer_cli.ops.cuda.gemm.launch import GemmLauncher, Hidden
from ninfer_cli.ops.cuda.runtime.inputs import INT
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.staging import ROW_SCORE
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, WARP, Workspace, ceil_div
from ninfer_cli.ops.cuda.sampling import RANK_BYTES
from ninfer_cli.ops.cuda.weights.layout import Matrix

WARPS = 16
LARGE_SLICES_FROM = 4096
"""From this many tokens a pass, memory is ample, so a slice gets enough rows to repay dequantising the head."""


@dataclass(frozen=True)
class ScoredRows:
    """The rows of the residual stream that have a target, and the targets' ids."""

    hidden: Hidden
    targets: Pointer


class Scorer:
    def __init__(self, workspace: Workspace, gemms: GemmLauncher, head: Matrix, spare_bytes: int) -> None:
        """`spare_bytes` is what a slice of logits may take without making the workspace grow."""
        tokens = workspace.config.pass_tokens
        min_rows = CUBLAS_ABOVE if tokens >= LARGE_SLICES_FROM else 0
        self.slice_rows = min(max(spare_bytes // (head.shape.rows * FP32_BYTES), min_rows), tokens)
        self._workspace = workspace
        self._gemms = gemms
        self._head = head
        sizes = {"TOKENIZER_SIZE": workspace.config.tokenizer_size}
        self._targets = Kernel.of("score/targets", WARPS * WARP, WARPS * (RANK_BYTES + FP32_BYTES), **sizes)
        self._divergence = Kernel.of("score/divergence", WARPS * WARP, WARPS * FP32_BYTES, **sizes)

    @property
    def results(self) -> Pointer:
        """A `ROW_SCORE` for each target of the latest pass."""
        return self._workspace.scratch(Scratch.ROW_SCORES, self._workspace.config.pass_tokens * ROW_SCORE.itemsize)

    def dry_run(self, hidden: Hidden) -> None:
        """Go through the largest slice of each sub-bucket."""
        for count in dict.fromkeys(min(size, self.slice_rows, hidden.normed.tokens) for size in M_SUB_BUCKETS):
            scored = self._score_slice(ScoredRows(hidden, NULL), 0, count)
            self._workspace.launch(self._divergence, (count, 1, 1), *scored, *scored)

    def score(self, rows: ScoredRows) -> None:
        for first, count in even_slices(rows.hidden.normed.tokens, self.slice_rows):
            self._score_slice(rows, first, count)

    def compare(self, rows: ScoredRows, baseline: "Scorer", baseline_rows: ScoredRows) -> None:
        """Score with both backends. Their CUDA streams are not ordered, so the host makes them take turns."""
        for first, count in even_slices(rows.hidden.normed.tokens, min(self.slice_rows, baseline.slice_rows)):
            self.wait()
            reference = baseline._score_slice(baseline_rows, first, count)
            baseline.wait()
            own = self._score_slice(rows, first, count)
            self._workspace.launch(self._divergence, (count, 1, 1), *own, *reference)
        self.wait()

    def wait(self) -> None:
        self._workspace.device.mark()()

    def _score_slice(self, rows: ScoredRows, first: int, count: int) -> tuple[Pointer, int, Pointer]:
        """Return the slice's logits, their stride and its scores, as `score/divergence.cu` takes them."""
        logits, stride = self._gemms.logits(rows.hidden, self._head, first, count), self._head.shape.rows
        scores = self.results + first * ROW_SCORE.itemsize
        self._workspace.launch(self._targets, (count, 1, 1), logits, stride, rows.targets + first * INT.size, scores)
        return logits, stride, scores


def read_scores(results: Bytes, baseline_results: Bytes | None = None) -> Scores:
    own = results.view(ROW_SCORE)
    if baseline_results is None:
        return Scores(own["log_probability"].copy())
    reference = baseline_results.view(ROW_SCORE)
    return Scores(
        log_probabilities=own["log_probability"].copy(),
        baseline_log_probabilities=reference["log_probability"].copy(),
        divergences=own["divergence"].copy(),
        same_best=np.equal(own["best_id"], reference["best_id"]),
    )


def even_slices(rows: int, max_rows: int) -> Iterator[tuple[int, int]]:
    """Yield (first row, count). Each slice reads the whole head, so they are few and of even size."""
    slices = max(ceil_div(rows, max_rows), 1)
    edges = (rows * index // slices for index in range(slices + 1))
    return ((first, end - first) for first, end in pairwise(edges) if end > first)

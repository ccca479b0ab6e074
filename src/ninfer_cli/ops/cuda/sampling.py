"""Launches the kernels that draw and accept tokens, and owns what they remember of each slot."""

from collections.abc import Sequence

import numpy as np

from ninfer_cli.gpu.device import NULL, Bytes, Kernel, Pointer
from ninfer_cli.ops.batch import MAX_DRAFTS, MAX_TOP_LOGPROBS, Logprobs
from ninfer_cli.ops.cuda.runtime.inputs import NO_LOGPROBS, Inputs, max_draws
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.staging import LOGPROBS
from ninfer_cli.ops.cuda.runtime.workspace import VECTOR, WARP, Buffer, Workspace, ceil_div
from ninfer_cli.ops.drafting import SELECTOR_CANDIDATES

SLICE = WARP * VECTOR
SCORE_WARPS = 8
DRAW_THREADS = 512
INT_BYTES = 4
RANK_BYTES = 8
DRAW_FIXED_BYTES = 2688
"""The shared memory of `sample/token.cu` that does not grow with the vocabulary."""
UPCOMING_BYTES = (1 + MAX_DRAFTS) * (1 + 2 * SELECTOR_CANDIDATES) * INT_BYTES
REJECTED = -1


def ranking_bytes(slices: int) -> int:
    """Shared memory for any kernel that searches so many slices."""
    return slices * (RANK_BYTES + INT_BYTES) + DRAW_FIXED_BYTES


def upcoming_of(workspace: Workspace) -> Buffer:
    """Each slot's last token and drafts; see `kernels/common/pass.cuh`."""
    size = workspace.config.slots * UPCOMING_BYTES
    return Buffer(size, workspace.scratch(Scratch.UPCOMING, size))


class Sampler:
    def __init__(self, workspace: Workspace, stride: int) -> None:
        """`stride` is that of a row of logits."""
        public = workspace.config.tokenizer_size
        self._workspace = workspace
        self._counts_bytes = stride * INT_BYTES
        self._slices = ceil_div(public, SLICE)
        sizes, shared_bytes = {"TOKENIZER_SIZE": public, "STRIDE": stride}, ranking_bytes(self._slices)
        self._score = Kernel.of("sample/logits", SCORE_WARPS * WARP, 0, **sizes)
        self._draw = Kernel.of("sample/token", DRAW_THREADS, shared_bytes, **sizes)
        self._accept = Kernel.of("sample/accept", WARP, 0, STRIDE=stride)
        self._logprobs = Kernel.of(
            "sample/logprobs", DRAW_THREADS, shared_bytes, **sizes, MAX_TOP_LOGPROBS=MAX_TOP_LOGPROBS
        )
        self._scores = NULL
        """Where draws leave their scores. It is the same for every pass."""

    @property
    def upcoming(self) -> Pointer:
        return upcoming_of(self._workspace).pointer

    @property
    def anchors(self) -> Pointer:
        """For each span that drew, the index in its sequence of the token that it drew last."""
        return self._for_each_slot(Scratch.ANCHORS, INT_BYTES)

    @property
    def last_rows(self) -> Pointer:
        """And the row which that token was drawn from."""
        return self._for_each_slot(Scratch.LAST_ROWS, INT_BYTES)

    @property
    def results(self) -> Pointer:
        """A token or `REJECTED` for each draw of the latest pass."""
        return self._for_each_draw(Scratch.SAMPLED, INT_BYTES)

    def set_counts(self, slot: int, drawn: Sequence[int]) -> None:
        device, counts = self._workspace.device, self._counts + slot * self._counts_bytes
        device.clear(counts, self._counts_bytes)
        if drawn:
            values = np.bincount(drawn).astype(np.int32)
            device.upload(counts, values.view(np.uint8))
            device.mark()()

    def draw(self, inputs: Inputs, logits: Pointer) -> None:
        shape, launch = inputs.shape, self._workspace.launch
        self._scores = logits
        launch(
            self._score,
            (ceil_div(self._slices, SCORE_WARPS), shape.draws, 1),
            *(inputs.draws, inputs.tables, inputs.tokens, self.upcoming, self._counts, logits, self._ranks),
        )
        launch(self._draw, (shape.draws, 1, 1), inputs.draws, logits, self._ranks, self.upcoming, self.results)
        launch(
            self._accept,
            (shape.drawers, 1, 1),
            *(inputs.drawers, inputs.draws, inputs.tokens, self.results, self._counts),
            *(self.upcoming, self.anchors, self.last_rows),
        )

    def weigh(self, inputs: Inputs) -> Pointer:
        """`LOGPROBS` for each draw of the pass that was queued last."""
        logprobs = self._for_each_draw(Scratch.LOGPROBS, LOGPROBS.itemsize)
        arguments = (inputs.draws, self._scores, self._ranks, self.results, logprobs)
        self._workspace.launch(self._logprobs, (inputs.shape.draws, 1, 1), *arguments, pdl=False)
        return logprobs

    @property
    def _ranks(self) -> Pointer:
        return self._for_each_draw(Scratch.SLICE_RANKS, self._slices * RANK_BYTES)

    @property
    def _counts(self) -> Pointer:
        return self._for_each_slot(Scratch.TOKEN_COUNTS, self._counts_bytes)

    def _for_each_slot(self, name: Scratch, size: int) -> Pointer:
        return self._workspace.scratch(name, self._workspace.config.slots * size)

    def _for_each_draw(self, name: Scratch, size: int) -> Pointer:
        return self._workspace.scratch(name, max_draws(self._workspace.config) * size)


def read_accepted(results: list[int], width: int) -> list[list[int]]:
    spans = (results[first : first + width] for first in range(0, len(results), width))
    return [[token for token in span if token != REJECTED] for span in spans]


def read_logprobs(data: Bytes) -> list[Logprobs | None]:
    return [
        None
        if listed == NO_LOGPROBS
        else Logprobs(own, tuple(zip(ids[:listed].tolist(), theirs.tolist(), strict=False)))
        for own, listed, ids, theirs in data.view(LOGPROBS).tolist()
    ]

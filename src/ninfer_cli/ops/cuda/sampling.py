"""Launches the kernels that draw tokens, and owns what they remember of each slot."""

from collections.abc import Sequence

import numpy as np

from ninfer_cli.gpu.device import NULL, Bytes, Kernel, Pointer
from ninfer_cli.ops.batch import MAX_TOP_LOGPROBS, Odds
from ninfer_cli.ops.cuda.inputs import NO_ODDS, ODDS, Inputs
from ninfer_cli.ops.cuda.workspace import VECTOR, WARP, Workspace, ceil_div

SLICE = WARP * VECTOR
SCORE_WARPS = 8
DRAW_THREADS = 512
INT_BYTES = 4
RANK_BYTES = 8
DRAW_FIXED_BYTES = 2560
"""The shared memory of `sample_draw.cu` that does not grow with the vocabulary."""


class Sampler:
    def __init__(self, workspace: Workspace, stride: int) -> None:
        """`stride` is that of a row of logits."""
        public = workspace.limits.public_tokens
        self._workspace = workspace
        self._counts_bytes = stride * INT_BYTES
        self._slices = ceil_div(public, SLICE)
        shared_bytes = self._slices * (RANK_BYTES + INT_BYTES) + DRAW_FIXED_BYTES
        sizes = {"PUBLIC_TOKENS": public, "STRIDE": stride}
        self._score = Kernel.of("sample_scores", SCORE_WARPS * WARP, 0, **sizes)
        self._draw = Kernel.of("sample_draw", DRAW_THREADS, shared_bytes, **sizes)
        self._odds = Kernel.of("sample_odds", DRAW_THREADS, shared_bytes, **sizes, MOST_LISTED=MAX_TOP_LOGPROBS)
        self._scores = NULL
        """Where draws leave their scores. It is the same for every pass."""

    @property
    def last_sampled(self) -> Pointer:
        """A token for each slot."""
        return self._for_each_slot("last sampled", INT_BYTES)

    @property
    def results(self) -> Pointer:
        """A token for each draw of the latest pass."""
        return self._for_each_slot("results", INT_BYTES)

    def set_counts(self, slot: int, drawn: Sequence[int]) -> None:
        device, counts = self._workspace.device, self._counts + slot * self._counts_bytes
        device.clear(counts, self._counts_bytes)
        if drawn:
            values = np.bincount(drawn).astype(np.int32)
            device.upload(counts, values.view(np.uint8))
            device.mark()()

    def draw(self, inputs: Inputs, logits: Pointer) -> None:
        draws, launch, ranks = inputs.shape.draws, self._workspace.launch, self._ranks
        self._scores = logits
        grid = (ceil_div(self._slices, SCORE_WARPS), draws, 1)
        launch(self._score, grid, inputs.draws, inputs.tables, self._counts, logits, ranks)
        launch(self._draw, (draws, 1, 1), inputs.draws, logits, ranks, self._counts, self.last_sampled, self.results)

    def weigh(self, inputs: Inputs) -> Pointer:
        """`ODDS` for each draw of the pass that was queued last."""
        odds = self._for_each_slot("odds", ODDS.itemsize)
        arguments = (inputs.draws, self._scores, self._ranks, self.results, odds)
        self._workspace.launch(self._odds, (inputs.shape.draws, 1, 1), *arguments, overlap=False)
        return odds

    @property
    def _ranks(self) -> Pointer:
        return self._for_each_slot("slice ranks", self._slices * RANK_BYTES)

    @property
    def _counts(self) -> Pointer:
        return self._for_each_slot("counts", self._counts_bytes)

    def _for_each_slot(self, name: str, size: int) -> Pointer:
        return self._workspace.scratch(name, self._workspace.limits.slots * size)


def read_odds(data: Bytes) -> list[Odds | None]:
    return [
        None if listed == NO_ODDS else Odds(own, tuple(zip(ids[:listed].tolist(), theirs.tolist(), strict=False)))
        for own, listed, ids, theirs in data.view(ODDS).tolist()
    ]

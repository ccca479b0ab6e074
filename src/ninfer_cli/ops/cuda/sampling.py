"""Launches the two kernels that draw tokens, and owns what they remember of each slot."""

from ninfer_cli.gpu.device import Kernel, Pointer
from ninfer_cli.ops.cuda.inputs import Inputs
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
        self._score = Kernel.of("sample_scores", SCORE_WARPS * WARP, PUBLIC_TOKENS=public, STRIDE=stride)
        self._draw = Kernel.of("sample_draw", DRAW_THREADS, shared_bytes, PUBLIC_TOKENS=public, STRIDE=stride)

    @property
    def last_sampled(self) -> Pointer:
        """A token for each slot."""
        return self._for_each_slot("last sampled", INT_BYTES)

    @property
    def results(self) -> Pointer:
        """A token for each draw of the latest pass."""
        return self._for_each_slot("results", INT_BYTES)

    def forget(self, slot: int) -> None:
        self._workspace.device.clear(self._counts + slot * self._counts_bytes, self._counts_bytes)

    def draw(self, inputs: Inputs, logits: Pointer) -> None:
        draws, launch = inputs.shape.draws, self._workspace.launch
        ranks = self._for_each_slot("slice ranks", self._slices * RANK_BYTES)
        launch(self._score, (ceil_div(self._slices, SCORE_WARPS), draws, 1), inputs.draws, self._counts, logits, ranks)
        launch(self._draw, (draws, 1, 1), inputs.draws, logits, ranks, self._counts, self.last_sampled, self.results)

    @property
    def _counts(self) -> Pointer:
        return self._for_each_slot("counts", self._counts_bytes)

    def _for_each_slot(self, name: str, size: int) -> Pointer:
        return self._workspace.scratch(name, self._workspace.limits.slots * size)

"""Launches the kernels that sample and accept tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.gpu.device import NULL, Bytes, Kernel, Pointer
from ninfer_cli.ops.batch import MAX_DRAFTS, MAX_TOP_LOGPROBS, Logprobs, Sampling, last_seen
from ninfer_cli.ops.cuda.runtime.inputs import NO_LOGPROBS, Inputs, max_samples
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.staging import LOGPROBS
from ninfer_cli.ops.cuda.runtime.workspace import VECTOR, WARP, Buffer, Workspace, ceil_div

SLICE = WARP * VECTOR
SCORE_WARPS = 8
SAMPLE_THREADS = 512
INT_BYTES = 4
RANK_BYTES = 8
SLICE_DRAW_BYTES = 16
SAMPLE_FIXED_BYTES = 2688
NUCLEUS_FIXED_BYTES = 384
"""The shared memory of `sample/token.cu`, and of its `Nucleus`, that does not grow with the vocabulary."""
UPCOMING_BYTES = (1 + MAX_DRAFTS) * INT_BYTES
REJECTED = -1


def ranking_bytes(slices: int) -> int:
    """Return the shared memory of a kernel that searches so many slices of logits."""
    return slices * (RANK_BYTES + INT_BYTES) + SAMPLE_FIXED_BYTES


def upcoming_of(workspace: Workspace) -> Buffer:
    """Return the buffer of each slot's last token and drafts; see `kernels/common/pass.cuh`."""
    size = workspace.config.slots * UPCOMING_BYTES
    return Buffer(size, workspace.scratch(Scratch.UPCOMING, size))


def slot_ints(workspace: Workspace, name: Scratch) -> Pointer:
    return workspace.scratch(name, workspace.config.slots * INT_BYTES)


class Sampler:
    def __init__(self, workspace: Workspace, stride: int) -> None:
        """`stride` is the number of values from one row of logits to the next."""
        tokenizer_size = workspace.config.tokenizer_size
        self._workspace = workspace
        self._row_bytes = stride * INT_BYTES
        self._slices = ceil_div(tokenizer_size, SLICE)
        sizes, shared_bytes = {"TOKENIZER_SIZE": tokenizer_size, "STRIDE": stride}, ranking_bytes(self._slices)
        self._score = Kernel.of("sample/logits", SCORE_WARPS * WARP, **sizes)
        nucleus_bytes = 2 * self._slices * RANK_BYTES + NUCLEUS_FIXED_BYTES
        self._sample = Kernel.of("sample/token", SAMPLE_THREADS, shared_bytes + nucleus_bytes, **sizes)
        self._accept = Kernel.of("sample/accept", WARP, STRIDE=stride)
        self._logprobs = Kernel.of(
            "sample/logprobs", SAMPLE_THREADS, shared_bytes, **sizes, MAX_TOP_LOGPROBS=MAX_TOP_LOGPROBS
        )
        self._scores = NULL
        """The address at which sampling leaves its scores. It is the same for every pass."""

    @property
    def results(self) -> Pointer:
        """A token or `REJECTED` for each sample of the latest pass."""
        return self._for_each_sample(Scratch.SAMPLED, INT_BYTES)

    def open_slot(self, slot: int, sampling: Sampling, sampled: Sequence[int], tokens: Sequence[int]) -> None:
        """Give the device what the slot's penalties need to know of its tokens so far."""
        device, row = self._workspace.device, slot * self._row_bytes
        device.clear(self._counts + row, self._row_bytes)
        if sampled and (sampling.presence_penalty or sampling.frequency_penalty):
            self._upload(self._counts + row, np.bincount(sampled).astype(np.int32))
        if sampling.repetition_penalty != 1:
            self._upload(self._last_seen + row, last_seen(tokens, self._row_bytes // INT_BYTES))

    def sample(self, inputs: Inputs, logits: Pointer) -> None:
        workspace, shape, launch = self._workspace, inputs.shape, self._workspace.launch
        upcoming = upcoming_of(workspace).pointer
        self._scores = logits
        draws = self._for_each_sample(Scratch.SLICE_DRAWS, self._slices * SLICE_DRAW_BYTES)
        launch(
            self._score,
            (ceil_div(self._slices, SCORE_WARPS), shape.samples, 1),
            *(inputs.samples, inputs.tables, inputs.tokens, upcoming, self._counts, self._last_seen),
            *(logits, self._ranks, draws),
        )
        launch(self._sample, (shape.samples, 1, 1), inputs.samples, logits, self._ranks, draws, self.results)
        launch(
            self._accept,
            (shape.sampling_spans, 1, 1),
            *(inputs.sampling_spans, inputs.samples, inputs.tokens, self.results, self._counts, self._last_seen),
            *(upcoming, slot_ints(workspace, Scratch.ANCHORS), slot_ints(workspace, Scratch.LAST_ROWS)),
        )

    def logprobs(self, inputs: Inputs) -> Pointer:
        """Compute a `LOGPROBS` for each sample of the pass that was queued last."""
        logprobs = self._for_each_sample(Scratch.LOGPROBS, LOGPROBS.itemsize)
        arguments = (inputs.samples, self._scores, self._ranks, self.results, logprobs)
        self._workspace.launch(self._logprobs, (inputs.shape.samples, 1, 1), *arguments, pdl=False)
        return logprobs

    @property
    def _ranks(self) -> Pointer:
        return self._for_each_sample(Scratch.SLICE_RANKS, self._slices * RANK_BYTES)

    @property
    def _counts(self) -> Pointer:
        return self._workspace.scratch(Scratch.TOKEN_COUNTS, self._workspace.config.slots * self._row_bytes)

    @property
    def _last_seen(self) -> Pointer:
        return self._workspace.scratch(Scratch.LAST_SEEN, self._workspace.config.slots * self._row_bytes)

    def _upload(self, target: Pointer, values: NDArray[np.int32]) -> None:
        self._workspace.device.upload(target, values.view(np.uint8))
        self._workspace.device.mark()()

    def _for_each_sample(self, name: Scratch, size: int) -> Pointer:
        return self._workspace.scratch(name, max_samples(self._workspace.config) * size)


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

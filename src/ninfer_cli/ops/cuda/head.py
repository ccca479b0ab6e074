"""What follows the last layer on the last stage: the output head, the sampler, the scorer and any drafter."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ninfer_cli.gpu.device import NULL, Pointer, host_buffer
from ninfer_cli.ops.batch import MAX_DRAFTS, Batch, Logprobs
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.attention.configs import FEW_TOKENS, MAX_DECODE_TOKENS
from ninfer_cli.ops.cuda.gemm.configs.select import CUBLAS_ABOVE, M_SUB_BUCKETS
from ninfer_cli.ops.cuda.gemm.launch import Hidden
from ninfer_cli.ops.cuda.ops import LOGITS_ROWS
from ninfer_cli.ops.cuda.readout import Reader
from ninfer_cli.ops.cuda.runtime.inputs import Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.sampling import UPCOMING_BYTES, Sampler, read_logprobs
from ninfer_cli.ops.cuda.scoring import Scorer
from ninfer_cli.ops.cuda.stage import Stage
from ninfer_cli.ops.drafting import Drafter
from ninfer_cli.ops.readout import ReadoutResult


class OutputHead:
    def __init__(self, stage: Stage, drafter: Drafter | None) -> None:
        self._stage, self._gemms, self._matrix = stage, stage.ops.gemms, stage.model.head
        self._drafter = drafter
        self.sampler = Sampler(stage.workspace, self._matrix.shape.rows)
        self._drafts_fetched: Callable[[], None] | None = None

    def dry_run(self, earlier_stages: Callable[[PassShape], Hidden | None]) -> None:
        """Meet every kernel and each scratch buffer's largest use. `earlier_stages` makes their part of a pass."""
        workspace, outputs = self._stage.workspace, []
        for shape in _abridged(list(_extreme_shapes(workspace.config))):
            inputs = Inputs.at(NULL, shape)
            outputs.append(hidden := self._launch(inputs, earlier_stages(shape)))
            self.sampler.logprobs(inputs)
            self._gemms.logits(hidden, self._matrix, 0, min(shape.tokens, LOGITS_ROWS))
            if self._drafter is not None:
                self._drafter.skip(inputs)
                for count in {0, _max_drafts(workspace.config, shape)}:
                    self._drafter.draft(inputs, hidden, count)
        if self._drafter is not None:
            for shape, count in _drafting_shapes(workspace.config):
                self._drafter.draft(Inputs.at(NULL, shape), outputs[0].rows(0, shape.tokens), count)
        # Slices of logits fit the buffer that the layers' GEMMs need anyway.
        self.scorer = Scorer(workspace, self._gemms, self._matrix, workspace.scratch_size(Scratch.LINEAR_OUTPUT))
        self._reader = Reader(workspace, self._gemms, self._matrix, self.scorer.slice_rows)
        outputs.sort(key=lambda hidden: hidden.normed.tokens)
        longest = {hidden.squares is None: hidden for hidden in outputs}  # With its norm finished, and without.
        for hidden in longest.values():
            self.scorer.dry_run(hidden)
        self._reader.dry_run(outputs[-1])

    def start(self) -> None:
        self._upcoming = host_buffer(self._stage.device, self._stage.workspace.config.slots * UPCOMING_BYTES)

    def sample(
        self, inputs: Inputs, arrived: Hidden | None, constrain: Callable[[], Batch] | None = None
    ) -> Callable[[], list[int]]:
        """Queue the last stage's layers and the sampler. The next three methods refer to this pass.

        The two are one graph, unless the sampler must wait for the masks that `constrain` computes.
        """
        stage, shape = self._stage, inputs.shape
        if constrain is None:
            hidden = stage.run(shape, partial(self._launch, inputs, arrived), inputs.replayable)
        else:
            hidden, logits = stage.run((shape, "logits"), partial(self._logits, inputs, arrived), inputs.replayable)
            stage.staging.receive(NULL, 0)
            stage.staging.send(constrain(), shape)
            stage.run((shape, "sampler"), partial(self._sample_after_upload, inputs, logits))
        self._latest = inputs, hidden
        return self._stage.staging.receive(self.sampler.results, inputs.shape.samples)

    def logprobs(self) -> Callable[[], list[Logprobs | None]]:
        inputs, _ = self._latest
        read = self._stage.staging.receive_logprobs(self.sampler.logprobs(inputs), inputs.shape.samples)
        return lambda: read_logprobs(read())

    def readouts(self) -> Callable[[], list[ReadoutResult]]:
        return self._reader.read(*self._latest)

    def draft(self, count: int) -> None:
        assert self._drafter is not None
        inputs, hidden = self._latest
        self._drafts_fetched = None
        count = count if inputs.shape.sampling_spans else 0
        self._stage.run((inputs.shape, count), partial(self._drafter.draft, inputs, hidden, count))

    def fetch_drafts(self) -> Callable[[], None]:
        """Download all slots' drafts, once after each drafting. The result waits for them, and not for later work."""
        if self._drafts_fetched is None:
            self._stage.device.download(self._upcoming, self._stage.ops.upcoming)
            self._drafts_fetched = self._stage.device.mark()
        return self._drafts_fetched

    def skip_drafter(self, batch: Batch) -> None:
        assert self._drafter is not None
        inputs = self._stage.staging.send(batch, PassShape.of(batch))
        self._stage.workspace.forbid_pdl()
        self._drafter.skip(inputs)
        self._stage.staging.receive(NULL, 0)

    def first_drafts(self, slots: Sequence[int]) -> Callable[[], list[int]]:
        fetched = self.fetch_drafts()

        def read() -> list[int]:
            fetched()
            drafts: list[int] = self._upcoming.view(np.int32).reshape(-1, 1 + MAX_DRAFTS)[list(slots), 1].tolist()
            return drafts

        return read

    def read_drafts(self, slot: int) -> list[int]:
        self.fetch_drafts()()
        ids = self._upcoming[slot * UPCOMING_BYTES :].view(np.int32)
        drafts: list[int] = ids[1 : 1 + self._stage.workspace.config.drafts].tolist()
        return drafts

    def _launch(self, inputs: Inputs, arrived: Hidden | None) -> Hidden:
        hidden, logits = self._logits(inputs, arrived)
        if inputs.shape.samples:
            self.sampler.sample(inputs, logits)
        return hidden

    def _logits(self, inputs: Inputs, arrived: Hidden | None) -> tuple[Hidden, Pointer]:
        hidden = sampled = self._stage.forward(inputs, arrived)
        if not (count := inputs.shape.samples):
            return hidden, NULL
        if count < inputs.shape.tokens:
            sampled = self._gemms.select(hidden, inputs.sampled_rows, count)
        return hidden, self._gemms.logits(sampled, self._matrix, 0, count)

    def _sample_after_upload(self, inputs: Inputs, logits: Pointer) -> None:
        self._stage.workspace.forbid_pdl()
        self.sampler.sample(inputs, logits)


def _extreme_shapes(config: BackendConfig) -> Iterator[PassShape]:
    """Yield each sub-bucket's largest pass: as a prefill, a decode step, several short prompts and a round."""
    for tokens in dict.fromkeys(min(size, config.pass_tokens) for size in M_SUB_BUCKETS):
        yield PassShape(1, tokens, tokens, 1)
    for spans in dict.fromkeys(min(size, config.slots) for size in M_SUB_BUCKETS):
        yield PassShape(spans, spans, min(FEW_TOKENS, config.pass_tokens), spans)
        if spans > 1:
            yield PassShape(spans, spans, 1, spans, uneven=True)
            yield PassShape(spans, spans, min(MAX_DECODE_TOKENS, config.pass_tokens), spans)
    rounds = [(spans, size) for spans in range(1, config.slots + 1) for size in range(2, config.drafts + 2)]
    for tokens in dict.fromkeys(min(size, config.verified_tokens) for size in M_SUB_BUCKETS):
        if fitting := [(spans * size, size, spans) for spans, size in rounds if spans * size <= tokens]:
            tokens, size, spans = max(fitting)
            yield PassShape(spans, tokens, size, tokens, verifies=True)


def _abridged(shapes: list[PassShape]) -> list[PassShape]:
    """Mark the dry runs that may skip repeated layers. Three still need every layer.

    The first records the order of MoE layers, and the last which matrix each GEMM prefetches. The longest prefill gives
    every W8A8 matrix its smoothing factors. If it is too short for W8A8, no run skips a layer.
    """
    longest = max(shapes, key=lambda shape: shape.longest)
    if longest.tokens <= CUBLAS_ABOVE:
        return shapes
    return [shapes[0], *(replace(shape, abridged=True) for shape in shapes[1:-1]), longest, shapes[-1]]


def _drafting_shapes(config: BackendConfig) -> Iterator[tuple[PassShape, int]]:
    """Yield decode steps, each with a count of drafts. A drafter's passes are largest where a count just fits."""
    fullest = (config.verified_tokens // (1 + count) for count in range(1, config.drafts + 1))
    for spans in dict.fromkeys(min(spans, config.slots) for spans in (*M_SUB_BUCKETS, *fullest)):
        shape = PassShape(spans, spans, 1, spans)
        if count_limit := _max_drafts(config, shape):
            yield from ((shape, count) for count in {1, count_limit})


def _max_drafts(config: BackendConfig, shape: PassShape) -> int:
    """Return the most drafts that may follow a pass. After a round, that is as many as the round had."""
    if shape.verifies:
        return shape.longest - 1
    return max(min(config.drafts, config.verified_tokens // shape.sampling_spans - 1), 0)

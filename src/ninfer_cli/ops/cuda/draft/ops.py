"""`DraftOps` on a `Device`. Only it knows what was accepted, so a kernel writes the inputs of a drafter's passes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.gpu.device import NULL, Argument, Kernel, Pointer
from ninfer_cli.ops.batch import LAST_SAMPLED, Batch
from ninfer_cli.ops.cuda.attention.launch import AttentionLayer
from ninfer_cli.ops.cuda.draft.proposals import DraftHead, Proposer
from ninfer_cli.ops.cuda.gemm.launch import THREADS, Hidden, Norm
from ninfer_cli.ops.cuda.gemm.tiling import STORE_BF16, STORE_FP32_NO_NORM
from ninfer_cli.ops.cuda.ops import CudaOps
from ninfer_cli.ops.cuda.runtime.inputs import Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, WARP, Buffer, Rows
from ninfer_cli.ops.cuda.weights.layout import Matrix
from ninfer_cli.ops.drafting import Selector
from ninfer_cli.ops.protocol import Attention, Floats

INPUTS_KERNEL = Kernel.of("draft/inputs", WARP)
SUMS_BYTES = THREADS // WARP * FP32_BYTES


@dataclass(frozen=True)
class Convolution:
    base: Buffer
    projection: Matrix
    group: int


class CudaDraftOps(CudaOps):
    _pass: Inputs
    """Of the model's latest pass."""
    _samples_drafts = False
    """Whether drafts come from `propose_chain`, which the rehearsal shows."""
    feature_bytes = 0
    """Of a token, once this stage or an earlier one has kept any."""

    @property
    def ops(self) -> "CudaDraftOps":
        return self

    @property
    def draft_ops(self) -> "CudaDraftOps":
        return self

    def draft_head(self, matrix: Matrix, token_ids: NDArray[np.int32] | None) -> DraftHead:
        return DraftHead(self.workspace, matrix, token_ids)

    def block_attention_layer(self, attention: Attention) -> AttentionLayer:
        return AttentionLayer(self.workspace, self.dispatcher, attention, "bf16", by_index=True)

    def convolution(self, base: Floats, projection: Matrix, group: int) -> Convolution:
        return Convolution(self.workspace.constant(base), projection, group)

    def ahead(self, batch: Batch, offset: int, tokens: Sequence[int], following: int = LAST_SAMPLED) -> Batch:
        model, spans, width = self._pass, self._pass.shape.sampling_spans, len(tokens)
        shape = PassShape(spans, spans * width, width, 0, uneven=model.shape.uneven)
        own = Inputs.at(self.workspace.scratch(Scratch.DRAFT_INPUTS, shape.offsets()[-1]), shape)
        self.workspace.launch(
            INPUTS_KERNEL,
            (spans, 1, 1),
            *(model.sampling_spans, model.spans, model.reaches, model.tokens, model.tables, self._sampler.anchors),
            *(offset, width, tokens[0], tokens[-1], following, own.spans, own.reaches, own.tokens),
        )
        self._inputs = replace(own, tables=model.tables)
        return ()

    def pair_with_next(
        self, batch: Batch, hidden: Hidden, table: Matrix, token_norm: Norm, hidden_norm: Norm
    ) -> tuple[Hidden, Rows]:
        workspace, tokens, width = self.workspace, self._inputs.shape.tokens, hidden.normed.width
        embedded = workspace.scratch(Scratch.TRANSIENT, tokens * width * FP32_BYTES)
        upcoming = self._sampler.upcoming
        self._gemms.look_up(table, self._inputs.tokens, tokens, upcoming, embedded, following=True, pdl=False)
        pairs = workspace.rows(Scratch.ACTIVATIONS, tokens, 2 * width)
        workspace.launch(
            Kernel.of("draft/pair", THREADS, 2 * SUMS_BYTES, WIDTH=width),
            (tokens, 2, 1),
            *(embedded, *_arguments(token_norm), hidden.residual, *_arguments(hidden.norm), *_arguments(hidden_norm)),
            pairs.pointer,
        )
        return replace(hidden, squares=None), pairs

    def last_accepted(self, batch: Batch, hidden: Hidden) -> Hidden:
        spans = self._pass.shape.sampling_spans
        residual = self.workspace.scratch(Scratch.DRAFT_RESIDUAL, spans * hidden.normed.width * FP32_BYTES)
        return self._gemms.select(hidden, self._sampler.last_rows, spans, residual)

    def keep_features(self, hidden: Hidden, index: int, count: int) -> None:
        tokens, width = hidden.normed.tokens, hidden.normed.width
        features = self.workspace.rows(Scratch.FEATURES, tokens, count * width)
        self.feature_bytes = features.width * BF16_BYTES
        arguments = (hidden.residual, features.pointer + index * width * BF16_BYTES, features.stride)
        self.workspace.launch(Kernel.of("draft/features", THREADS, WIDTH=width), (tokens, 1, 1), *arguments)

    def linear_features(self, batch: Batch, matrix: Matrix, norm: Norm) -> Hidden:
        features = self.workspace.rows(Scratch.FEATURES, self._pass.shape.tokens, matrix.shape.columns)
        return self._gemms.start_residual(features, matrix, norm)

    def append_context(self, batch: Batch, layer: AttentionLayer, key: Rows, value: Rows) -> None:
        layer.prepare(self._inputs, None, key, value)

    def convolve(self, batch: Batch, hidden: Hidden, convolution: Convolution) -> Hidden:
        normed = self._gemms.scaled(hidden)
        hidden = replace(hidden, normed=normed, squares=None)
        self._gemms.store(hidden, convolution.projection, STORE_BF16, self._additions(convolution).pointer)
        output = self.workspace.rows(Scratch.CONVOLVED, normed.tokens, normed.width)
        self._convolve(convolution, "bf16", normed.pointer, output, NULL, NULL, 0.0)
        return Hidden(hidden.residual, hidden.norm, output)

    def add_convolved(
        self, batch: Batch, hidden: Hidden, rows: Rows, matrix: Matrix, convolution: Convolution, norm: Norm
    ) -> Hidden:
        branch = self.workspace.scratch(Scratch.LINEAR_OUTPUT, rows.tokens * matrix.shape.rows * FP32_BYTES)
        self._gemms.store(Hidden(NULL, norm, rows), matrix, STORE_FP32_NO_NORM, branch)
        normed = self.workspace.rows(Scratch.NORMED, rows.tokens, hidden.normed.width)
        self._convolve(convolution, "float", branch, normed, hidden.residual, *_arguments(norm))
        return Hidden(hidden.residual, norm, normed)

    def propose_best(self, batch: Batch, hidden: Hidden, head: DraftHead, first: int) -> None:
        self._proposer().best(hidden, head, first)

    def propose_chain(self, batch: Batch, hidden: Hidden, head: DraftHead, selector: Selector) -> None:
        self._samples_drafts = True
        self._proposer().chain(hidden, head, selector)

    def _proposer(self) -> Proposer:
        return Proposer(self.workspace, self._gemms, self._sampler, self._pass)

    def _additions(self, convolution: Convolution) -> Rows:
        return self.workspace.rows(
            Scratch.CONVOLUTION_TAPS, self._inputs.shape.tokens, convolution.projection.shape.rows
        )

    def _convolve(self, convolution: Convolution, kind: str, inputs: Pointer, output: Rows, *stream: Argument) -> None:
        shape, additions = self._inputs.shape, self._additions(convolution)
        self.workspace.launch(
            Kernel.of("draft/convolve", THREADS, SUMS_BYTES, WIDTH=output.width, GROUP=convolution.group, Input=kind),
            (shape.longest, shape.spans, 1),
            *(inputs, convolution.base.pointer, additions.pointer, additions.stride, *stream, output.pointer),
        )


def _arguments(norm: Norm) -> tuple[Pointer, float]:
    return norm.factor.pointer, norm.eps

"""`DraftOps` on a `Device`. Only the device knows what was accepted, so a kernel writes a drafter's `Inputs`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.gpu.device import NULL, Argument, Kernel, Pointer
from ninfer_cli.ops.batch import LAST_SAMPLED
from ninfer_cli.ops.cuda.attention.launch import AttentionLayer
from ninfer_cli.ops.cuda.draft.proposals import DraftHead
from ninfer_cli.ops.cuda.gemm.launch import THREADS, Hidden, Norm
from ninfer_cli.ops.cuda.gemm.tiling import STORE_BF16, STORE_FP32_NO_NORM
from ninfer_cli.ops.cuda.ops import CudaOps
from ninfer_cli.ops.cuda.runtime.inputs import Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, WARP, Buffer, Rows
from ninfer_cli.ops.cuda.sampling import slot_ints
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


class CudaDraftOps:
    def __init__(self, ops: CudaOps) -> None:
        self.ops, self._workspace, self._gemms = ops, ops.workspace, ops.gemms

    def draft_head(self, matrix: Matrix, token_ids: NDArray[np.int32] | None) -> DraftHead:
        return DraftHead(self.ops, matrix, token_ids)

    def block_attention_layer(self, attention: Attention) -> AttentionLayer:
        return AttentionLayer(self._workspace, self.ops.dispatcher, attention, "bf16", by_index=True)

    def convolution(self, base: Floats, projection: Matrix, group: int) -> Convolution:
        return Convolution(self._workspace.constant(base), projection, group)

    def ahead(self, batch: Inputs, offset: int, tokens: Sequence[int], following: int = LAST_SAMPLED) -> Inputs:
        spans, width = batch.shape.sampling_spans, len(tokens)
        shape = PassShape(spans, spans * width, width, 0, uneven=batch.shape.uneven)
        own = Inputs.at(self._workspace.scratch(Scratch.DRAFT_INPUTS, shape.offsets()[-1]), shape)
        anchors = slot_ints(self._workspace, Scratch.ANCHORS)
        self._workspace.launch(
            INPUTS_KERNEL,
            (spans, 1, 1),
            *(batch.sampling_spans, batch.spans, batch.contexts, batch.tokens, batch.tables, anchors),
            *(offset, width, tokens[0], tokens[-1], following, own.spans, own.contexts, own.tokens),
        )
        return replace(own, tables=batch.tables)

    def pair_with_next(
        self, batch: Inputs, hidden: Hidden, table: Matrix, token_norm: Norm, hidden_norm: Norm
    ) -> tuple[Hidden, Rows]:
        workspace, tokens, width = self._workspace, batch.shape.tokens, hidden.normed.width
        embedded = workspace.scratch(Scratch.TRANSIENT, tokens * width * FP32_BYTES)
        upcoming = self.ops.upcoming
        self._gemms.look_up(table, batch.tokens, tokens, upcoming, embedded, following=True, pdl=False)
        pairs = workspace.rows(Scratch.ACTIVATIONS, tokens, 2 * width)
        workspace.launch(
            Kernel.of("draft/pair", THREADS, 2 * SUMS_BYTES, WIDTH=width),
            (tokens, 2, 1),
            *(embedded, *_arguments(token_norm), hidden.residual, *_arguments(hidden.norm), *_arguments(hidden_norm)),
            pairs.pointer,
        )
        return replace(hidden, squares=None), pairs

    def last_accepted(self, batch: Inputs, hidden: Hidden) -> Hidden:
        spans = batch.shape.sampling_spans
        residual = self._workspace.scratch(Scratch.DRAFT_RESIDUAL, spans * hidden.normed.width * FP32_BYTES)
        return self._gemms.select(hidden, slot_ints(self._workspace, Scratch.LAST_ROWS), spans, residual)

    def linear_features(self, batch: Inputs, matrix: Matrix, norm: Norm) -> Hidden:
        features = self._workspace.rows(Scratch.FEATURES, batch.shape.tokens, matrix.shape.columns)
        return self._gemms.start_residual(features, matrix, norm)

    def append_context(self, batch: Inputs, layer: AttentionLayer, key: Rows, value: Rows) -> None:
        layer.prepare(batch, None, key, value)

    def convolve(self, batch: Inputs, hidden: Hidden, convolution: Convolution) -> Hidden:
        normed = self._gemms.scaled(hidden)
        hidden = replace(hidden, normed=normed, squares=None)
        self._gemms.store(hidden, convolution.projection, STORE_BF16, self._additions(batch, convolution).pointer)
        output = self._workspace.rows(Scratch.CONVOLVED, normed.tokens, normed.width)
        self._convolve(batch, convolution, "bf16", normed.pointer, output, NULL, NULL, 0.0)
        return Hidden(hidden.residual, hidden.norm, output)

    def add_convolved(
        self, batch: Inputs, hidden: Hidden, rows: Rows, matrix: Matrix, convolution: Convolution, norm: Norm
    ) -> Hidden:
        branch = self._workspace.scratch(Scratch.LINEAR_OUTPUT, rows.tokens * matrix.shape.rows * FP32_BYTES)
        self._gemms.store(Hidden(NULL, norm, rows), matrix, STORE_FP32_NO_NORM, branch)
        normed = self._workspace.rows(Scratch.NORMED, rows.tokens, hidden.normed.width)
        self._convolve(batch, convolution, "float", branch, normed, hidden.residual, *_arguments(norm))
        return Hidden(hidden.residual, norm, normed)

    def propose_best(self, batch: Inputs, hidden: Hidden, head: DraftHead, first: int) -> None:
        head.propose_best(batch, hidden, first)

    def propose_chain(self, batch: Inputs, hidden: Hidden, head: DraftHead, selector: Selector) -> None:
        head.propose_chain(batch, hidden, selector)

    def _additions(self, batch: Inputs, convolution: Convolution) -> Rows:
        return self._workspace.rows(Scratch.CONVOLUTION_TAPS, batch.shape.tokens, convolution.projection.shape.rows)

    def _convolve(
        self, batch: Inputs, convolution: Convolution, kind: str, inputs: Pointer, output: Rows, *residual: Argument
    ) -> None:
        shape, additions = batch.shape, self._additions(batch, convolution)
        self._workspace.launch(
            Kernel.of("draft/convolve", THREADS, SUMS_BYTES, WIDTH=output.width, GROUP=convolution.group, Input=kind),
            (shape.longest, shape.spans, 1),
            *(inputs, convolution.base.pointer, additions.pointer, additions.stride, *residual, output.pointer),
        )


def _arguments(norm: Norm) -> tuple[Pointer, float]:
    return norm.factor.pointer, norm.eps

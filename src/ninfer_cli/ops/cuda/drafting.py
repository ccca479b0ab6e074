"""`DraftOps` on a `Device`. Only the device knows what was accepted, so a kernel writes a drafter's `Inputs`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import NULL, Argument, Kernel, Pointer
from ninfer_cli.ops.batch import LAST_SAMPLED, MAX_DRAFTS
from ninfer_cli.ops.cuda.attention.launch import AttentionLayer
from ninfer_cli.ops.cuda.gemm.epilogues import Norm
from ninfer_cli.ops.cuda.gemm.launch import THREADS, Hidden
from ninfer_cli.ops.cuda.gemm.tiling import STORE_BF16, STORE_FP32_NO_NORM
from ninfer_cli.ops.cuda.ops import CudaOps
from ninfer_cli.ops.cuda.runtime.inputs import TOKEN, Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, VECTOR, WARP, Buffer, Rows, ceil_div
from ninfer_cli.ops.cuda.sampling import RANK_BYTES, SAMPLE_THREADS, SCORE_WARPS, SLICE, ranking_bytes, slot_ints
from ninfer_cli.ops.cuda.weights.layout import Matrix
from ninfer_cli.ops.drafting import SELECTOR_CANDIDATES, Selector
from ninfer_cli.ops.protocol import Attention, Floats

SUMS_BYTES = THREADS // WARP * FP32_BYTES
MAX_CONVOLVED_WIDTH = 1024 * VECTOR


@dataclass(frozen=True)
class Convolution:
    base: Buffer
    projection: Matrix
    group: int


@dataclass(frozen=True)
class DraftHead:
    matrix: Matrix
    ids: Buffer
    """The id that each row scores. It is null if row r scores id r."""
    slices: int
    sizes: dict[str, int]
    """The compile-time parameters of the kernels that search its logits."""


class CudaDraftOps:
    def __init__(self, ops: CudaOps) -> None:
        self.ops, self._workspace, self._gemms = ops, ops.workspace, ops.gemms

    def draft_head(self, matrix: Matrix, token_ids: NDArray[np.int32] | None) -> DraftHead:
        tokenizer_size = self._workspace.config.tokenizer_size
        rows = tokenizer_size if token_ids is None else len(token_ids)
        ids = Buffer(0) if token_ids is None else self._workspace.constant(token_ids.astype(np.int32))
        sizes = {"TOKENIZER_SIZE": rows, "STRIDE": matrix.shape.rows, "VOCABULARY": tokenizer_size}
        return DraftHead(matrix, ids, ceil_div(rows, SLICE), sizes)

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
            Kernel.of("draft/inputs", WARP),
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
        self._gemms.look_up(table, batch.tokens, tokens, self.ops.upcoming, embedded, following=True, pdl=False)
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

    def zeros(self, width: int) -> Rows:
        return replace(self._workspace.rows(Scratch.ZEROS, 1, width), stride=0)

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
        logits, ranks = self._rank(hidden, head)
        anchors, ids = slot_ints(self._workspace, Scratch.ANCHORS), head.ids.pointer
        arguments = (batch.sampling_spans, batch.samples, anchors, logits, ranks, ids, first, self.ops.upcoming)
        kernel = Kernel.of("draft/best", SAMPLE_THREADS, ranking_bytes(head.slices), **head.sizes)
        self._workspace.launch(kernel, _grid(batch, hidden), *arguments)

    def propose_chain(self, batch: Inputs, hidden: Hidden, head: DraftHead, selector: Selector) -> None:
        workspace, upcoming = self._workspace, self.ops.upcoming
        count, rank = hidden.normed.tokens * SELECTOR_CANDIDATES, selector.successor.shape.columns
        if rank % VECTOR:
            raise NinferError(
                f"the selector's rank {rank} is not a multiple of {VECTOR}; only --backend cpu can run it"
            )
        logits, ranks = self._rank(hidden, head)
        candidates = workspace.scratch(Scratch.CANDIDATES, count * TOKEN.size)
        candidate_logits = workspace.scratch(Scratch.CANDIDATE_LOGITS, count * FP32_BYTES)
        width, spans, _ = grid = _grid(batch, hidden)
        workspace.launch(
            Kernel.of("draft/candidates", SAMPLE_THREADS, ranking_bytes(head.slices), **head.sizes),
            grid,
            *(batch.sampling_spans, batch.samples, logits, ranks, head.ids.pointer),
            *(upcoming, candidates, candidate_logits),
        )

        [projected] = self._gemms.linear(hidden, selector.projection)
        names = Scratch.PREDECESSORS, Scratch.SUCCESSORS
        codes = [workspace.scratch(name, count * rank * FP32_BYTES) for name in names]
        for table, output in zip((selector.predecessor, selector.successor), codes, strict=True):
            self._gemms.look_up(table, candidates, count, upcoming, output)
        anchors = slot_ints(workspace, Scratch.ANCHORS)
        shared_bytes = (1 + MAX_DRAFTS) * SELECTOR_CANDIDATES * FP32_BYTES
        workspace.launch(
            Kernel.of("draft/chain", SELECTOR_CANDIDATES * WARP, shared_bytes, RANK=rank),
            (spans, 1, 1),
            *(batch.sampling_spans, batch.samples, anchors, width, candidates, candidate_logits),
            *(projected.pointer, projected.stride, *codes, upcoming),
        )

    def _rank(self, hidden: Hidden, head: DraftHead) -> tuple[Pointer, Pointer]:
        """Compute the logits, and the best rank in each of their slices."""
        rows = hidden.normed.tokens
        logits = self._gemms.logits(hidden, head.matrix, 0, rows)
        ranks = self._workspace.scratch(Scratch.DRAFT_RANKS, rows * head.slices * RANK_BYTES)
        kernel = Kernel.of("draft/slices", SCORE_WARPS * WARP, **head.sizes)
        self._workspace.launch(kernel, (ceil_div(head.slices, SCORE_WARPS), rows, 1), logits, head.ids.pointer, ranks)
        return logits, ranks

    def _additions(self, batch: Inputs, convolution: Convolution) -> Rows:
        return self._workspace.rows(Scratch.CONVOLUTION_TAPS, batch.shape.tokens, convolution.projection.shape.rows)

    def _convolve(
        self, batch: Inputs, convolution: Convolution, kind: str, inputs: Pointer, output: Rows, *residual: Argument
    ) -> None:
        shape, additions = batch.shape, self._additions(batch, convolution)
        warps = 1 << (ceil_div(output.width, WARP * VECTOR) - 1).bit_length()
        sizes = {"WIDTH": output.width, "GROUP": convolution.group}
        if output.width > MAX_CONVOLVED_WIDTH:
            raise NinferError(f"DFlash2 needs --backend cpu for a hidden size above {MAX_CONVOLVED_WIDTH:,}")
        self._workspace.launch(
            Kernel.of("draft/convolve", warps * WARP, warps * FP32_BYTES, **sizes, Input=kind),
            (shape.longest, shape.spans, 1),
            *(inputs, convolution.base.pointer, additions.pointer, additions.stride, *residual, output.pointer),
        )


def _arguments(norm: Norm) -> tuple[Pointer, float]:
    return norm.factor.pointer, norm.eps


def _grid(batch: Inputs, hidden: Hidden) -> tuple[int, int, int]:
    spans = batch.shape.sampling_spans
    return hidden.normed.tokens // spans, spans, 1

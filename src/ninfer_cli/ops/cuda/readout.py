"""Launches the kernels that read prompt logprobs and pooled hidden states from the end of a prefill pass."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ninfer_cli.gpu.device import NULL, Bytes, Kernel, Pointer, host_buffer
from ninfer_cli.ops.batch import MAX_TOP_LOGPROBS
from ninfer_cli.ops.cuda.gemm.configs.select import M_SUB_BUCKETS
from ninfer_cli.ops.cuda.gemm.launch import THREADS, GemmLauncher, Hidden
from ninfer_cli.ops.cuda.runtime.inputs import TOKEN, Inputs
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.staging import LOGPROBS
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, WARP, Workspace, ceil_div
from ninfer_cli.ops.cuda.sampling import SAMPLE_THREADS, SLICE, ranking_bytes
from ninfer_cli.ops.cuda.scoring import even_slices
from ninfer_cli.ops.cuda.weights.layout import Matrix
from ninfer_cli.ops.readout import PromptLogprobs, Readout, ReadoutResult

PROMPT_LOGPROBS = np.dtype([*LOGPROBS.descr, ("place", "<i4")])
"""The result for one token; see `kernels/score/prompt.cu`."""
UNREAD_PASSES = 2


class Reader:
    """A pass's results are the sums of the spans that pool, and then the logprobs of the tokens that are scored."""

    def __init__(self, workspace: Workspace, gemms: GemmLauncher, head: Matrix, slice_rows: int) -> None:
        """`slice_rows` is the most rows of logits that the workspace holds."""
        config, width = workspace.config, head.shape.columns
        self._workspace, self._gemms, self._head, self._slice_rows = workspace, gemms, head, slice_rows
        self._sum_bytes = width * FP32_BYTES
        self._size = config.slots * self._sum_bytes + config.pass_tokens * PROMPT_LOGPROBS.itemsize
        self._hosts: list[Bytes] = []
        sizes = {"TOKENIZER_SIZE": config.tokenizer_size, "STRIDE": head.shape.rows}
        shared_bytes = ranking_bytes(ceil_div(config.tokenizer_size, SLICE))
        self._score = Kernel.of(
            "score/prompt", SAMPLE_THREADS, shared_bytes, **sizes, MAX_TOP_LOGPROBS=MAX_TOP_LOGPROBS
        )
        self._pool = Kernel.of("residual/pool", THREADS, 2 * THREADS // WARP * FP32_BYTES, WIDTH=width)

    def dry_run(self, hidden: Hidden) -> None:
        self._queue_sum(hidden, self._results)
        for count in dict.fromkeys(min(size, self._slice_rows, hidden.normed.tokens) for size in M_SUB_BUCKETS):
            self._queue_logprobs(hidden.rows(0, count), NULL, 0, self._results)

    def read(self, inputs: Inputs, hidden: Hidden) -> Callable[[], list[ReadoutResult]]:
        """Queue the readouts of the pass that ended in `hidden`. Only its fp32 residual stream is used."""
        readouts = [span.readout for span in inputs.host_spans if span.readout]
        sums = self._results
        logprobs = sums + sum(bool(readout.pooled) for readout in readouts) * self._sum_bytes
        row = 0
        for span in inputs.host_spans:
            scored, top, pooled = span.readout or Readout()
            if pooled:
                self._queue_sum(hidden.rows(row + pooled.start - span.start, len(pooled)), sums)
                sums += self._sum_bytes
            if scored:
                first = row + scored.start - span.start
                self._queue_logprobs(hidden.rows(first, len(scored)), inputs.tokens + first * TOKEN.size, top, logprobs)
                logprobs += len(scored) * PROMPT_LOGPROBS.itemsize
            row += len(span.tokens)
        device, host = self._workspace.device, self._next_host()[: int(logprobs) - int(self._results)]
        device.download(host, self._results)
        return partial(self._parse, device.mark(), host, readouts)

    @property
    def _results(self) -> Pointer:
        return self._workspace.scratch(Scratch.READOUTS, self._size)

    def _next_host(self) -> Bytes:
        """The buffers are made at their first use, which most servers never have."""
        full = len(self._hosts) == UNREAD_PASSES
        self._hosts.append(self._hosts.pop(0) if full else host_buffer(self._workspace.device, self._size))
        return self._hosts[-1]

    def _queue_sum(self, rows: Hidden, target: Pointer) -> None:
        arguments = (rows.residual, rows.normed.tokens, rows.norm.factor.pointer, rows.norm.eps, target)
        self._workspace.launch(self._pool, (1, 1, 1), *arguments, pdl=False)

    def _queue_logprobs(self, rows: Hidden, tokens: Pointer, top: int, target: Pointer) -> None:
        for first, count in even_slices(rows.normed.tokens, self._slice_rows):
            self._workspace.forbid_pdl()
            normed = self._gemms.select(rows.rows(first, count), NULL, count)
            logits = self._gemms.logits(normed, self._head, 0, count)
            arguments = (logits, tokens + first * TOKEN.size, top, target + first * PROMPT_LOGPROBS.itemsize)
            self._workspace.launch(self._score, (count, 1, 1), *arguments, pdl=False)

    def _parse(self, wait: Callable[[], None], host: Bytes, readouts: list[Readout]) -> list[ReadoutResult]:
        wait()
        end = sum(bool(readout.pooled) for readout in readouts) * self._sum_bytes
        sums = iter(host[:end].view(np.float32).reshape(-1, self._sum_bytes // FP32_BYTES).astype(np.float64))
        logprobs = (
            PromptLogprobs(own, place, tuple(zip(ids[:listed].tolist(), theirs.tolist(), strict=False)))
            for own, listed, ids, theirs, place in host[end:].view(PROMPT_LOGPROBS).tolist()
        )
        return [
            ReadoutResult([next(logprobs) for _ in readout.scored], next(sums) if readout.pooled else None)
            for readout in readouts
        ]

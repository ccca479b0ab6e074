"""Runs single operations of the CUDA backend. Nothing else here knows how it lays out `Rows` and `Hidden`."""

from types import SimpleNamespace

import numpy as np
from ml_dtypes import bfloat16

from ninfer_cli.artifact.quant.formats import round_up
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.gpu.device import NULL
from ninfer_cli.ops.batch import Span
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.runtime.workspace import Rows
from tests.emulator.transfers import get, put
from tests.ops.cuda.support.weights import bf16_matrix
from tests.support.backends import backend_config

OUTPUT_ALIGNMENT = 16
"""Each output of a projection starts at a multiple of this many columns."""
LIBRARY_TOKENS = 513
"""A pass of this many tokens goes to cuBLAS on every card, unless Hopper has a large matrix."""
EDGES = (1, 8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 96, 128, 144, 160, 192, 216, 240, 256, 512)
"""The token counts after which a kernel config may change."""


def prompt(tokens):
    """A batch for a forward pass that has no KV cache."""
    return [Span([int(token) for token in tokens], 0, 0, np.zeros(pages_for(len(tokens)), np.int32))]


class Probe:
    """Declare weights on `ops`, `start` with a forward pass that may `feed` and `keep`, and `run` batches."""

    def __init__(self, device, pass_tokens, slots=1, tokenizer_size=1, kv_dtype="bf16", dispatch=None, **limits):
        self.device = device
        limits = backend_config(pass_tokens, slots, tokenizer_size, kv_dtype=kv_dtype, **limits)
        self.backend = CudaBackend.on(device, limits, graphs=False, table=dispatch)
        self.ops = self.backend.ops
        self._inputs = None
        self._kept = []

    def start(self, forward, head, pages=None, offload=None):
        self.plan = self.backend.plan(SimpleNamespace(forward=lambda batch, _: forward(batch), head=head))
        if offload:
            self.plan = self.backend.offloader.place(offload)
            self.backend.offloader.pin(silent)
        self.backend.start(pages or pages_for(self.ops.workspace.config.pass_tokens), silent)

    def start_mixer(self, widths, mix, pages):
        """The pass is `mix(batch, *rows)` of inputs with these widths. Its tokens must be 0."""
        table = self.ops.matrix(bf16_matrix(np.ones((16, 16))))
        norm = self.ops.norm(np.ones(16, np.float32), 0)

        def forward(batch):
            hidden = self.ops.embed(batch, table, norm)
            self.keep(mix(batch, *self.feed(hidden, *widths)))
            return hidden

        self.start(forward, table, pages)

    def run(self, batch, *inputs, logits=False):
        """What the pass kept, when it is fed these arrays, and then its logits if they are asked for."""
        self._inputs, self._kept = inputs, []
        if logits:
            self._kept.append(self.backend.logits(batch))
        else:
            self.backend.submit(batch)()
        self._inputs = None
        return self._kept

    def feed(self, hidden, *widths):
        """The arrays given to `run`, as one projection would have left them, but with NaN between.

        A pass that the backend makes while it starts is fed ones.
        """
        tokens = hidden.normed.tokens
        *starts, stride = np.cumsum([0, *(round_up(width, OUTPUT_ALIGNMENT) for width in widths)]).tolist()
        pointer = NULL
        if not self.ops.workspace.in_dry_run:
            rows = np.full((tokens, stride), np.nan, bfloat16)
            for start, width, values in zip(starts, widths, self._inputs or [1] * len(widths), strict=True):
                rows[:, start : start + width] = values
            pointer = put(self.device, rows)
        return [Rows(pointer + 2 * start, tokens, width, stride) for start, width in zip(starts, widths, strict=True)]

    def keep(self, *outputs):
        if self._inputs is not None:
            for rows in outputs:
                flat = get(self.device, rows.pointer, (rows.tokens - 1) * rows.stride + rows.width, bfloat16)
                self._kept.append(np.resize(flat.astype(np.float32), (rows.tokens, rows.stride))[:, : rows.width])

    def keep_residual(self, hidden):
        """The residual, before its norm."""
        if self._inputs is not None:
            shape = hidden.normed.tokens, hidden.normed.width
            self._kept.append(get(self.device, hidden.residual, shape, np.float32))

"""The projections of a layer, and what float64 says that they should give."""

from dataclasses import dataclass

import numpy as np

from ninfer_cli.ops.protocol import Role
from tests.ops.cuda.support.probe import LIBRARY_TOKENS, Probe, prompt
from tests.ops.cuda.support.rounding import BF16_UNIT, FP32_SLACK, as_weights, assert_within, scatter, to_bf16
from tests.ops.cuda.support.weights import bf16_matrix, random_matrix

VOCABULARY = 48
EPS = 1e-6
SILU_SLOPE = 1.1
"""The steepest that SiLU gets."""
FP8_ROUNDINGS = 2 * 16**2
INT8_ROUNDINGS = 2 * 4**2
"""As many roundings to bf16 have the variance of one of each operand. INT8's step is a 32nd of a normal row's size."""
W8A8_ROUNDINGS = {70: 0, 90: FP8_ROUNDINGS, 100: FP8_ROUNDINGS}
"""For the tiers whose 8 bits are not INT8."""


@dataclass
class Estimate:
    values: np.ndarray
    bound: np.ndarray

    def check(self, actual):
        assert_within(actual, self.values, self.bound)

    def rounded(self):
        return Estimate(self.values, self.bound + BF16_UNIT * (np.abs(self.values) + self.bound))


def product(inputs, weights, roundings):
    """Each of its terms has been through this many roundings to bf16."""
    inputs, weights = inputs.astype(np.float64), weights.astype(np.float64)
    bound = FP32_SLACK * np.abs(inputs) @ np.abs(weights).T + scatter(roundings * inputs**2 @ weights.T**2)
    return Estimate(inputs @ weights.T, bound)


def swiglu(gate, up):
    silu = gate.values * (1 + np.tanh(gate.values / 2)) / 2
    bound = SILU_SLOPE * gate.bound * (np.abs(up.values) + up.bound) + np.abs(silu) * up.bound
    return Estimate(silu * up.values, bound).rounded()


def normalise(stream, factor):
    stream = stream.astype(np.float64)
    return factor * stream / np.sqrt(np.mean(stream**2, axis=1, keepdims=True) + EPS)


class Layer:
    """Embeds, adds a projection of given rows to the stream, and reads the sum by whatever matrices it has.

    Token t's stream, and what is added to it, are about `sizes[t]` large. Where the table is fp16, only what is added
    reaches sizes outside its range.
    """

    def __init__(
        self, device, down, fused=(), gated=(), head=None, sizes=(1,), prefill_a8=False, role=Role.OTHER, **options
    ):
        self._random = random = np.random.default_rng(0)
        width, inner = down.shape
        self._sizes = np.resize(np.array(sizes, np.float32), VOCABULARY)[:, None]
        table = self._sizes * random.standard_normal((VOCABULARY, width))
        self._table = as_weights(table, device.card)
        self._factor = random.uniform(0.5, 2, width).astype(np.float32)
        self._down, self._head = down.decode(), head and head.decode()
        self._fused, self._gated = ([parameter.decode() for parameter in group] for group in (fused, gated))
        self._probe = probe = Probe(
            device, LIBRARY_TOKENS, tokenizer_size=VOCABULARY if prefill_a8 else 1, prefill_a8=prefill_a8, **options
        )
        self._library_roundings = 1 + prefill_a8 * W8A8_ROUNDINGS.get(device.card.tier, INT8_ROUNDINGS)
        ops = probe.ops
        table, down = ops.matrix(bf16_matrix(table)), ops.matrix(down, role=role)
        fused, gated = fused and ops.matrix(*fused, role=role), gated and ops.gated_matrix(*gated, role=role)
        first_norm, norm = ops.norm(np.ones(width, np.float32), 1.0), ops.norm(self._factor, EPS)

        def forward(batch):
            hidden = ops.embed(batch, table, first_norm)
            hidden = ops.add_linear(hidden, *probe.feed(hidden, inner), down, norm)
            probe.keep_residual(hidden)
            if fused:
                probe.keep(*ops.linear(hidden, fused))
            if gated:
                probe.keep(ops.swiglu(hidden, gated))
            return hidden

        probe.start(forward, ops.matrix(head) if head else table)

    def check(self, tokens, roundings=0):
        """`roundings` counts what a route other than the library's does to each term."""
        ids = self._random.integers(VOCABULARY, size=tokens)
        rows = to_bf16(self._sizes[ids] * self._random.standard_normal((tokens, self._down.shape[1])))
        gemms = self._probe.device.gemms
        stream, *outputs = self._probe.run(prompt(ids), rows, logits=self._head is not None)
        by_library = self._probe.device.gemms > gemms
        assert tokens < LIBRARY_TOKENS or by_library

        # The library is given weights that are rounded to bf16. Direct products round nothing but their input.
        roundings = self._library_roundings if by_library else roundings
        added = product(rows, self._down, roundings)
        assert_within(stream, self._table[ids] + added.values, added.bound + FP32_SLACK * np.abs(self._table[ids]))
        normed = normalise(stream, self._factor)
        expected = [product(normed, weights, 1 + roundings).rounded() for weights in self._fused]
        if self._gated:
            expected.append(swiglu(*(product(normed, weights, 1 + roundings).rounded() for weights in self._gated)))
        if self._head is not None:
            expected.append(product(normed, self._head, 1))
        for estimate, actual in zip(expected, outputs, strict=True):
            estimate.check(actual)


def matrices(columns, *formats_and_rows):
    random = np.random.default_rng(columns)
    return [random_matrix(format, rows, columns, random) for format, rows in formats_and_rows]

"""Projections, SwiGLU, residual adds and the norms between them, against float64."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from ninfer_cli.artifact.formats import BF16, Q4, Q5, Q6, Q8
from tests.kernels.devices import H100, DryDevice
from tests.kernels.probe import EDGES, LIBRARY_TOKENS, Probe, prompt
from tests.kernels.rounding import BF16_UNIT, FP32_SLACK, as_weights, assert_within, scatter, to_bf16
from tests.kernels.weights import bf16_matrix, joined, random_matrix

VOCABULARY = 48
EPS = 1e-6
SILU_SLOPE = 1.1
"""The steepest that SiLU gets."""
FP8_ROUNDINGS = 2 * 16**2
INT8_ROUNDINGS = 2 * 4**2
"""As many roundings to bf16 have the variance of one of each operand. INT8's step is a 32nd of a normal row's size."""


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

    def __init__(self, device, down, fused=(), gated=(), head=None, sizes=(1,), prefill_a8=False):
        self._random = random = np.random.default_rng(0)
        width, inner = down.shape
        self._sizes = np.resize(np.array(sizes, np.float32), VOCABULARY)[:, None]
        table = self._sizes * random.standard_normal((VOCABULARY, width))
        self._table = as_weights(table, device.card)
        self._factor = random.uniform(0.5, 2, width).astype(np.float32)
        self._down, self._head = down.decode(), head and head.decode()
        self._fused, self._gated = ([parameter.decode() for parameter in group] for group in (fused, gated))
        self._probe = probe = Probe(device, LIBRARY_TOKENS, prefill_a8=prefill_a8)
        self._library_roundings = 1 + prefill_a8 * (FP8_ROUNDINGS if device.card.tier >= 89 else INT8_ROUNDINGS)
        ops = probe.ops
        table, down = ops.matrix(bf16_matrix(table)), ops.matrix(down)
        fused, gated = fused and ops.matrix(*fused), gated and ops.gated_matrix(*gated)
        first_norm, norm = ops.norm(np.ones(width, np.float32), 1.0), ops.norm(self._factor, EPS)

        def forward(batch):
            hidden = ops.embed(batch, table, first_norm)
            hidden = ops.add_projection(hidden, *probe.feed(hidden, inner), down, norm)
            probe.keep_stream(hidden)
            if fused:
                probe.keep(*ops.project(hidden, fused))
            if gated:
                probe.keep(ops.swiglu(hidden, gated))
            return hidden

        probe.start(forward, ops.matrix(head) if head else table)

    def check(self, tokens):
        ids = self._random.integers(VOCABULARY, size=tokens)
        rows = to_bf16(self._sizes[ids] * self._random.standard_normal((tokens, self._down.shape[1])))
        gemms = self._probe.device.gemms
        stream, *outputs = self._probe.run(prompt(ids), rows, logits=self._head is not None)
        by_library = self._probe.device.gemms > gemms
        assert tokens < LIBRARY_TOKENS or by_library == self._probe.device.card.has_bf16

        # The library is given weights that are rounded to bf16. Direct products round nothing but their input.
        roundings = by_library * self._library_roundings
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


def small_layer(device, gated=None, **options):
    """Its widths are no multiples of 64, nor its heights of 16."""
    return Layer(
        device,
        *matrices(136, (Q5, 208)),
        fused=matrices(208, (BF16, 3), (Q4, 152), (Q5, 40)),
        gated=gated or matrices(208, (Q4, 136), (Q4, 136)),
        head=matrices(208, (Q6, 77))[0],
        **options,
    )


@pytest.mark.slow
@pytest.mark.parametrize("tier", [80, 89, 90], ids=["int8", "fp8", "fp8 scaled by the library"])
def test_a_long_prompt_at_8_bits(hardware, tier):
    device = hardware.open()
    device.card = replace(device.card, tier=min(tier, device.card.tier) if hardware.real else tier)
    layer = small_layer(device, sizes=(1, 2.0**-12, 2.0**12), prefill_a8=True)
    layer.check(LIBRARY_TOKENS)
    layer.check(3)


def test_8_bits_are_for_matrices_whose_every_parameter_allows_them_unless_asked():
    strict, other = matrices(64, (Q4, 16), (Q4, 32))
    lenient = replace(other, allows_a8=True)
    for wish, expected in (None, [False, True, False]), (True, [True] * 3), (False, [False] * 3):
        ops = Probe(DryDevice(H100), 1, prefill_a8=wish).ops
        assert [ops.matrix(*group).narrow for group in ([strict], [lenient], [strict, lenient])] == expected


@pytest.mark.slow
def test_widths_around_every_edge(hardware):
    layer = small_layer(hardware.open())
    for edge in EDGES:
        layer.check(edge)
        layer.check(edge + 1)


def test_the_norm_of_huge_tiny_and_empty_streams(hardware):
    layer = small_layer(hardware.open(), sizes=(1e15, 3e4, 1, 1e-3, 1e-12, 0))
    for tokens in (*[1] * 12, 16, 64, LIBRARY_TOKENS):
        layer.check(tokens)


def test_gate_and_up_in_different_formats(hardware):
    layer = small_layer(hardware.open(), gated=matrices(208, (Q4, 136), (Q8, 136)))
    for tokens in (1, 64, LIBRARY_TOKENS):
        layer.check(tokens)


def test_gate_and_up_cut_from_shared_tensors(hardware):
    first, second = matrices(208, (Q4, 64), (Q4, 208))
    gate = joined(208, (first, 0, 32 * 208), (second, 104 * 208, 208 * 208))
    up = joined(208, (first, 32 * 208, 64 * 208), (second, 0, 104 * 208))
    layer = small_layer(hardware.open(), gated=[gate, up])
    for tokens in (1, 64, LIBRARY_TOKENS):
        layer.check(tokens)


def test_every_format_in_one_matrix(hardware):
    fused = matrices(208, (Q8, 20), (Q4, 200), (BF16, 5), (Q6, 33), (Q5, 16))
    layer = Layer(hardware.open(), *matrices(136, (Q5, 208)), fused=fused)
    for tokens in (1, 9, 33, LIBRARY_TOKENS):
        layer.check(tokens)


@pytest.mark.parametrize(("multiprocessors", "shared_kib"), [(1, 99), (132, 227)])
def test_long_rows_go_round_the_ring_and_are_split_between_blocks(hardware, multiprocessors, shared_kib):
    layer = Layer(hardware.open(multiprocessors, shared_kib), *matrices(9000, (Q5, 80)))
    for tokens in (1, 7, 17, 65, 17, LIBRARY_TOKENS):
        layer.check(tokens)


def test_a_wide_stream_is_normalised_across_split_columns(hardware):
    gated = matrices(3344, (Q4, 24), (Q4, 24))
    layer = Layer(hardware.open(36, 99), *matrices(8, (Q8, 3344)), gated=gated, sizes=(100, 1, 0.01))
    for tokens in (1, 33, LIBRARY_TOKENS):
        layer.check(tokens)


def test_a_matrix_that_is_dequantised_in_several_rounds(hardware, monkeypatch):
    monkeypatch.setattr("ninfer_cli.ops.cuda.projection.DEQUANTISED_BYTES_PER_TOKEN", 48)
    device = hardware.open()
    if not device.card.has_bf16:
        pytest.skip("a card without bf16 dequantises nothing")
    layer = small_layer(device)
    layer.check(LIBRARY_TOKENS)
    assert device.gemms > 6


@pytest.mark.gpu
@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
def test_matrices_that_fill_a_gpu(hardware):
    fused = matrices(1024, (BF16, 48), (Q4, 4096), (Q5, 5120))
    gated = matrices(1024, (Q4, 4352), (Q4, 4352))
    layer = Layer(hardware.open(), *matrices(6144, (Q5, 1024)), fused=fused, gated=gated)
    for tokens in (1, 16, 65, LIBRARY_TOKENS):
        layer.check(tokens)

"""Gated DeltaNet, by steps and by chunks, against the recurrence in float64."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.ops.protocol import DeltaNet
from tests.ops.cuda.support.devices import DryDevice, card
from tests.ops.cuda.support.probe import Probe
from tests.ops.cuda.support.rounding import BF16_UNIT, FP32_SLACK, assert_within, scatter, to_bf16, underflow
from tests.ops.cuda.support.sequences import alone, run_passes, totals

SIZE = 128
TAPS = 4
CHUNK = 32
CHUNK_ROUNDINGS = 9
"""Query, key, value, state, errors, the solved matrix, writes, scores and the read each pass through bf16."""
WRITE_ROUNDINGS = 2
"""Of those, errors and writes are rounded token by token. That counts when a chunk's writes cancel one another."""
STEP_SLACK = 8 * FP32_SLACK
"""Steps keep everything in fp32, and their errors add up over a state's memory."""


def delta_net(key_heads=1, value_heads=2, rates=(0.02, 1.0)):
    """A head's state shrinks by about exp(-rate) a token."""
    random = np.random.default_rng(0)
    return DeltaNet(
        key_heads=key_heads,
        value_heads=value_heads,
        key_size=SIZE,
        value_size=SIZE,
        convolution=random.normal(0, 0.5, (TAPS, (2 * key_heads + value_heads) * SIZE)).astype(np.float32),
        a_log=np.log(np.geomspace(*rates, value_heads)).astype(np.float32),
        dt_bias=random.uniform(0, 1, value_heads).astype(np.float32),
        norm=random.uniform(0.5, 1.5, SIZE).astype(np.float32),
        eps=1e-6,
    )


def input_widths(delta):
    """a, b, query, key, value and z."""
    return [delta.value_heads] * 2 + [delta.key_heads * SIZE] * 2 + [delta.value_heads * SIZE] * 2


def random_inputs(delta, length, seed=0):
    random = np.random.default_rng(seed)
    return [to_bf16(random.standard_normal((length, width))) for width in input_widths(delta)]


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def recurrence(delta, inputs):
    """[tokens, heads, SIZE] outputs, the size of the terms that each one is summed from, and what fp16 may lose.

    Gates can make any coefficient of a chunk underflow. One multiplies each token's value and one its write, and the
    state and the writes themselves are multiplied by a query that is shorter than 1.
    """
    a, b, *channels, z = (values.astype(np.float64) for values in inputs)
    length, group = len(z), delta.value_heads // delta.key_heads
    padded = np.pad(np.concatenate(channels, axis=1), ((TAPS - 1, 0), (0, 0)))
    mixed = sum(weights * padded[tap : tap + length] for tap, weights in enumerate(delta.convolution))
    heads = (mixed * sigmoid(mixed)).reshape(length, -1, SIZE)
    *directions, value = np.split(heads, [delta.key_heads, 2 * delta.key_heads], axis=1)
    query, key = (np.repeat(x / np.sqrt(np.sum(x**2, -1, keepdims=True) + 1e-6), group, 1) for x in directions)
    query /= np.sqrt(SIZE)
    decay = np.exp(-np.exp(delta.a_log.astype(np.float64)) * np.logaddexp(0, a + delta.dt_bias))

    state = np.zeros((delta.value_heads, SIZE, SIZE))
    read, terms, writes, multiplied = (np.empty_like(value) for _ in range(4))
    for t in range(length):
        state *= decay[t, :, None, None]
        recent = slice(max(t + 1 - CHUNK, 0), t + 1)
        writes[recent.start : t] *= decay[t, :, None]
        writes[t] = sigmoid(b[t])[:, None] * (value[t] - np.einsum("hvk,hk->hv", state, key[t]))
        state += writes[t, :, :, None] * key[t, :, None, :]
        multiplied[t] = value[t] ** 2 + writes[t] ** 2
        read[t] = np.einsum("hvk,hk->hv", state, query[t])
        by_token = np.sum((np.sum(key[recent] * query[t], -1, keepdims=True) * writes[recent]) ** 2, axis=0)
        by_key = np.einsum("hvk,hk->hv", state**2, query[t] ** 2)
        terms[t] = np.maximum(by_key, by_token * WRITE_ROUNDINGS / CHUNK_ROUNDINGS)
    z = z.reshape(read.shape)
    gain = delta.norm * z * sigmoid(z) / np.sqrt(np.mean(read**2, axis=-1, keepdims=True) + delta.eps)
    squares = np.maximum(read**2, terms)
    size = np.sqrt(np.maximum(squares, squares.mean(axis=-1, keepdims=True)))
    in_chunk = np.cumsum(multiplied, axis=0)
    in_chunk[CHUNK:] -= in_chunk[:-CHUNK]
    return gain * read, np.abs(gain) * size, np.abs(gain) * underflow(in_chunk + 1)


class Layer:
    def __init__(self, device, delta, passes):
        """It has room for these passes."""
        self._delta = delta
        self._probe = probe = Probe(device, max(map(sum, passes)), slots=len(passes[0]))
        self._pages = sum(map(pages_for, totals(passes)))
        layer = probe.ops.delta_layer(delta)

        def mix(batch, a, b, query, key, value, z):
            return probe.ops.delta(batch, layer, query, key, value, z, a, b)

        probe.start_mixer(input_widths(delta), mix, self._pages)

    def run(self, passes, inputs):
        return run_passes(self._probe, passes, inputs, self._pages)

    def check(self, passes, inputs=None):
        inputs = inputs or [random_inputs(self._delta, length, seed) for seed, length in enumerate(totals(passes))]
        for own, output in zip(inputs, self.run(passes, inputs), strict=True):
            expected, size, lost = recurrence(self._delta, own)
            chunked = np.max(passes) > 1
            bound = BF16_UNIT * np.abs(expected) + (scatter(CHUNK_ROUNDINGS) if chunked else STEP_SLACK) * size
            if chunked and not self._probe.device.card.has_bf16:
                bound += lost
            assert_within(output.reshape(expected.shape), expected, bound)


def check(device, delta, passes, inputs=None):
    Layer(device, delta, passes).check(passes, inputs)


def test_lengths_around_a_chunk(hardware):
    layer = Layer(hardware.open(), delta_net(), alone(130))
    for length in (2, 31, 32, 33, 63, 64, 65, 129):
        layer.check(alone(length, 1))


def test_short_spans_go_through_the_history_ring(hardware):
    check(hardware.open(), delta_net(), alone(1, 2, 1, 1, 2, 2, 3, 1, 2, 4, 2, 1, 5, 2, 33, 2, 1))


@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 2), (1, 2), (2, 6)])
def test_ragged_batches(hardware, key_heads, value_heads):
    passes = [(33, 1, 0, 31), (1, 1, 1, 1), (2, 40, 1, 0), (0, 1, 33, 1), (1, 0, 1, 1)]
    check(hardware.open(), delta_net(key_heads, value_heads), passes)


@pytest.mark.parametrize("rates", [(1e-6, 1e-3), (16, 300)], ids=["weak", "strong"])
def test_steps_and_chunks_do_not_drift_under_any_decay(hardware, rates):
    layer = Layer(hardware.open(), delta_net(rates=rates), alone(300))
    layer.check(alone(*[1] * 300))
    layer.check(alone(290, *[1] * 10))


def test_saturated_gates(hardware):
    delta, passes = delta_net(), alone(70, 1, 1, 1)
    a, b, *rest = random_inputs(delta, 73)
    check(hardware.open(), delta, passes, [[64 * a, 16 * b, *rest]])


@pytest.mark.parametrize("same_values", [False, True])
def test_one_key_written_over_and_over(hardware, same_values):
    delta, passes = delta_net(rates=(1e-6, 1e-2)), alone(100, 1, 1)
    a, b, query, key, value, z = random_inputs(delta, 102)
    b[:], key[:] = 6, key[0]
    if same_values:
        value[:] = value[0]
    check(hardware.open(), delta, passes, [[a, b, query, key, value, z]])


@pytest.mark.parametrize("passes", [alone(1, 1, 1, 1, 1), alone(2, 1, 34)], ids=["steps", "chunks"])
def test_a_slot_that_held_nan_can_be_used_again(hardware, passes):
    delta = delta_net()
    layer = Layer(hardware.open(), delta, alone(40))
    (spoiled,) = layer.run(alone(40), [[values * np.nan for values in random_inputs(delta, 40)]])
    assert np.isnan(spoiled).all()
    layer.check(passes)


def test_nan_stays_within_its_sequence(hardware):
    delta, passes = delta_net(), [(5, 33, 5), (1, 1, 1), (30, 1, 2)]
    layer = Layer(hardware.open(), delta, passes)
    inputs = [random_inputs(delta, length, seed) for seed, length in enumerate(totals(passes))]
    clean = layer.run(passes, inputs)
    inputs[1] = [values * np.nan for values in inputs[1]]
    before, spoiled, after = layer.run(passes, inputs)
    assert np.isnan(spoiled).all()
    assert np.array_equal(before, clean[0])
    assert np.array_equal(after, clean[2])


@pytest.mark.gpu
@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
def test_heads_that_fill_a_gpu(hardware):
    check(hardware.open(), delta_net(16, 48), [(130, 1, 40), (1, 1, 1), (2, 33, 1)])


@pytest.mark.parametrize("change", [{"key_size": 64}, {"value_size": 256}, {"value_heads": 16}], ids=str)
def test_layers_that_the_gpu_cannot_run_are_refused(change):
    with pytest.raises(NinferError, match=r"\A.*DeltaNet needs --backend cpu.*\Z"):
        Probe(DryDevice(card(4, 99)), 1).ops.delta_layer(replace(delta_net(), **change))

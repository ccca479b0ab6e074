"""Gated DeltaNet, by steps and by chunks, against the recurrence in float64."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.cache.pools import pages_for
from tests.ops.cuda.support.delta import (
    CHUNK_ROUNDINGS,
    delta_net,
    input_widths,
    random_inputs,
    recurrence,
)
from tests.ops.cuda.support.devices import DryDevice, card
from tests.ops.cuda.support.probe import Probe
from tests.ops.cuda.support.rounding import BF16_UNIT, FP32_SLACK, assert_within, scatter
from tests.ops.cuda.support.sequences import alone, run_passes, totals

STEP_SLACK = 8 * FP32_SLACK
"""Steps keep everything in fp32, and their errors add up over a state's memory."""


class Layer:
    def __init__(self, device, delta, passes):
        """The layer is sized for these passes."""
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


@pytest.mark.slow
def test_a_tiled_output_has_the_same_bits_in_llama_cpps_order_of_heads(hardware):
    """Steps, deferring steps and chunks, the last behind riders."""
    delta, passes = delta_net(2, 6), [(33, 1, 2, 3, 1), (1, 1, 1, 1, 1), (1, 1, 0, 40, 0), (1, 0, 0, 0, 0)]
    inputs = [random_inputs(delta, length, seed) for seed, length in enumerate(totals(passes))]
    plain, tiled = (
        np.concatenate(Layer(hardware.open(), replace(delta, tiled=tiled), passes).run(passes, inputs))
        for tiled in (False, True)
    )
    by_head = plain.reshape(len(plain), delta.value_heads, -1)
    assert np.array_equal(tiled.reshape(by_head.shape), by_head[:, [0, 3, 1, 4, 2, 5]])


@pytest.mark.parametrize("shared_kib", [99, 163], ids=["a block for each head", "persistent blocks"])
def test_a_sequence_has_the_same_bits_alone_as_with_pending_updates_and_as_a_rider(hardware, shared_kib):
    """The first four defer, ride with a prompt, go back to prompts, and are left too few to defer."""
    steps = [(1, 1, 1, 1, 0)]
    passes = [*steps * 8, (1, 1, 1, 1, 35), *steps * 2, (1, 1, 2, 3, 0), *steps * 3, (1, 0, 1, 0, 0)]
    delta = delta_net(1, 3)
    inputs = [random_inputs(delta, length, seed) for seed, length in enumerate(totals(passes))]
    layer = Layer(hardware.open(2, shared_kib), delta, passes)
    layer.run([(1,) * 5] * 3, [[values * np.nan for values in own] for own in inputs])
    together = layer.run(passes, inputs)
    for index in (0, 1, 3):
        (single,) = layer.run(alone(*(each[index] for each in passes if each[index])), [inputs[index]])
        assert np.array_equal(together[index], single)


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
    check(hardware.open(), delta_net(16, 48), [(1,) * 13] * 8)


@pytest.mark.parametrize("change", [{"key_size": 64}, {"value_size": 256}, {"value_heads": 16}], ids=str)
def test_layers_that_the_gpu_cannot_run_are_refused(change):
    with pytest.raises(NinferError, match=r"\A.*DeltaNet needs --backend cpu.*\Z"):
        Probe(DryDevice(card(4, 99)), 1).ops.delta_layer(replace(delta_net(), **change))

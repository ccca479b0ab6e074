"""DeltaNet with its state in fp16."""

import numpy as np
import pytest

from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.reference.delta import DeltaLayer
from tests.emulator.transfers import get
from tests.engine.spec.runs import SEEDED, assert_same, run
from tests.engine.toys import Oracle
from tests.golden.models import TOKEN_IDS, seeded_artifact
from tests.model.drafters.drafting import on_every_backend
from tests.ops.cuda.attention.kv.layers import whole_span
from tests.ops.cuda.support.delta import SIZE, delta_net, input_widths, random_inputs, recurrence
from tests.ops.cuda.support.probe import Probe
from tests.ops.cuda.support.rounding import FP16_LARGEST
from tests.ops.cuda.support.sequences import alone, run_passes
from tests.support.backends import rms

DELTA = delta_net()


def on_device(device, passes, inputs):
    """The outputs, and the state that is left."""
    probe = Probe(device, max(map(sum, passes)), gdn_state_fp16=True)
    layer = probe.ops.delta_layer(DELTA)

    def mix(batch, a, b, query, key, value, z):
        return probe.ops.delta(batch, layer, query, key, value, z, a, b)

    probe.start_mixer(input_widths(DELTA), mix, pages=1)
    (outputs,) = run_passes(probe, passes, [inputs], pages=1)
    assert layer.states.size == DELTA.value_heads * SIZE * SIZE * 2
    return outputs, get(device, layer.states.pointer, (DELTA.value_heads, SIZE, SIZE), np.float16).astype(np.float32)


def reference_state(inputs):
    a, b, *channels, z = inputs
    layer = DeltaLayer(DELTA, state_fp16=True)
    layer.allocate(1)
    layer.advance(whole_span(len(z)), np.hstack(channels), z, a, b)
    return layer.states[0]


def test_steps_and_chunks_take_up_each_other_s_state(hardware):
    inputs = random_inputs(DELTA, 44)
    outputs, state = on_device(hardware.open(), alone(1, 1, 35, 1, 5, 1), inputs)
    expected, expected_state = recurrence(DELTA, inputs)[0].reshape(outputs.shape), reference_state(inputs)
    assert (rms(outputs - expected, axis=1) <= 0.02 * rms(expected, axis=1)).all()
    assert rms(state - expected_state) <= 0.01 * rms(expected_state)
    assert np.array_equal(expected_state, expected_state.astype(np.float16))


@pytest.mark.filterwarnings("ignore:overflow")
def test_it_saturates_and_keeps_nan(hardware):
    inputs = random_inputs(DELTA, 2)
    inputs[4] *= 2**30
    inputs[4][1, 0] = np.nan
    for state in (on_device(hardware.open(), alone(1, 1), inputs)[1], reference_state(inputs)):
        assert np.isnan(state[0, 0]).all()
        assert np.abs(state[1]).max() == FP16_LARGEST


@on_every_backend
def test_drafts_give_plain_decoding_s_bits(backend):
    lengths, prompt = [3, 0, 2], TOKEN_IDS[:5]
    limit = 2 + sum(lengths) + len(lengths)
    with backend.runtime(seeded_artifact("qwen35"), speculation=Speculation("ngram"), gdn_state_fp16=True) as runtime:
        plain = run(runtime, SEEDED, limit, prompt=prompt)
        sequence = run(runtime, SEEDED, limit, Oracle(plain.tokens, max(lengths), lengths), prompt)
    assert sequence.acceptance.accepted == sum(lengths)
    assert_same(backend, sequence, plain)

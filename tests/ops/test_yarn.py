"""YaRN, against transformers, and on the GPU against the reference."""

import copy
import logging

import numpy as np
import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.ops.config import Yarn
from ninfer_cli.ops.yarn import stretched
from tests.golden.models import TOKEN_IDS, seeded_artifact
from tests.ops.cuda.attention.heads import LLAMA, Heads
from tests.ops.cuda.attention.kv.inputs import random_inputs
from tests.ops.cuda.attention.kv.layers import on_reference, start_layer, whole_span
from tests.ops.cuda.support.sequences import alone
from tests.support.backends import REFERENCE, rms

NATIVE = 1024


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_logits_are_those_of_transformers(name):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from tests.support.transformers_oracle import Oracle

    artifact = seeded_artifact(name, max_position_embeddings=NATIVE)
    oracle = Oracle(artifact)
    plain, body = oracle.logits(TOKEN_IDS), oracle._model.model
    config = copy.deepcopy(body.rotary_emb.config)
    config.rope_parameters |= {"rope_type": "yarn", "factor": 2.5, "original_max_position_embeddings": NATIVE}
    body.rotary_emb = type(body.rotary_emb)(config)
    expected = oracle.logits(TOKEN_IDS)
    assert rms(expected - plain) > 0.01
    with REFERENCE.runtime(artifact, rope_yarn_factor=2.5) as runtime:
        REFERENCE.assert_logits(runtime.logits(TOKEN_IDS), expected)


def test_the_27b_at_a_million_tokens():
    """Pair 14 turns 36 times in the native context, and pair 22 less than once."""
    plain = Heads(24, 4, 256, 64, gated=True, normed=True, theta=1e7).attention()
    attention = stretched(plain, Yarn(4, 262_144))
    expected = np.interp(np.arange(32), [14, 22], [1, 1 / 4])
    np.testing.assert_allclose(attention.frequencies / plain.frequencies, expected, rtol=1e-6)
    assert attention.amplitude == pytest.approx(1.138629)


def test_the_kernel_at_the_last_positions(hardware):
    attention, tokens = stretched(LLAMA.attention(), Yarn(4, 262_144)), 20
    (inputs,) = random_inputs(LLAMA, [tokens])
    positions = np.tile(np.arange(2**20 - tokens, 2**20, dtype=np.int32), (3, 1))
    probe, _, _ = start_layer(hardware.open(4, 99), LLAMA, attention, alone(tokens), "bf16")
    (actual,) = probe.run([whole_span(tokens, positions)], *inputs)
    expected, *_ = on_reference(attention, *inputs, positions, "bf16")
    assert rms(actual - expected) <= 0.01 * rms(expected)


@pytest.mark.parametrize(
    ("options", "factor", "context", "message"),
    [
        ({"max_context": 3072}, None, 3072, "trained for; expect worse answers there, or add --rope-yarn"),
        ({"max_context": 3072, "rope_yarn": True}, 3, 3072, ""),
        ({"max_context": 512, "rope_yarn": True}, None, 512, "does nothing"),
        ({"max_context": None, "rope_yarn_factor": 2}, 2, 2048, ""),
        ({"max_context": 3072, "rope_yarn": True, "rope_yarn_factor": 2}, 2, 3072, "the 2,048 that YaRN stretches to"),
    ],
)
def test_the_factor_and_the_context(caplog, monkeypatch, options, factor, context, message):
    monkeypatch.setattr(logging.getLogger("ninfer"), "propagate", True)
    caplog.set_level(logging.INFO, "ninfer")
    with REFERENCE.runtime(seeded_artifact("llama", max_position_embeddings=NATIVE), **options) as runtime:
        assert (runtime.yarn and runtime.yarn.factor, runtime.max_context) == (factor, context)
    assert message in caplog.text if message else not caplog.text


@pytest.mark.parametrize("factor", [0.5, 4.5, float("nan"), "2"])
def test_other_factors_are_refused(factor):
    with pytest.raises(NinferError, match="from 1 to 4"):
        RuntimeOptions.of(rope_yarn_factor=factor)

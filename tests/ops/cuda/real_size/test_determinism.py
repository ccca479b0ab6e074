"""Graphs, programmatic dependent launch and drafts change when kernels run, never what they compute."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.artifact.synthetic import config_27b, config_35b, synthetic_artifact
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.gpu.cuda_device import CudaDevice
from ninfer_cli.gpu.tiers import TIERS
from ninfer_cli.ops.batch import Sampling, Span
from tests.engine.toys import Oracle
from tests.support.backends import finish, gpu
from tests.support.random_models import random_artifact
from tests.support.shapes import NARROW_27B

pytestmark = pytest.mark.gpu

PROMPT_TOKENS = 300
LONG_PROMPT_TOKENS = 4400
STEPS = 1000
SAMPLING = Sampling(temperature=1.0, top_k=20, top_p=0.95, presence_penalty=0.5, seed=7)


def decode(artifact, graphs, pdl):
    """The tokens, and the bits of the logits after them, which depend on every bit in the caches."""
    prompt = np.random.default_rng(0).integers(artifact.config()["vocab_size"], size=PROMPT_TOKENS).tolist()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NINFER_PDL", str(int(pdl)))
        with gpu(graphs).runtime(artifact, max_context=PROMPT_TOKENS + STEPS) as runtime:
            sequence = runtime.add(prompt, SAMPLING, STEPS)
            [tokens] = finish(runtime, sequence)
            assert len(tokens) == STEPS
            logits = runtime.backend.logits([Span(tokens[-1:], sequence.cached, sequence.slot, sequence.table)])
    assert np.isfinite(logits).all()
    return np.array(tokens), logits.view(np.uint32)


@pytest.fixture(scope="module")
def artifact():
    return synthetic_artifact("qwen38-27b", layers=4)


@pytest.fixture(scope="module")
def plain(artifact):
    return decode(artifact, graphs=False, pdl=False)


@pytest.mark.parametrize(("graphs", "pdl"), [(True, False), (False, True), (True, True)], ids=["graphs", "pdl", "both"])
def test_the_bits_are_those_of_plain_launches(artifact, plain, graphs, pdl):
    with closing(CudaDevice(0)) as device:
        if pdl and not TIERS[device.card.tier].pdl:
            pytest.skip(f"tier {device.card.tier} has no programmatic dependent launch")
    (tokens, bits), (plain_tokens, plain_bits) = decode(artifact, graphs, pdl), plain
    print(
        f"graphs {graphs}, PDL {pdl}: {np.sum(tokens != plain_tokens)} of {STEPS} tokens and "
        f"{np.sum(bits != plain_bits)} of {bits.size} logits differ; {len(set(tokens))} distinct tokens"
    )
    np.testing.assert_array_equal(tokens, plain_tokens)
    np.testing.assert_array_equal(bits, plain_bits)


@pytest.mark.parametrize(
    ("config", "length", "settings"),
    [
        (config_27b(layers=4), 60, {}),
        (NARROW_27B, LONG_PROMPT_TOKENS, {}),
        (NARROW_27B, LONG_PROMPT_TOKENS, {"kv_dtype": "int8"}),
        (NARROW_27B, LONG_PROMPT_TOKENS, {"kv_dtype": "rk4v4", "gdn_state_fp16": True}),
        (config_35b(layers=4), 60, {}),
    ],
    ids=["real widths", "long", "int8", "rk4v4", "experts"],
)
def test_drafts_of_every_width_give_the_bits_of_plain_decoding(config, length, settings):
    """A long prompt gives every block of the attention several tiles."""
    artifact = random_artifact(config | {"vocab_size": 8192}, drafters=("mtp",))
    sampling, prompt = replace(SAMPLING, top_logprobs=3), np.random.default_rng(0).integers(8192, size=length).tolist()

    def run(runtime, proposer=None):
        sequence = runtime.add(prompt, sampling, 90)
        sequence.ngram = proposer
        finish(runtime, sequence)
        runtime.release(sequence)
        return sequence

    options = {"max_context": length + 200, **settings}
    with gpu().runtime(artifact, **options) as runtime:
        plain = run(runtime)
    with gpu().runtime(artifact, speculation=Speculation("mtp", 2), **options) as runtime:
        for width in (3, 7, 15):
            sequence = run(runtime, Oracle(plain.tokens, width, [width, *range(width)] * 9))
            assert sequence.acceptance.by_position[width - 1] > 0
            assert (sequence.tokens, sequence.logprobs) == (plain.tokens, plain.logprobs)

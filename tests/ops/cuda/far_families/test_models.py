"""Tiny models of the far families on the kernels, against the logits that transformers gave, and in every use."""

from contextlib import closing

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.gpu import cuda_device
from ninfer_cli.ops.offload import Offload
from tests.golden.families import KEPT_ROWS, TOKEN_IDS
from tests.golden.far_families import golden, state_dict, write_family
from tests.gpu.cards import LazyDevice, emulated, emulated_card
from tests.ops.cuda.far_families.margins import logits_and_margins
from tests.ops.cuda.support.answers import answers
from tests.support.backends import GPU, REFERENCE, Driver
from tests.support.offloading import offloading

pytestmark = [pytest.mark.usefixtures("own_settings"), pytest.mark.slow]

CHUNKS = ([70], [50, 1, 1, 8, 1, 9])
CLEAR_MARGIN = 0.03
"""With less, rounding may give a token another expert."""
ALL_EXPERTS = {
    "gemma4_moe": {"top_k_experts": 5},
    "gpt_oss_mxfp4": {"num_experts_per_tok": 5},
    "glm4_moe_lite": {"num_experts_per_tok": 9},
}
"""If every expert is chosen, no near tie can change a token and those that attend to it."""
KINDS = [pytest.param(emulated(75), id="75"), pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)]


@pytest.fixture
def converted(ninfer, tmp_path):
    def convert(name, tensors=None, **changes):
        write_family(tmp_path / "source", name, tensors, **changes)
        ninfer.succeeds("convert", tmp_path / "source", tmp_path / "model.ninfer", "--recipe", "bf16")
        return Artifact.open(tmp_path / "model.ninfer")

    return convert


def assert_as_the_reference(kind, artifact):
    with REFERENCE.runtime(artifact) as runtime:
        expected = runtime.logits(TOKEN_IDS)
    with kind.runtime(artifact) as runtime:
        for chunks in CHUNKS:
            kind.assert_logits(Driver(runtime).logits(TOKEN_IDS, chunks), expected)


@pytest.mark.parametrize("name", ["gemma4", "gpt_oss_mxfp4", "glm4_moe_lite", "deepseek_v3"])
def test_the_logits_of_transformers(converted, name):
    kind = emulated(80)
    with converted(name) as artifact, kind.runtime(artifact) as runtime:
        clear = logits_and_margins(artifact, TOKEN_IDS)[1][-KEPT_ROWS:] >= CLEAR_MARGIN
        assert clear.mean() >= 0.5
        for chunks in CHUNKS:
            kind.assert_logits(Driver(runtime).logits(TOKEN_IDS, chunks)[-KEPT_ROWS:][clear], golden(name)[clear])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ALL_EXPERTS)
def test_the_logits_of_the_reference(converted, kind, name):
    with converted(name, **ALL_EXPERTS[name]) as artifact:
        assert_as_the_reference(kind, artifact)


@pytest.mark.parametrize("kind", KINDS)
def test_gemmas_activations_far_beyond_the_range_of_fp16(converted, kind):
    """Large factors make the inputs of attention and of the MLPs large, and the norm after each branch undoes that."""
    tensors = state_dict("gemma4_moe")
    for name in tensors:
        if "pre_feedforward" in name or "input_layernorm" in name:
            tensors[name] = tensors[name] * tensors[name].dtype.type(1e5)
    with converted("gemma4_moe", tensors, **ALL_EXPERTS["gemma4_moe"]) as artifact:
        assert_as_the_reference(kind, artifact)


@pytest.mark.parametrize("name", ALL_EXPERTS)
def test_stages_and_host_memory_change_no_bit(converted, monkeypatch, name):
    monkeypatch.setattr(cuda_device, "CudaDevice", lambda index: LazyDevice(emulated_card(80), 1 << 30))

    def work(**placement):
        sizes = {"max_context": 256, "device_profile": "off", "kv_headroom_mib": 0, "host_cache_mib": 16, "slots": 2}
        options = RuntimeOptions.of(backend="cuda", **sizes, **placement)
        with closing(Runtime(artifact, options, artifact.config()["vocab_size"])) as runtime:
            return answers(runtime, TOKEN_IDS, TOKEN_IDS[19:22]), runtime.logits(TOKEN_IDS[:3])

    with converted(name) as artifact:
        expected = work()
        np.testing.assert_equal(
            work(devices=(0, 0), stage_layers=(1, artifact.config()["num_hidden_layers"] - 1)), expected
        )
        with offloading(Offload(embedding=True, cached_share=0.5, streamed_share=1)):
            np.testing.assert_equal(work(), expected)

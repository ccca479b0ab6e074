"""A config key that changes the maths is refused, unless its value changes nothing."""

import re

import pytest

from ninfer_cli.artifact.gguf.config import gguf_config, own_settings
from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.artifact.hf.dflash import dflash_config
from ninfer_cli.base.validate import MalformedError, UnsupportedError
from tests.artifact.gguf.models import gguf_metadata
from tests.artifact.tools import CONFIG, DFLASH2
from tests.support.checkpoints import LLAMA, QWEN

COLUMNS = "key", "neutral", "other"


def check(read, key, neutral, other):
    """`read` takes the keys to add to a sound config."""
    assert read({key: neutral}) == read({})
    with pytest.raises(UnsupportedError, match=re.escape(key)):
        read({key: other})


@pytest.mark.parametrize("architecture", ["DFlashDraftModel", "DFlash2DraftModel"])
@pytest.mark.parametrize("nested", [False, True], ids=["top", "dflash_config"])
@pytest.mark.parametrize(
    COLUMNS,
    [
        ("output_multiplier", 1.0, 0.2),
        ("final_logit_softcapping", None, 30.0),
        ("final_logit_softcapping", 0, 30),
        ("input_embedding_scale", 1, 0),
        ("sample_from_anchor", False, True),
        ("shift_label", False, True),
        ("logit_scale", 1.0, 0.5),
        ("attention_value_scale", 1.0, 0.612),
        ("attention_sink_bias", False, True),
        ("use_aux_hidden_state", True, False),
        ("partial_rotary_factor", 1.0, 0.5),
        ("swa_window_size", 64, 32),
        ("use_sliding_window", True, False),
    ],
)
def test_a_drafter(architecture, nested, key, neutral, other):
    def read(keys):
        changes = {"dflash_config": DFLASH2["dflash_config"] | keys} if nested else keys
        return dflash_config(DFLASH2 | {"architectures": [architecture]} | changes, CONFIG)

    check(read, key, neutral, other)


def test_a_drafter_without_sliding_layers():
    full = DFLASH2 | {"layer_types": ["full_attention"], "use_sliding_window": False}
    check(lambda keys: dflash_config(full | keys, CONFIG), "use_swa", False, True)


@pytest.mark.parametrize("config", [LLAMA, QWEN], ids=["llama", "qwen"])
@pytest.mark.parametrize(
    COLUMNS,
    [
        ("is_causal", True, False),
        ("final_logit_softcapping", None, 30.0),
        ("attn_logit_softcapping", 0, 50.0),
        ("logit_scale", 1.0, 0.0625),
        ("logits_scaling", 1, 8),
        ("embedding_multiplier", 1.0, 12.0),
        ("residual_multiplier", 1.0, 0.22),
        ("attention_multiplier", None, 0.01),
        ("clip_qkv", None, 8.0),
        ("rope_interleaved", False, True),
        ("sliding_window", 1 << 30, 16),
        ("attention_chunk_size", None, 16),
    ],
)
def test_a_checkpoint(config, key, neutral, other):
    check(lambda keys: artifact_config(config | keys), key, neutral, other)
    check(lambda keys: artifact_config({"text_config": config | keys}), key, neutral, other)


def test_a_window_that_is_switched_off_passes():
    assert artifact_config(LLAMA | {"sliding_window": 16, "use_sliding_window": False}) == artifact_config(LLAMA)


def test_mistral_has_no_switch_for_its_window():
    mistral = LLAMA | {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "use_sliding_window": False}
    check(lambda keys: artifact_config(mistral | keys), "sliding_window", None, 16)


def test_llama_has_only_full_layers():
    assert artifact_config(LLAMA | {"layer_types": ["full_attention"] * 2}) == artifact_config(LLAMA)
    with pytest.raises(UnsupportedError, match="sliding_attention"):
        artifact_config(LLAMA | {"layer_types": ["full_attention", "sliding_attention"]})


@pytest.mark.parametrize(
    COLUMNS, [("mrope_interleaved", True, False), ("full_attention", None, {"rope_type": "yarn", "rope_theta": 1e6})]
)
def test_rope_parameters(key, neutral, other):
    check(lambda keys: artifact_config(QWEN | {"rope_parameters": QWEN["rope_parameters"] | keys}), key, neutral, other)


@pytest.mark.parametrize("architecture", ["llama", "qwen35moe"])
@pytest.mark.parametrize(
    COLUMNS,
    [
        ("attention.causal", True, False),
        ("attention.sliding_window", 0, 16),
        ("attention.sliding_window", 1 << 30, 16),
        ("attention.clamp_kqv", 0.0, 8.0),
        ("attention.max_alibi_bias", 0.0, 8.0),
        ("attn_logit_softcapping", 0.0, 50.0),
        ("final_logit_softcapping", 0.0, 30.0),
        ("logit_scale", 0.0, 8.0),
        ("embedding_scale", 1.0, 12.0),
        ("residual_scale", 1.0, 0.22),
        ("rope.scaling.attn_factor", 1.0, 1.19),
        ("expert_weights_scale", 1.0, 2.5),
        ("expert_weights_norm", True, False),
        ("expert_gating_func", 1, 2),
    ],
)
def test_gguf_metadata(architecture, key, neutral, other):
    own = own_settings(gguf_metadata(architecture) | {"general.architecture": architecture})
    check(lambda keys: gguf_config(own | keys, 320, []), key, neutral, other)


@pytest.mark.parametrize("again", [{"partial_rotary_factor": 0.125}, {"rope_scaling": {"rope_theta": 5}}])
def test_a_rope_setting_may_be_stated_twice_only_with_one_value(again):
    assert artifact_config(QWEN | {"rope_theta": QWEN["rope_parameters"]["rope_theta"]}) == artifact_config(QWEN)
    with pytest.raises(MalformedError, match="as the config also states"):
        artifact_config(QWEN | again)

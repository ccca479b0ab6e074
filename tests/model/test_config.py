import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.model import build_model
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.reference import ReferenceBackend
from tests.golden.models import CONFIGS, VOCABULARY, seeded_artifact

ROPE = CONFIGS["qwen35"]["rope_parameters"]


def build(name, **changes):
    return build_model(seeded_artifact(name, **changes), ReferenceBackend(BackendConfig(8, 1, VOCABULARY)))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_gives_its_sizes(name):
    model = build(name)
    assert (model.vocab_size, model.native_context) == (VOCABULARY, 4096)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("qwen35", {"architectures": ["Qwen3_5MoeForCausalLM"]}, "its config's num_experts is missing"),
        ("qwen35", {"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ("qwen35", {"architectures": None}, "architectures is missing"),
        ("qwen35", {"architectures": "x\n" * 10_000}, "architectures"),
        ("qwen35", {"hidden_size": "128"}, "hidden_size must be an integer from 1 to 16,777,216, not '128'"),
        ("qwen35", {"hidden_size": True}, "hidden_size"),
        ("qwen35", {"hidden_size": 0}, "hidden_size"),
        ("qwen35", {"head_dim": 10**30}, "head_dim"),
        ("qwen35", {"hidden_size": 256}, "but the config asks for"),
        ("qwen35", {"rms_norm_eps": -1e-6}, "rms_norm_eps"),
        ("qwen35", {"rms_norm_eps": 10**400}, "rms_norm_eps"),
        ("qwen35", {"num_hidden_layers": 3}, "a list of 3"),
        ("qwen35", {"layer_types": ["sliding_attention", []]}, "sliding_attention"),
        ("qwen35", {"num_attention_heads": 3}, "a multiple of 2"),
        ("qwen35", {"linear_num_value_heads": 5}, "a multiple of 2"),
        ("qwen35", {"rope_parameters": 7}, "rope_parameters"),
        ("qwen35", {"rope_parameters": {**ROPE, "rope_type": "yarn"}}, "yarn"),
        ("qwen35", {"rope_parameters": {**ROPE, "partial_rotary_factor": 1e308}}, "partial_rotary_factor"),
        ("qwen35", {"rope_parameters": {**ROPE, "mrope_section": [11, 11, 11]}}, "add up to 32"),
        ("qwen35", {"rope_parameters": {**ROPE, "mrope_section": [11, 11, "10"]}}, "rope_parameters.mrope_section"),
        ("llama", {"qk_layout": "interleaved"}, "qk_layout"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"head_dim": 63}, "head_dim"),
        ("llama", {"num_hidden_layers": 1_000_000}, "num_hidden_layers must be an integer from 1 to 1,024"),
        ("llama", {"num_hidden_layers": 1000}, "lacks the parameter text/layers/2/"),
    ],
)
def test_a_bad_config_gets_one_line(name, changes, words):
    with pytest.raises(NinferError) as refusal:
        build(name, **changes)
    message = str(refusal.value)
    assert words in message
    assert "\n" not in message
    assert len(message) < 300

"""Llama 3, Mistral, Qwen2 and Qwen3 give transformers' logits, from a checkpoint and from GGUF."""

import gguf
import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.model.families import family_of
from tests.artifact.gguf.models import vocabulary
from tests.golden.families import CHECKPOINTS, KEPT_ROWS, TOKEN_IDS, golden, state_dict, write_family
from tests.support import llama_cpp
from tests.support.backends import EMULATOR, GPU, REFERENCE, Driver

GGUF_NAMES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"}
KINDS = [REFERENCE, pytest.param(EMULATOR, marks=pytest.mark.slow), pytest.param(GPU, marks=pytest.mark.gpu)]


@pytest.fixture
def converted(ninfer, tmp_path):
    def convert(type, recipe="bf16", **changes):
        write_family(tmp_path / "source", type, **changes)
        ninfer.succeeds("convert", tmp_path / "source", tmp_path / "model.ninfer", "--recipe", recipe)
        return tmp_path / "model.ninfer"

    return convert


def assert_golden(kind, path, type):
    """The passes reach the grouped GEMMs, the GEMVs of several tokens, and those of one."""
    with Artifact.open(path) as artifact, kind.runtime(artifact, prefill_chunk=64) as runtime:
        logits = Driver(runtime).logits(TOKEN_IDS, [57, 9, 1, 1, 1, 1])
    kind.assert_logits(logits[-KEPT_ROWS:], golden(type))


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
@pytest.mark.parametrize("type", CHECKPOINTS)
def test_a_checkpoint(converted, type, kind):
    assert_golden(kind, converted(type), type)


@pytest.mark.parametrize(
    ("type", "changes"),
    [
        ("qwen3_moe", {"num_experts": None, "num_local_experts": 5}),
        ("qwen2", {"architectures": None, "layer_types": ["full_attention"] * 2}),
        (
            "llama",
            {
                "rope_scaling": None,
                "rope_theta": None,
                "rope_parameters": CHECKPOINTS["llama"]["rope_scaling"] | {"rope_theta": 10_000},
            },
        ),
    ],
)
def test_a_config_as_transformers_5_saves_it(converted, type, changes):
    assert_golden(REFERENCE, converted(type, **changes), type)


@pytest.mark.parametrize(
    ("type", "changes", "words"),
    [
        ("qwen3_moe", {"norm_topk_prob": None}, "norm_topk_prob"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"use_sliding_window": True}, "sliding window"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4}}, "RoPE scaling of the type 'yarn'"),
        ("qwen3", {"rope_scaling": CHECKPOINTS["llama"]["rope_scaling"]}, "RoPE scaling of the type 'llama3'"),
        ("mistral", {"sliding_window": 32}, "sliding window"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ("llama", {"rope_scaling": CHECKPOINTS["llama"]["rope_scaling"] | {"low_freq_factor": 5}}, "high_freq_factor"),
    ],
)
def test_what_would_change_the_maths_is_refused_by_name(ninfer, tmp_path, type, changes, words):
    write_family(tmp_path / "source", type, **changes)
    assert words in ninfer.fails("convert", tmp_path / "source", tmp_path / "model.ninfer")


def test_yarn_is_refused_on_positions_that_are_scaled_already(converted):
    with Artifact.open(converted("llama")) as artifact, pytest.raises(NinferError, match="scaled already"):
        REFERENCE.runtime(artifact, rope_yarn_factor=2)


@pytest.mark.parametrize(("type", "temperature"), [("mistral", 0.8), ("qwen2", 0.7), ("qwen3_moe", 0.7)])
def test_quantised_models_run_with_their_own_presets(converted, type, temperature):
    with Artifact.open(converted(type, "groupwise-int")) as artifact, REFERENCE.runtime(artifact) as runtime:
        answering = family_of(artifact).presets.answering
        assert (answering.temperature, answering.presence_penalty) == (temperature, 0)
        logits = runtime.logits(TOKEN_IDS)[-KEPT_ROWS:]
    assert np.corrcoef(logits.ravel(), golden(type).ravel())[0, 1] > 0.95


def write_gguf(path, type, rope_factors=None):
    """Lay the checkpoint out as llama.cpp's converter does, under the `gguf` package's names."""
    config, architecture = CHECKPOINTS[type], GGUF_NAMES[type]
    size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in vocabulary(config["vocab_size"]).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    setters = {
        "num_hidden_layers": writer.add_block_count,
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "head_dim": writer.add_key_length,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
        "num_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
    }
    for key in setters.keys() & config.keys():
        setters[key](config[key])
    known = next(id for id, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, stacks = gguf.get_tensor_name_map(known, config["num_hidden_layers"]), {}
    for name, values in state_dict(config).items():
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, 2, size // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        parts = name.split(".")
        if "experts" in parts:
            del parts[parts.index("experts") + 1]
        stacks.setdefault(names.get_name(".".join(parts), (".weight", ".bias")), []).append(values.astype(np.float32))
    for name, stack in stacks.items():
        writer.add_tensor(name, np.stack(stack) if len(stack) > 1 else stack[0])
    if rope_factors is not None:
        writer.add_tensor("rope_freqs.weight", np.asarray(rope_factors, np.float32))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return path


@pytest.mark.parametrize("type", CHECKPOINTS)
def test_a_gguf_file(converted, tmp_path, type):
    with Artifact.open(converted(type)) as artifact:
        factors = artifact.config().get("rope_scaling", {}).get("factors")
    assert_golden(REFERENCE, write_gguf(tmp_path / "model.gguf", type, factors), type)


@pytest.mark.parametrize(
    ("type", "factors", "words"),
    [
        ("qwen2", [1] * 32, "rope_freqs.weight"),
        *(("llama", factors, "factors") for factors in ([1] * 31, [0] * 32, [np.nan] * 32, [1] * 2000)),
    ],
)
def test_rope_factors_that_cannot_be_used(tmp_path, type, factors, words):
    with pytest.raises(NinferError, match=words):
        Artifact.open(write_gguf(tmp_path / "model.gguf", type, factors))


@pytest.mark.llama_cpp
@pytest.mark.parametrize("type", CHECKPOINTS)
def test_through_llama_cpps_converter(tmp_path, type):
    write_family(tmp_path / "source", type)
    llama_cpp.convert(tmp_path / "source", tmp_path / "model.gguf", "--outtype", "bf16", pre_tokenizer="qwen2")
    assert_golden(REFERENCE, tmp_path / "model.gguf", type)

"""The far families give transformers' logits from a checkpoint and from GGUF, or are refused by name."""

import json
from contextlib import suppress
from itertools import product

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.gguf.config import gguf_config, own_settings
from ninfer_cli.artifact.gguf.header import parse_header
from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import Fields, UnsupportedError
from ninfer_cli.model import family_of
from tests.golden.families import KEPT_ROWS, TOKEN_IDS
from tests.golden.far_families import CHECKPOINTS, VOCABULARY, golden, state_dict, write_family
from tests.support import llama_cpp
from tests.support.backends import BF16_RMS_ERROR, REFERENCE, Driver, rms
from tests.support.far_gguf import write_gguf

each_family = pytest.mark.parametrize("name", CHECKPOINTS)


@pytest.fixture
def converted(ninfer, tmp_path):
    def convert(name, recipe="bf16", **changes):
        write_family(tmp_path / "source", name, **changes)
        ninfer.succeeds("convert", tmp_path / "source", tmp_path / "model.ninfer", "--recipe", recipe)
        return tmp_path / "model.ninfer"

    return convert


def logits_of(path, **options):
    """The first pass is longer than a sliding layer's ring."""
    with Artifact.open(path) as artifact, REFERENCE.runtime(artifact, prefill_chunk=64, **options) as runtime:
        return Driver(runtime).logits(TOKEN_IDS, [53, 13, 1, 1, 1, 1])[-KEPT_ROWS:]


def assert_golden(path, name):
    REFERENCE.assert_logits(logits_of(path), golden(name))


@each_family
def test_a_checkpoint(converted, name):
    assert_golden(converted(name), name)


@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if "mxfp4" not in name])
def test_a_gguf_file_and_its_conversion(ninfer, tmp_path, name):
    assert_golden(write_gguf(tmp_path / "model.gguf", name), name)
    ninfer.succeeds("convert", tmp_path / "model.gguf")
    assert_golden(tmp_path / "model.ninfer", name)


@pytest.mark.llama_cpp
@each_family
def test_through_llama_cpps_converter(tmp_path, name):
    write_family(tmp_path / "source", name)
    tokenizer = json.loads((path := tmp_path / "source" / "tokenizer.json").read_text())
    last = tokenizer["added_tokens"][-1]  # Gemma's converter cuts off the rows that have no token.
    tokenizer["added_tokens"] += [last | {"id": id, "content": f"<{id}>"} for id in range(last["id"] + 1, VOCABULARY)]
    path.write_text(json.dumps(tokenizer))
    llama_cpp.convert(tmp_path / "source", tmp_path / "model.gguf", "--outtype", "bf16", pre_tokenizer="any")
    assert_golden(tmp_path / "model.gguf", name)


@pytest.mark.slow
@each_family
def test_a_quantised_model_stays_close(converted, name):
    logits = logits_of(converted(name, "groupwise-int"))
    assert np.corrcoef(logits.ravel(), golden(name).ravel())[0, 1] > 0.9


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "gemma4_moe",
            dict.fromkeys(("global_head_dim", "num_global_key_value_heads"))
            | {"per_layer_config": {"02": {"head_dim": 32, "num_key_value_heads": 1}}},
        ),
        ("gemma4", {"layer_types": ["sliding_attention"] * 3, "num_global_key_value_heads": 1}),
        ("glm4_moe_lite", {"first_k_dense_replace": None, "mlp_layer_types": ["dense", "sparse", "sparse"]}),
    ],
)
def test_other_spellings_of_a_config(converted, name, changes):
    assert_golden(converted(name, **changes), name)


def test_mxfp4_experts_are_kept_as_stored(converted):
    with Artifact.open(converted("gpt_oss_mxfp4", "q4")) as artifact:
        kept = artifact.parameter("text/layers/1/moe/experts/3/up", (96, 64))
        assert kept.parts[0].tensor.format.name == "gguf_mxfp4"
        values = kept.decode()
    with Artifact.open(converted("gpt_oss_mxfp4", quantization_config=None)) as artifact:
        assert np.array_equal(artifact.parameter(kept.name, kept.shape).decode(), values)


@pytest.mark.parametrize(
    ("name", "without", "words"),
    [("gpt_oss", "none", "is not in MXFP4"), ("gpt_oss_mxfp4", "down_proj_scales", "lacks the tensor")],
)
def test_mxfp4_experts_that_are_not_whole(ninfer, tmp_path, name, without, words):
    write_family(tmp_path, "gpt_oss_mxfp4", {key: one for key, one in state_dict(name).items() if without not in key})
    assert words in ninfer.fails("convert", tmp_path, tmp_path / "model.ninfer")


def test_gpt_oss_with_quantised_kv(tmp_path):
    error = logits_of(write_gguf(tmp_path / "model.gguf", "gpt_oss"), kv_dtype="int8") - golden("gpt_oss")
    assert 0 < rms(error) <= BF16_RMS_ERROR


def test_glms_mtp_block_is_skipped_by_name(ninfer, tmp_path):
    block = {"model.layers.3.eh_proj.weight": np.ones((2, 2), np.float32)}
    write_family(tmp_path, "glm4_moe_lite", state_dict("glm4_moe_lite") | block)
    assert "skipped: mtp" in ninfer.run("convert", tmp_path, tmp_path / "m.ninfer")[2]
    blocks = {"block_count": 4, "nextn_predict_layers": 1}
    path = write_gguf(tmp_path / "m.gguf", "glm4_moe_lite", blocks, {"blk.3.nextn.eh_proj.weight": np.ones((2, 2))})
    assert_golden(path, "glm4_moe_lite")
    assert "mtp" in ninfer.fails(path, "--prompt", "Hi", "--backend", "cpu", "--spec", "mtp")


def test_gemmas_towers_are_skipped_by_name(ninfer, tmp_path):
    tensors = {key.replace("model.", "model.language_model."): one for key, one in state_dict("gemma4").items()}
    towers = ("vision_tower.a.weight", "embed_vision.b.weight", "audio_tower.c.weight")
    write_family(tmp_path, "gemma4", tensors | {f"model.{key}": np.ones(2, np.float32) for key in towers})
    outer = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "vision_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"text_config": CHECKPOINTS["gemma4"]}))
    assert "skipped: audio, vision" in ninfer.run("convert", tmp_path, tmp_path / "m.ninfer", "--recipe", "bf16")[2]
    assert_golden(tmp_path / "m.ninfer", "gemma4")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemma4", {"hidden_size_per_layer_input": 256}, "per-layer embeddings, as in Gemma 4 E2B"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma4", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("gemma4", {"rope_parameters": {"full_attention": {"rope_type": "linear"}}}, "type 'linear'"),
        ("gemma4", {"architectures": ["Gemma4AssistantForCausalLM"]}, "Gemma4AssistantForCausalLM"),
        ("gpt_oss", {"swiglu_limit": 10}, "swiglu_limit"),
        ("gpt_oss", {"attention_bias": False}, "attention_bias"),
        ("gpt_oss", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("gpt_oss", {"rope_scaling": {"rope_type": "dynamic"}}, "type 'dynamic'"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense", "sparse"]}, "mlp_layer_types"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8"}}, "already quantised"),
        ("deepseek_v3", {"n_group": 2}, "n_group"),
        ("deepseek_v3", {"n_group": 9}, "topk_group"),
    ],
)
def test_a_checkpoint_with_other_maths_is_refused_by_name(ninfer, tmp_path, name, changes, words):
    (tmp_path / "config.json").write_text(json.dumps(CHECKPOINTS[name] | changes))
    assert words in ninfer.fails("convert", tmp_path, tmp_path / "model.ninfer")


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "words"),
    [
        ("gemma4", {"embedding_length_per_layer_input": 256}, {}, "per-layer embeddings"),
        ("gemma4", {"attention.shared_kv_layers": 1}, {}, "share their KV"),
        ("gemma4", {"rope.dimension_count_swa": 8}, {}, "dimension_count_swa"),
        ("gemma4", {"attention.head_count_kv": [2, 1, 2]}, {}, "layers that differ"),
        ("gemma4", {}, {"rope_freqs.weight": np.full(16, 2)}, "rope_freqs.weight"),
        ("gemma4_moe", {}, {"blk.1.ffn_down_exps.scale": None}, "ffn_down_exps.scale"),
        ("gpt_oss", {"rope.scaling.type": "linear"}, {}, "type 'linear'"),
        ("gpt_oss", {"rope.freq_base_swa": 10.0}, {}, "freq_base_swa"),
        ("deepseek_v3", {"expert_gating_func": 1}, {}, "DeepSeek-V2"),
        ("deepseek_v3", {"attention.key_length_mla": None}, {}, "attn_kv_b"),
        ("deepseek_v3", {"attention.temperature_scale": 0.1}, {}, "temperature_scale"),
    ],
)
def test_a_gguf_file_with_other_maths_is_refused_by_name(tmp_path, name, metadata, tensors, words):
    with pytest.raises(NinferError, match=words):
        Artifact.open(write_gguf(tmp_path / "model.gguf", name, metadata, tensors))


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("gemma4", {"kv_dtype": "int8"}, "int8 KV takes heads of"),
        ("gemma4", {"rope_yarn_factor": 2}, "YaRN"),
        ("gpt_oss", {"rope_yarn_factor": 2}, "scaled already"),
        ("glm4_moe_lite", {"kv_dtype": "int8"}, "int8 KV takes heads of"),
    ],
)
def test_options_that_do_not_suit_a_family(tmp_path, name, options, words):
    with pytest.raises(NinferError, match=words):
        logits_of(write_gguf(tmp_path / "model.gguf", name), **options)


@pytest.mark.parametrize("name", ["gemma4_moe", "gpt_oss", "deepseek_v3"])
def test_any_odd_setting_is_taken_or_refused_cleanly(tmp_path, name):
    """Each key in turn, of a checkpoint, of a GGUF file and of an artifact."""
    header = parse_header(write_gguf(tmp_path / "model.gguf", name).read_bytes())
    own, tensors = own_settings(header.metadata), [entry.name for entry in header.entries]
    own |= {"rope.factors": [1.0] * 16} if "gemma" in name else {}
    with Artifact.open(tmp_path / "model.gguf") as artifact:
        family, config = family_of(artifact), artifact.config()
    readers = [
        (CHECKPOINTS[name], artifact_config),
        (own, lambda changed: gguf_config(changed | {"architecture": own["architecture"]}, VOCABULARY, tensors)),
        (config, lambda changed: family.read_config(Fields(changed))),
    ]
    for settings, read in readers:
        read(settings)
        for key, value in product(settings, (None, 0, -1, 1e-300, 2**40, "x", [], [1.5] * 3, {"a": 1}, True)):
            with suppress(NinferError, UnsupportedError):
                read(settings | {key: value})

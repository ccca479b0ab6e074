"""Random artifacts."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.convert.recipes import RECIPES
from ninfer_cli.artifact.families import text_weights
from ninfer_cli.artifact.families.weights import Kind
from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.artifact.summary import summarise
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.base.errors import NinferError
from tests.artifact.tools import CONFIG, decode_all
from tests.support.checkpoints import LLAMA
from tests.support.random_models import random_artifact

BODY_27B = 14_391_762_944


@pytest.fixture(scope="module")
def large():
    return synthetic_artifact("qwen38-27b", layers=4)


@pytest.mark.parametrize(("name", "head"), [("qwen38-27b", 1_350_860_800), ("qwen36-27b", 993_280_000)])
def test_the_tensors_have_the_official_size(name, head):
    assert sum(tensor.bytes for tensor in synthetic_artifact(name).directory.tensors.values()) == BODY_27B + 2 * head


def test_the_drafters_have_the_official_size():
    summary = summarise(synthetic_artifact("qwen38-27b", drafters=("mtp", "dflash2")))
    assert summary["components"]["mtp"]["bytes"] == 451_267_584
    assert summary["components"]["dflash2"]["bytes"] == 2_226_792_960
    assert summary["proposal_head"]["bytes"] == 357_040_128
    vision = 295_711_648
    assert sum(entry["bytes"] for entry in summary["formats"]) == 20_424_296_864 - vision


def test_the_moe_has_the_official_size():
    summary = summarise(synthetic_artifact("qwen36-35b-a3b", drafters=("mtp", "dflash")))
    sizes = {id: component["bytes"] for id, component in summary["components"].items()}
    assert sizes == {"text": 20_498_117_632 + 540_344_320, "mtp": 897_934_336, "dflash": 410_053_632}
    assert summary["proposal_head"]["bytes"] == 143_130_624


def test_the_ternary_model_has_the_published_size_and_is_rotated():
    artifact = synthetic_artifact("bonsai2-27b")
    embedding = 248_320 * 5120 * 17 // 64
    assert summarise(artifact)["components"]["text"]["bytes"] - embedding == 6_852_050_944
    assert artifact.parameter("text/token_embedding", (248_320, 5120)).transform.role == "hadamard_signs"
    assert artifact.parameter("text/layers/0/gdn/a_projection", (48, 5120)).transform is None


def test_the_nvfp4_model_is_the_published_file_less_what_is_not_text():
    summary = summarise(synthetic_artifact("qwen38-27b-nvfp4", drafters=("mtp", "dflash2")))
    vision, resources = 295_711_648, 12_837_937
    directory = 23_719_715_844 - vision - resources - sum(entry["bytes"] for entry in summary["formats"])
    assert 0 < directory < 500_000


def test_the_nvfp4_model_has_the_official_parents_and_policies():
    directory = synthetic_artifact("qwen38-27b-nvfp4", drafters=["mtp"]).directory
    policies = {use.parameter: use.policy for use in directory.uses}
    for layer, roles, rows, format, policy in [
        (0, "gdn/query gdn/key gdn/value gdn/z", 16_384, "fp8_e4m3fn_row_bf16", "AllowA8"),
        (3, "attention/query attention/key attention/gate attention/value", 14_336, "fp8_e4m3fn_row_bf16", "AllowA8"),
        (0, "gdn/a_projection gdn/b_projection", 96, "bf16", "A16Only"),
        (55, "mlp/gate mlp/up", 34_816, "nvfp4", "AllowA4"),
        (56, "mlp/gate mlp/up", 34_816, "fp8_e4m3fn_row_bf16", "AllowA8"),
    ]:
        names = [f"text/layers/{layer}/{role}" for role in roles.split()]
        [parent] = {directory.bindings[name][0].id for name in names}
        assert (directory.tensors[parent].shape, directory.tensors[parent].format) == ((rows, 5120), format)
        assert {policies[name] for name in names} == {policy}
    assert (policies["text/output_head"], policies["mtp/input_projection"]) == ("AllowA8", "A16Only")


@pytest.mark.parametrize("name", ["qwen38-27b-gguf", "qwen38-27b-nvfp4", "bonsai2-27b"])
def test_other_formats_have_unit_gain(name):
    artifact = synthetic_artifact(name, layers=1)
    for role, shape in ("gdn/output", (5120, 6144)), ("mlp/up", (17_408, 5120)):
        rows = artifact.parameter(f"text/layers/0/{role}", shape).decode_rows(shape[0] - 64, 64) * np.sqrt(shape[1])
        assert 0.9 <= rows.std() <= 1.1
        assert abs(rows.mean()) <= 0.05


def test_drafters_leave_the_text_model_as_it_is_and_can_be_saved(tmp_path):
    write_artifact(random_artifact(CONFIG, drafters=("mtp", "dflash", "dflash2")), tmp_path / "model.ninfer")
    expected = decode_all(random_artifact(CONFIG))
    with Artifact.open(tmp_path / "model.ninfer") as saved:
        assert saved.components == ("text", "mtp", "dflash", "dflash2")
        assert all(np.array_equal(values, expected[name]) for name, values in decode_all(saved).items())


def test_the_proposal_head_has_different_public_ids():
    artifact = synthetic_artifact("qwen38-27b", layers=4, drafters=["mtp"])
    ids = np.unique(artifact.parameter("proposal/token_ids", (131_072,)).decode())
    assert len(ids) == 131_072
    assert 0 <= ids[0] < ids[-1] < 248_077


def test_matrices_have_unit_gain_zero_mean_and_unrelated_rows(large):
    samples = []
    for weight in text_weights(large.config()):
        if weight.kind in (Kind.PROJECTION, Kind.VOCABULARY, Kind.HEAD_GATE):
            rows = large.parameter(weight.name, weight.shape).decode_rows(weight.shape[0] - 16, 16)
            rows *= 1 if weight.name == "text/token_embedding" else np.sqrt(weight.shape[1])
            assert 0.95 <= rows.std() <= 1.05, weight.name
            assert abs(rows.mean()) <= 0.015, weight.name
            samples.append(rows[:, :5120])
    correlations = np.corrcoef(np.concatenate(samples))
    assert np.abs(np.triu(correlations, 1)).max() <= 0.1


def test_some_heads_forget_fast_and_some_slowly(large):
    a_log, dt_bias = (large.parameter(f"text/layers/0/gdn/{name}", (48,)).decode() for name in ("a_log", "dt_bias"))
    decay = np.exp(-np.exp(a_log) * np.logaddexp(0, dt_bias))
    assert decay.min() <= 0.7
    assert decay.max() >= 0.995


def test_the_tokenizer_has_the_size_and_control_tokens_of_qwen(large):
    tokenizer = Tokenizer.from_str(large.resource("tokenizer.json").decode())
    assert tokenizer.get_vocab_size() == 248_077
    assert tokenizer.encode("<|endoftext|><|im_start|><|im_end|>").ids == [248_044, 248_045, 248_046]
    text = "<think>some wörds\n</think>"
    assert len(tokenizer.encode(text).ids) < 12
    assert tokenizer.decode(tokenizer.encode(text).ids) == text
    assert json.loads(large.resource("generation_config.json"))["eos_token_id"] == [248_046, 248_044]


def test_a_seed_fixes_the_values():
    first, again, other = (decode_all(random_artifact(CONFIG, "q4", seed)) for seed in (1, 1, 2))
    assert all(np.array_equal(first[name], again[name]) for name in first)
    assert not any(np.array_equal(first[name], other[name]) for name in first)


@pytest.mark.parametrize("recipe", RECIPES)
def test_pooled_and_padded_matrices_are_saved_as_they_are_served(tmp_path, monkeypatch, recipe):
    for name, value in {"SMALL": 0, "POOL_UNITS": 1009, "POOL_SCALES": 101}.items():
        monkeypatch.setattr(f"ninfer_cli.artifact.synthetic.weights.{name}", value)
    monkeypatch.setattr("ninfer_cli.artifact.writer.COPY_BLOCK", 999)
    served = random_artifact(artifact_config(LLAMA | {"hidden_size": 128, "head_dim": 64, "vocab_size": 301}), recipe)
    write_artifact(served, tmp_path / "model.ninfer")
    expected = decode_all(served)
    with Artifact.open(tmp_path / "model.ninfer") as saved:
        assert all(np.array_equal(values, expected[name]) for name, values in decode_all(saved).items())
    assert np.array_equal(expected["text/output_head"], expected["text/token_embedding"])


def test_wrong_names_and_depths_are_refused():
    with pytest.raises(NinferError, match="choose one of qwen38-27b, qwen36-27b"):
        synthetic_artifact("qwen")
    with pytest.raises(NinferError, match="from 1 to 64 layers"):
        synthetic_artifact("qwen38-27b", layers=0)
    with pytest.raises(NinferError, match="choose from mtp, dflash, dflash2"):
        synthetic_artifact("qwen38-27b", drafters=["eagle"])

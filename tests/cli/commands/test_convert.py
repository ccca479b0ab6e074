"""`ninfer convert`."""

import json
import signal
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.quant.formats import Q4, Q5, Q8
from ninfer_cli.artifact.writer import ArtifactWriter
from tests.artifact.tools import decode_all, searched
from tests.support.checkpoints import LLAMA, QWEN, random_tensors, write_checkpoint
from tests.support.mock_hub import COMMIT, REPOSITORY, as_the_hub

NORM = "model.norm.weight"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with as_the_hub(monkeypatch, tmp_path) as hub:
        yield hub


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "model.ninfer"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def expected_bindings(config, tensors):
    """Each binding as the format defines it, cut from a state dict."""
    tensors = {name.removeprefix("model.").removesuffix(".weight"): t.astype(np.float32) for name, t in tensors.items()}
    llama = config["model_type"] == "llama"
    result = {
        "text/token_embedding": tensors["embed_tokens"],
        "text/output_head": tensors.get("lm_head", tensors["embed_tokens"]),
        "text/final_norm": tensors["norm"],
    }
    for index in range(config["num_hidden_layers"]):
        prefix = f"layers.{index}."
        source = {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
        layer = {f"mlp/{name}": source[f"mlp.{name}_proj"] for name in ("gate", "up", "down")}
        layer["input_norm"] = source["input_layernorm"]
        layer["ffn_norm" if llama else "post_attention_norm"] = source["post_attention_layernorm"]
        if "self_attn.q_proj" in source:
            layer |= {f"attention/{n}": source[f"self_attn.{n[0]}_proj"] for n in ("query", "key", "value", "output")}
        if "self_attn.q_norm" in source:
            heads = source["self_attn.q_proj"].reshape(config["num_attention_heads"], 2, config["head_dim"], -1)
            layer["attention/query"], layer["attention/gate"] = (np.concatenate(heads[:, half]) for half in (0, 1))
            layer |= {f"attention/{name}_norm": source[f"self_attn.{name[0]}_norm"] for name in ("query", "key")}
        if "linear_attn.norm" in source:
            keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
            pieces = np.split(source["linear_attn.in_proj_qkv"], [keys, 2 * keys])
            layer |= dict(zip(("gdn/query", "gdn/key", "gdn/value"), pieces, strict=True))
            layer["gdn/convolution"] = source["linear_attn.conv1d"][:, 0].T
            names = {"z": "in_proj_z", "a_projection": "in_proj_a", "b_projection": "in_proj_b", "a_log": "A_log"}
            names |= {"dt_bias": "dt_bias", "norm": "norm", "output": "out_proj"}
            layer |= {f"gdn/{ours}": source[f"linear_attn.{theirs}"] for ours, theirs in names.items()}
        result |= {f"text/layers/{index}/{name}": values for name, values in layer.items()}
    return result


def assert_holds(path, config, tensors, error=0):
    """No value errs by more than this share of its row's largest."""
    expected = expected_bindings(config, tensors)
    with Artifact.open(path) as artifact:
        assert set(artifact.directory.bindings) == set(expected)
        for name, values in decode_all(artifact).items():
            assert (np.abs(values - expected[name]) <= error * np.abs(expected[name]).max(-1, keepdims=True)).all(), (
                name
            )


@pytest.mark.parametrize("config", [LLAMA, QWEN], ids=["llama", "qwen"])
@pytest.mark.parametrize(("recipe", "steps"), [("bf16", np.inf), ("q8", 127)])
def test_recipes(ninfer, folder, out, monkeypatch, config, recipe, steps):
    monkeypatch.setattr("ninfer_cli.artifact.convert.tensors.BLOCK_VALUES", 9000)
    tensors = write_checkpoint(folder, config)
    assert ninfer.succeeds("convert", folder, out, "--recipe", recipe) == f"{out}\n"
    assert_holds(out, config, tensors, error=0.501 / steps)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("config", [LLAMA, QWEN], ids=["llama", "qwen"])
@pytest.mark.parametrize(("recipe", "fine", "tables"), [("q4", Q4, Q4), ("groupwise-int", Q5, Q8)])
def test_recipes_that_search_for_scales(ninfer, folder, out, monkeypatch, config, recipe, fine, tables):
    monkeypatch.setattr("ninfer_cli.artifact.convert.tensors.BLOCK_VALUES", 9000)
    monkeypatch.setattr("ninfer_cli.artifact.convert.importance.MAX_IMPORTANCE", 1)
    expected = expected_bindings(config, write_checkpoint(folder, config))
    formats = dict.fromkeys(("/query", "/key", "mlp/gate", "mlp/up"), Q4)
    formats |= dict.fromkeys(("/value", "attention/gate", "gdn/z", "/output", "mlp/down"), fine)
    formats |= dict.fromkeys(("token_embedding", "output_head"), tables)
    for end, format in formats.items():
        expected |= {name: searched(format, values) for name, values in expected.items() if name.endswith(end)}
    ninfer.succeeds("convert", folder, out, "--recipe", recipe)
    with Artifact.open(out) as artifact:
        np.testing.assert_equal(decode_all(artifact), expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_other_types_round_to_bf16(ninfer, folder, out, dtype):
    tensors = write_checkpoint(folder, LLAMA, random_tensors(LLAMA, dtype=dtype))
    ninfer.succeeds("convert", folder, out, "--recipe", "bf16")
    assert_holds(out, LLAMA, {name: t.astype(ml_dtypes.bfloat16) if t.ndim == 2 else t for name, t in tensors.items()})


def test_a_sharded_multimodal_checkpoint(ninfer, folder, out):
    tensors = write_checkpoint(folder, QWEN, shards=3, multimodal=True)
    code, _, err = ninfer.run("convert", folder, out, "--recipe", "bf16", "--max-file-bytes", 1 << 20)
    assert code == 0
    assert "leaving out the MTP block, which lacks mtp." in err
    assert err.endswith("ninfer: converted the text model only, and skipped: mtp, vision\n")
    assert_holds(out, QWEN, tensors)
    assert out.with_name("model.ninfer.part-0001").exists()


def test_a_llama_config(ninfer, folder, out):
    write_checkpoint(folder, LLAMA | {"bos_token_id": 1, "pad_token_id": None})
    ninfer.succeeds("convert", folder, out, "--name", "mine")
    expected = {key: value for key, value in LLAMA.items() if key != "rope_scaling"}
    expected |= {"head_dim": 32, "qk_layout": "neox", "bos_token_id": 1, "rms_norm_eps": float(np.float32(1e-5))}
    with Artifact.open(out) as artifact:
        assert (artifact.name, artifact.config()) == ("mine", expected)
        assert artifact.directory.bindings["text/output_head"] == artifact.directory.bindings["text/token_embedding"]
        assert artifact.resource("tokenizer.json") == (folder / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_only_if_it_is_the_embedding(ninfer, folder, out, factor):
    tensors = random_tensors(LLAMA, dtype=np.float32)
    write_checkpoint(folder, LLAMA, tensors | {"lm_head.weight": factor * tensors["model.embed_tokens.weight"]})
    ninfer.succeeds("convert", folder, out)
    with Artifact.open(out) as artifact:
        embedding, head = (artifact.parameter(f"text/{name}", (320, 96)) for name in ("token_embedding", "output_head"))
        assert (embedding.parts == head.parts) == artifact.config()["tie_word_embeddings"] == (factor == 1)


@pytest.mark.parametrize("template", ["T", [{"name": "tools", "template": "X"}, {"name": "default", "template": "T"}]])
def test_the_template_and_stop_tokens_are_found_elsewhere(ninfer, folder, out, template):
    write_checkpoint(folder, LLAMA | {"eos_token_id": 310})
    (folder / "chat_template.jinja").unlink()
    (folder / "generation_config.json").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    ninfer.succeeds("convert", folder, out)
    with Artifact.open(out) as artifact:
        assert artifact.resource("chat_template.jinja") == b"T"
        assert json.loads(artifact.resource("generation_config.json")) == {"eos_token_id": [310, 312]}


def test_a_base_model_saved_by_powershell(ninfer, folder, out):
    write_checkpoint(folder, LLAMA)
    (folder / "chat_template.jinja").unlink()
    (folder / "config.json").write_text(json.dumps(LLAMA), encoding="utf-16")
    code, _, err = ninfer.run("convert", folder, out)
    assert code == 0
    assert "has no chat template" in err


def test_memory_does_not_grow_with_a_tensor(ninfer, folder, out, monkeypatch):
    monkeypatch.setattr("ninfer_cli.artifact.convert.tensors.BLOCK_VALUES", 1 << 14)
    monkeypatch.setattr("ninfer_cli.artifact.hf.files.MAX_RESOURCE_BYTES", 1 << 16)
    tensors = write_checkpoint(folder, LLAMA | {"intermediate_size": 16_384, "num_hidden_layers": 1})
    tracemalloc.start()
    try:
        ninfer.succeeds("convert", folder, out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * max(tensor.size for tensor in tensors.values())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"attention_bias": True}, "biases (attention_bias)"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "RoPE scaling of the type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "RoPE scaling of the type 'yarn'"),
        ({"architectures": ["MixtralForCausalLM"]}, "architecture 'MixtralForCausalLM'"),
        ({"architectures": None, "model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
        ({"hidden_size": "96"}, "hidden_size must be an integer"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be an integer from 1 to 1,024"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "its config has no place for it"),
        ({"intermediate_size": 128}, "has the shape [160, 96], but its config asks for [128, 96]"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
    ],
)
def test_refused_configs(ninfer, folder, out, changes, words):
    write_checkpoint(folder, LLAMA)
    edit_json(folder / "config.json", **changes)
    assert words in ninfer.fails("convert", folder, out)
    assert not out.parent.exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.layers.0.self_attn.q_proj.bias": np.zeros(96, np.float32)}, "biases are not supported"),
        ({NORM: np.zeros(96, np.int8)}, "is I8"),
        ({NORM: np.full(96, np.inf, np.float32)}, f"{NORM} holds a NaN, an infinity"),
        ({UP: np.full((160, 96), np.nan, np.float32)}, f"{UP} holds a NaN"),
    ],
)
def test_refused_tensors(ninfer, folder, out, changes, words):
    write_checkpoint(folder, LLAMA, random_tensors(LLAMA) | changes)
    assert words in ninfer.fails("convert", folder, out)
    assert not list(out.parent.glob("*"))


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", lambda data: b"[]", "must be an object"),
        ("model.safetensors.index.json", None, "has no model.safetensors"),
        ("model.safetensors.index.json", lambda data: data.replace(b"model-", b"../model-"), "bare file name"),
        ("model.safetensors.index.json", lambda data: data.replace(b"00001-", b"00002-"), "lacks the tensor"),
        ("model-00002-of-00002.safetensors", None, "has no model-00002-of-00002.safetensors"),
        ("model-00002-of-00002.safetensors", lambda data: data[:-1], "cut short or not a safetensors file"),
    ],
)
def test_damaged_folders(ninfer, folder, out, name, damage, words):
    write_checkpoint(folder, LLAMA, shards=2)
    if damage:
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
    else:
        (folder / name).unlink()
    assert words in ninfer.fails("convert", folder, out)


def test_the_weights_of_an_earlier_save_are_not_taken(ninfer, hub, folder, out):
    write_checkpoint(folder, LLAMA, shards=2)
    tensors = write_checkpoint(folder, LLAMA, random_tensors(LLAMA, seed=1))
    assert "has two sets of weights" in ninfer.fails("convert", folder, out)
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    for shard in folder.glob("model-*"):
        shard.unlink()
    for source in (folder, REPOSITORY):
        ninfer.succeeds("convert", source, out, "--recipe", "bf16")
        with Artifact.open(out) as artifact:
            np.testing.assert_equal(decode_all(artifact), expected_bindings(LLAMA, tensors))


@pytest.mark.parametrize("ids", ["312", [312.0], -1, [312, 320]])
def test_stop_tokens_that_no_start_would_take(ninfer, folder, out, ids):
    write_checkpoint(folder, LLAMA)
    edit_json(folder / "generation_config.json", eos_token_id=ids)
    assert f"generation_config.json of {folder} is broken: eos_token_id must" in ninfer.fails("convert", folder, out)


def test_an_adapter_in_the_checkpoints_folder_is_not_left_out_silently(ninfer, folder, out):
    write_checkpoint(folder, LLAMA)
    (folder / "adapter_config.json").write_text("{}")
    code, _, err = ninfer.run("convert", folder, out)
    assert (code, f"--lora {folder}`" in err) == (0, True)


@pytest.mark.parametrize("source", ["hf.co/{}", "https://huggingface.co/{}/tree/v2"])
def test_a_repository_by_its_address(ninfer, hub, folder, out, source):
    write_checkpoint(folder, LLAMA)
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.branches = ["v2" if "tree" in source else "main"]
    ninfer.succeeds("convert", source.format(REPOSITORY), out)
    with Artifact.open(out) as artifact:
        assert artifact.directory.provenance["source"] == REPOSITORY
    assert "SOURCE is the model" in ninfer.fails("convert", source.format(REPOSITORY), out, "--lora", REPOSITORY)


def test_termination_leaves_no_temporary_file(ninfer, folder, out, monkeypatch):
    def terminate(*_):
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL, "the signal would end the tests"
        signal.raise_signal(signal.SIGTERM)

    write_checkpoint(folder, LLAMA)
    monkeypatch.setattr(ArtifactWriter, "write", terminate)
    assert ninfer.run("convert", folder, out) == (128 + signal.SIGTERM, "", "")
    assert not list(out.parent.glob(f"*{out.name}*"))
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_wrong_arguments(ninfer, folder, out):
    write_checkpoint(folder, LLAMA)
    assert "must end in .ninfer" in ninfer.fails("convert", folder, folder / "model.safetensors")
    assert "is a file" in ninfer.fails("convert", folder / "model.safetensors", out)
    assert "neither a folder nor" in ninfer.fails("convert", folder / "absent", out)
    assert "has no revisions" in ninfer.fails("convert", folder, out, "--revision", "main")
    assert "groupwise-int" in ninfer.fails("convert", folder, out, "--recipe", "q3")
    assert "cannot write" in ninfer.fails("convert", folder, folder / "config.json" / "model.ninfer")
    assert "absent, private or gated" in ninfer.fails("convert", "someone/else", out)
    assert "at the revision v9" in ninfer.fails("convert", REPOSITORY, out, "--revision", "v9")


def test_a_repository_is_fetched_once_across_a_failure(ninfer, hub, folder, out, tmp_path):
    tensors = write_checkpoint(folder, LLAMA, shards=2)
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.faults = [None] * (len(hub.files) - 1) + ["flip"]
    assert "SHA-256" in ninfer.fails("convert", REPOSITORY, out, "--recipe", "bf16")
    ninfer.succeeds("convert", REPOSITORY, out, "--recipe", "bf16")
    assert len(hub.downloads) == len(hub.files) + 1
    assert_holds(out, LLAMA, tensors)
    with Artifact.open(out) as artifact:
        assert (artifact.name, artifact.directory.provenance["revision"]) == ("tiny", COMMIT)
    assert not list((tmp_path / "models").rglob("*.safetensors*"))


def test_files_in_the_hugging_face_cache_are_not_fetched(ninfer, hub, out, tmp_path):
    snapshot = tmp_path / "hub-cache" / "models--someone--tiny" / "snapshots" / COMMIT
    write_checkpoint(snapshot, LLAMA)
    hub.files = {path.name: path.read_bytes() for path in snapshot.iterdir()}
    ninfer.succeeds("convert", REPOSITORY, out)
    assert hub.downloads == []
    assert (snapshot / "model.safetensors").exists()


def test_a_damaged_file_in_the_hugging_face_cache_is_fetched_again(ninfer, hub, out, tmp_path):
    snapshot = tmp_path / "hub-cache" / "models--someone--tiny" / "snapshots" / COMMIT
    write_checkpoint(snapshot, LLAMA)
    hub.files = {path.name: path.read_bytes() for path in snapshot.iterdir()}
    (snapshot / "model.safetensors").write_bytes(hub.files["model.safetensors"][:-1000] + bytes(1000))
    ninfer.succeeds("convert", REPOSITORY, out)
    assert hub.downloads == [("model.safetensors", 0)]


def test_an_unsupported_repository_is_refused_before_its_weights_are_fetched(ninfer, hub, out):
    hub.files = {"config.json": json.dumps(LLAMA | {"mlp_bias": True}).encode(), "model.safetensors": b"large"}
    assert "biases" in ninfer.fails("convert", REPOSITORY, out)
    assert hub.downloads == [("config.json", 0)]

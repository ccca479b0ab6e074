"""A GGUF file is the model that its checkpoint is."""

import json

import gguf
import numpy as np
import pytest

from ninfer_cli import Engine
from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.quant.formats import FORMATS
from ninfer_cli.artifact.synthetic.random_rows import random_rows
from ninfer_cli.artifact.synthetic.text import text_resources
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.artifact.gguf.comparing import assert_same_model, parameters
from tests.artifact.gguf.models import CONFIGS, Type, dealt, gguf_tensors, state_dict, write_gguf
from tests.support.backends import REFERENCE
from tests.support.checkpoints import write_checkpoint

TEXT = "<|im_start|>a cab,  née 東京 2048\n\n<think>\t🙂 isn't"


def quantised(architecture):
    """Every matrix as Q8_0, and DeltaNet's output as random Q4_K blocks, which span two heads."""
    matrices = {name: values for name, values in gguf_tensors(architecture).items() if values.shape[-1] % 32 == 0}
    tensors = {name: (gguf.quantize(v, Type.Q8_0), Type.Q8_0) for name, v in matrices.items() if v.ndim > 1}
    if architecture != "llama":
        blocks = np.random.default_rng(0).integers(0, 256, (128, 3, 144), np.uint8)
        blocks[..., :4] = np.array([1e-4, 7e-4], np.float16).view(np.uint8)
        tensors["blk.0.ssm_out.weight"] = blocks.reshape(128, -1), Type.Q4_K
    return tensors


@pytest.mark.parametrize("architecture", CONFIGS)
def test_the_config_and_weights_are_those_of_the_checkpoint(ninfer, tmp_path, architecture):
    write_checkpoint(tmp_path / "source", CONFIGS[architecture], state_dict(CONFIGS[architecture]))
    ninfer.succeeds("convert", tmp_path / "source", tmp_path / "expected.ninfer", "--recipe", "bf16")
    assert_same_model(write_gguf(tmp_path / "model.gguf", architecture), tmp_path / "expected.ninfer", 2e-7)


@pytest.mark.parametrize("architecture", CONFIGS)
def test_blocks_are_moved_but_never_changed(tmp_path, architecture):
    blocks = quantised(architecture)
    path = write_gguf(tmp_path / "blocks.gguf", architecture, tensors=blocks)
    values = {name: gguf.dequantize(*tensor) for name, tensor in blocks.items()}
    assert_same_model(path, write_gguf(tmp_path / "values.gguf", architecture, tensors=values), 1e-7)
    with Artifact.open(path) as artifact:
        matrices = [one for name, one in parameters(artifact).items() if len(one.shape) == 2 and one.shape[0] > 4]
        assert all(matrix.row_runs()[0].tensor.format.name.startswith("gguf_") for matrix in matrices)
        assert sum(matrix.transform is not None for matrix in matrices) == (architecture != "llama")


def test_columns_of_small_blocks_are_reordered_without_an_auxiliary(tmp_path):
    blocks = gguf.quantize(gguf_tensors("qwen35")["blk.0.ssm_out.weight"], Type.Q4_0)
    path = write_gguf(tmp_path / "model.gguf", "qwen35", tensors={"blk.0.ssm_out.weight": (blocks, Type.Q4_0)})
    with Artifact.open(path) as artifact:
        output = parameters(artifact)["text/layers/0/gdn/output"]
        assert output.transform is None
        assert np.array_equal(dealt(output.decode().T, CONFIGS["qwen35"]).T, gguf.dequantize(blocks, Type.Q4_0))


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_any_range_of_bytes_can_be_read(tmp_path, architecture):
    random = np.random.default_rng(0)
    with Artifact.open(write_gguf(tmp_path / "m.gguf", architecture, tensors=quantised(architecture))) as artifact:
        for id, record in artifact.directory.tensors.items():
            artifact.store.read_into(id, 0, whole := memoryview(bytearray(record.bytes)))
            for begin, end in np.sort(random.integers(0, record.bytes + 1, (4, 2))).tolist():
                artifact.store.read_into(id, begin, part := memoryview(bytearray(end - begin)))
                assert bytes(part) == bytes(whole[begin:end]), id


def test_fused_tensors(tmp_path):
    tensors, changes = gguf_tensors("qwen35moe"), {}
    for block, fused, members in [
        (0, "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        (0, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        (1, "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        (1, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
    ]:
        names = [f"blk.{block}.{member}.weight" for member in members]
        changes |= dict.fromkeys(names)
        changes[f"blk.{block}.{fused}.weight"] = np.concatenate([tensors[name] for name in names], axis=-2)
    path = write_gguf(tmp_path / "fused.gguf", "qwen35moe", tensors=changes)
    assert_same_model(path, write_gguf(tmp_path / "apart.gguf", "qwen35moe"))


@pytest.mark.parametrize("small_first", [False, True])
def test_a_split_file(ninfer, tmp_path, small_first):
    first = write_gguf(tmp_path / "split.gguf", "llama", split_max_tensors=8, small_first_shard=small_first)
    assert_same_model(first, write_gguf(tmp_path / "whole.gguf", "llama"))
    summary = json.loads(ninfer.succeeds("inspect", first, "--json"))
    assert (summary["name"], summary["container"], len(summary["files"])) == ("split", "gguf", 3 + small_first)
    second, third = sorted(tmp_path.glob("split-*"))[1:3]
    assert f"must be called {first.name}" in ninfer.fails("inspect", second)
    third.replace(second)
    assert f"{second} is not part 2 of" in ninfer.fails("inspect", first)
    second.unlink()
    assert f"{second} is missing" in ninfer.fails("inspect", first)


def test_convert_keeps_the_blocks(ninfer, tmp_path):
    source, out = write_gguf(tmp_path / "a.gguf", "qwen35moe", tensors=quantised("qwen35moe")), tmp_path / "a.ninfer"
    assert ninfer.succeeds("convert", source, "--name", "mine") == f"{out}\n"
    assert_same_model(out, source)
    with Artifact.open(out) as copy, Artifact.open(source) as artifact:
        assert (copy.name, copy.directory.tensors) == ("mine", artifact.directory.tensors)
        assert all(copy.resource(role) == artifact.resource(role) for role in text_resources(320))
    assert "exists" in ninfer.fails("convert", source)
    ninfer.succeeds("convert", source, out)
    assert "leave out --recipe" in ninfer.fails("convert", source, out, "--recipe", "q4")
    assert "there is no file" in ninfer.fails("convert", tmp_path / "absent.gguf")
    assert "name the file to write" in ninfer.fails("convert", tmp_path)


def test_the_tokenizer_is_that_of_the_checkpoint(tmp_path):
    expected = Tokenizer(text_resources(320).get)
    with Artifact.open(write_gguf(tmp_path / "model.gguf", "llama")) as artifact:
        tokenizer = Tokenizer(artifact.resource)
        assert artifact.resource("chat_template.jinja") == text_resources(320)["chat_template.jinja"]
    for name in ("tokenizer_size", "stop_ids", "special_ids"):
        assert getattr(tokenizer, name) == getattr(expected, name)
    assert tokenizer.encode(TEXT) == expected.encode(TEXT)
    assert tokenizer.encode(tokenizer.as_plain(TEXT)) == expected.encode(expected.as_plain(TEXT))
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


def test_the_files_sampling_is_the_default(ninfer, tmp_path):
    stated = {"general.sampling.temp": 0.6, "general.sampling.top_p": 0.9, "general.sampling.top_k": 7}
    path = write_gguf(tmp_path / "a.gguf", "llama", stated | {"tokenizer.ggml.suppress_tokens": [9, 5]})
    ninfer.succeeds("convert", path)
    for file in (path, tmp_path / "a.ninfer"):
        with Artifact.open(file) as artifact:
            sampling = Frontend.of(artifact, None, RuntimeOptions()).prepare_raw(["a"], Settings()).sampling
        assert (sampling.temperature, sampling.top_p, sampling.top_k) == (0.6, 0.9, 7)
        assert [token_id for token_id, bias in sampling.biases if bias < -100] == [9, 5]


def test_sentencepiece_joins_the_best_score_first(tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -2.0, "▁a": -4.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    own = {
        "model": "llama",
        "tokens": tokens + [f"[PAD{id}]" for id in range(len(tokens), 320)],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces) + [5] * (320 - len(tokens)),
        "scores": [pieces.get(token, 0.0) for token in tokens] + [0.0] * (320 - len(tokens)),
        "eos_token_id": 2,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    with Artifact.open(write_gguf(tmp_path / "model.gguf", "llama", metadata)) as artifact:
        tokenizer = Tokenizer(artifact.resource)
    ids = tokenizer.encode("<s>abc abé")
    assert [tokens[id] for id in ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert (tokenizer.decode(ids[1:]), tokenizer.stop_ids) == ("abc abé", {2})


def test_the_engine_and_the_command_run_a_file_in_place(ninfer, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "qwen35", tensors=quantised("qwen35"))
    run = path, "--backend", "cpu", "--prompt", "hi", "--max-new", 6, "--greedy", "--no-thinking"
    answer = ninfer.succeeds(*run)
    assert ninfer.succeeds(*run, "--spec", "mtp") == answer
    with Engine(path, backend="cpu") as engine:
        assert "".join(engine.generate("hi", max_new=6, temperature=0, thinking=False)).strip() == answer.strip() != ""
    assert ninfer.succeeds("inspect", path).startswith("model (.gguf version 3)")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.parametrize("mlp_a8_decode", [False, True])
def test_one_bit_weights_on_every_backend(backend, tmp_path, mlp_a8_decode):
    random, ids, blocks = np.random.default_rng(0), list(range(40, 52)), {}
    for name, values in gguf_tensors("qwen35").items():
        if values.ndim == 2 and values.shape[1] % 128 == 0:
            [rows] = random_rows(FORMATS["gguf_q1_0"], *values.shape, values.shape[1] ** -0.5, random)
            blocks[name] = rows, Type.Q1_0
    with Artifact.open(write_gguf(tmp_path / "m.gguf", "qwen35", tensors=blocks)) as artifact:
        with REFERENCE.runtime(artifact) as runtime:
            expected = runtime.logits(ids)
        with backend.runtime(artifact, mlp_a8_decode=mlp_a8_decode) as runtime:
            backend.assert_logits(runtime.logits(ids), expected)


@pytest.mark.slow
def test_logits_on_every_backend(backend, tmp_path):
    ids = list(range(40, 52))
    with Artifact.open(write_gguf(tmp_path / "m.gguf", "qwen35moe", tensors=quantised("qwen35moe"))) as artifact:
        with REFERENCE.runtime(artifact) as runtime:
            expected = runtime.logits(ids)
        with backend.runtime(artifact) as runtime:
            backend.assert_logits(runtime.logits(ids), expected)

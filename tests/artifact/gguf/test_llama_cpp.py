"""GGUF files from llama.cpp's own converter and quantiser, against its programs and against transformers.

`LLAMA_CPP_BIN` is the folder of its programs, and `LLAMA_CPP_SOURCE` that of `convert_hf_to_gguf.py`, which needs
torch, transformers and sentencepiece. SmolLM2 comes from the Hub, or from the folder `NINFER_TEST_SMOLLM2_CHECKPOINT`.
"""

import json
import os
import re
import sys
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.gguf.header import parse_header
from ninfer_cli.artifact.gguf.text import Vocabulary
from ninfer_cli.artifact.quant.formats import FORMATS, GGML_IDS
from ninfer_cli.artifact.synthetic.random_rows import random_rows
from ninfer_cli.base.errors import NinferError
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.artifact.gguf.comparing import assert_same_model
from tests.artifact.gguf.models import CONFIGS, state_dict
from tests.artifact.gguf.sidecars import write_multimodal_checkpoint
from tests.golden.smollm2 import PASSAGE, REPOSITORY
from tests.support.backends import REFERENCE
from tests.support.checkpoints import write_checkpoint
from tests.support.llama_cpp import convert, folder_in, program, run
from tests.support.scores import target_scores

pytestmark = pytest.mark.llama_cpp

WINDOW, WINDOWS = 512, 4
SAMPLES = [
    *PASSAGE.split(),
    *(
        "I'LL",
        "we've",
        "Straße",
        "naïve",
        "nai\u0308ve",
        "Ελληνικά",
        "Привет",
        "東京タワー",
        "한국어",
        "العربية",
        "हिन्दी",
    ),
    *("ภาษาไทย", "🙂", "👩\u200d🚀", "🇯🇵", "½", "²", "٤٢", "1234567", "3.14", "\u00a0", "\u3000", "\ufeff", "…", "—"),
    *(" ", "  ", " " * 9, "\t", "\n", "\n\n", "\r\n", " \n ", "x=f(y);", "</b>", "<s>", "<tool_call>", "\\n", "!!!"),
]
DEQUANTISE = """
import sys, numpy
sys.path.insert(0, sys.argv[1] + "/gguf-py")
import gguf
numpy.save(sys.argv[2], gguf.dequantize(numpy.load(sys.argv[2]), gguf.GGMLQuantizationType(int(sys.argv[3]))))
"""
"""The source has a later `gguf` package than the one that is installed."""


def their_ids(model, text, folder):
    (folder / "text.txt").write_bytes(text.encode())
    options = "--ids", "--no-bos", "--no-escape", "--log-disable"
    return json.loads(program("tokenize", "-m", model, "-f", folder / "text.txt", *options).stdout)


def varied_text():
    random = np.random.default_rng(0)
    return "".join(SAMPLES + [SAMPLES[i] + " " * (i % 2) for i in random.integers(len(SAMPLES), size=3000)]) + "."


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    from huggingface_hub import snapshot_download

    converter, path = (
        folder_in("LLAMA_CPP_SOURCE") / "convert_hf_to_gguf.py",
        tmp_path_factory.mktemp("smol") / "bf16.gguf",
    )
    source = os.environ.get("NINFER_TEST_SMOLLM2_CHECKPOINT")
    source = source or snapshot_download(REPOSITORY, allow_patterns=["*config.json", "tokenizer.json", "*.safetensors"])
    run(sys.executable, converter, source, "--outfile", path, "--outtype", "bf16")
    yield path
    path.unlink()


@pytest.mark.parametrize("name", ["qwen35", "qwen2", "llama-bpe", "llama-spm", "gpt-2"])
def test_the_vocabularies_that_llama_cpp_ships(tmp_path, name):
    path = folder_in("LLAMA_CPP_SOURCE") / "models" / f"ggml-vocab-{name}.gguf"
    vocabulary, text = Vocabulary(parse_header(path.read_bytes()).metadata), varied_text()
    tokenizer = Tokenizer({role: vocabulary.resource(role) for role in vocabulary.roles}.get)
    assert tokenizer.encode(text) == their_ids(path, text, tmp_path)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M", "IQ3_M"])
def test_smollm2_has_llama_cpps_tokens_and_perplexity(smollm2, tmp_path, kind):
    path, text = tmp_path / "model.gguf", (Path(__file__).parents[3] / "LICENSE").read_text()
    text = " ".join(text.split())
    program("quantize", smollm2, path, kind, 1)
    with Artifact.open(path) as artifact, REFERENCE.runtime(artifact, max_context=WINDOW) as runtime:
        tokenizer = Tokenizer(artifact.resource)
        assert tokenizer.encode(varied_text()) == their_ids(path, varied_text(), tmp_path)
        ids = tokenizer.encode(text)
        assert ids == their_ids(path, text, tmp_path)
        # llama.cpp scores the second half of each window, given the first.
        windows = np.reshape(ids[: WINDOW * WINDOWS], (WINDOWS, WINDOW))
        scores = [target_scores(runtime.logits(one.tolist())[WINDOW // 2 :], one[WINDOW // 2 :]) for one in windows]
        types = Counter(tensor.format for tensor in artifact.directory.tensors.values())
    options = "-c", WINDOW, "-b", WINDOW, "--chunks", WINDOWS, "-t", 1, "--no-warmup"
    result = program("perplexity", "-m", path, "-f", tmp_path / "text.txt", *options)
    ours, theirs = np.exp(-np.mean(scores)), float(re.search(r"PPL = ([\d.]+)", result.stdout + result.stderr)[1])
    print(f"{kind}: {ours:.4f} against {theirs}, with {dict(types)}")
    assert ours == pytest.approx(theirs, rel=0.01)
    path.unlink()


@pytest.mark.parametrize("name", ["q1_0", "q2_0", "f8_e4m3"])
def test_the_types_that_the_installed_package_lacks(tmp_path, name):
    format, path = FORMATS[f"gguf_{name}"], tmp_path / "blocks.npy"
    [blocks] = random_rows(format, 8, 256, 1.0, np.random.default_rng(0))
    np.save(path, blocks := np.arange(256, dtype=np.uint8)[None] if name == "f8_e4m3" else blocks)
    run(sys.executable, "-c", DEQUANTISE, folder_in("LLAMA_CPP_SOURCE"), path, GGML_IDS[format])
    assert np.array_equal(format.decode([blocks], 256), np.load(path), equal_nan=name == "f8_e4m3")


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_converted_sidecars_are_found_and_are_the_checkpoints(tmp_path, architecture):
    source = write_multimodal_checkpoint(tmp_path / "Tiny-1B", architecture)
    (folder := tmp_path / "files").mkdir()
    for flag in "--no-mtp", "--mtp", "--mmproj":
        convert(source, folder, "--outtype", "bf16", flag)
    [model] = folder.glob("Tiny*")
    run(sys.executable, "-m", "ninfer_cli", "convert", source, tmp_path / "source.ninfer", "--recipe", "bf16")
    assert_same_model(model, tmp_path / "source.ninfer", 1e-6)
    for sidecar in set(folder.iterdir()) - {model}:
        with pytest.raises(NinferError, match="not a model"):
            Artifact.open(sidecar)


def modelopt(name, shape, random):
    """A random matrix as NVIDIA's ModelOpt stores it, and its values: an MLP's in NVFP4, and any other in FP8."""
    scale = np.array(random.uniform(0.5, 1.5) / 200 / np.sqrt(shape[1]), np.float32)
    if ".mlp." in name:
        codes = random.integers(0, 16, shape, np.uint8)
        steps = random.uniform(30, 100, (shape[0], shape[1] // 16)).astype(ml_dtypes.float8_e4m3fn)
        values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * steps.astype(np.float32).repeat(16, axis=1)
        stored = {name: codes[:, ::2] | codes[:, 1::2] << 4, f"{name}_scale": steps, f"{name}_scale_2": scale}
    else:
        codes = random.uniform(-350, 350, shape).astype(ml_dtypes.float8_e4m3fn)
        stored, values = {name: codes, f"{name}_scale": scale}, codes.astype(np.float32)
    return stored | {name.replace(".weight", ".input_scale"): np.array(0.03, np.float32)}, values * scale


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_a_converted_nvfp4_and_fp8_checkpoint_gives_the_logits_of_its_values(tmp_path, architecture):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    random, path = np.random.default_rng(0), tmp_path / "model.gguf"
    config = CONFIGS[architecture] | {"mtp_num_hidden_layers": 1, "full_attention_interval": 2}
    stored, plain, ids = state_dict(config), state_dict(config), random.integers(300, size=70)
    for name, values in state_dict(config).items():
        if re.fullmatch(r"model\..*proj\w*\.weight|lm_head\.weight", name):
            parts, plain[name] = modelopt(name, values.shape, random)
            stored |= parts
    write_checkpoint(tmp_path / "plain", config, plain)
    quantisation = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    write_checkpoint(tmp_path / "source", config | {"quantization_config": quantisation}, stored)
    convert(tmp_path / "source", path)
    with torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.float32)
        expected = model(torch.tensor(ids[None])).logits[0].numpy()
    with Artifact.open(path) as artifact, REFERENCE.runtime(artifact) as runtime:
        logits, types = runtime.logits(ids.tolist()), {tensor.format for tensor in artifact.directory.tensors.values()}
    print(f"{architecture}: largest error {np.abs(logits - expected).max():.1e}, deviation {expected.std():.2f}")
    assert types >= {"gguf_nvfp4_scaled", "gguf_f8_e4m3_scaled"}
    REFERENCE.assert_logits(logits, expected)


@pytest.mark.parametrize(
    ("architecture", "flags"), [("qwen35", []), ("qwen35moe", []), ("qwen35moe", ["--fuse-gate-up-exps", "--fuse-qkv"])]
)
def test_converted_qwen_gives_the_logits_of_its_checkpoint(tmp_path, architecture, flags):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    source, path, ids = tmp_path / "source", tmp_path / "model.gguf", np.random.default_rng(0).integers(300, size=70)
    config = CONFIGS[architecture] | {"mtp_num_hidden_layers": 1, "full_attention_interval": 2}
    write_checkpoint(source, config, state_dict(config))
    convert(source, path, "--outtype", "bf16", *flags)
    with torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        expected = model(torch.tensor(ids[None])).logits[0].numpy()
    with Artifact.open(path) as artifact, REFERENCE.runtime(artifact) as runtime:
        logits = runtime.logits(ids.tolist())
    print(f"{architecture}: largest error {np.abs(logits - expected).max():.1e}, deviation {expected.std():.2f}")
    REFERENCE.assert_logits(logits, expected)
    # transformers has no MTP block, so that is compared with the checkpoint's tensors.
    run(sys.executable, "-m", "ninfer_cli", "convert", source, tmp_path / "source.ninfer", "--recipe", "bf16")
    assert_same_model(path, tmp_path / "source.ninfer", 1e-6)
    program("gguf-split", "--split-max-tensors", 20, path, tmp_path / "split")
    assert_same_model(min(tmp_path.glob("split-*")), path)

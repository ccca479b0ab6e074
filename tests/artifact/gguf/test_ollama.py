"""The files of Ollama's converter are the models that their checkpoints are."""

import re
from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.synthetic.text import text_resources
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.artifact.gguf.comparing import assert_same_model
from tests.artifact.gguf.models import CONFIGS, gguf_tensors, state_dict, vocabulary, write_gguf
from tests.artifact.gguf.sidecars import tower_state, write_multimodal_checkpoint
from tests.support.backends import Driver
from tests.support.checkpoints import TOWER

BLOB = "sha256-" + "5e" * 32
TOWER_WORDS = {"model.visual": "v", "patch_embed.proj": "patch_embed", "blocks": "blk", "attn.proj": "attn_out"}


def bundled_tower():
    tensors = {}
    for name, values in tower_state().items():
        name = re.sub("|".join(TOWER_WORDS), lambda word: TOWER_WORDS[word[0]], name)
        if "attn.qkv" in name:
            thirds = zip("qkv", np.split(values, 3), strict=True)
            tensors |= {name.replace("attn.qkv", f"attn_{letter}"): third for letter, third in thirds}
        else:
            tensors[name] = values.reshape(-1, *values.shape[2:]) if values.ndim == 5 else values
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def bundled_mtp(architecture):
    """What Ollama has no name for stays as the checkpoint has it: the experts, and all outside the layer."""
    block = {name: values for name, values in gguf_tensors(architecture).items() if name.startswith("blk.2.")}
    kept = {
        name: values.astype(np.float32)
        for name, values in state_dict(CONFIGS[architecture]).items()
        if name.startswith("mtp.") and (".experts." in name or ".layers." not in name)
    }
    layer = [name for name in block if "nextn" not in name and "_exps" not in name]
    return dict.fromkeys(block) | kept | {name.replace("blk.2.", "mtp.layers.0."): block[name] for name in layer}


def write_blob(folder, architecture, metadata=None, tensors=None):
    own = {
        "block_count": 2,
        "nextn_predict_layers": None,
        "full_attention_interval": None,
        "attention.head_count_kv": [0, 2],
        "rope.dimension_sections": [11, 11, 10],
        "rope.mrope_interleaved": True,
        "ssm.v_head_reordered": True,
        "vision.block_count": TOWER["depth"],
        "vision.embedding_length": TOWER["hidden_size"],
        "vision.attention.head_count": TOWER["num_heads"],
        "vision.patch_size": TOWER["patch_size"],
        "vision.num_channels": 3,
    }
    words = vocabulary(320)
    used = words["tokenizer.ggml.token_type"].index(5)
    padded = {
        "tokenizer.ggml.tokens": words["tokenizer.ggml.tokens"][:used] + [f"[PAD{id}]" for id in range(320 - used)],
        "tokenizer.ggml.token_type": words["tokenizer.ggml.token_type"][:used] + [4] * (320 - used),
    }
    biases = {"blk.0.ssm_dt.bias": None, "blk.0.ssm_dt": gguf_tensors(architecture)["blk.0.ssm_dt.bias"]}
    return write_gguf(
        folder / BLOB,
        architecture,
        {f"{architecture}.{key}": value for key, value in (own | (metadata or {})).items()} | padded,
        biases | bundled_tower() | bundled_mtp(architecture) | (tensors or {}),
    )


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_the_model_its_drafter_and_its_tower(ninfer, tmp_path, architecture):
    source, path = write_multimodal_checkpoint(tmp_path / "source", architecture), write_blob(tmp_path, architecture)
    ninfer.succeeds("convert", source, tmp_path / "expected.ninfer", "--recipe", "bf16")
    assert_same_model(path, tmp_path / "expected.ninfer", 2e-7)
    with Artifact.open(path) as artifact:
        assert set(artifact.components) == {"text", "mtp", "vision"}
        tokenizer, expected = Tokenizer(artifact.resource), Tokenizer(text_resources(320).get)
    assert (tokenizer.tokenizer_size, tokenizer.encode("[PAD0]")) == (
        expected.tokenizer_size,
        expected.encode("[PAD0]"),
    )


@pytest.mark.slow
def test_unstacked_experts_draft_as_stacked_ones_do(backend, tmp_path):
    drafts = []
    for path in write_blob(tmp_path, "qwen35moe"), write_gguf(tmp_path / "stacked.gguf", "qwen35moe"):
        with Artifact.open(path) as artifact, backend.runtime(artifact, speculation=Speculation("mtp", 5)) as runtime:
            runtime.backend.open_slot(0, Sampling())
            runtime.backend.submit([replace(Driver(runtime).span(list(range(40, 48)), 0, 8), sample=True)])()
            runtime.backend.draft(5)
            drafts.append(runtime.backend.read_drafts(0)[:5])
    assert drafts[0] == drafts[1]


def test_a_drafter_or_a_tower_that_cannot_run_leaves_the_model_usable(ninfer, tmp_path):
    odd = {"mtp.norm.weight": None, "v.deepstack_merger.0.norm.bias": np.ones(4, np.float32)}
    run = write_blob(tmp_path, "qwen35", tensors=odd), "--backend", "cpu", "--prompt", "hi", "--max-new", 2
    ninfer.succeeds(*run)
    assert "uses the tensor 'v.deepstack_merger.0.norm.bias'" in ninfer.fails(*run, "--vision")
    assert "--spec mtp has no drafter" in ninfer.fails(*run, "--spec", "mtp")


@pytest.mark.parametrize(
    ("metadata", "tensors", "words"),
    [
        ({"ssm.v_head_reordered": False}, {}, "uses ssm.v_head_reordered = False"),
        ({"attention.head_count_kv": [1, 2]}, {}, "uses layers with different numbers of KV heads"),
        ({"attention.head_count_kv": [0]}, {}, "unknown layout: layer_types must be a list of 2"),
        ({}, {"blk.0.ssm_dt.bias": np.ones(6, np.float32)}, "unknown layout: it has both"),
    ],
)
def test_what_cannot_run(ninfer, tmp_path, metadata, tensors, words):
    assert words in ninfer.fails("inspect", write_blob(tmp_path, "qwen35", metadata, tensors))

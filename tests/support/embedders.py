"""A tiny random Qwen3 embedding model as sentence-transformers saves it, written without torch."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from ninfer_cli.artifact.families import text_weights
from ninfer_cli.artifact.families.weights import Kind
from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.artifact.synthetic.text import text_resources

CONFIG = {
    "architectures": ["Qwen3Model"],
    "model_type": "qwen3",
    "hidden_size": 128,
    "vocab_size": 320,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000,
    "tie_word_embeddings": False,
}
END, END_ID = "<|endoftext|>", 310
"""The tokenizer ends each input with this token. As in Qwen3-Embedding, it is not the EOS token."""
MODES = {"last": "lasttoken", "mean": "mean_tokens", "first": "cls_token"}


def modules(*kinds):
    """The content of `modules.json` with these modules after the Transformer."""
    return [
        {"idx": at, "name": str(at), "path": f"{at}_{kind}" * (at > 0), "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(("Transformer", *kinds))
    ]


def write_embedder(folder, mode="last", *, normalise=True, prompt=None, config=None, files=None):
    """Write the checkpoint, and return its state dict, which has no `model.` prefix and no head.

    `prompt` becomes the default one. `config` changes keys of `config.json`. `files` replaces JSON files by name, and
    None there leaves one out.
    """
    random, tensors = np.random.default_rng(0), {}
    for weight in text_weights(artifact_config(CONFIG))[:-1]:
        values = (weight.kind is Kind.NORM_FACTOR) + random.standard_normal(weight.shape) / np.sqrt(weight.shape[-1])
        tensors[weight.source.name] = values.astype(ml_dtypes.bfloat16)
    resources = text_resources(CONFIG["vocab_size"])
    single = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": END, "type_id": 0}}]
    post_processor = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [single[0], {"Sequence": {"id": "B", "type_id": 0}}, single[1]],
        "special_tokens": {END: {"id": END, "ids": [END_ID], "tokens": [END]}},
    }
    flags = {f"pooling_mode_{flag}": name == mode for name, flag in MODES.items()}
    documents = {
        "config.json": CONFIG | (config or {}),
        "tokenizer.json": json.loads(resources["tokenizer.json"]) | {"post_processor": post_processor},
        "modules.json": modules("Pooling", *["Normalize"] * normalise),
        "1_Pooling/config.json": {"word_embedding_dimension": CONFIG["hidden_size"], **flags, "include_prompt": True},
        "config_sentence_transformers.json": {
            "prompts": {"query": prompt or "Query:", "document": ""},
            "default_prompt_name": prompt and "query",
        },
    } | (files or {})
    written = resources | {name: json.dumps(value).encode() for name, value in documents.items() if value is not None}
    for name, data in written.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    save_file(tensors, folder / "model.safetensors")
    return tensors

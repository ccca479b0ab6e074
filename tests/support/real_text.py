"""Real vocabularies and templates, for optional tests. None of them is part of the project."""

import base64
import importlib.util
import json
import os
from pathlib import Path

import gguf
import pytest

from ninfer_cli.artifact.gguf.text import CONTROL, NORMAL, Vocabulary

TEXTS = [
    "Hello, World! I'LL say we've 1234567 camelCaseWords, HTTPServers and 3.14 per cent.",
    "def f(x):\n\treturn x['a/b'] // 2\n\n\n  # </b>\r\n",
    "Straße naïve Ελληνικά Привет 東京タワー 한국어 العربية हिन्दी ภาษาไทย ½ ² ٤٢",
    "🙂 👩\u200d🚀 🇯🇵 \u00a0\u3000 … —    end  ",
    (Path(__file__).parents[2] / "LICENSE").read_text(),
]


def llama_cpp_models():
    """The folder of llama.cpp's vocabularies and templates."""
    return Path(os.environ.get("LLAMA_CPP_SOURCE") or pytest.skip("LLAMA_CPP_SOURCE is not set")) / "models"


def real_template(name):
    return (llama_cpp_models() / "templates" / f"{name}.jinja").read_text("utf-8")


def package_folder(name):
    """The folder of a package whose data is wanted, without importing it."""
    return Path((importlib.util.find_spec(name) or pytest.skip(f"{name} is not installed")).origin).parent


def tekken():
    """Nemo's vocabulary, from the package `mistral-common`: its pattern, its special tokens' count, and its ranks."""
    document = json.loads((package_folder("mistral_common") / "data" / "tekken_240718.json").read_bytes())
    config = document["config"]
    entries = document["vocab"][: config["default_vocab_size"] - config["default_num_special_tokens"]]
    ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] for entry in entries}
    return config["pattern"], config["default_num_special_tokens"], ranks


def gguf_vocabulary(pre, ranks, before=(), after=()):
    """GGUF metadata for tiktoken's ranks, between added tokens that are each a spelling and a type."""
    alphabet = gguf.vocab.bytes_to_unicode()

    def spelled(data):
        return "".join(alphabet[byte] for byte in data)

    ordered = sorted(ranks, key=ranks.get)
    splits = ((token[:cut], token[cut:]) for token in ordered for cut in range(1, len(token)))
    tokens = [*before, *((spelled(token), NORMAL) for token in ordered), *after]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [spelling for spelling, _ in tokens],
        "tokenizer.ggml.token_type": [kind for _, kind in tokens],
        "tokenizer.ggml.merges": [f"{spelled(a)} {spelled(b)}" for a, b in splits if a in ranks and b in ranks],
    }


def tekken_vocabulary(controls):
    """GGUF metadata for Nemo's vocabulary, whose first special tokens are `controls`: unknown, BOS, EOS and others."""
    _, count, ranks = tekken()
    specials = [*controls, *(f"<SPECIAL_{id}>" for id in range(len(controls), count))]
    ids = {"tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 2}
    return gguf_vocabulary("tekken", ranks, before=[(one, CONTROL) for one in specials]) | ids


def resources_of(metadata):
    vocabulary = Vocabulary(metadata)
    return {role: vocabulary.resource(role) for role in vocabulary.roles}

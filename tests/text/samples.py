"""A small Qwen-like tokenizer and model, and settings for property tests."""

import json
from functools import cache

from hypothesis import settings

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.ninfer.directory import resource_id
from ninfer_cli.artifact.synthetic.text import text_resources
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.support.random_models import random_artifact

VOCABULARY = 512
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "qk_layout": "neox",
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 1,
    "max_position_embeddings": 65_536,
    "rms_norm_eps": 1e-6,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "rope_theta": 1e5,
}

quick = settings(max_examples=150)


def resources(**replaced):
    """The model's files by name. `tokenizer_config=...` replaces that JSON document, or with None removes it."""
    files = text_resources(VOCABULARY)
    for stem, document in replaced.items():
        files[f"{stem}.json"] = None if document is None else json.dumps(document).encode()
    return files


@cache
def tokenizer():
    return Tokenizer(resources().get)


def token(spelling):
    [token_id] = tokenizer().encode(spelling)
    return token_id


def call(name, /, **written):
    """A tool call as Qwen writes one."""
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in written.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def without_stops(files):
    """The same files for a model that has no stop token."""
    config = json.loads(files["tokenizer_config.json"])
    files = files | {
        "generation_config.json": b"{}",
        "tokenizer_config.json": json.dumps(config | {"eos_token": None}).encode(),
    }
    return {name: data.replace(b"<|im_end|>", b"<|im_fin|>") for name, data in files.items()}


def endless_model():
    """A random model without stop tokens."""
    model = random_artifact(CONFIG, "bf16", name="endless")
    return Artifact(model.path, model.directory, _WithoutStops(model.store))


class _WithoutStops:
    def __init__(self, store):
        self._store = store
        self._files = {resource_id(name): data for name, data in without_stops(resources()).items()}

    def resource(self, id):
        return self._files[id]

    def __getattr__(self, name):
        return getattr(self._store, name)

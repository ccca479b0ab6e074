"""Tiny seeded checkpoints of the families that are near Llama, and the logits that transformers reads from them."""

import ml_dtypes
import numpy as np

from tests.golden.models import FOLDER, LOGIT_DEVIATION
from tests.support.checkpoints import write_checkpoint

FAMILIES = "families"
TOKEN_IDS = np.random.RandomState(1).randint(1, 300, 70).tolist()
KEPT_ROWS = 20
"""The last rows of the logits are kept."""

_COMMON = {
    "hidden_size": 128,
    "vocab_size": 320,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}
_WIDER_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": 32, "max_window_layers": 1}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
CHECKPOINTS = {
    type: {"architectures": [f"{name}ForCausalLM"], "model_type": type, **_COMMON, **own}
    for type, name, own in (
        ("llama", "Llama", {"rope_scaling": {"rope_type": "llama3", **_LLAMA3}}),
        ("mistral", "Mistral", {**_WIDER_HEADS, "sliding_window": None}),
        ("qwen2", "Qwen2", {**_NO_WINDOW, "num_attention_heads": 2, "num_key_value_heads": 2}),
        ("qwen3", "Qwen3", {**_NO_WINDOW, **_WIDER_HEADS, "tie_word_embeddings": True}),
        (
            "qwen3_moe",
            "Qwen3Moe",
            _WIDER_HEADS
            | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True},
        ),
    )
}
ROUTER_SEEDS = (8, 114)
"""Chosen so that no choice for `TOKEN_IDS` is near a tie, which rounding might settle the other way."""


def golden(type):
    with np.load(FOLDER / f"{FAMILIES}.npz") as arrays:
        return arrays[type]


def write_family(folder, type, router_seeds=ROUTER_SEEDS, **changes):
    """Write a checkpoint, with `changes` to its config alone, and return its state dict."""
    config = {
        key: value for key, value in (CHECKPOINTS[type] | changes).items() if key not in changes or value is not None
    }
    return write_checkpoint(folder, config, state_dict(CHECKPOINTS[type], router_seeds))


def state_dict(config, router_seeds=ROUTER_SEEDS):
    random, hidden, tensors = np.random.RandomState(0), config["hidden_size"], {}
    size = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size

    def matrix(name, rows, columns, gain=1, random=random):
        tensors[f"{name}.weight"] = random.normal(0, gain / np.sqrt(columns), (rows, columns))

    def norm(name, width):
        tensors[f"{name}.weight"] = random.normal(1, 0.2, width)

    def swiglu(name, inner):
        for role, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
            matrix(f"{name}.{role}_proj", *shape)

    tied = config["tie_word_embeddings"]
    matrix("model.embed_tokens", config["vocab_size"], hidden, LOGIT_DEVIATION if tied else np.sqrt(hidden))
    if not tied:
        matrix("lm_head", config["vocab_size"], hidden, LOGIT_DEVIATION)
    norm("model.norm", hidden)
    for index, seed in enumerate(router_seeds):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        matrix(f"{layer}.self_attn.o_proj", hidden, queries, gain=2)
        for letter, rows in (("q", queries), ("k", keys), ("v", keys)):
            matrix(f"{layer}.self_attn.{letter}_proj", rows, hidden)
            if config["model_type"] == "qwen2":
                tensors[f"{layer}.self_attn.{letter}_proj.bias"] = random.normal(0, 1, rows)
            if config["model_type"].startswith("qwen3") and letter != "v":
                norm(f"{layer}.self_attn.{letter}_norm", size)
        if "num_experts" not in config:
            swiglu(f"{layer}.mlp", config["intermediate_size"])
            continue
        matrix(f"{layer}.mlp.gate", config["num_experts"], hidden, random=np.random.RandomState(seed))
        for expert in range(config["num_experts"]):
            swiglu(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
    return {name: values.astype(ml_dtypes.bfloat16) for name, values in tensors.items()}

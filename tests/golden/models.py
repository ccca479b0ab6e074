"""Tiny models made from a seed, and the logits that transformers gives for them.

They use `RandomState`, whose stream NumPy keeps the same for ever. After a change here, run `regenerate.py`.
"""

from pathlib import Path

import ml_dtypes
import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.ninfer.directory import Component, Directory, TensorRecord
from ninfer_cli.artifact.quant.formats import BF16, FP32, INT32, Q4, Q5, Q6, Q8

FOLDER = Path(__file__).parent
VOCABULARY = 128
LOGIT_DEVIATION = 3
TOKEN_IDS = np.random.RandomState(1).randint(1, VOCABULARY, 80).tolist()
"""More than a KV page, and more than a chunk of the delta rule."""
UNUSED_TOKEN = 0
MROPE_POSITIONS = np.array(
    [[i, i, i] for i in range(4)]
    + [[4, 4 + 5 * row, 4 + 7 * column] for row in range(4) for column in range(5)]
    + [[i, i, i] for i in range(33, 37)],
    np.int32,
).T

_COMMON = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6}
CONFIGS = {
    "qwen35": {
        **_COMMON,
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "hidden_size": 128,
        "intermediate_size": 128,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    # Like SmolLM2: a tied head, heads of 64, and a width that the stored rows are padded from.
    "llama": {
        **_COMMON,
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "qk_layout": "neox",
        "hidden_size": 192,
        "intermediate_size": 256,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "rope_theta": 1e5,
    },
}

MOE = "qwen35moe"
MOE_CONFIG = {key: value for key, value in CONFIGS["qwen35"].items() if key != "intermediate_size"} | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
"""Apart from `CONFIGS`, which many tests loop over. It has the mixers of "qwen35", and so their kernels."""
ROUTER_SEEDS = {"text/layers/0": 23498, "text/layers/1": 34639, "mtp/layers/0": 37395}
"""Chosen so that no choice for `TOKEN_IDS` is near a tie, which rounding might settle the other way."""

PROPOSAL_ROWS = 80
_DFLASH = {
    "model_type": "qwen3",
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "sliding_window": 64,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_theta": 1e4},
}
_FEATURES = {"target_layer_ids": [1, 0], "mask_token_id": VOCABULARY - 3}
_SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 64, "selector_top_k": 16}
DRAFTER_CONFIGS = {
    "mtp": {"architectures": ["Qwen3_5MTP"]},
    "dflash": {
        **_DFLASH,
        "architectures": ["DFlashDraftModel"],
        "head_dim": 64,
        "layer_types": ["sliding_attention", "full_attention"],
        "dflash_config": _FEATURES,
    },
    "dflash2": {
        **_DFLASH,
        "architectures": ["DFlash2DraftModel"],
        "head_dim": 128,
        "layer_types": ["sliding_attention"] * 2,
        "dflash_config": _FEATURES | _SELECTOR,
    },
}
VISION_CONFIG = {
    "model_type": "qwen3_5_vision",
    "depth": 2,
    "hidden_size": 144,
    "intermediate_size": 176,
    "num_heads": 2,
    "patch_size": 4,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 25,
}
"""Like the real tower, it has heads of 72 and an MLP that ends inside a tile."""


def golden(name):
    """`logits` for `TOKEN_IDS`, and for Qwen3.5 `mrope_logits` for the first of them at `MROPE_POSITIONS`.

    `MOE` has `mtp_logits` in their place.
    """
    with np.load(FOLDER / f"{name}.npz") as arrays:
        return dict(arrays)


def seeded_artifact(name, poisoned=False, drafters=(), vision=False, **changes):
    """The model, with `changes` to its config. In a poisoned Qwen3.5, `UNUSED_TOKEN`'s embedding is NaN.

    With `drafters` it has those components too, and a proposal head. They and `vision` leave the text model as it is.
    """
    store, text = _SeededStore(), MOE_CONFIG if name == MOE else CONFIGS[name]
    if name == "llama":
        _fill_llama(store, text)
    else:
        _fill_qwen35(store, text, poisoned)
    config = {key: value for key, value in {**text, **changes}.items() if value is not None}
    components = {"text": Component(config, proposal=_fill_proposal(store, text) if drafters else None)}
    for kind in drafters:
        store.begin(kind)
        own = {"architectures": ["Qwen3_5MoeMTP"]} if (name, kind) == (MOE, "mtp") else DRAFTER_CONFIGS[kind]
        (_fill_mtp if kind == "mtp" else _fill_dflash)(store, text | own)
        components[kind] = Component(own, target="text")
    if vision:
        store.begin("vision")
        _fill_vision(store, VISION_CONFIG, text["hidden_size"])
        components["vision"] = Component(VISION_CONFIG, target="text")
    directory = Directory(components, store.records, {}, store.bindings, (), {}, {})
    return Artifact(Path(f"{name}.ninfer"), directory, store)


def _fill_qwen35(store, config, poisoned):
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    embedding = store.random.standard_normal((VOCABULARY, hidden))
    if poisoned:
        embedding[UNUSED_TOKEN] = np.nan
    store.plain("token_embedding", BF16, embedding)
    store.matrix("output_head", Q6, VOCABULARY, hidden, gain=LOGIT_DEVIATION)
    store.normal("final_norm", BF16, 0, 0.2, hidden)
    for layer in ("layers/0", "layers/1"):
        store.normal(f"{layer}/input_norm", BF16, 0, 0.2, hidden)
        store.normal(f"{layer}/post_attention_norm", BF16, 0, 0.2, hidden)
        _fill_mlp(store, layer, config)

    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    delta_keys, values = config["linear_num_key_heads"] * config["linear_key_head_dim"], heads * size
    for role, format, rows in (
        ("query", Q4, delta_keys),
        ("key", Q4, delta_keys),
        ("value", Q5, values),
        ("z", Q5, values),
    ):
        store.matrix(f"layers/0/gdn/{role}", format, rows, hidden)
    store.normal("layers/0/gdn/a_projection", BF16, 0, hidden**-0.5, heads, hidden)
    store.normal("layers/0/gdn/b_projection", BF16, 0, hidden**-0.5, heads, hidden)
    store.plain("layers/0/gdn/a_log", FP32, np.linspace(-5, 0, heads))  # From a long memory to a short one.
    store.normal("layers/0/gdn/dt_bias", FP32, 0, 0.5, heads)
    store.normal("layers/0/gdn/convolution", BF16, 0, 0.5, config["linear_conv_kernel_dim"], 2 * delta_keys + values)
    store.normal("layers/0/gdn/norm", BF16, 1, 0.2, size)
    store.matrix("layers/0/gdn/output", Q5, hidden, values)

    for role, format, rows in ("query", Q4, queries), ("key", Q4, keys), ("gate", Q5, queries), ("value", Q5, keys):
        store.matrix(f"layers/1/attention/{role}", format, rows, hidden)
    store.normal("layers/1/attention/query_norm", BF16, 0.5, 0.2, head)
    store.normal("layers/1/attention/key_norm", BF16, 0.5, 0.2, head)
    store.matrix("layers/1/attention/output", Q5, hidden, queries, gain=3)


def _fill_llama(store, config):
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    store.matrix("token_embedding", Q6, VOCABULARY, hidden, gain=LOGIT_DEVIATION)
    store.bindings["text/output_head"] = store.bindings["text/token_embedding"]
    store.normal("final_norm", FP32, 1, 0.2, hidden)
    for layer in ("layers/0", "layers/1"):
        store.normal(f"{layer}/input_norm", FP32, 1, 0.2, hidden)
        store.normal(f"{layer}/ffn_norm", FP32, 1, 0.2, hidden)
        for role, rows in ("query", queries), ("key", keys), ("value", keys):
            store.matrix(f"{layer}/attention/{role}", Q4, rows, hidden)
        store.matrix(f"{layer}/attention/output", Q4, hidden, queries)
        _fill_mlp(store, layer, config)


def _fill_mlp(store, layer, config, coarse=Q4, fine=Q5):
    hidden = config["hidden_size"]

    def swiglu(name, inner, coarse, fine, gain=1):
        store.matrix(f"{layer}/{name}/gate", coarse, inner, hidden)
        store.matrix(f"{layer}/{name}/up", coarse, inner, hidden)
        store.matrix(f"{layer}/{name}/down", fine, hidden, inner, gain)

    if "intermediate_size" in config:
        swiglu("mlp", config["intermediate_size"], coarse, fine)
        return
    router = np.random.RandomState(ROUTER_SEEDS[f"{store.component}/{layer}"])
    store.plain(f"{layer}/moe/router", BF16, router.normal(0, hidden**-0.5, (config["num_experts"], hidden)))
    store.normal(f"{layer}/moe/shared_score", BF16, 0, hidden**-0.5, 1, hidden)
    for expert in range(config["num_experts"]):
        swiglu(f"moe/experts/{expert}", config["moe_intermediate_size"], coarse, fine, gain=1.5)
    swiglu("moe/shared", config["shared_expert_intermediate_size"], Q8, Q8)


def _fill_proposal(store, config):
    store.begin("proposal")
    store.matrix("head", Q4, PROPOSAL_ROWS, config["hidden_size"], gain=LOGIT_DEVIATION)
    store.plain("token_ids", INT32, store.random.permutation(VOCABULARY)[:PROPOSAL_ROWS])
    return {"domain": "indexed", "rows": PROPOSAL_ROWS}


def _fill_mtp(store, config):
    hidden = config["hidden_size"]
    store.matrix("input_projection", Q8, hidden, 2 * hidden)
    for name in "embedding_norm", "hidden_norm", "final_norm":
        store.normal(name, BF16, 0, 0.2, hidden)
    _fill_draft_layer(store, "layers/0", config, 0, ("query", "gate"), ("key", "value"))


def _fill_dflash(store, config):
    hidden, own = config["hidden_size"], config["dflash_config"]
    store.matrix("feature_projection", Q8, hidden, len(own["target_layer_ids"]) * hidden)
    for name in "context_norm", "final_norm":
        store.normal(name, BF16, 1, 0.2, hidden)
    for layer in ("layers/0", "layers/1"):
        _fill_draft_layer(store, layer, config, 1, ("query",), ("key", "value", "context_key", "context_value"))
    if rank := own.get("selector_rank"):
        for branch in (f"layers/{layer}/{name}_conv" for layer in (0, 1) for name in ("attention", "mlp")):
            store.normal(f"{branch}/base_kernel", BF16, np.array([[0.8], [0.3]]), 0.2, 2, 2, hidden)
            rows = 4 * hidden // own["conv_group_size"]
            store.normal(f"{branch}/kernel_projection", BF16, 0, 0.2 * hidden**-0.5, rows, hidden)
        store.normal("candidate_selector/hidden_projection", BF16, 0, hidden**-0.5, rank, hidden)
        for book in "predecessor", "successor":
            store.normal(f"candidate_selector/{book}_codebook", BF16, 0, 0.5, VOCABULARY, rank)


def _fill_draft_layer(store, layer, config, unit, like_query, like_key):
    """`unit` is what a norm stores for a factor of 1."""
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    for name in "input_norm", "post_attention_norm":
        store.normal(f"{layer}/{name}", BF16, unit, 0.2, hidden)
    for name in "query_norm", "key_norm":
        store.normal(f"{layer}/attention/{name}", BF16, unit + 0.3, 0.2, head)
    for role in (*like_query, *like_key):
        store.matrix(f"{layer}/attention/{role}", Q8, queries if role in like_query else keys, hidden)
    store.matrix(f"{layer}/attention/output", Q8, hidden, queries, gain=2)
    _fill_mlp(store, layer, config, Q8, Q8)


def _fill_vision(store, config, hidden):
    width, inner, merged = config["hidden_size"], config["intermediate_size"], 4 * config["hidden_size"]

    def linear(name, format, rows, columns, gain=1):
        store.matrix(name, format, rows, columns, gain)
        store.normal(f"{name}_bias", BF16, 0, 0.3, rows)

    def norm(name):
        store.normal(f"{name}_weight", BF16, 1, 0.2, width)
        store.normal(f"{name}_bias", BF16, 0, 0.2, width)

    linear("patch_embedding", Q6, width, 3 * 2 * config["patch_size"] ** 2)
    store.normal("position_embedding", BF16, 0.5, 1, config["num_position_embeddings"], width)
    for layer in (f"layers/{index}" for index in range(config["depth"])):
        norm(f"{layer}/norm1")
        for role in "query", "key", "value":
            linear(f"{layer}/attention/{role}", Q4, width, width, gain=1.4)
        linear(f"{layer}/attention/output", Q5, width, width)
        norm(f"{layer}/norm2")
        linear(f"{layer}/mlp/fc1", Q4, inner, width)
        linear(f"{layer}/mlp/fc2", Q5, width, inner)
    norm("merger/norm")
    linear("merger/fc1", Q8, merged, merged)
    linear("merger/fc2", Q8, hidden, merged)


class _SeededStore:
    """Random tensors in memory, each bound to its own name under `text/`, or under the component last begun."""

    def __init__(self):
        self.random, self.component = np.random.RandomState(0), "text"
        self.records, self.bindings, self._data = {}, {}, {}

    def begin(self, component):
        self.random, self.component = np.random.RandomState(list(component.encode())), component

    def matrix(self, name, format, rows, columns, gain=1):
        """Uniform codes under scales of either sign. The matrix multiplies an input's RMS by about `gain`."""
        *code_bytes, scale_bytes = format.row_bytes(columns)
        planes = [self.random.randint(0, 256, (rows, size), np.uint8) for size in code_bytes]
        padded = scale_bytes // 2 * format.group
        for plane in planes:
            plane[:, plane.shape[1] * columns // padded :] = 0
        if format == Q8:
            planes[0][planes[0] == 0x80] = 0  # That code does not occur.
        scales = self.random.uniform(0.5, 1.5, (rows, scale_bytes // 2))
        scales *= self.random.choice([-1, 1], scales.shape) * gain * (12 / columns) ** 0.5 / 2**format.bits
        scales[:, -(-columns // format.group) :] = 0
        data = bytearray(format.size((rows, columns)))
        for offset, plane in zip(format.plane_offsets(rows, columns), [*planes, scales.astype("<f2")], strict=True):
            data[offset : offset + plane.nbytes] = plane.tobytes()
        self._add(name, format, (rows, columns), data)

    def normal(self, name, format, mean, deviation, *shape):
        self.plain(name, format, self.random.normal(mean, deviation, shape))

    def plain(self, name, format, values):
        words = values.astype(np.float32).astype({BF16: ml_dtypes.bfloat16, FP32: "<f4", INT32: "<i4"}[format])
        self._add(name, format, values.shape, words.tobytes())

    def _add(self, name, format, shape, data):
        binding = f"{self.component}/{name}"
        id = binding.removeprefix("text/")
        self.records[id] = TensorRecord(shape, format.name, format.layout, len(data))
        self.bindings[binding], self._data[id] = id, data

    def require(self, id):
        assert id in self._data

    def read_into(self, id, offset, out):
        out[:] = memoryview(self._data[id])[offset : offset + len(out)]

    def close(self):
        self._data = {}

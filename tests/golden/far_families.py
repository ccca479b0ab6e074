"""Tiny seeded checkpoints of the families with operations of their own, and the logits that transformers gives."""

import ml_dtypes
import numpy as np

from tests.golden.models import FOLDER, LOGIT_DEVIATION
from tests.support.checkpoints import write_checkpoint

FAR_FAMILIES = "far_families"
WINDOW = 9
"""With its spare rows, a ring of this window is still shorter than `TOKEN_IDS`."""
HIDDEN, VOCABULARY = 64, 320

_COMMON = {"hidden_size": HIDDEN, "vocab_size": VOCABULARY, "max_position_embeddings": 512, "rms_norm_eps": 1e-5}
_GEMMA = _COMMON | {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
    },
    "final_logit_softcapping": 6.0,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_bidirectional_attention": "vision",
}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
_GPT_OSS = _COMMON | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 2,
    "sliding_window": WINDOW,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "attention_bias": True,
    "swiglu_limit": 7.0,
    "rope_theta": 1000.0,
    "rope_scaling": _YARN | {"truncate": False},
}
_LATENT = _COMMON | {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "intermediate_size": 96,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "rope_theta": 1000.0,
    "n_routed_experts": 9,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.8,
}
CHECKPOINTS = {
    "gemma4": _GEMMA,
    "gemma4_moe": _GEMMA
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gpt_oss": _GPT_OSS,
    "gpt_oss_mxfp4": _GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
    "glm4_moe_lite": _LATENT
    | {"architectures": ["Glm4MoeLiteForCausalLM"], "model_type": "glm4_moe_lite", "q_lora_rank": 32}
    | {"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "norm_topk_prob": True},
    "deepseek_v3": _LATENT
    | {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "q_lora_rank": None}
    | {"n_group": 3, "topk_group": 2, "n_shared_experts": 2, "norm_topk_prob": False, "scoring_func": "sigmoid"}
    | {"rope_scaling": _YARN | {"mscale": 0.8, "mscale_all_dim": 0.8}},
}


def golden(name):
    with np.load(FOLDER / f"{FAR_FAMILIES}.npz") as arrays:
        return arrays[name]


def write_family(folder, name, tensors=None, **changes):
    """Write a checkpoint, with `changes` to its config alone. A change to None leaves the key out."""
    config = {key: one for key, one in (CHECKPOINTS[name] | changes).items() if key not in changes or one is not None}
    write_checkpoint(folder, config, tensors or state_dict(name))


def state_dict(name):
    config, weights = CHECKPOINTS[name], _Weights()
    _MODELS[config["model_type"]](weights, config)
    return weights.tensors


class _Weights:
    def __init__(self):
        self.tensors, self.random, self.prefix = {}, np.random.RandomState(0), ""

    def values(self, name, *shape, mean=0.0, deviation=1.0):
        self.tensors[self.prefix + name] = self.random.normal(mean, deviation, shape).astype(ml_dtypes.bfloat16)

    def bytes(self, name, low, high, shape):
        self.tensors[self.prefix + name] = self.random.randint(low, high, shape).astype(np.uint8)

    def tables(self):
        self.values("model.embed_tokens.weight", VOCABULARY, HIDDEN)
        self.matrix("lm_head.weight", VOCABULARY, HIDDEN, gain=LOGIT_DEVIATION)

    def matrix(self, name, *shape, gain=1.0):
        self.values(name, *shape, deviation=gain / np.sqrt(shape[-1]))

    def factor(self, name, width=HIDDEN, mean=1.0):
        self.values(name, width, mean=mean, deviation=0.2 * mean)

    def mlp(self, name, inner):
        for role, shape in (("gate", (inner, HIDDEN)), ("up", (inner, HIDDEN)), ("down", (HIDDEN, inner))):
            self.matrix(f"{name}.{role}_proj.weight", *shape)

    def layers(self, config):
        self.factor("model.norm.weight")
        for index in range(config["num_hidden_layers"]):
            self.prefix = f"model.layers.{index}."
            self.factor("input_layernorm.weight")
            self.factor("post_attention_layernorm.weight")
            yield index


def _gemma(weights, config):
    weights.matrix("model.embed_tokens.weight", VOCABULARY, HIDDEN, gain=LOGIT_DEVIATION)
    for index in weights.layers(config):
        full = config["layer_types"][index] == "full_attention"
        shared = full and "attention_k_eq_v" in config
        size = config["global_head_dim" if full else "head_dim"]
        queries = config["num_attention_heads"] * size
        keys = config["num_global_key_value_heads" if shared else "num_key_value_heads"] * size
        for letter, rows in {"q": queries, "k": keys, **({} if shared else {"v": keys})}.items():
            weights.matrix(f"self_attn.{letter}_proj.weight", rows, HIDDEN)
        weights.matrix("self_attn.o_proj.weight", HIDDEN, queries)
        for letter in "qk":
            weights.factor(f"self_attn.{letter}_norm.weight", size, mean=0.6)
        weights.mlp("mlp", config["intermediate_size"])
        weights.factor("layer_scalar", 1, mean=0.6)
        norms = ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
        if "num_experts" in config:
            experts, inner = config["num_experts"], config["moe_intermediate_size"]
            norms += ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
            weights.matrix("router.proj.weight", experts, HIDDEN, gain=8)
            weights.factor("router.scale")
            weights.factor("router.per_expert_scale", experts)
            weights.matrix("experts.gate_up_proj", experts, 2 * inner, HIDDEN)
            weights.matrix("experts.down_proj", experts, HIDDEN, inner)
        for name in norms:
            weights.factor(f"{name}.weight")


def _gpt_oss(weights, config):
    experts, inner = config["num_local_experts"], config["intermediate_size"]
    queries, keys = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    weights.tables()
    for _ in weights.layers(config):
        shapes = {"q": (queries, HIDDEN), "k": (keys, HIDDEN), "v": (keys, HIDDEN), "o": (HIDDEN, queries)}
        modules = {f"self_attn.{letter}_proj": shape for letter, shape in shapes.items()}
        for name, shape in (modules | {"mlp.router": (experts, HIDDEN)}).items():
            weights.matrix(f"{name}.weight", *shape)
            weights.values(f"{name}.bias", shape[0], deviation=0.5)
        weights.values("self_attn.sinks", config["num_attention_heads"], mean=2)
        # Some gates and ups pass the clamp.
        for name, rows, columns, exponent in ("gate_up", 2 * inner, HIDDEN, -3), ("down", HIDDEN, inner, -8):
            stack = f"mlp.experts.{name}_proj"
            weights.values(f"{stack}_bias", experts, rows)
            if "quantization_config" not in config:
                weights.values(stack, experts, columns, rows, deviation=4 * 2.0**exponent)
                continue
            groups = experts, rows, columns // 32
            weights.bytes(f"{stack}_blocks", 0, 256, (*groups, 16))
            weights.bytes(f"{stack}_scales", 126 + exponent, 129 + exponent, groups)


def _latent(weights, config):
    heads, rank, size = config["num_attention_heads"], config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    weights.tables()
    for index in weights.layers(config):
        if rank:
            weights.matrix("self_attn.q_a_proj.weight", rank, HIDDEN)
            weights.factor("self_attn.q_a_layernorm.weight", rank)
        weights.matrix(f"self_attn.q{'_b' * bool(rank)}_proj.weight", heads * (plain + rotated), rank or HIDDEN, gain=2)
        weights.matrix("self_attn.kv_a_proj_with_mqa.weight", size + rotated, HIDDEN)
        weights.factor("self_attn.kv_a_layernorm.weight", size)
        weights.matrix("self_attn.kv_b_proj.weight", heads * (plain + value), size)
        weights.matrix("self_attn.o_proj.weight", HIDDEN, heads * value)
        if index < config["first_k_dense_replace"]:
            weights.mlp("mlp", config["intermediate_size"])
            continue
        experts, inner = config["n_routed_experts"], config["moe_intermediate_size"]
        weights.matrix("mlp.gate.weight", experts, HIDDEN)
        weights.values("mlp.gate.e_score_correction_bias", experts, deviation=0.2)
        weights.mlp("mlp.shared_experts", config["n_shared_experts"] * inner)
        for expert in range(experts):
            weights.mlp(f"mlp.experts.{expert}", inner)


_MODELS = {"gemma4_text": _gemma, "gpt_oss": _gpt_oss, "glm4_moe_lite": _latent, "deepseek_v3": _latent}

"""From a checkpoint's `config.json` to an artifact's config. Whatever would change the maths is refused by name."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ninfer_cli.artifact.families.weights import (
    FULL_ATTENTION,
    LINEAR_ATTENTION,
    LLAMA,
    QWEN35,
    QWEN35_MOE,
    SLIDING_ATTENTION,
)
from ninfer_cli.base.validate import MalformedError, UnsupportedError, as_list, as_mapping, as_size, quoted

MAX_COUNT = 1024
"""Of layers, heads and convolution taps."""
MAX_EXPERT_MATRICES = 1 << 18
"""Over all layers. The 35B-A3B has 30,720."""
MAX_DIMENSION = 1 << 24
MAX_POSITIONS = 2**31 - 1

_TYPES = {LLAMA: "llama", QWEN35: "qwen3_5_text", QWEN35_MOE: "qwen3_5_moe_text"}
_MULTIMODAL = {"Qwen3_5ForConditionalGeneration": QWEN35, "Qwen3_5MoeForConditionalGeneration": QWEN35_MOE}
_ARCHITECTURE_OF_TYPE = {type: name for name, text in _TYPES.items() for type in (text, text.removesuffix("_text"))}
_FEATURES = {
    "attention_bias": "biases",
    "mlp_bias": "biases",
    "quantization_config": "weights that are already quantised",
}
"""Settings that must be absent or false, and what they stand for."""
_SILU = ("silu", "swish")
_NEUTRAL = {
    **dict.fromkeys(("logit_scale", "logits_scaling", "embedding_multiplier", "residual_multiplier"), (1,)),
    **dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping"), (0,)),
    **dict.fromkeys(("attention_multiplier", "attention_chunk_size", "clip_qkv"), ()),
    "rope_interleaved": (False,),
}
"""Settings that change the maths, each with the values at which it does not."""

Config = Mapping[str, Any]


def text_settings(checkpoint: Config) -> dict[str, Any]:
    """The text model's settings, without nulls. Those of a multimodal checkpoint lie in `text_config`."""
    nested = as_mapping(checkpoint.get("text_config") or {}, "text_config")
    outer = {key: checkpoint.get(key) for key in ("architectures", "model_type", "tie_word_embeddings")}
    layers = checkpoint, nested, outer
    return {key: value for layer in layers for key, value in layer.items() if value is not None}


def artifact_config(checkpoint: Config) -> dict[str, Any]:
    """The config of the text component. Raises `UnsupportedError` or `MalformedError`."""
    settings = text_settings(checkpoint)
    architecture = _architecture(settings)
    check_features(settings)
    check_neutral(settings, {"is_causal": (True,)})
    if settings.get("use_sliding_window", True):
        check_window(settings, "sliding_window", size(settings, "max_position_embeddings", MAX_POSITIONS))
    tied = settings.get("tie_word_embeddings", False)
    if not isinstance(tied, bool):
        raise MalformedError(f"tie_word_embeddings must be true or false, not {quoted(tied)}")
    config = {
        "architectures": [architecture],
        "model_type": _TYPES[architecture],
        **{key: size(settings, key) for key in ("hidden_size", "vocab_size")},
        **(_experts(settings) if architecture == QWEN35_MOE else _dense(settings)),
        "num_hidden_layers": size(settings, "num_hidden_layers", MAX_COUNT),
        "max_position_embeddings": size(settings, "max_position_embeddings", MAX_POSITIONS),
        "tie_word_embeddings": tied,
        "rms_norm_eps": real(settings, "rms_norm_eps", 1e-6),
    }
    return config | (_llama(settings) if architecture == LLAMA else _qwen(settings))


def check_features(settings: Config) -> None:
    for key, feature in _FEATURES.items():
        if settings.get(key):
            raise UnsupportedError(f"{feature} ({key})")
    for key in ("hidden_act", "output_gate_type"):
        if settings.get(key, "silu") not in _SILU:
            raise UnsupportedError(f"the activation {quoted(settings[key])} ({key})")
    check_neutral(settings, _NEUTRAL)


def check_neutral(settings: Config, neutral: Mapping[str, tuple[object, ...]]) -> None:
    """Refuse each key of `neutral` that is set to anything but null or one of its values there."""
    for key, values in neutral.items():
        if settings.get(key) not in (None, *values):
            raise UnsupportedError(f"{key} = {quoted(settings[key])}")


def check_window(settings: Config, key: str, context: int) -> None:
    """Refuse a sliding window that is shorter than the context. One of 0 or less stands for none."""
    window = settings.get(key, 0)
    if type(window) is not int or 0 < window < context:
        raise UnsupportedError(f"a sliding window ({key} = {quoted(window)})")


def _architecture(settings: Config) -> str:
    if "architectures" in settings:
        name = as_list(settings["architectures"], "architectures")[0]
    else:
        name = _ARCHITECTURE_OF_TYPE.get(str(settings.get("model_type")), settings.get("model_type"))
    if name is None:
        raise MalformedError("it names neither architectures nor a model_type")
    if name not in (*_TYPES, *_MULTIMODAL):
        raise UnsupportedError(f"the architecture {quoted(name)}")
    return _MULTIMODAL.get(name, str(name))


def _dense(settings: Config) -> dict[str, int]:
    if settings.get("num_experts"):
        raise UnsupportedError("experts in a dense architecture (num_experts)")
    return {"intermediate_size": size(settings, "intermediate_size")}


def _experts(settings: Config) -> dict[str, int]:
    if settings.get("mlp_only_layers"):
        raise UnsupportedError("dense layers among those with experts (mlp_only_layers)")
    if not settings.get("norm_topk_prob", True):
        raise UnsupportedError("experts' weights that do not add up to one (norm_topk_prob)")
    experts = size(settings, "num_experts", MAX_EXPERT_MATRICES // (3 * size(settings, "num_hidden_layers", MAX_COUNT)))
    return {
        "num_experts": experts,
        "num_experts_per_tok": size(settings, "num_experts_per_tok", experts),
        **{key: size(settings, key) for key in ("moe_intermediate_size", "shared_expert_intermediate_size")},
    }


def size(settings: Config, key: str, most: int = MAX_DIMENSION, default: int | None = None) -> int:
    return as_size(settings.get(key, default), key, most=most)


def real(settings: Config, key: str, default: float) -> float:
    """A positive number, rounded to fp32 as NInfer stores it."""
    value = settings.get(key, default)
    limits = np.finfo(np.float32)
    if type(value) not in (int, float) or not float(limits.tiny) <= value <= float(limits.max):
        raise MalformedError(f"{key} must be a positive number, not {quoted(value)}")
    return float(np.float32(value))


def rope_settings(settings: Config) -> dict[str, Any]:
    """The rotary settings, wherever the version of transformers that wrote the file put them."""
    rope = {key: settings[key] for key in ("rope_theta", "partial_rotary_factor") if key in settings}
    for key in ("rope_parameters", "rope_scaling"):
        nested = as_mapping(settings.get(key, {}), key)
        if (kind := nested.get("rope_type") or nested.get("type") or "default") != "default":
            raise UnsupportedError(f"RoPE scaling of the type {quoted(kind)}")
        rope |= nested
    check_neutral(rope, {"mrope_interleaved": (True,), FULL_ATTENTION: (), SLIDING_ATTENTION: ()})
    return rope


def attention_sizes(settings: Config) -> dict[str, int]:
    heads = size(settings, "num_attention_heads", MAX_COUNT)
    kv_heads = size(settings, "num_key_value_heads", MAX_COUNT, heads)
    head_size = size(settings, "head_dim", default=settings["hidden_size"] // heads)
    if heads % kv_heads:
        raise MalformedError("num_attention_heads must be a multiple of num_key_value_heads")
    if head_size % 2:
        raise MalformedError("head_dim must be even")
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_size}


def layer_types(settings: Config, usual: list[str], known: tuple[str, ...]) -> list[str]:
    types = as_list(settings.get("layer_types", usual), "layer_types")
    if len(types) != len(usual):
        raise MalformedError(f"layer_types has {len(types)} entries for {len(usual)} layers")
    for kind in types:
        if kind not in known:
            raise UnsupportedError(f"the layer type {quoted(kind)}")
    return types


def _llama(settings: Config) -> dict[str, Any]:
    layer_types(settings, [FULL_ATTENTION] * settings["num_hidden_layers"], (FULL_ATTENTION,))
    rope = rope_settings(settings)
    if real(rope, "partial_rotary_factor", 1) != 1:
        raise UnsupportedError("partial rotation in a Llama model (partial_rotary_factor)")
    keys = "bos_token_id", "eos_token_id", "pad_token_id"
    tokens = {key: settings[key] for key in keys if type(settings.get(key)) is int and settings[key] >= 0}
    return {**attention_sizes(settings), "rope_theta": real(rope, "rope_theta", 10_000), "qk_layout": "neox", **tokens}


def _qwen(settings: Config) -> dict[str, Any]:
    layers = settings["num_hidden_layers"]
    interval = size(settings, "full_attention_interval", default=4)
    usual = [LINEAR_ATTENTION if (layer + 1) % interval else FULL_ATTENTION for layer in range(layers)]
    types = layer_types(settings, usual, (FULL_ATTENTION, LINEAR_ATTENTION))
    config: dict[str, Any] = {"layer_types": types}
    if FULL_ATTENTION in types:
        config |= _qwen_attention(settings)
    if LINEAR_ATTENTION in types:
        for key in ("linear_num_key_heads", "linear_num_value_heads", "linear_conv_kernel_dim"):
            config[key] = size(settings, key, MAX_COUNT)
        config |= {key: size(settings, key) for key in ("linear_key_head_dim", "linear_value_head_dim")}
        if config["linear_num_value_heads"] % config["linear_num_key_heads"]:
            raise MalformedError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    return config


def _qwen_attention(settings: Config) -> dict[str, Any]:
    if not settings.get("attn_output_gate", True):
        raise UnsupportedError("attention without an output gate (attn_output_gate)")
    rope = rope_settings(settings)
    sections = as_list(rope.get("mrope_section", [11, 11, 10]), "mrope_section")
    if len(sections) != 3:
        raise MalformedError("mrope_section must have three entries")
    parameters = {
        "rope_theta": real(rope, "rope_theta", 10_000),
        "partial_rotary_factor": real(rope, "partial_rotary_factor", 0.25),
        "mrope_section": [as_size(pairs, "an entry of mrope_section", 0, MAX_DIMENSION) for pairs in sections],
    }
    return {**attention_sizes({"head_dim": 256, **settings}), "rope_parameters": parameters}

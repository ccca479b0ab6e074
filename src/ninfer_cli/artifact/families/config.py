"""Reads the config keys that several families share. A setting that would change the maths is refused by name."""

import numpy as np

from ninfer_cli.artifact.families.weights import FULL_ATTENTION, SLIDING_ATTENTION
from ninfer_cli.base.validate import Fields, UnsupportedError, quoted

MAX_COUNT = 1024
"""The limit on layers, heads and convolution taps."""
MAX_POSITIONS = 2**31 - 1
MAX_EXPERT_MATRICES = 1 << 18
"""The limit over all layers. The 35B-A3B has 30,720."""
_FEATURES = {
    "attention_bias": "biases",
    "mlp_bias": "biases",
    "quantization_config": "weights that are already quantised",
}
"""These settings must be absent or false. The values describe them in messages."""
_SILU = ("silu", "swish")
_NEUTRAL = {
    **dict.fromkeys(("logit_scale", "logits_scaling", "embedding_multiplier", "residual_multiplier"), (1,)),
    **dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping"), (0,)),
    **dict.fromkeys(("attention_multiplier", "attention_chunk_size", "clip_qkv", "llama_4_scaling"), ()),
    "rope_interleaved": (False,),
}
"""Settings that change the maths, each with the values at which it does not."""


def check_features(settings: Fields) -> None:
    for key, feature in _FEATURES.items():
        if settings.get(key):
            raise UnsupportedError(f"{feature} ({key})")
    for key in ("hidden_act", "output_gate_type"):
        if settings.get(key, "silu") not in _SILU:
            raise UnsupportedError(f"the activation {quoted(settings[key])} ({key})")
    settings.require_neutral(_NEUTRAL)


def check_window(settings: Fields, key: str, context_key: str) -> None:
    """Refuse a sliding window that is shorter than the context. A window of 0 or less means none."""
    window, context = settings.get(key, 0), settings.size(context_key, MAX_POSITIONS)
    if type(window) is not int or 0 < window < context:
        raise UnsupportedError(f"a sliding window ({key} = {quoted(window)})")


def fp32(settings: Fields, key: str, default: float | None = None) -> float:
    """Read a positive number, and round it to fp32 as NInfer stores it."""
    value, limits = settings.real(key, default), np.finfo(np.float32)
    if not float(limits.tiny) <= value <= float(limits.max):
        settings.refuse(key, "a positive number that fp32 can hold")
    return float(np.float32(value))


def rope_settings(settings: Fields, scalings: tuple[str, ...] = ()) -> Fields:
    """Gather the RoPE settings, which each version of transformers puts under other keys.

    A type of scaling that is not among `scalings` is refused, and one that is becomes the result's `scaling`.
    """
    rope = Fields({key: settings[key] for key in ("rope_theta", "partial_rotary_factor") if key in settings})
    for key in ("rope_parameters", "rope_scaling"):
        nested = settings.nested(key, {})
        if (kind := nested.get("rope_type") or nested.get("type") or "default") not in ("default", *scalings):
            raise UnsupportedError(f"RoPE scaling of the type {quoted(kind)}")
        for name in sorted((rope.keys() & nested.keys()) - {"rope_type", "type"}):
            if rope[name] not in (None, nested[name]):  # Versions of transformers differ in which one they take.
                nested.refuse(name, f"{quoted(rope[name])}, as the config also states, or left out")
        rope.update(nested, scaling=rope.get("scaling") if kind == "default" else kind)
    rope.require_neutral({"mrope_interleaved": (True,), FULL_ATTENTION: (), SLIDING_ATTENTION: ()})
    return rope


def attention_sizes(settings: Fields, default_head_dim: int | None = None) -> dict[str, int]:
    """Read the numbers of query and KV heads, and the head size."""
    kv_heads = settings.size("num_key_value_heads", MAX_COUNT, default=settings.size("num_attention_heads", MAX_COUNT))
    return {
        "num_attention_heads": settings.multiple("num_attention_heads", kv_heads),
        "num_key_value_heads": kv_heads,
        "head_dim": settings.multiple("head_dim", 2, default=default_head_dim),
    }


def routed_sizes(settings: Fields) -> dict[str, int]:
    """Read the number of experts, how many of them a token uses, and their inner size."""
    experts = settings.size("num_experts", MAX_EXPERT_MATRICES // (3 * settings.size("num_hidden_layers", MAX_COUNT)))
    return {
        "num_experts": experts,
        "num_experts_per_tok": settings.size("num_experts_per_tok", experts),
        "moe_intermediate_size": settings.size("moe_intermediate_size"),
    }


def check_routing(settings: Fields, normalises: bool) -> None:
    """Refuse an MoE that `Ops` cannot express. `normalises` is the architecture's default for `norm_topk_prob`."""
    if settings.get("mlp_only_layers") or settings.get("decoder_sparse_step", 1) != 1:
        key = "mlp_only_layers" if settings.get("mlp_only_layers") else "decoder_sparse_step"
        raise UnsupportedError(f"dense layers among those with experts ({key})")
    if not settings.get("norm_topk_prob", normalises):
        raise UnsupportedError("experts' weights that do not add up to one (norm_topk_prob)")


def gguf_routed_sizes(own: Fields) -> dict[str, int]:
    return {
        "num_experts": own.size("expert_count"),
        "num_experts_per_tok": own.size("expert_used_count", own["expert_count"]),
        "moe_intermediate_size": own.size("expert_feed_forward_length"),
    }


def layer_types(settings: Fields, default: list[str], known: tuple[str, ...]) -> list[str]:
    types = settings.array("layer_types", len(default), default)
    for kind in types:
        if kind not in known:
            raise UnsupportedError(f"the layer type {quoted(kind)}")
    return types


def sliding_pattern(layers: int, interval: int) -> list[str]:
    """Every layer slides, but for the last of each `interval`."""
    return [SLIDING_ATTENTION if (layer + 1) % interval else FULL_ATTENTION for layer in range(layers)]

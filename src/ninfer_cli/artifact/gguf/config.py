"""From GGUF metadata to an artifact's config. Whatever would change the maths is refused by name."""

from collections.abc import Collection, Mapping
from typing import Any

from ninfer_cli.artifact.families.weights import FULL_ATTENTION, LINEAR_ATTENTION
from ninfer_cli.artifact.hf.config import (
    MAX_COUNT,
    MAX_DIMENSION,
    MAX_POSITIONS,
    artifact_config,
    check_neutral,
    check_window,
    real,
    size,
)
from ninfer_cli.base.validate import MalformedError, UnsupportedError, as_list, as_size, quoted

MODEL_TYPES = {"llama": "llama", "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}
_NEUTRAL = {
    **dict.fromkeys(("attention.scale", "attention.clamp_kqv", "attention.max_alibi_bias"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), (0,)),
    **dict.fromkeys(("logit_scale", "embedding_scale", "residual_scale", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("attention.causal", "expert_weights_norm"), (True,)),
    "rope.scaling.attn_factor": (1,),
    "expert_gating_func": (0, 1),  # unset, or softmax
}
"""Keys that change the maths, each with the values at which it does not. To llama.cpp a scale of 0 is unset."""

Metadata = Mapping[str, Any]


def own_settings(metadata: Metadata) -> dict[str, Any]:
    """The keys under the architecture's name, without it. Refuses an architecture that we do not run."""
    name = metadata.get("general.architecture")
    if not isinstance(name, str):
        raise MalformedError("it names no general.architecture")
    if name not in MODEL_TYPES:
        raise UnsupportedError(f"the architecture {quoted(name)} (only {', '.join(MODEL_TYPES)} run)")
    if rotation := next((key for key in metadata if ".hadamard." in key), None):
        raise UnsupportedError(f"rotated weights ({quoted(rotation)})")
    own = {key.removeprefix(f"{name}."): value for key, value in metadata.items() if key.startswith(f"{name}.")}
    return own | {"architecture": name}


def gguf_config(own: Metadata, vocab_size: int, tensors: Collection[str]) -> dict[str, Any]:
    """The config of the text component. Raises `UnsupportedError` or `MalformedError`."""
    blocks = size(own, "block_count", MAX_COUNT)
    hidden, heads = size(own, "embedding_length"), size(own, "attention.head_count", MAX_COUNT)
    head_size = size(own, "attention.key_length", default=hidden // heads)
    _check_features(own, head_size, tensors)
    settings: dict[str, Any] = {
        "model_type": MODEL_TYPES[own["architecture"]],
        "hidden_size": hidden,
        "vocab_size": vocab_size,
        "num_hidden_layers": blocks
        - as_size(own.get("nextn_predict_layers", 0), "nextn_predict_layers", 0, blocks - 1),
        "max_position_embeddings": size(own, "context_length", MAX_POSITIONS),
        "tie_word_embeddings": "output.weight" not in tensors,
        "rms_norm_eps": real(own, "attention.layer_norm_rms_epsilon", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": size(own, "attention.head_count_kv", MAX_COUNT, heads),
        "head_dim": head_size,
        "rope_theta": real(own, "rope.freq_base", 10_000),
        "partial_rotary_factor": size(own, "rope.dimension_count", head_size, head_size) / head_size,
    }
    if own["architecture"] == "qwen35moe":
        settings |= _moe(own)
    else:
        settings["intermediate_size"] = size(own, "feed_forward_length")
    if own["architecture"] != "llama":
        settings |= _qwen(own, settings["num_hidden_layers"])
    return artifact_config(settings)


def _check_features(own: Metadata, head_size: int, tensors: Collection[str]) -> None:
    scaling = own.get("rope.scaling.type", "linear")
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear", 1))
    if scaling != "none" and (scaling != "linear" or factor not in (0, 1)):
        raise UnsupportedError(f"RoPE scaling of the type {quoted(scaling)}")
    if "rope_freqs.weight" in tensors:
        raise UnsupportedError("RoPE scaling by frequency, as in Llama 3.1 (rope_freqs.weight)")
    if own.get("expert_count") and own["architecture"] != "qwen35moe":
        raise UnsupportedError(f"a mixture of experts in a {own['architecture']} model (expert_count)")
    check_neutral(own, {**_NEUTRAL, "attention.value_length": (head_size,)})
    check_window(own, "attention.sliding_window", size(own, "context_length", MAX_POSITIONS))


def _moe(own: Metadata) -> dict[str, int]:
    experts = size(own, "expert_count")
    return {
        "num_experts": experts,
        "num_experts_per_tok": size(own, "expert_used_count", experts),
        "moe_intermediate_size": size(own, "expert_feed_forward_length"),
        "shared_expert_intermediate_size": size(own, "expert_shared_feed_forward_length"),
    }


def _qwen(own: Metadata, layers: int) -> dict[str, Any]:
    value_heads = size(own, "ssm.time_step_rank", MAX_COUNT)
    sections = as_list(own.get("rope.dimension_sections"), "rope.dimension_sections")
    settings = {
        "full_attention_interval": size(own, "full_attention_interval", default=4),
        "linear_num_key_heads": size(own, "ssm.group_count", MAX_COUNT),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": size(own, "ssm.state_size"),
        "linear_value_head_dim": as_size(own.get("ssm.inner_size"), "ssm.inner_size", value_heads, MAX_DIMENSION)
        // value_heads,
        "linear_conv_kernel_dim": size(own, "ssm.conv_kernel", MAX_COUNT),
        "rope_parameters": {"mrope_section": sections[:3]},
    }
    if "attention.recurrent_layers" in own:
        recurrent = as_list(own["attention.recurrent_layers"], "attention.recurrent_layers")
        settings["layer_types"] = [LINEAR_ATTENTION if flag else FULL_ATTENTION for flag in recurrent[:layers]]
    return settings

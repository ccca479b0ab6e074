"""How Qwen3.5 models are stored, dense and MoE. Qwen3.6 and Qwen3.8 have the same architecture."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.families.config import (
    MAX_COUNT,
    attention_sizes,
    check_routing,
    fp32,
    gguf_routed_sizes,
    layer_types,
    rope_settings,
    routed_sizes,
)
from ninfer_cli.artifact.families.schema import FamilySchema, Reorder, expanded, transposed
from ninfer_cli.artifact.families.weights import (
    FULL_ATTENTION,
    Config,
    Kind,
    Source,
    WeightSpec,
    expert,
    mlp,
    projection,
    routed_experts,
    router,
    whole,
)
from ninfer_cli.artifact.quant.formats import Floats
from ninfer_cli.artifact.quant.transforms import Permutation
from ninfer_cli.base.validate import MAX_DIMENSION, Fields, UnsupportedError, as_size

QWEN35, QWEN35_MOE = "Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"
LINEAR_ATTENTION = "linear_attention"
FULL_ATTENTION_INTERVAL = 4
FULLY_FUSED = {
    **dict.fromkeys(("attention/key", "attention/gate", "attention/value"), "attention/query"),
    **dict.fromkeys(("gdn/key", "gdn/value", "gdn/z"), "gdn/query"),
    "gdn/b_projection": "gdn/a_projection",
    "mlp/up": "mlp/gate",
    "moe/shared_score": "moe/router",
    "shared/up": "shared/gate",
}
"""The `followers` of an MoE model and of every drafter, in which a mixer's inputs all have one format."""


class Qwen35Schema(FamilySchema):
    name = "Qwen3.5"
    model_types: ClassVar[Mapping[str, str]] = {QWEN35: "qwen3_5_text", QWEN35_MOE: "qwen3_5_moe_text"}
    aliases: ClassVar[Mapping[str, str]] = {
        "Qwen3_5ForConditionalGeneration": QWEN35,
        "Qwen3_5MoeForConditionalGeneration": QWEN35_MOE,
    }
    gguf_architectures: ClassVar[Mapping[str, str]] = {"qwen35": QWEN35, "qwen35moe": QWEN35_MOE}
    gguf_names: ClassVar[Mapping[str, str]] = {
        **FamilySchema.gguf_names,
        "post_attention_norm": "post_attention_norm.weight",
        "attention/gate": "attn_q.weight",
        "attention/query_norm": "attn_q_norm.weight",
        "attention/key_norm": "attn_k_norm.weight",
        **dict.fromkeys(("gdn/query", "gdn/key", "gdn/value"), "attn_qkv.weight"),
        "gdn/z": "attn_gate.weight",
        "gdn/a_projection": "ssm_alpha.weight",
        "gdn/b_projection": "ssm_beta.weight",
        "gdn/a_log": "ssm_a",
        "gdn/dt_bias": "ssm_dt.bias",
        "gdn/convolution": "ssm_conv1d.weight",
        "gdn/norm": "ssm_norm.weight",
        "gdn/output": "ssm_out.weight",
        "moe/router": "ffn_gate_inp.weight",
        "moe/shared_score": "ffn_gate_inp_shexp.weight",
        **{f"moe/shared/{role}": f"ffn_{role}_shexp.weight" for role in ("gate", "up", "down")},
    }
    gguf_fused: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **FamilySchema.gguf_fused,
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    norm = Kind.NORM_OFFSET
    coarse = (*FamilySchema.coarse, "gdn/query", "gdn/key")

    def mlp_config(self, architecture: str, settings: Fields) -> dict[str, int]:
        if architecture != QWEN35_MOE:
            return super().mlp_config(architecture, settings)
        check_routing(settings, normalises=True)
        return moe_sizes(settings)

    def mixer_config(self, settings: Fields) -> dict[str, Any]:
        interval = settings.size("full_attention_interval", default=FULL_ATTENTION_INTERVAL)
        default = layer_pattern(settings["num_hidden_layers"], interval)
        types = layer_types(settings, default, (FULL_ATTENTION, LINEAR_ATTENTION))
        attention = _attention_config(settings) if FULL_ATTENTION in types else {}
        return {"layer_types": types, **attention, **(delta_sizes(settings) if LINEAR_ATTENTION in types else {})}

    def layers(self, config: Config) -> list[list[WeightSpec]]:
        by_type = {type: list(layer_weights(config, type)) for type in set(config["layer_types"])}
        return [by_type[config["layer_types"][index]] for index in range(config["num_hidden_layers"])]

    def followers(self, config: Config) -> Mapping[str, str]:
        dense = {"attention/value": "attention/gate", "gdn/key": "gdn/query", "gdn/z": "gdn/value"}
        return FULLY_FUSED if has_experts(config) else {**super().followers(config), **dense}

    def gguf_settings(self, own: Fields, layers: int) -> dict[str, Any]:
        own.require_neutral({"ssm.v_head_reordered": (True,)})
        value_heads = own.size("ssm.time_step_rank", MAX_COUNT)
        settings = {
            **(_gguf_moe(own) if own["architecture"] == "qwen35moe" else super().gguf_settings(own, layers)),
            "full_attention_interval": own.size("full_attention_interval", default=FULL_ATTENTION_INTERVAL),
            "linear_num_key_heads": own.size("ssm.group_count", MAX_COUNT),
            "linear_num_value_heads": value_heads,
            "linear_key_head_dim": own.size("ssm.state_size"),
            "linear_value_head_dim": own.size("ssm.inner_size", least=value_heads) // value_heads,
            "linear_conv_kernel_dim": own.size("ssm.conv_kernel", MAX_COUNT),
            "rope_parameters": {"mrope_section": own.array("rope.dimension_sections")[:3]},
        }
        if "attention.recurrent_layers" in own:
            recurrent = own.array("attention.recurrent_layers")[:layers]
            settings["layer_types"] = [LINEAR_ATTENTION if flag else FULL_ATTENTION for flag in recurrent]
        elif isinstance(kv_heads := own.get("attention.head_count_kv"), list) and 0 in kv_heads:
            settings["layer_types"] = [FULL_ATTENTION if count else LINEAR_ATTENTION for count in kv_heads[:layers]]
        return settings

    def gguf_order(self, role: str, config: Config) -> Reorder | None:
        if role in ("gdn/value", "gdn/z", "gdn/output"):
            return Reorder(_value_heads(config), config["linear_value_head_dim"], columns=role == "gdn/output")
        return Reorder(_value_heads(config), 1) if role in ("gdn/a_projection", "gdn/b_projection") else None

    def gguf_values(self, weight: WeightSpec, values: Floats, config: Config) -> Floats:
        match weight.kind:
            case Kind.DT_BIAS:
                return values[_value_heads(config)]
            case Kind.A_LOG:  # GGUF stores -exp(A_log).
                if not np.all(values <= 0):
                    raise ValueError("is not negative")
                return np.log(np.maximum(-values[_value_heads(config)], np.finfo(np.float32).tiny))
            case Kind.CONVOLUTION:
                channels = values.reshape(weight.shape[::-1])
                order = expanded(_value_heads(config), config["linear_value_head_dim"])
                first = len(channels) - len(order)
                return np.concatenate([channels[:first], channels[first + order]]).T
        return super().gguf_values(weight, values, config)


def has_experts(config: Config) -> bool:
    return bool(config.get("architectures") == [QWEN35_MOE])


def is_qwen35_with_attention(config: Config) -> bool:
    """Only such a text model can have an MTP block or a vision tower."""
    return config["architectures"][0] in Qwen35Schema.model_types and "rope_parameters" in config


def layer_pattern(layers: int, interval: int = FULL_ATTENTION_INTERVAL) -> list[str]:
    return [LINEAR_ATTENTION if (layer + 1) % interval else FULL_ATTENTION for layer in range(layers)]


def moe_sizes(settings: Fields) -> dict[str, int]:
    return routed_sizes(settings) | {
        "shared_expert_intermediate_size": settings.size("shared_expert_intermediate_size")
    }


def delta_sizes(settings: Fields) -> dict[str, int]:
    key_heads = settings.size("linear_num_key_heads", MAX_COUNT)
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": settings.multiple("linear_num_value_heads", key_heads, MAX_COUNT),
        "linear_conv_kernel_dim": settings.size("linear_conv_kernel_dim", MAX_COUNT),
        **{key: settings.size(key) for key in ("linear_key_head_dim", "linear_value_head_dim")},
    }


def _attention_config(settings: Fields) -> dict[str, Any]:
    if not settings.get("attn_output_gate", True):
        raise UnsupportedError("attention without an output gate (attn_output_gate)")
    rope = rope_settings(settings)
    sections = rope.array("mrope_section", 3, [11, 11, 10])
    parameters = {
        "rope_theta": fp32(rope, "rope_theta", 10_000),
        "partial_rotary_factor": fp32(rope, "partial_rotary_factor", 0.25),
        "mrope_section": [as_size(pairs, "an entry of mrope_section", 0, MAX_DIMENSION) for pairs in sections],
    }
    return {**attention_sizes(settings, 256), "rope_parameters": parameters}


def _gguf_moe(own: Fields) -> dict[str, int]:
    return gguf_routed_sizes(own) | {"shared_expert_intermediate_size": own.size("expert_shared_feed_forward_length")}


@cache
def tiled_heads(key_heads: int, value_heads: int, size: int) -> Permutation:
    """The transform of a `gdn/output` whose columns have been left in GGUF's order of heads."""
    return Permutation.of(expanded(transposed(key_heads, value_heads // key_heads), size).astype(np.float32))


def _value_heads(config: Config) -> NDArray[np.int64]:
    """Give each value head's index in GGUF, which has the first of every key head, then the second of each."""
    keys = config["linear_num_key_heads"]
    return transposed(config["linear_num_value_heads"] // keys, keys)


def layer_weights(config: Config, layer_type: str) -> Iterator[WeightSpec]:
    hidden = config["hidden_size"]
    yield whole("input_norm", "input_layernorm.weight", Kind.NORM_OFFSET, (hidden,))
    yield from _gated_attention(config) if layer_type == FULL_ATTENTION else _delta_net(config)
    yield whole("post_attention_norm", "post_attention_layernorm.weight", Kind.NORM_OFFSET, (hidden,))
    yield from _moe(config) if has_experts(config) else mlp(config, "ffn_input", "mlp/product")


def _gated_attention(config: Config) -> Iterator[WeightSpec]:
    hidden, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    # Each head has its query rows and then its gate rows.
    fused = Source("self_attn.q_proj.weight", (2 * queries, hidden))
    heads = range(0, 2 * queries, 2 * size)
    yield _mixer_rows("attention/query", fused, *(range(head, head + size) for head in heads))
    yield projection("attention/key", "self_attn.k_proj", keys, hidden)
    yield _mixer_rows("attention/gate", fused, *(range(head + size, head + 2 * size) for head in heads))
    yield projection("attention/value", "self_attn.v_proj", keys, hidden)
    yield whole("attention/query_norm", "self_attn.q_norm.weight", Kind.NORM_OFFSET, (size,))
    yield whole("attention/key_norm", "self_attn.k_norm.weight", Kind.NORM_OFFSET, (size,))
    yield projection("attention/output", "self_attn.o_proj", hidden, queries, "attention/gated_output")


def _delta_net(config: Config) -> Iterator[WeightSpec]:
    hidden, heads, taps = config["hidden_size"], config["linear_num_value_heads"], config["linear_conv_kernel_dim"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * keys + values
    fused = Source("linear_attn.in_proj_qkv.weight", (channels, hidden))
    yield _mixer_rows("gdn/query", fused, range(keys))
    yield _mixer_rows("gdn/key", fused, range(keys, 2 * keys))
    yield _mixer_rows("gdn/value", fused, range(2 * keys, channels))
    yield projection("gdn/z", "linear_attn.in_proj_z", values, hidden)
    yield whole("gdn/a_projection", "linear_attn.in_proj_a.weight", Kind.HEAD_GATE, (heads, hidden), "mixer_input")
    yield whole("gdn/b_projection", "linear_attn.in_proj_b.weight", Kind.HEAD_GATE, (heads, hidden), "mixer_input")
    yield whole("gdn/a_log", "linear_attn.A_log", Kind.A_LOG, (heads,))
    yield whole("gdn/dt_bias", "linear_attn.dt_bias", Kind.DT_BIAS, (heads,))
    convolution = Source("linear_attn.conv1d.weight", (channels, 1, taps))
    yield WeightSpec("gdn/convolution", (taps, channels), Kind.CONVOLUTION, convolution)
    yield whole("gdn/norm", "linear_attn.norm.weight", Kind.NORM_FACTOR, (config["linear_value_head_dim"],))
    yield projection("gdn/output", "linear_attn.out_proj", hidden, values, "gdn/gated_output")


def _moe(config: Config) -> Iterator[WeightSpec]:
    hidden = config["hidden_size"]
    yield router(config)
    yield whole("moe/shared_score", "mlp.shared_expert_gate.weight", Kind.ROUTER, (1, hidden), "ffn_input")
    yield from routed_experts(config)
    yield from expert("moe/shared", "mlp.shared_expert", hidden, config["shared_expert_intermediate_size"])


def _mixer_rows(name: str, fused: Source, *runs: range) -> WeightSpec:
    shape = sum(map(len, runs)), fused.shape[1]
    return WeightSpec(name, shape, Kind.PROJECTION, replace(fused, rows=runs), "mixer_input")

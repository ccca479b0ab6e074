"""How the text models of Gemma 4 are stored: the dense 31B, and the 26B-A4B, which has experts beside its MLP."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar

from ninfer_cli.artifact.families.config import (
    attention_sizes,
    fp32,
    gguf_routed_sizes,
    layer_types,
    routed_sizes,
    sliding_pattern,
)
from ninfer_cli.artifact.families.schema import FamilySchema
from ninfer_cli.artifact.families.weights import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    Config,
    Kind,
    WeightSpec,
    mlp,
    projection,
    routed_experts,
    router,
    whole,
)
from ninfer_cli.artifact.quant.formats import FP32
from ninfer_cli.base.validate import Fields, UnsupportedError, quoted

GEMMA4 = "Gemma4ForCausalLM"
FULL_ATTENTION_INTERVAL = 6
STILL = 1e20
"""GGUF keeps a pair from turning by dividing its frequency by more than this."""

_NORMS = {
    "input_norm": ("input_layernorm.weight", "attn_norm.weight"),
    "attention/output_norm": ("post_attention_layernorm.weight", "post_attention_norm.weight"),
    "ffn_norm": ("pre_feedforward_layernorm.weight", "ffn_norm.weight"),
    "ffn_output_norm": ("post_feedforward_layernorm.weight", "post_ffw_norm.weight"),
}
MOE_NORMS = {
    "moe/router_norm": ("router.scale", "ffn_gate_inp.scale"),
    "moe/input_norm": ("pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"),
    "moe/output_norm": ("post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"),
    "mlp/output_norm": ("post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"),
}
"""Each norm's tensor in a checkpoint and in GGUF, in the order of `MoeNorms`."""
_SMALL_VARIANTS = {
    "hidden_size_per_layer_input": "per-layer embeddings",
    "num_kv_shared_layers": "layers that share their KV",
}


class Gemma4Schema(FamilySchema):
    """An artifact's config has the heads and the RoPE of each type of layer under that type's name."""

    name = "Gemma 4"
    model_types: ClassVar[Mapping[str, str]] = {GEMMA4: "gemma4_text"}
    aliases: ClassVar[Mapping[str, str]] = {"Gemma4ForConditionalGeneration": GEMMA4}
    gguf_architectures: ClassVar[Mapping[str, str]] = {"gemma4": GEMMA4}
    gguf_names: ClassVar[Mapping[str, str]] = {
        **FamilySchema.gguf_names,
        **{name: tensor for name, (_, tensor) in (_NORMS | MOE_NORMS).items()},
        "attention/query_norm": "attn_q_norm.weight",
        "attention/key_norm": "attn_k_norm.weight",
        "moe/router": "ffn_gate_inp.weight",
        "moe/scales": "ffn_down_exps.scale",
        "residual_scale": "layer_output_scale.weight",
    }
    gguf_fused: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    small_format = FP32
    scales_rope = True
    takes_dflash = False
    defaults: ClassVar[Mapping[str, Any]] = {
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "head_dim": 256,
        "global_head_dim": 512,
        "rope_parameters": {
            SLIDING_ATTENTION: {"rope_theta": 1e4},
            FULL_ATTENTION: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    own_keys = frozenset(
        {"sliding_window", "final_logit_softcapping", "use_bidirectional_attention"}
        | {"attention.sliding_window", "attention.head_count_kv"}
    )

    def check(self, settings: Fields) -> None:
        for key, feature in _SMALL_VARIANTS.items():
            if settings.get(key):
                raise UnsupportedError(f"{feature}, as in Gemma 4 E2B and E4B ({key})")
        super().check(settings)
        settings.require_neutral({"hidden_activation": ("gelu_pytorch_tanh",), "rope_scaling": ()})

    def mlp_config(self, architecture: str, settings: Fields) -> dict[str, int]:
        dense = {"intermediate_size": settings.size("intermediate_size")}
        if not settings.flag("enable_moe_block", False):
            return dense
        inner = {"moe_intermediate_size": settings.get("expert_intermediate_size")}
        return dense | routed_sizes(Fields({**inner, **settings, "num_experts_per_tok": settings.get("top_k_experts")}))

    def mixer_config(self, settings: Fields) -> dict[str, Any]:
        settings.require_neutral({"use_bidirectional_attention": ("vision",)})  # That is only among an image's tokens.
        default = sliding_pattern(settings["num_hidden_layers"], FULL_ATTENTION_INTERVAL)
        # transformers makes the last layer a full one, whatever the config says.
        types = [*layer_types(settings, default, (FULL_ATTENTION, SLIDING_ATTENTION))[:-1], FULL_ATTENTION]
        config = {"layer_types": types, "sliding_window": settings.size("sliding_window")}
        if settings.get("final_logit_softcapping"):
            config["final_logit_softcapping"] = fp32(settings, "final_logit_softcapping")
        return config | {kind: _attention_config(settings, kind, types) for kind in sorted(set(types))}

    def layers(self, config: Config) -> list[list[WeightSpec]]:
        by_type = {kind: list(_layer(config, config[kind])) for kind in set(config["layer_types"])}
        return [by_type[kind] for kind in config["layer_types"]]

    def gguf_settings(self, own: Fields, layers: int) -> dict[str, Any]:
        sliding = own.array("attention.sliding_window_pattern", layers)
        if sliding[-1]:
            raise UnsupportedError("a last layer that slides (attention.sliding_window_pattern)")
        stated = own.get("attention.head_count_kv")
        kv_heads = own.array("attention.head_count_kv", layers) if isinstance(stated, list) else [stated] * layers
        sizes = own.size("attention.key_length"), own.size("attention.key_length_swa")
        own.require_neutral({"rope.dimension_count": sizes[:1], "rope.dimension_count_swa": sizes[1:]})
        own.require_neutral({"attention.value_length_swa": sizes[1:]})
        experts = gguf_routed_sizes(own) if own.get("expert_count") else {}
        full_rope = {"rope_theta": own.real("rope.freq_base"), "partial_rotary_factor": _turning_share(own, sizes[0])}
        return {
            **experts,
            "enable_moe_block": bool(experts),
            "top_k_experts": experts.get("num_experts_per_tok"),
            "hidden_size_per_layer_input": own.get("embedding_length_per_layer_input"),
            "num_kv_shared_layers": own.get("attention.shared_kv_layers"),
            "intermediate_size": own.get("feed_forward_length"),
            "layer_types": [SLIDING_ATTENTION if slides else FULL_ATTENTION for slides in sliding],
            "sliding_window": own.size("attention.sliding_window"),
            "final_logit_softcapping": own.get("final_logit_softcapping"),
            "per_layer_config": {
                str(layer): {"head_dim": sizes[bool(slides)], "num_key_value_heads": heads}
                for layer, (slides, heads) in enumerate(zip(sliding, kv_heads, strict=True))
            },
            "rope_parameters": {
                SLIDING_ATTENTION: {"rope_theta": own.real("rope.freq_base_swa", 10_000)},
                FULL_ATTENTION: {"rope_type": "proportional", **full_rope},
            },
        }

    def gguf_implied(self, own: Fields, tensors: Collection[str]) -> dict[str, Any]:
        return {"attention_k_eq_v": f"blk.{own['block_count'] - 1}.attn_v.weight" not in tensors}


def _turning_share(own: Fields, head_size: int) -> float:
    factors = own.array("rope.factors", head_size // 2)
    turning = factors.count(1)
    if not all(factor > STILL for factor in factors[turning:]):
        raise UnsupportedError("RoPE scaling in a Gemma 4 model (rope_freqs.weight)")
    return (turning + (turning < len(factors)) / 2) / len(factors)  # The half outlasts rounding, and is then cut off.


def _attention_config(settings: Fields, kind: str, types: list[str]) -> dict[str, Any]:
    keys_as_values = kind == FULL_ATTENTION and settings.flag("attention_k_eq_v", False)
    sizes = attention_sizes(Fields(settings | _own_sizes(settings, kind, types, keys_as_values)))
    rope = settings.nested("rope_parameters").nested(kind)
    if (scaling := rope.get("rope_type", "default")) not in ("default", "proportional"):
        raise UnsupportedError(f"RoPE scaling of the type {quoted(scaling)}")
    rope.require_neutral({"factor": (1,)} | ({"partial_rotary_factor": (1,)} if scaling == "default" else {}))
    if (share := rope.real("partial_rotary_factor", 1)) > 1:
        rope.refuse("partial_rotary_factor", "at most 1")
    pairs = int(share * sizes["head_dim"] // 2)
    return {**sizes, "rope_theta": fp32(rope, "rope_theta"), "rotated_pairs": pairs, "keys_as_values": keys_as_values}


def _own_sizes(settings: Fields, kind: str, types: list[str], keys_as_values: bool) -> dict[str, Any]:
    """Give the sizes in which the layers of one type differ from the config's. Newer configs list them by layer."""
    if "per_layer_config" not in settings:
        heads = settings.get("num_global_key_value_heads") if keys_as_values else None
        own = {"head_dim": settings["global_head_dim"], **({"num_key_value_heads": heads} if heads else {})}
        return own if kind == FULL_ATTENTION else {}
    listed = settings.nested("per_layer_config")
    by_layer = {key.lstrip("0") or "0": listed.nested(key) for key in listed}
    first, *others = (by_layer.get(str(layer), Fields({})) for layer, each in enumerate(types) if each == kind)
    if first.keys() - {"head_dim", "num_key_value_heads"} or any(other != first for other in others):
        raise UnsupportedError("layers that differ in more than the heads of their type (per_layer_config)")
    return dict(first)


def _layer(config: Config, attention: Config) -> Iterator[WeightSpec]:
    hidden, size, has_experts = config["hidden_size"], attention["head_dim"], "num_experts" in config
    queries, keys = attention["num_attention_heads"] * size, attention["num_key_value_heads"] * size
    for name, (source, _) in (_NORMS | MOE_NORMS if has_experts else _NORMS).items():
        yield whole(name, source, Kind.NORM_FACTOR, (hidden,))
    yield projection("attention/query", "self_attn.q_proj", queries, hidden)
    yield projection("attention/key", "self_attn.k_proj", keys, hidden)
    if not attention["keys_as_values"]:
        yield projection("attention/value", "self_attn.v_proj", keys, hidden)
    yield whole("attention/query_norm", "self_attn.q_norm.weight", Kind.NORM_FACTOR, (size,))
    yield whole("attention/key_norm", "self_attn.k_norm.weight", Kind.NORM_FACTOR, (size,))
    yield projection("attention/output", "self_attn.o_proj", hidden, queries, "attention_output")
    yield from mlp(config, "mlp_input", "mlp_product")
    if has_experts:
        yield router(config, "router.proj")
        yield whole("moe/scales", "router.per_expert_scale", Kind.NORM_FACTOR, (config["num_experts"],))
        yield from routed_experts(config, "experts")
    yield whole("residual_scale", "layer_scalar", Kind.NORM_FACTOR, (1,))

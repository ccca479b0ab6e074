"""How gpt-oss models are stored."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from ninfer_cli.artifact.families.config import (
    attention_sizes,
    fp32,
    gguf_routed_sizes,
    layer_types,
    rope_settings,
    routed_sizes,
    sliding_pattern,
)
from ninfer_cli.artifact.families.llama import PlainSchema
from ninfer_cli.artifact.families.qwen2 import Qwen2Schema, attention_biases
from ninfer_cli.artifact.families.rope import GGUF_YARN_KEYS, gguf_yarn, yarn_scaling
from ninfer_cli.artifact.families.weights import (
    FULL_ATTENTION,
    MXFP4_EXPERTS,
    SLIDING_ATTENTION,
    Config,
    Kind,
    Source,
    WeightSpec,
    routed_experts,
    router,
    whole,
)
from ninfer_cli.artifact.quant.formats import FP32, MXFP4
from ninfer_cli.base.validate import Fields, UnsupportedError, quoted

GPT_OSS = "GptOssForCausalLM"
EXPERT_ROLES = ("gate", "up", "down")
FULL_ATTENTION_INTERVAL = 2
THETA = 150_000
_OFFICIAL_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssSchema(PlainSchema):
    name = "gpt-oss"
    model_types: ClassVar[Mapping[str, str]] = {GPT_OSS: "gpt_oss"}
    gguf_architectures: ClassVar[Mapping[str, str]] = {"gpt-oss": GPT_OSS}
    gguf_names: ClassVar[Mapping[str, str]] = {
        **Qwen2Schema.gguf_names,
        "attention/output_bias": "attn_output.bias",
        "attention/sinks": "attn_sinks.weight",
        "ffn_norm": "post_attention_norm.weight",
        "moe/router": "ffn_gate_inp.weight",
        "moe/router_bias": "ffn_gate_inp.bias",
        **{f"moe/{role}_biases": f"ffn_{role}_exps.bias" for role in EXPERT_ROLES},
    }
    small_format = FP32
    takes_dflash = False
    defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-5, "sliding_window": 128, "head_dim": 64}
    own_keys = GGUF_YARN_KEYS | {"sliding_window", "attention_bias", "quantization_config", "attention.sliding_window"}

    def mlp_config(self, architecture: str, settings: Fields) -> dict[str, int]:
        settings.require_neutral({"swiglu_limit": (7,)})
        named = {"num_experts": settings.get("num_local_experts"), **settings}
        sizes = routed_sizes(Fields(named | {"moe_intermediate_size": settings.size("intermediate_size")}))
        if "quantization_config" not in settings:
            return sizes
        if (method := settings.nested("quantization_config").get("quant_method")) != "mxfp4":
            raise UnsupportedError(f"weights that are already quantised (quant_method = {quoted(method)})")
        for key in ("hidden_size", "intermediate_size"):
            settings.multiple(key, MXFP4.group)
        return sizes | {MXFP4_EXPERTS: True}

    def mixer_config(self, settings: Fields) -> dict[str, Any]:
        settings.require_neutral({"attention_bias": (True,)})
        stated = "rope_parameters" in settings or "rope_scaling" in settings
        rope = rope_settings(settings if stated else Fields(settings | {"rope_scaling": _OFFICIAL_YARN}), ("yarn",))
        rope.require_neutral({"partial_rotary_factor": (1,)})
        sizes, theta = attention_sizes(settings), fp32(rope, "rope_theta", THETA)
        default = sliding_pattern(settings["num_hidden_layers"], FULL_ATTENTION_INTERVAL)
        return {
            **sizes,
            "layer_types": layer_types(settings, default, (FULL_ATTENTION, SLIDING_ATTENTION)),
            "sliding_window": settings.size("sliding_window"),
            "rope_theta": theta,
            **({"rope_scaling": yarn_scaling(rope, theta, sizes["head_dim"] // 2)} if rope["scaling"] else {}),
        }

    def attention_extras(self, config: Config) -> Iterator[WeightSpec]:
        yield from attention_biases(config)
        yield whole("attention/output_bias", "self_attn.o_proj.bias", Kind.BIAS, (config["hidden_size"],))
        yield whole("attention/sinks", "self_attn.sinks", Kind.BIAS, (config["num_attention_heads"],))

    def mlp_weights(self, config: Config) -> Iterator[WeightSpec]:
        experts = config["num_experts"]
        yield router(config, "mlp.router")
        yield whole("moe/router_bias", "mlp.router.bias", Kind.BIAS, (experts,))
        for role in EXPERT_ROLES:
            shape = experts, config["hidden_size" if role == "down" else "moe_intermediate_size"]
            source = Source(f"mlp.experts.{role}_proj_bias", shape, interleaved=True)
            yield WeightSpec(f"moe/{role}_biases", shape, Kind.BIAS, source)
        for weight in routed_experts(config):
            yield replace(weight, source=replace(weight.source, interleaved=True))

    def gguf_settings(self, own: Fields, layers: int) -> dict[str, Any]:
        own.require_neutral({"rope.freq_base_swa": (own.get("rope.freq_base"),)})
        sizes, key = gguf_routed_sizes(own), "attention.sliding_window_pattern"
        if isinstance(own.get(key), list):
            types = [SLIDING_ATTENTION if slides else FULL_ATTENTION for slides in own.array(key, layers)]
        else:
            types = sliding_pattern(layers, own.size(key, default=FULL_ATTENTION_INTERVAL))
        return sizes | {
            "intermediate_size": sizes["moe_intermediate_size"],
            "layer_types": types,
            "sliding_window": own.size("attention.sliding_window"),
            "rope_scaling": gguf_yarn(own, truncate=False),
        }

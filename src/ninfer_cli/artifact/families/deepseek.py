"""How models of the DeepSeek-V3 architecture are stored, GLM-4.7-Flash among them."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar

from ninfer_cli.artifact.families.config import MAX_COUNT, fp32, gguf_routed_sizes, rope_settings, routed_sizes
from ninfer_cli.artifact.families.rope import GGUF_YARN_KEYS, gguf_yarn, yarn_magnitude, yarn_scaling
from ninfer_cli.artifact.families.schema import FamilySchema
from ninfer_cli.artifact.families.weights import (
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
from ninfer_cli.artifact.quant.formats import FP32
from ninfer_cli.base.validate import Fields, UnsupportedError

DEEPSEEK_V3, GLM4_MOE_LITE = "DeepseekV3ForCausalLM", "Glm4MoeLiteForCausalLM"
GGUF_SIGMOID = 2
_SELECTION_BIAS = "exp_probs_b.bias"


class DeepseekSchema(FamilySchema):
    name = "DeepSeek-V3"
    model_types: ClassVar[Mapping[str, str]] = {DEEPSEEK_V3: "deepseek_v3", GLM4_MOE_LITE: "glm4_moe_lite"}
    gguf_architectures: ClassVar[Mapping[str, str]] = {"deepseek2": DEEPSEEK_V3}
    gguf_names: ClassVar[Mapping[str, str]] = {
        **FamilySchema.gguf_names,
        "attention/query_down": "attn_q_a.weight",
        "attention/query_norm": "attn_q_a_norm.weight",
        "attention/query_up": "attn_q_b.weight",
        "attention/latent": "attn_kv_a_mqa.weight",
        "attention/latent_norm": "attn_kv_a_norm.weight",
        "attention/key_up": "attn_k_b.weight",
        "attention/value_up": "attn_v_b.weight",
        "moe/router": "ffn_gate_inp.weight",
        "moe/selection_bias": _SELECTION_BIAS,
        **{f"moe/shared/{role}": f"ffn_{role}_shexp.weight" for role in ("gate", "up", "down")},
    }
    gguf_fused: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    small_format = FP32
    takes_dflash = False
    ends_with_mtp = True
    own_keys = GGUF_YARN_KEYS | {
        *("expert_gating_func", "expert_weights_norm", "expert_weights_scale"),
        "attention.value_length",
    }

    def check(self, settings: Fields) -> None:
        super().check(settings)
        settings.require_neutral({"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)})
        settings.require_neutral({"rope_interleave": (True,), "index_topk": ()})

    def mlp_config(self, architecture: str, settings: Fields) -> dict[str, Any]:
        sizes = routed_sizes(Fields(settings | {"num_experts": settings.size("n_routed_experts")}))
        return sizes | {
            "intermediate_size": settings.size("intermediate_size"),
            "first_k_dense_replace": _dense_layers(architecture, settings),
            "n_shared_experts": settings.size("n_shared_experts", MAX_COUNT, least=0),
            **group_sizes(Fields(settings | sizes)),
            "norm_topk_prob": settings.flag("norm_topk_prob", True),
            "routed_scaling_factor": fp32(settings, "routed_scaling_factor"),
        }

    def mixer_config(self, settings: Fields) -> dict[str, Any]:
        rope, sizes = rope_settings(settings, ("yarn",)), latent_sizes(settings)
        rope.require_neutral({"partial_rotary_factor": (1,), "llama_4_scaling_beta": (0,)})
        theta, scale = fp32(rope, "rope_theta", 10_000), (sizes["qk_nope_head_dim"] + sizes["qk_rope_head_dim"]) ** -0.5
        config: dict[str, Any] = {**sizes, "rope_theta": theta}
        if rope["scaling"]:
            config["rope_scaling"] = yarn_scaling(rope, theta, sizes["qk_rope_head_dim"] // 2)
            if rope.get("mscale_all_dim"):
                scale *= yarn_magnitude(rope["factor"], fp32(rope, "mscale_all_dim")) ** 2
        return config | {"score_scale": scale}

    def layers(self, config: Config) -> list[list[WeightSpec]]:
        hidden, dense = config["hidden_size"], config["first_k_dense_replace"]
        start = [
            whole("input_norm", "input_layernorm.weight", Kind.NORM_FACTOR, (hidden,)),
            *_attention(config),
            whole("ffn_norm", "post_attention_layernorm.weight", Kind.NORM_FACTOR, (hidden,)),
        ]
        leading, later = [*start, *mlp(config, "mlp_input", "mlp_product")], [*start, *_moe(config)]
        return [leading if index < dense else later for index in range(config["num_hidden_layers"])]

    def gguf_settings(self, own: Fields, layers: int) -> dict[str, Any]:
        if "attention.key_length_mla" not in own:
            raise UnsupportedError("latent attention as llama.cpp first stored it (attn_kv_b)")
        own.require_neutral({"attention.temperature_scale": (0,)})
        sizes, rotated = gguf_routed_sizes(own), own.size("rope.dimension_count")
        scaling = gguf_yarn(own, truncate=True)
        if own.get(key := "rope.scaling.yarn_log_multiplier"):
            scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * own.real(key), 6))
        return sizes | {
            "intermediate_size": own.size("feed_forward_length"),
            "first_k_dense_replace": own.get("leading_dense_block_count", 0),
            "n_routed_experts": sizes["num_experts"],
            "n_shared_experts": own.get("expert_shared_count", 0),
            "n_group": own.get("expert_group_count") or 1,
            "topk_group": own.get("expert_group_used_count") or 1,
            "norm_topk_prob": own.flag("expert_weights_norm", False),
            "routed_scaling_factor": own.get("expert_weights_scale") or 1,
            "q_lora_rank": own.get("attention.q_lora_rank"),
            "kv_lora_rank": own.size("attention.kv_lora_rank"),
            "qk_nope_head_dim": own.size("attention.key_length_mla") - rotated,
            "qk_rope_head_dim": rotated,
            "v_head_dim": own.size("attention.value_length_mla"),
            "partial_rotary_factor": 1,
            "rope_scaling": scaling,
        }

    def gguf_implied(self, own: Fields, tensors: Collection[str]) -> dict[str, Any]:
        """GLM's first files do not state their routing. Only sigmoid routing has a selection bias."""
        implied = GGUF_SIGMOID if any(name.endswith(_SELECTION_BIAS) for name in tensors) else None
        if (own.get("expert_gating_func") or implied) != GGUF_SIGMOID:
            raise UnsupportedError("routing without a sigmoid, as in DeepSeek-V2 (expert_gating_func)")
        return {}


def latent_sizes(settings: Fields) -> dict[str, int]:
    """A `q_lora_rank` of 0 means that the query is not compressed."""
    return {
        "num_attention_heads": settings.size("num_attention_heads", MAX_COUNT),
        "q_lora_rank": settings.size("q_lora_rank", least=0, default=0),
        **{key: settings.size(key) for key in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim")},
        "qk_rope_head_dim": settings.multiple("qk_rope_head_dim", 2),
    }


def group_sizes(settings: Fields) -> dict[str, int]:
    """Read the number of groups of experts, and how many of them a token chooses from."""
    experts, groups = settings["num_experts"], settings.size("n_group")
    if experts % groups:
        settings.refuse("n_group", f"a divisor of the {experts} experts")
    fewest = -(-settings["num_experts_per_tok"] * groups // experts)
    return {"n_group": groups, "topk_group": settings.size("topk_group", groups, least=fewest)}


def _dense_layers(architecture: str, settings: Fields) -> int:
    if architecture == DEEPSEEK_V3:
        return settings.size("first_k_dense_replace", MAX_COUNT, least=0, default=3)
    if "mlp_layer_types" not in settings:
        settings.require_neutral({"first_k_dense_replace": (1,)})  # transformers does not read it for GLM.
        return 1
    types = settings.array("mlp_layer_types", settings.size("num_hidden_layers"))
    dense = types.count("dense")
    if any(kind != "sparse" for kind in types[dense:]):
        raise UnsupportedError("dense layers among those with experts (mlp_layer_types)")
    return dense


def _attention(config: Config) -> Iterator[WeightSpec]:
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    latent, plain, value = config["kv_lora_rank"], config["qk_nope_head_dim"], config["v_head_dim"]
    rotated = config["qk_rope_head_dim"]
    if rank:
        yield projection("attention/query_down", "self_attn.q_a_proj", rank, hidden)
        yield whole("attention/query_norm", "self_attn.q_a_layernorm.weight", Kind.NORM_FACTOR, (rank,))
        yield projection(
            "attention/query_up", "self_attn.q_b_proj", heads * (plain + rotated), rank, "compressed_query"
        )
    else:
        yield projection("attention/query", "self_attn.q_proj", heads * (plain + rotated), hidden)
    yield projection("attention/latent", "self_attn.kv_a_proj_with_mqa", latent + rotated, hidden)
    yield whole("attention/latent_norm", "self_attn.kv_a_layernorm.weight", Kind.NORM_FACTOR, (latent,))

    def runs(first: int, count: int) -> Source:
        """Each head has its key rows and then its value rows."""
        starts = range(first, rows := heads * (plain + value), plain + value)
        return Source("self_attn.kv_b_proj.weight", (rows, latent), tuple(range(at, at + count) for at in starts))

    keys, values = (heads * latent, plain), (heads * value, latent)
    yield WeightSpec("attention/key_up", keys, Kind.PROJECTION, runs(0, plain), "query", heads=heads, transposed=True)
    yield WeightSpec("attention/value_up", values, Kind.PROJECTION, runs(plain, value), "attended", heads=heads)
    yield projection("attention/output", "self_attn.o_proj", hidden, heads * value, "attention_output")


def _moe(config: Config) -> Iterator[WeightSpec]:
    yield router(config)
    yield whole("moe/selection_bias", "mlp.gate.e_score_correction_bias", Kind.BIAS, (config["num_experts"],))
    yield from routed_experts(config)
    if inner := config["n_shared_experts"] * config["moe_intermediate_size"]:
        yield from expert("moe/shared", "mlp.shared_experts", config["hidden_size"], inner)

"""How Llama and Mistral models are stored, and the plain decoder that they share with other families."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from ninfer_cli.artifact.families.config import attention_sizes, fp32, layer_types, rope_settings
from ninfer_cli.artifact.families.rope import BY_PAIR, llama3_factors, read_factors
from ninfer_cli.artifact.families.schema import FamilySchema, Reorder, transposed
from ninfer_cli.artifact.families.weights import FULL_ATTENTION, Config, Kind, WeightSpec, mlp, projection, whole
from ninfer_cli.artifact.quant.formats import FP32
from ninfer_cli.base.validate import Fields, UnsupportedError

ARCHITECTURE = "LlamaForCausalLM"


class PlainSchema(FamilySchema):
    """Full attention in every layer, with RoPE over the whole head."""

    def mixer_config(self, settings: Fields) -> dict[str, Any]:
        layer_types(settings, [FULL_ATTENTION] * settings["num_hidden_layers"], (FULL_ATTENTION,))
        rope = rope_settings(settings, ("llama3", BY_PAIR) if self.scales_rope else ())
        if fp32(rope, "partial_rotary_factor", 1) != 1:
            raise UnsupportedError(f"partial rotation in a {self.name} model (partial_rotary_factor)")
        sizes = attention_sizes(settings, settings["hidden_size"] // settings.size("num_attention_heads"))
        theta = fp32(rope, "rope_theta", 10_000)
        keys = "bos_token_id", "eos_token_id", "pad_token_id"
        tokens = {key: settings[key] for key in keys if type(settings.get(key)) is int and settings[key] >= 0}
        config = {**sizes, "rope_theta": theta, "qk_layout": "neox", **tokens}
        if rope["scaling"]:
            pairs = sizes["head_dim"] // 2
            factors = read_factors(rope, pairs) if rope["scaling"] == BY_PAIR else llama3_factors(rope, theta, pairs)
            config["rope_scaling"] = {"rope_type": BY_PAIR, "factors": factors}
        return config

    def layers(self, config: Config) -> list[list[WeightSpec]]:
        hidden, size = config["hidden_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
        layer = [
            whole("input_norm", "input_layernorm.weight", Kind.NORM_FACTOR, (hidden,)),
            projection("attention/query", "self_attn.q_proj", queries, hidden),
            projection("attention/key", "self_attn.k_proj", keys, hidden),
            projection("attention/value", "self_attn.v_proj", keys, hidden),
            *self.attention_extras(config),
            projection("attention/output", "self_attn.o_proj", hidden, queries, "attention_output"),
            whole("ffn_norm", "post_attention_layernorm.weight", Kind.NORM_FACTOR, (hidden,)),
            *self.mlp_weights(config),
        ]
        return [layer] * int(config["num_hidden_layers"])

    def attention_extras(self, config: Config) -> Iterable[WeightSpec]:
        """List the small weights that the family adds to attention."""
        return ()

    def mlp_weights(self, config: Config) -> Iterator[WeightSpec]:
        return mlp(config, "mlp_input", "mlp_product")


class LlamaSchema(PlainSchema):
    name = "Llama"
    model_types: ClassVar[Mapping[str, str]] = {ARCHITECTURE: "llama"}
    aliases: ClassVar[Mapping[str, str]] = {"MistralForCausalLM": ARCHITECTURE}
    gguf_architectures: ClassVar[Mapping[str, str]] = {"llama": ARCHITECTURE}
    small_format = FP32
    scales_rope = True

    def gguf_settings(self, own: Fields, layers: int) -> dict[str, Any]:
        scaling = {"rope_type": BY_PAIR, "factors": own["rope.factors"]} if "rope.factors" in own else None
        return super().gguf_settings(own, layers) | {"rope_scaling": scaling}

    def gguf_order(self, role: str, config: Config) -> Reorder | None:
        """llama.cpp interleaves the two halves of each head's query and key rows."""
        interleaved = role in ("attention/query", "attention/key")
        return Reorder(transposed(config["head_dim"] // 2, 2), 1) if interleaved else None

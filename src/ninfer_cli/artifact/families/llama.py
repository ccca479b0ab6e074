"""How Llama models are stored."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from ninfer_cli.artifact.families.config import attention_sizes, fp32, layer_types, rope_settings
from ninfer_cli.artifact.families.schema import FamilySchema, Reorder, transposed
from ninfer_cli.artifact.families.weights import FULL_ATTENTION, Config, Kind, WeightSpec, mlp, projection, whole
from ninfer_cli.artifact.quant.formats import FP32
from ninfer_cli.base.validate import Fields, UnsupportedError

ARCHITECTURE = "LlamaForCausalLM"


class LlamaSchema(FamilySchema):
    name = "Llama"
    model_types: ClassVar[Mapping[str, str]] = {ARCHITECTURE: "llama"}
    gguf_architectures: ClassVar[Mapping[str, str]] = {"llama": ARCHITECTURE}
    small_format = FP32

    def mixer_config(self, settings: Fields) -> dict[str, Any]:
        layer_types(settings, [FULL_ATTENTION] * settings["num_hidden_layers"], (FULL_ATTENTION,))
        rope = rope_settings(settings)
        if fp32(rope, "partial_rotary_factor", 1) != 1:
            raise UnsupportedError("partial rotation in a Llama model (partial_rotary_factor)")
        sizes = attention_sizes(settings, settings["hidden_size"] // settings.size("num_attention_heads"))
        keys = "bos_token_id", "eos_token_id", "pad_token_id"
        tokens = {key: settings[key] for key in keys if type(settings.get(key)) is int and settings[key] >= 0}
        return {**sizes, "rope_theta": fp32(rope, "rope_theta", 10_000), "qk_layout": "neox", **tokens}

    def layers(self, config: Config) -> list[list[WeightSpec]]:
        return [list(_layer(config))] * int(config["num_hidden_layers"])

    def gguf_order(self, role: str, config: Config) -> Reorder | None:
        """llama.cpp interleaves the two halves of each head's query and key rows."""
        interleaved = role in ("attention/query", "attention/key")
        return Reorder(transposed(config["head_dim"] // 2, 2), 1) if interleaved else None


def _layer(config: Config) -> Iterator[WeightSpec]:
    hidden, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    yield whole("input_norm", "input_layernorm.weight", Kind.NORM_FACTOR, (hidden,))
    yield projection("attention/query", "self_attn.q_proj", queries, hidden)
    yield projection("attention/key", "self_attn.k_proj", keys, hidden)
    yield projection("attention/value", "self_attn.v_proj", keys, hidden)
    yield projection("attention/output", "self_attn.o_proj", hidden, queries, "attention_output")
    yield whole("ffn_norm", "post_attention_layernorm.weight", Kind.NORM_FACTOR, (hidden,))
    yield from mlp(config, "mlp_input", "mlp_product")

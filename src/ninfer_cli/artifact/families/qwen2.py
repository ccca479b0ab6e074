"""How Qwen2 and Qwen2.5 models are stored."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from ninfer_cli.artifact.families.llama import PlainSchema
from ninfer_cli.artifact.families.weights import Config, Kind, WeightSpec, whole
from ninfer_cli.artifact.quant.formats import FP32

ARCHITECTURE = "Qwen2ForCausalLM"
BIASED = ("query", "key", "value")


class Qwen2Schema(PlainSchema):
    name = "Qwen2"
    model_types: ClassVar[Mapping[str, str]] = {ARCHITECTURE: "qwen2"}
    gguf_architectures: ClassVar[Mapping[str, str]] = {"qwen2": ARCHITECTURE}
    gguf_names: ClassVar[Mapping[str, str]] = {
        **PlainSchema.gguf_names,
        **{f"attention/{role}_bias": f"attn_{role[0]}.bias" for role in BIASED},
    }
    small_format = FP32

    def attention_extras(self, config: Config) -> Iterator[WeightSpec]:
        return attention_biases(config)


def attention_biases(config: Config) -> Iterator[WeightSpec]:
    for role in BIASED:
        size = config["num_attention_heads" if role == "query" else "num_key_value_heads"] * config["head_dim"]
        yield whole(f"attention/{role}_bias", f"self_attn.{role[0]}_proj.bias", Kind.BIAS, (size,))

"""How Qwen3 models are stored, dense and MoE."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, ClassVar

from ninfer_cli.artifact.families.config import check_routing, gguf_routed_sizes, routed_sizes
from ninfer_cli.artifact.families.llama import PlainSchema
from ninfer_cli.artifact.families.weights import Config, Kind, WeightSpec, routed_experts, router, whole
from ninfer_cli.artifact.quant.formats import FP32
from ninfer_cli.base.validate import Fields

QWEN3, QWEN3_MOE = "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"
NORMED = ("query", "key")
DENSE_HEAD_DIM = 128
"""The default of a dense model's config. An MoE model's is an even share of the hidden size."""


class Qwen3Schema(PlainSchema):
    name = "Qwen3"
    model_types: ClassVar[Mapping[str, str]] = {QWEN3: "qwen3", QWEN3_MOE: "qwen3_moe"}
    gguf_architectures: ClassVar[Mapping[str, str]] = {"qwen3": QWEN3, "qwen3moe": QWEN3_MOE}
    gguf_names: ClassVar[Mapping[str, str]] = {
        **PlainSchema.gguf_names,
        **{f"attention/{role}_norm": f"attn_{role[0]}_norm.weight" for role in NORMED},
        "moe/router": "ffn_gate_inp.weight",
    }
    small_format = FP32

    def mlp_config(self, architecture: str, settings: Fields) -> dict[str, int]:
        if architecture != QWEN3_MOE:
            return super().mlp_config(architecture, settings)
        check_routing(settings, normalises=False)
        # transformers 5 saves the number of experts under another key.
        return routed_sizes(Fields({"num_experts": settings.get("num_local_experts"), **settings}))

    def mixer_config(self, settings: Fields) -> dict[str, Any]:
        dense = "moe_intermediate_size" not in settings
        return super().mixer_config(Fields({"head_dim": DENSE_HEAD_DIM, **settings}) if dense else settings)

    def attention_extras(self, config: Config) -> Iterator[WeightSpec]:
        for role in NORMED:
            source = f"self_attn.{role[0]}_norm.weight"
            yield whole(f"attention/{role}_norm", source, Kind.NORM_FACTOR, (config["head_dim"],))

    def mlp_weights(self, config: Config) -> Iterator[WeightSpec]:
        dense = config["architectures"] == [QWEN3]
        return super().mlp_weights(config) if dense else chain([router(config)], routed_experts(config))

    def gguf_settings(self, own: Fields, layers: int) -> dict[str, Any]:
        if own["architecture"] == "qwen3":
            return super().gguf_settings(own, layers)
        return {**gguf_routed_sizes(own), "norm_topk_prob": True}

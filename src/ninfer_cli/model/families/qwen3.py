"""Qwen3: Llama's layers, with a norm on each query and key head. The MLP is dense, or an MoE with no shared expert."""

from dataclasses import replace

from ninfer_cli.artifact.families.config import routed_sizes
from ninfer_cli.artifact.families.qwen3 import NORMED, QWEN3_MOE, Qwen3Schema
from ninfer_cli.base.validate import Fields
from ninfer_cli.model.config import MoeConfig
from ninfer_cli.model.decoder import Weights
from ninfer_cli.model.families.llama import Llama
from ninfer_cli.model.presets import Presets
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.protocol import Attention


class Qwen3(Llama):
    schema = Qwen3Schema
    presets = Presets(
        thinking=Sampling(temperature=0.6, top_k=20, top_p=0.95),
        answering=Sampling(temperature=0.7, top_k=20, top_p=0.8),
        thinking_only=({"temperature": 0.6, "top_k": 20, "top_p": 0.95},),
    )

    def attention(self, weights: Weights, plain: Attention) -> Attention:
        query_norm, key_norm = (weights.values(f"{role}_norm", plain.head_size) for role in NORMED)
        return replace(plain, query_norm=query_norm, key_norm=key_norm)

    def experts(self, fields: Fields) -> MoeConfig | None:
        return MoeConfig(*routed_sizes(fields).values()) if fields["architectures"] == [QWEN3_MOE] else None

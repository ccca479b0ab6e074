"""Gemma 4: sliding and full attention, GeGLU, a norm after each branch, and perhaps experts beside the dense MLP."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ninfer_cli.artifact.families.config import attention_sizes, routed_sizes
from ninfer_cli.artifact.families.gemma4 import MOE_NORMS, Gemma4Schema
from ninfer_cli.artifact.families.weights import FULL_ATTENTION, SLIDING_ATTENTION
from ninfer_cli.base.validate import Fields
from ninfer_cli.model.config import AttentionConfig, DecoderConfig, MoeConfig, read_layer_types
from ninfer_cli.model.decoder import DecoderLayer, DenseMlp, Family, Mlp, MoeMlp, Weights, rotary_attention
from ninfer_cli.model.presets import Presets
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.protocol import (
    Activation,
    Epilogue,
    ForwardBatch,
    Hidden,
    Moe,
    MoeNorms,
    Ops,
    RmsNorm,
    Routing,
    Rows,
)
from ninfer_cli.text.forms.gemma import GEMMA_SYNTAX

_OFFICIAL = Sampling(temperature=1.0, top_k=64, top_p=0.95)


@dataclass(frozen=True)
class GemmaAttentionConfig(AttentionConfig):
    keys_as_values: bool = False
    """Whether one projection gives both. They still differ in their norms, and only the keys are rotated."""


class GemmaAttention:
    def __init__(self, ops: Ops, weights: Weights, decoder: DecoderConfig, config: GemmaAttentionConfig) -> None:
        hidden, size = decoder.hidden_size, config.head_size
        queries, keys = config.heads * size, config.kv_heads * size
        rows = {"query": queries, "key": keys, **({} if config.keys_as_values else {"value": keys})}
        norms = (weights.values(name, size) for name in ("query_norm", "key_norm"))
        rotary = rotary_attention(config, decoder.eps, *norms)
        self._ops = ops
        self._inputs = ops.matrix(*(weights.matrix(name, count, hidden) for name, count in rows.items()))
        self._layer = ops.attention_layer(replace(rotary, score_scale=1.0, value_norm=np.ones(size, np.float32)))
        output = ops.matrix(weights.matrix("output", hidden, queries))
        self.output = ops.with_epilogue(output, Epilogue(norm=_norm(weights, decoder, "output_norm")))

    def mix(self, batch: ForwardBatch, hidden: Hidden) -> Rows:
        query, key, *value = self._ops.linear(hidden, self._inputs)
        return self._ops.attend(batch, self._layer, query, key, value[0] if value else key, None)


class Gemma4(Family):
    schema = Gemma4Schema
    presets = Presets(_OFFICIAL, _OFFICIAL)
    syntax = GEMMA_SYNTAX

    def read_config(self, fields: Fields) -> DecoderConfig:
        types = read_layer_types(fields, FULL_ATTENTION, SLIDING_ATTENTION)
        by_type = {kind: _read_attention(fields, kind) for kind in set(types)}
        moe = None
        if "num_experts" in fields:
            moe = replace(MoeConfig(*routed_sizes(fields).values()), shared_size=fields.size("intermediate_size"))
        config = DecoderConfig.read(fields, map(by_type.get, types), moe)
        soft_cap = fields.real("final_logit_softcapping") if "final_logit_softcapping" in fields else None
        return replace(config, embedding_scale=math.sqrt(config.hidden_size), soft_cap=soft_cap)

    def layer(self, ops: Ops, weights: Weights, config: DecoderConfig, mixer: GemmaAttentionConfig) -> DecoderLayer:
        attention = GemmaAttention(ops, weights.under("attention"), config, mixer)
        input_norm, mlp_norm = (self.norm(ops, weights, config, name) for name in ("input_norm", "ffn_norm"))
        return DecoderLayer(ops, weights, config, input_norm, attention, mlp_norm, _mlp(ops, weights, config))


def _read_attention(fields: Fields, kind: str) -> GemmaAttentionConfig:
    """A full layer rotates only the first pairs of its heads, at the frequencies that they have in the whole head."""
    own = fields.nested(kind)
    heads, kv_heads, size = attention_sizes(own).values()
    pairs = size // 2
    turning = own.size("rotated_pairs", pairs, least=0)
    return GemmaAttentionConfig(
        *(heads, kv_heads, size, size, own.real("rope_theta"), (pairs, 0, 0)),
        slowdowns=(1,) * turning + (math.inf,) * (pairs - turning),
        window=fields.size("sliding_window") if kind == SLIDING_ATTENTION else None,
        keys_as_values=own.flag("keys_as_values", False),
    )


def _mlp(ops: Ops, weights: Weights, config: DecoderConfig) -> Mlp:
    hidden, sizes = config.hidden_size, config.mlp
    [scale] = weights.values("residual_scale", 1).tolist()
    end = Epilogue(norm=_norm(weights, config, "ffn_output_norm"), residual_scale=scale)
    if isinstance(sizes, int):
        dense = DenseMlp(ops, weights, hidden, sizes)
        dense.gate_up = ops.with_epilogue(dense.gate_up, Epilogue(activation=Activation.GELU))
        dense.down = ops.with_epilogue(dense.down, end)
        return dense
    router, *others = (_norm(weights, config, name) for name in MOE_NORMS)
    moe = Moe(
        router=weights.matrix("moe/router", sizes.experts, hidden),
        experts=weights.experts(hidden, sizes),
        top_k=sizes.top_k,
        shared=weights.swiglu("mlp", hidden, sizes.shared_size),
        activation=Activation.GELU,
        routing=Routing(scales=weights.values("moe/scales", sizes.experts)),
        norms=MoeNorms(router._replace(factor=router.factor * np.float32(hidden**-0.5)), *others),
        epilogue=end,
    )
    return MoeMlp(ops, moe)


def _norm(weights: Weights, config: DecoderConfig, name: str) -> RmsNorm:
    return RmsNorm(weights.values(name, config.hidden_size), config.eps)

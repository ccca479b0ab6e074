"""The DeepSeek-V3 architecture, which GLM-4.7-Flash has too: latent attention, and experts after a few dense layers."""

from dataclasses import dataclass, replace

import numpy as np

from ninfer_cli.artifact.families.config import MAX_COUNT, routed_sizes
from ninfer_cli.artifact.families.deepseek import DeepseekSchema, group_sizes, latent_sizes
from ninfer_cli.base.validate import Fields
from ninfer_cli.model.config import AttentionConfig, DecoderConfig, MoeConfig, layer_count
from ninfer_cli.model.decoder import DecoderLayer, DenseMlp, Family, Mlp, MoeMlp, Weights, rotary_attention
from ninfer_cli.model.presets import Presets
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.protocol import ForwardBatch, Hidden, Latent, Moe, Ops, RmsNorm, Routing, Rows

LATENT_EPS = 1e-6
"""The norms inside attention have this in transformers, whatever the config says."""
_GLM_SAMPLING = Sampling(temperature=1.0, top_p=0.95)


@dataclass(frozen=True, kw_only=True)
class LayerConfig(AttentionConfig):
    """`head_size` is that of the cached key."""

    query_rank: int
    plain_size: int
    value_size: int
    score_scale: float
    mlp: int | Routing
    """The inner size of a dense layer, or the routing of the others without its weights."""


class LatentAttention:
    def __init__(self, ops: Ops, weights: Weights, decoder: DecoderConfig, config: LayerConfig) -> None:
        hidden, heads, rank = decoder.hidden_size, config.heads, config.query_rank
        size, queries = config.head_size - config.rotated, heads * (config.plain_size + config.rotated)
        latent = Latent(
            norm=RmsNorm(weights.values("latent_norm", size), LATENT_EPS),
            key_up=weights.matrix("key_up", heads * size, config.plain_size),
            value_up=weights.matrix("value_up", heads * config.value_size, size),
            query_norm=RmsNorm(weights.values("query_norm", rank), LATENT_EPS) if rank else None,
            query_up=weights.matrix("query_up", queries, rank) if rank else None,
        )
        rotary = rotary_attention(config, decoder.eps)
        query = weights.matrix("query_down", rank, hidden) if rank else weights.matrix("query", queries, hidden)
        self._ops = ops
        self._layer = ops.attention_layer(replace(rotary, score_scale=config.score_scale, latent=latent))
        self._inputs = ops.matrix(query, weights.matrix("latent", config.head_size, hidden))
        self.output = ops.matrix(weights.matrix("output", hidden, heads * config.value_size))

    def mix(self, batch: ForwardBatch, hidden: Hidden) -> Rows:
        query, key = self._ops.linear(hidden, self._inputs)
        return self._ops.attend(batch, self._layer, query, key, key, None)


class Deepseek(Family):
    schema = DeepseekSchema
    presets = Presets(_GLM_SAMPLING, _GLM_SAMPLING)

    def read_config(self, fields: Fields) -> DecoderConfig:
        heads, rank, size, plain, value, rotated = latent_sizes(fields).values()
        moe = MoeConfig(*routed_sizes(fields).values())
        groups, kept = group_sizes(fields).values()
        routing = Routing(
            sigmoid=True,
            groups=(groups, kept) if kept < groups else None,
            normalises=fields.flag("norm_topk_prob", True),
            scales=np.full(moe.experts, fields.real("routed_scaling_factor"), np.float32),
        )
        later = LayerConfig(
            *(heads, 1, size + rotated, rotated, fields.real("rope_theta"), (rotated // 2, 0, 0)),
            query_rank=rank,
            plain_size=plain,
            value_size=value,
            score_scale=fields.real("score_scale"),
            mlp=routing,
        ).scaled(fields)
        leading, dense = (
            replace(later, mlp=fields.size("intermediate_size")),
            fields.size("first_k_dense_replace", least=0),
        )
        shared_size = fields.size("n_shared_experts", MAX_COUNT, least=0) * moe.expert_size
        layers = (leading if index < dense else later for index in range(layer_count(fields)))
        return DecoderConfig.read(fields, layers, replace(moe, shared_size=shared_size))

    def layer(self, ops: Ops, weights: Weights, config: DecoderConfig, mixer: LayerConfig) -> DecoderLayer:
        attention = LatentAttention(ops, weights.under("attention"), config, mixer)
        input_norm, mlp_norm = (self.norm(ops, weights, config, name) for name in ("input_norm", "ffn_norm"))
        return DecoderLayer(
            ops, weights, config, input_norm, attention, mlp_norm, _mlp(ops, weights, config, mixer.mlp)
        )


def _mlp(ops: Ops, weights: Weights, config: DecoderConfig, own: int | Routing) -> Mlp:
    hidden, sizes = config.hidden_size, config.mlp
    if isinstance(own, int):
        return DenseMlp(ops, weights, hidden, own)
    assert isinstance(sizes, MoeConfig)
    moe = Moe(
        router=weights.matrix("moe/router", sizes.experts, hidden),
        experts=weights.experts(hidden, sizes),
        top_k=sizes.top_k,
        shared=weights.swiglu("moe/shared", hidden, sizes.shared_size) if sizes.shared_size else None,
        routing=replace(own, selection_bias=weights.values("moe/selection_bias", sizes.experts)),
    )
    return MoeMlp(ops, moe)

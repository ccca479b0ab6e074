"""Qwen3.5: Gated DeltaNet layers, with a gated attention layer every few. The MLP is dense or an MoE."""

from dataclasses import dataclass, replace

from ninfer_cli.artifact.families.qwen35 import (
    LINEAR_ATTENTION,
    Qwen35Schema,
    delta_sizes,
    has_experts,
    moe_sizes,
    tiled_heads,
)
from ninfer_cli.artifact.families.weights import FULL_ATTENTION
from ninfer_cli.base.validate import Fields
from ninfer_cli.model.config import (
    POSITION_AXES,
    AttentionConfig,
    DecoderConfig,
    MoeConfig,
    read_layer_types,
    unscaled_rope,
)
from ninfer_cli.model.decoder import DecoderLayer, Family, Mixer, SelfAttention, Weights, rotary_attention
from ninfer_cli.model.presets import Presets
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.protocol import DeltaNet, ForwardBatch, Hidden, Norm, Ops, Rows

QWEN35_PRESETS = Presets(
    thinking=Sampling(temperature=1.0, top_k=20, top_p=0.95),
    answering=Sampling(temperature=0.7, top_k=20, top_p=0.8, presence_penalty=1.5),
    thinking_only=tuple({"temperature": temperature, "top_k": 20, "top_p": 0.95} for temperature in (0.6, 1.0)),
)


@dataclass(frozen=True)
class DeltaConfig:
    key_heads: int
    value_heads: int
    taps: int
    key_size: int
    value_size: int


class GatedDeltaNet:
    def __init__(self, ops: Ops, weights: Weights, decoder: DecoderConfig, config: DeltaConfig) -> None:
        hidden = decoder.hidden_size
        keys, values = config.key_heads * config.key_size, config.value_heads * config.value_size
        self._ops = ops
        self._inputs = ops.matrix(
            weights.matrix("a_projection", config.value_heads, hidden),
            weights.matrix("b_projection", config.value_heads, hidden),
            weights.matrix("query", keys, hidden),
            weights.matrix("key", keys, hidden),
            weights.matrix("value", values, hidden),
            weights.matrix("z", values, hidden),
        )
        output = weights.matrix("output", hidden, values)
        # The layer can write its heads in this order itself, which spares a launch.
        tiled = output.transform == tiled_heads(config.key_heads, config.value_heads, config.value_size)
        self._layer = ops.delta_layer(
            DeltaNet(
                key_heads=config.key_heads,
                value_heads=config.value_heads,
                key_size=config.key_size,
                value_size=config.value_size,
                convolution=weights.values("convolution", config.taps, 2 * keys + values),
                a_log=weights.values("a_log", config.value_heads),
                dt_bias=weights.values("dt_bias", config.value_heads),
                norm=weights.values("norm", config.value_size),  # The one norm that has no +1.
                eps=decoder.eps,
                tiled=tiled,
            )
        )
        self.output = ops.matrix(output.stored if tiled else output)

    def mix(self, batch: ForwardBatch, hidden: Hidden) -> Rows:
        a, b, query, key, value, z = self._ops.linear(hidden, self._inputs)
        return self._ops.delta(batch, self._layer, query, key, value, z, a, b)


class Qwen35(Family):
    schema = Qwen35Schema
    presets = QWEN35_PRESETS

    def read_config(self, fields: Fields) -> DecoderConfig:
        # A config has keys only for the kinds of layer that it uses.
        mixers = (
            read_attention(fields) if kind == FULL_ATTENTION else DeltaConfig(*delta_sizes(fields).values())
            for kind in read_layer_types(fields, FULL_ATTENTION, LINEAR_ATTENTION)
        )
        moe = MoeConfig(*moe_sizes(fields).values()) if has_experts(fields) else None
        return DecoderConfig.read(fields, mixers, moe)

    def layer(
        self, ops: Ops, weights: Weights, config: DecoderConfig, mixer: AttentionConfig | DeltaConfig
    ) -> DecoderLayer:
        declared: Mixer
        if isinstance(mixer, AttentionConfig):
            own = weights.under("attention")
            norms = (1 + own.values(name, mixer.head_size) for name in ("query_norm", "key_norm"))
            rotary = rotary_attention(mixer, config.eps, *norms)
            declared = SelfAttention(ops, own, config.hidden_size, rotary, gated=True)
        else:
            declared = GatedDeltaNet(ops, weights.under("gdn"), config, mixer)
        input_norm, mlp_norm = (self.norm(ops, weights, config, name) for name in ("input_norm", "post_attention_norm"))
        return DecoderLayer(ops, weights, config, input_norm, declared, mlp_norm)

    def norm(self, ops: Ops, weights: Weights, config: DecoderConfig, name: str) -> Norm:
        return ops.norm(1 + weights.values(name, config.hidden_size), config.eps)


def read_attention(fields: Fields) -> AttentionConfig:
    """Read attention with M-RoPE, which rotates a part of the head by three positions."""
    rope = unscaled_rope(fields)
    plain, share = AttentionConfig.read(fields, rope.real("rope_theta")), rope.real("partial_rotary_factor")
    rotated = round(plain.head_size * share) if share <= 1 else 0
    if rotated == 0 or rotated % 2:
        rope.refuse("partial_rotary_factor", f"at most 1, and turn an even number of a head's {plain.head_size} values")
    sections = rope.array("mrope_section", POSITION_AXES)
    if any(type(pairs) is not int or pairs < 0 for pairs in sections) or sum(sections) != rotated // 2:
        rope.refuse("mrope_section", f"whole numbers that add up to {rotated // 2}")
    return replace(plain, rotated=rotated, sections=tuple(sections))

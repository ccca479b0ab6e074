"""Qwen3.5 text: Gated DeltaNet layers with a gated attention layer every so often."""

from ninfer_cli.model.config import AttentionConfig, DecoderConfig, DeltaConfig, Qwen35Config
from ninfer_cli.model.decoder import Architecture, DecoderLayer, Mixer, Weights, rotary_attention
from ninfer_cli.model.presets import Presets
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.protocol import DeltaNet, ForwardBatch, Hidden, Norm, Ops, Rows


class GatedAttention:
    def __init__(self, ops: Ops, weights: Weights, decoder: DecoderConfig, config: AttentionConfig) -> None:
        hidden, queries, keys = decoder.hidden_size, config.heads * config.head_size, config.kv_heads * config.head_size
        self._ops = ops
        self.inputs = ops.matrix(
            weights.matrix("query", queries, hidden),
            weights.matrix("key", keys, hidden),
            weights.matrix("gate", queries, hidden),
            weights.matrix("value", keys, hidden),
        )
        query_norm = 1 + weights.values("query_norm", config.head_size)
        key_norm = 1 + weights.values("key_norm", config.head_size)
        self.layer = ops.attention_layer(rotary_attention(config, decoder.eps, query_norm, key_norm))
        self.output = ops.matrix(weights.matrix("output", hidden, queries))

    def mix(self, batch: ForwardBatch, hidden: Hidden) -> Rows:
        query, key, gate, value = self._ops.linear(hidden, self.inputs)
        return self._ops.attend(batch, self.layer, query, key, value, gate)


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
            )
        )
        self.output = ops.matrix(weights.matrix("output", hidden, values))

    def mix(self, batch: ForwardBatch, hidden: Hidden) -> Rows:
        a, b, query, key, value, z = self._ops.linear(hidden, self._inputs)
        return self._ops.delta(batch, self._layer, query, key, value, z, a, b)


def qwen35_parts(ops: Ops, config: Qwen35Config) -> Architecture:
    decoder = config.decoder

    def norm(owner: Weights, name: str) -> Norm:
        return ops.norm(1 + owner.values(name, decoder.hidden_size), decoder.eps)

    def block(layer: Weights, index: int) -> DecoderLayer:
        mixer: Mixer
        if isinstance(shape := config.mixers[index], AttentionConfig):
            mixer = GatedAttention(ops, layer.under("attention"), decoder, shape)
        else:
            mixer = GatedDeltaNet(ops, layer.under("gdn"), decoder, shape)
        return DecoderLayer(ops, layer, decoder, norm(layer, "input_norm"), mixer, norm(layer, "post_attention_norm"))

    return Architecture(norm, block)


QWEN35_PRESETS = Presets(
    thinking=Sampling(temperature=1.0, top_k=20, top_p=0.95),
    answering=Sampling(temperature=0.7, top_k=20, top_p=0.8, presence_penalty=1.5),
    thinking_only=tuple({"temperature": temperature, "top_k": 20, "top_p": 0.95} for temperature in (0.6, 1.0)),
)

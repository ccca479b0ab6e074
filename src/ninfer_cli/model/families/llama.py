"""Llama: grouped-query attention in every layer."""

from ninfer_cli.model.config import AttentionConfig, DecoderConfig, LlamaConfig
from ninfer_cli.model.decoder import Architecture, DecoderLayer, Weights, rotary_attention
from ninfer_cli.ops.protocol import ForwardBatch, Hidden, Norm, Ops, Rows


class PlainAttention:
    def __init__(self, ops: Ops, weights: Weights, decoder: DecoderConfig, config: AttentionConfig) -> None:
        hidden, queries, keys = decoder.hidden_size, config.heads * config.head_size, config.kv_heads * config.head_size
        self._ops = ops
        self._inputs = ops.matrix(
            weights.matrix("query", queries, hidden),
            weights.matrix("key", keys, hidden),
            weights.matrix("value", keys, hidden),
        )
        self._layer = ops.attention_layer(rotary_attention(config, decoder.eps))
        self.output = ops.matrix(weights.matrix("output", hidden, queries))

    def mix(self, batch: ForwardBatch, hidden: Hidden) -> Rows:
        query, key, value = self._ops.linear(hidden, self._inputs)
        return self._ops.attend(batch, self._layer, query, key, value, None)


def llama_parts(ops: Ops, config: LlamaConfig) -> Architecture:
    decoder = config.decoder

    def norm(owner: Weights, name: str) -> Norm:
        return ops.norm(owner.values(name, decoder.hidden_size), decoder.eps)

    def block(layer: Weights, index: int) -> DecoderLayer:
        mixer = PlainAttention(ops, layer.under("attention"), decoder, config.attention)
        return DecoderLayer(ops, layer, decoder, norm(layer, "input_norm"), mixer, norm(layer, "ffn_norm"))

    return Architecture(norm, block)

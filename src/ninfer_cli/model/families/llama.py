"""Llama: grouped-query attention in every layer."""

from ninfer_cli.artifact.families.llama import LlamaSchema
from ninfer_cli.base.fields import Fields
from ninfer_cli.model.config import AttentionConfig, DecoderConfig, layer_count
from ninfer_cli.model.decoder import DecoderLayer, Family, Weights, rotary_attention
from ninfer_cli.ops.protocol import ForwardBatch, Hidden, Ops, Rows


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


class Llama(Family):
    schema = LlamaSchema

    def read_config(self, fields: Fields) -> DecoderConfig:
        fields.choice("qk_layout", "neox")
        for feature in ("rope_scaling", "attention_bias", "mlp_bias"):
            if fields.get(feature):
                fields.refuse(feature, "absent (it is not supported)")
        attention = AttentionConfig.read(fields, fields.real("rope_theta"))
        return DecoderConfig.read(fields, [attention] * layer_count(fields))

    def layer(self, ops: Ops, weights: Weights, config: DecoderConfig, mixer: AttentionConfig) -> DecoderLayer:
        attention = PlainAttention(ops, weights.under("attention"), config, mixer)
        input_norm, mlp_norm = (self.norm(ops, weights, config, name) for name in ("input_norm", "ffn_norm"))
        return DecoderLayer(ops, weights, config, input_norm, attention, mlp_norm)

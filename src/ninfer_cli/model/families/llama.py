"""Llama: grouped-query attention in every layer."""

from ninfer_cli.artifact.families.llama import LlamaSchema
from ninfer_cli.base.validate import Fields
from ninfer_cli.model.config import AttentionConfig, DecoderConfig, layer_count
from ninfer_cli.model.decoder import DecoderLayer, Family, SelfAttention, Weights, rotary_attention
from ninfer_cli.ops.protocol import Ops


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
        rotary = rotary_attention(mixer, config.eps)
        attention = SelfAttention(ops, weights.under("attention"), config.hidden_size, rotary)
        input_norm, mlp_norm = (self.norm(ops, weights, config, name) for name in ("input_norm", "ffn_norm"))
        return DecoderLayer(ops, weights, config, input_norm, attention, mlp_norm)

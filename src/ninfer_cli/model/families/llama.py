"""Llama and Mistral: grouped-query attention in every layer."""

from typing import ClassVar

from ninfer_cli.artifact.families.llama import LlamaSchema
from ninfer_cli.artifact.families.schema import FamilySchema
from ninfer_cli.base.validate import Fields
from ninfer_cli.model.config import AttentionConfig, DecoderConfig, MoeConfig, layer_count
from ninfer_cli.model.decoder import DecoderLayer, Family, SelfAttention, Weights, rotary_attention
from ninfer_cli.ops.protocol import Attention, Ops


class Llama(Family):
    """Families that differ only in their attention's small weights, or by having experts, build on this one."""

    schema: ClassVar[type[FamilySchema]] = LlamaSchema

    def read_config(self, fields: Fields) -> DecoderConfig:
        fields.choice("qk_layout", "neox")
        for feature in ("attention_bias", "mlp_bias"):
            if fields.get(feature):
                fields.refuse(feature, "absent (it is not supported)")
        attention = AttentionConfig.read(fields, fields.real("rope_theta")).scaled(fields)
        return DecoderConfig.read(fields, [attention] * layer_count(fields), self.experts(fields))

    def layer(self, ops: Ops, weights: Weights, config: DecoderConfig, mixer: AttentionConfig) -> DecoderLayer:
        own = weights.under("attention")
        attention = SelfAttention(
            ops, own, config.hidden_size, self.attention(own, rotary_attention(mixer, config.eps))
        )
        input_norm, mlp_norm = (self.norm(ops, weights, config, name) for name in ("input_norm", "ffn_norm"))
        return DecoderLayer(ops, weights, config, input_norm, attention, mlp_norm)

    def attention(self, weights: Weights, plain: Attention) -> Attention:
        """Add the family's small weights to a layer's attention."""
        return plain

    def experts(self, fields: Fields) -> MoeConfig | None:
        return None

"""gpt-oss: sliding and full attention with sinks, experts with a clamped SwiGLU, and biases throughout."""

from dataclasses import replace

from ninfer_cli.artifact.families.config import routed_sizes
from ninfer_cli.artifact.families.gpt_oss import EXPERT_ROLES, GptOssSchema
from ninfer_cli.artifact.families.weights import FULL_ATTENTION, SLIDING_ATTENTION
from ninfer_cli.base.validate import Fields
from ninfer_cli.model.config import AttentionConfig, DecoderConfig, MoeConfig, read_layer_types
from ninfer_cli.model.decoder import DecoderLayer, Family, MoeMlp, SelfAttention, Weights, rotary_attention
from ninfer_cli.model.families.qwen2 import with_biases
from ninfer_cli.model.presets import Presets
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.protocol import Activation, Epilogue, ExpertBiases, Moe, Ops, Routing
from ninfer_cli.text.forms.harmony import HARMONY_SYNTAX

_OFFICIAL = Sampling(temperature=1.0)


class GptOss(Family):
    schema = GptOssSchema
    presets = Presets(_OFFICIAL, _OFFICIAL)
    syntax = HARMONY_SYNTAX

    def read_config(self, fields: Fields) -> DecoderConfig:
        full = AttentionConfig.read(fields, fields.real("rope_theta")).scaled(fields)
        by_type = {FULL_ATTENTION: full, SLIDING_ATTENTION: replace(full, window=fields.size("sliding_window"))}
        mixers = map(by_type.get, read_layer_types(fields, *by_type))
        return DecoderConfig.read(fields, mixers, MoeConfig(*routed_sizes(fields).values()))

    def layer(self, ops: Ops, weights: Weights, config: DecoderConfig, mixer: AttentionConfig) -> DecoderLayer:
        hidden, own = config.hidden_size, weights.under("attention")
        rotary = replace(with_biases(own, rotary_attention(mixer, config.eps)), sinks=own.values("sinks", mixer.heads))
        attention = SelfAttention(ops, own, hidden, rotary)
        attention.output = ops.with_epilogue(attention.output, Epilogue(bias=own.values("output_bias", hidden)))
        input_norm, mlp_norm = (self.norm(ops, weights, config, name) for name in ("input_norm", "ffn_norm"))
        return DecoderLayer(ops, weights, config, input_norm, attention, mlp_norm, MoeMlp(ops, _moe(weights, config)))


def _moe(weights: Weights, config: DecoderConfig) -> Moe:
    hidden, sizes = config.hidden_size, config.mlp
    assert isinstance(sizes, MoeConfig)
    rows = zip(EXPERT_ROLES, (sizes.expert_size, sizes.expert_size, hidden), strict=True)
    return Moe(
        router=weights.matrix("moe/router", sizes.experts, hidden),
        experts=weights.experts(hidden, sizes),
        top_k=sizes.top_k,
        activation=Activation.CLAMPED_SWIGLU,
        routing=Routing(logit_bias=weights.values("moe/router_bias", sizes.experts)),
        expert_biases=ExpertBiases(*(weights.values(f"moe/{role}_biases", sizes.experts, each) for role, each in rows)),
    )

"""The validated settings of each architecture."""

from dataclasses import dataclass

from ninfer_cli.artifact.families.weights import FULL_ATTENTION, LINEAR_ATTENTION, has_experts
from ninfer_cli.base.fields import Fields

POSITION_AXES = 3
"""Time, height and width."""


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    top: int
    """How many of them a token goes through."""
    expert_size: int
    shared_size: int

    @classmethod
    def read(cls, fields: Fields) -> "MoeConfig":
        experts, top = fields.count("num_experts"), fields.count("num_experts_per_tok")
        if top > experts:
            fields.refuse("num_experts_per_tok", f"at most the {experts:,} of num_experts")
        return cls(experts, top, fields.count("moe_intermediate_size"), fields.count("shared_expert_intermediate_size"))


@dataclass(frozen=True)
class DecoderConfig:
    """What every architecture has."""

    hidden_size: int
    mlp: int | MoeConfig
    """The inner size of each layer's SwiGLU, or the experts in its place."""
    vocab_size: int
    layers: int
    native_context: int
    eps: float

    @classmethod
    def read(cls, fields: Fields) -> "DecoderConfig":
        return cls(
            hidden_size=fields.count("hidden_size"),
            mlp=MoeConfig.read(fields) if has_experts(fields.values) else fields.count("intermediate_size"),
            vocab_size=fields.count("vocab_size"),
            layers=fields.count("num_hidden_layers"),
            native_context=fields.count("max_position_embeddings"),
            eps=fields.positive("rms_norm_eps"),
        )


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    rotated: int
    theta: float
    sections: tuple[int, ...]
    """How many of the rotated pairs follow each position axis."""

    @classmethod
    def read_plain(cls, fields: Fields, theta: float) -> "AttentionConfig":
        """Rotation of the whole head by the token's index."""
        heads, kv_heads, head_size = _read_heads(fields)
        return cls(heads, kv_heads, head_size, head_size, theta, (head_size // 2, 0, 0))

    @classmethod
    def read_multimodal(cls, fields: Fields) -> "AttentionConfig":
        """Rotation of a part of the head by three positions."""
        heads, kv_heads, head_size = _read_heads(fields)
        rope = unscaled_rope(fields)
        share = rope.positive("partial_rotary_factor")
        rotated = round(head_size * share) if share <= 1 else 0
        if rotated == 0 or rotated % 2:
            rope.refuse("partial_rotary_factor", f"at most 1, and turn an even number of a head's {head_size} values")
        sections = rope.items("mrope_section", POSITION_AXES)
        if any(type(pairs) is not int or pairs < 0 for pairs in sections) or sum(sections) != rotated // 2:
            rope.refuse("mrope_section", f"whole numbers that add up to {rotated // 2}")
        return cls(heads, kv_heads, head_size, rotated, rope.positive("rope_theta"), tuple(sections))


def unscaled_rope(fields: Fields) -> Fields:
    rope = fields.nested("rope_parameters")
    if rope.values.get("rope_type", "default") != "default":
        rope.refuse("rope_type", "'default', as scaled positions are not supported")
    return rope


def _read_heads(fields: Fields) -> tuple[int, int, int]:
    kv_heads = fields.count("num_key_value_heads")
    return fields.count("num_attention_heads", multiple_of=kv_heads), kv_heads, fields.count("head_dim", multiple_of=2)


@dataclass(frozen=True)
class DeltaConfig:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @classmethod
    def read(cls, fields: Fields) -> "DeltaConfig":
        key_heads = fields.count("linear_num_key_heads")
        return cls(
            key_heads=key_heads,
            value_heads=fields.count("linear_num_value_heads", multiple_of=key_heads),
            key_size=fields.count("linear_key_head_dim"),
            value_size=fields.count("linear_value_head_dim"),
            taps=fields.count("linear_conv_kernel_dim"),
        )


@dataclass(frozen=True)
class Qwen35Config:
    decoder: DecoderConfig
    mixers: tuple[AttentionConfig | DeltaConfig, ...]
    """One for each layer."""

    @classmethod
    def read(cls, fields: Fields) -> "Qwen35Config":
        decoder = DecoderConfig.read(fields)
        kinds = fields.items("layer_types", decoder.layers)
        if any(kind not in (FULL_ATTENTION, LINEAR_ATTENTION) for kind in kinds):
            fields.refuse("layer_types", f"a list of '{FULL_ATTENTION}' and '{LINEAR_ATTENTION}'")
        # A config has only the keys of the kinds of layer that it uses.
        mixers = (
            AttentionConfig.read_multimodal(fields) if kind == FULL_ATTENTION else DeltaConfig.read(fields)
            for kind in kinds
        )
        return cls(decoder, tuple(mixers))


@dataclass(frozen=True)
class LlamaConfig:
    decoder: DecoderConfig
    attention: AttentionConfig

    @classmethod
    def read(cls, fields: Fields) -> "LlamaConfig":
        if fields.values.get("qk_layout") != "neox":
            fields.refuse("qk_layout", "'neox'")
        for feature in ("rope_scaling", "attention_bias", "mlp_bias"):
            if fields.values.get(feature):
                fields.refuse(feature, "absent, as it is not supported")
        return cls(DecoderConfig.read(fields), AttentionConfig.read_plain(fields, fields.positive("rope_theta")))

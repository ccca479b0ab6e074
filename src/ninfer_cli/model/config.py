"""The validated settings that every family's decoder has."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families.config import MAX_COUNT, attention_sizes
from ninfer_cli.artifact.families.rope import BY_PAIR, read_factors
from ninfer_cli.base.validate import Fields

POSITION_AXES = 3
"""M-RoPE's axes are time, height and width."""
CANNOT_RUN = "cannot run this model: its config's "


def config_fields(artifact: Artifact, component: str = "text") -> Fields:
    return Fields(artifact.config(component), CANNOT_RUN + ("" if component == "text" else f"{component}."))


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    top_k: int
    """The number of experts that a token is routed to."""
    expert_size: int
    shared_size: int = 0
    """The inner size of the expert that every token goes through, or 0 if there is none."""


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    rotated: int
    """The number of a head's values that RoPE rotates."""
    theta: float
    sections: tuple[int, ...]
    """The number of rotated pairs that follow each position axis."""
    slowdowns: tuple[float, ...] = ()
    """With RoPE scaling, what each pair's frequency is divided by."""
    amplitude: float = 1.0
    """A factor on the rotated values."""
    window: int | None = None

    @classmethod
    def read(cls, fields: Fields, theta: float) -> "AttentionConfig":
        """Read attention whose RoPE rotates the whole head by the token's index."""
        heads, kv_heads, head_size = attention_sizes(fields).values()
        return cls(heads, kv_heads, head_size, head_size, theta, (head_size // 2, 0, 0))

    def scaled(self, fields: Fields) -> Self:
        """Add the config's RoPE scaling, if it has any."""
        if not fields.get("rope_scaling"):
            return self
        scaling = fields.nested("rope_scaling")
        scaling.choice("rope_type", BY_PAIR)
        slowdowns = tuple(read_factors(scaling, self.rotated // 2))
        return replace(self, slowdowns=slowdowns, amplitude=scaling.real("amplitude", 1))


@dataclass(frozen=True)
class DecoderConfig:
    hidden_size: int
    mlp: int | MoeConfig
    """The inner size of each layer's SwiGLU, or the experts that replace it."""
    vocab_size: int
    native_context: int
    eps: float
    mixers: tuple[Any, ...]
    """Each layer's `AttentionConfig`, or the family's own config for another kind of mixer."""
    embedding_scale: float = 1.0
    soft_cap: float | None = None
    """The bound that the logits are squeezed under."""

    @classmethod
    def read(cls, fields: Fields, mixers: Iterable[object], moe: MoeConfig | None = None) -> "DecoderConfig":
        return cls(
            hidden_size=fields.size("hidden_size"),
            mlp=moe or fields.size("intermediate_size"),
            vocab_size=fields.size("vocab_size"),
            native_context=fields.size("max_position_embeddings"),
            eps=fields.real("rms_norm_eps"),
            mixers=tuple(mixers),
        )

    @property
    def layers(self) -> int:
        return len(self.mixers)


def layer_count(fields: Fields) -> int:
    return fields.size("num_hidden_layers", MAX_COUNT)


def read_layer_types(fields: Fields, *known: str) -> list[str]:
    types = fields.array("layer_types", layer_count(fields))
    if any(kind not in known for kind in types):
        fields.refuse("layer_types", f"a list of {' and '.join(map(repr, known))}")
    return types


def unscaled_rope(fields: Fields) -> Fields:
    rope = fields.nested("rope_parameters")
    if rope.get("rope_type", "default") != "default":
        rope.refuse("rope_type", "'default' (scaled positions are not supported)")
    return rope

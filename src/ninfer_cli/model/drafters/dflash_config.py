"""The validated settings of a DFlash or DFlash2 drafter."""

from dataclasses import dataclass, replace

from ninfer_cli.artifact.families.drafters import DFLASH2, default_causal_layers
from ninfer_cli.artifact.families.weights import FULL_ATTENTION, SLIDING_ATTENTION
from ninfer_cli.base.fields import Fields
from ninfer_cli.model.config import AttentionConfig, DecoderConfig, read_layer_types, unscaled_rope
from ninfer_cli.ops.drafting import SELECTOR_CANDIDATES

SIDES = 2
"""A branch has a convolution for its input and one for its output."""
TAPS = 2


@dataclass(frozen=True)
class SelectorConfig:
    """The sizes of DFlash2's convolutions and candidate selector."""

    group: int
    """The number of channels that share a token's addition to a convolution's kernel."""
    rank: int

    @classmethod
    def read(cls, fields: Fields, hidden_size: int) -> "SelectorConfig":
        fields.choice("conv_kernel_size", TAPS)
        fields.choice("selector_top_k", SELECTOR_CANDIDATES)
        group = fields.size("conv_group_size")
        if hidden_size % group:
            fields.refuse("conv_group_size", f"a divisor of {hidden_size}")
        return cls(group, fields.size("selector_rank"))


@dataclass(frozen=True)
class DFlashConfig:
    decoder: DecoderConfig
    windows: tuple[int | None, ...]
    """Each layer's sliding window in tokens, or None for full attention."""
    causal_layers: tuple[bool, ...]
    target_layers: tuple[int, ...]
    mask_token: int
    selector: SelectorConfig | None

    @classmethod
    def read(cls, fields: Fields, target: DecoderConfig, kind: str) -> "DFlashConfig":
        types = read_layer_types(fields, FULL_ATTENTION, SLIDING_ATTENTION)
        attention = AttentionConfig.read(fields, unscaled_rope(fields).real("rope_theta"))
        mlp, eps = fields.size("intermediate_size"), fields.real("rms_norm_eps")
        own = fields.nested("dflash_config")
        return cls(
            decoder=replace(target, mlp=mlp, eps=eps, mixers=(attention,) * len(types)),
            windows=tuple(fields.size("sliding_window") if layer == SLIDING_ATTENTION else None for layer in types),
            causal_layers=_causal_layers(own, default_causal_layers(kind, types)),
            target_layers=_target_layers(own, target.layers),
            mask_token=own.size("mask_token_id", target.vocab_size - 1, least=0),
            selector=SelectorConfig.read(own, target.hidden_size) if kind == DFLASH2 else None,
        )


def _causal_layers(fields: Fields, default: list[bool]) -> tuple[bool, ...]:
    flags = fields.array("causal_layers", len(default), default)
    if any(type(flag) is not bool for flag in flags):
        fields.refuse("causal_layers", "a list of true and false")
    return tuple(flags)


def _target_layers(fields: Fields, layers: int) -> tuple[int, ...]:
    ids = fields.get("target_layer_ids")
    if not isinstance(ids, list) or not ids or any(type(id) is not int or not 0 <= id < layers for id in ids):
        fields.refuse("target_layer_ids", f"a list of the model's layers, which are 0 to {layers - 1}")
    return tuple(ids)

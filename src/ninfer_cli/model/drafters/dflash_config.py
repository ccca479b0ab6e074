"""The validated settings of a DFlash or DFlash2 drafter."""

from dataclasses import dataclass, replace

from ninfer_cli.artifact.families.drafters import DFLASH2
from ninfer_cli.artifact.families.weights import FULL_ATTENTION, SLIDING_ATTENTION
from ninfer_cli.artifact.hf.dflash import default_causal_layers
from ninfer_cli.base.fields import Fields
from ninfer_cli.model.config import AttentionConfig, DecoderConfig, unscaled_rope
from ninfer_cli.ops.drafting import SELECTOR_CANDIDATES

SIDES = 2
"""A branch has a convolution for its input and one for its output."""
TAPS = 2


@dataclass(frozen=True)
class SelectorConfig:
    """What DFlash2 adds."""

    group: int
    """Channels that share a token's addition to a convolution."""
    rank: int

    @classmethod
    def read(cls, fields: Fields, hidden_size: int) -> "SelectorConfig":
        fields.exactly("conv_kernel_size", TAPS)
        fields.exactly("selector_top_k", SELECTOR_CANDIDATES)
        group = fields.count("conv_group_size")
        if hidden_size % group:
            fields.refuse("conv_group_size", f"a divisor of {hidden_size}")
        return cls(group, fields.count("selector_rank"))


@dataclass(frozen=True)
class DFlashConfig:
    decoder: DecoderConfig
    attention: AttentionConfig
    windows: tuple[int | None, ...]
    """One for each layer."""
    causal_layers: tuple[bool, ...]
    target_layers: tuple[int, ...]
    mask_token: int
    selector: SelectorConfig | None

    @classmethod
    def read(cls, fields: Fields, target: DecoderConfig, kind: str) -> "DFlashConfig":
        decoder = replace(
            target,
            mlp=fields.count("intermediate_size"),
            layers=fields.count("num_hidden_layers"),
            eps=fields.positive("rms_norm_eps"),
        )
        types = fields.items("layer_types", decoder.layers)
        if any(layer not in (FULL_ATTENTION, SLIDING_ATTENTION) for layer in types):
            fields.refuse("layer_types", f"a list of '{FULL_ATTENTION}' and '{SLIDING_ATTENTION}'")
        own = fields.nested("dflash_config")
        return cls(
            decoder=decoder,
            attention=AttentionConfig.read_plain(fields, unscaled_rope(fields).positive("rope_theta")),
            windows=tuple(fields.count("sliding_window") if layer == SLIDING_ATTENTION else None for layer in types),
            causal_layers=_causal_layers(own, default_causal_layers(kind, types)),
            target_layers=_target_layers(own, target.layers),
            mask_token=own.index("mask_token_id", target.vocab_size),
            selector=SelectorConfig.read(own, target.hidden_size) if kind == DFLASH2 else None,
        )


def _causal_layers(fields: Fields, default: list[bool]) -> tuple[bool, ...]:
    flags = fields.items("causal_layers", len(default)) if "causal_layers" in fields.values else default
    if any(type(flag) is not bool for flag in flags):
        fields.refuse("causal_layers", "a list of true and false")
    return tuple(flags)


def _target_layers(fields: Fields, layers: int) -> tuple[int, ...]:
    ids = fields.values.get("target_layer_ids")
    if not isinstance(ids, list) or not ids or any(type(id) is not int or not 0 <= id < layers for id in ids):
        fields.refuse("target_layer_ids", f"a list of the model's layers, which are 0 to {layers - 1}")
    return tuple(ids)

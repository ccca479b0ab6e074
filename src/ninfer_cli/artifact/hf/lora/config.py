"""An adapter's `adapter_config.json`: the rank and the scale of each module's update."""

import re
from collections.abc import Mapping
from math import sqrt
from typing import Any, NamedTuple

from ninfer_cli.base.validate import Fields, MalformedError, UnsupportedError, quoted

ADAPTER_CONFIG = "adapter_config.json"
DEFAULT_RANK = DEFAULT_ALPHA = 8
PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
"""The values of `init_lora_weights` that leave the base weights alone. PiSSA, LoftQ and the like change them."""
UNSUPPORTED = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
)
VARIANT = re.compile(r"use_\w+|\w+_config")
"""PEFT turns on each variant of LoRA with such a key. Any that is not in `MERGEABLE` is refused."""
MERGEABLE = "use_rslora", "use_dora", "corda_config", "eva_config", "loftq_config", "megatron_config", "runtime_config"


class _Module(NamedTuple):
    rank: int
    scale: float


class LoraConfig:
    def __init__(self, document: Mapping[str, Any]) -> None:
        """Raises `UnsupportedError` or `MalformedError`."""
        settings = Fields({key: value for key, value in document.items() if value is not None})
        settings.require_neutral({"peft_type": ("LORA",), "init_lora_weights": PLAIN_STARTS})
        for key, value in settings.items():
            if value and (key in UNSUPPORTED or (VARIANT.fullmatch(key) and key not in MERGEABLE)):
                raise UnsupportedError(f"{key} = {quoted(value)}")
        self.dora = settings.flag("use_dora", False)
        self._rank_stabilised = settings.flag("use_rslora", False)
        self._rank = settings.size("r", default=DEFAULT_RANK)
        self._alpha = settings.real("lora_alpha", DEFAULT_ALPHA)
        ranks, alphas = settings.nested("rank_pattern", {}), settings.nested("alpha_pattern", {})
        self._ranks = [(_pattern(key), ranks.size(key)) for key in ranks]
        self._alphas = [(_pattern(key), alphas.real(key)) for key in alphas]

    def module(self, name: str) -> _Module:
        """Give the rank and the scale of a module's update. The first pattern to match wins."""
        rank = next((rank for pattern, rank in self._ranks if pattern.fullmatch(name)), self._rank)
        alpha = next((alpha for pattern, alpha in self._alphas if pattern.fullmatch(name)), self._alpha)
        return _Module(rank, alpha / (sqrt(rank) if self._rank_stabilised else rank))


def _pattern(key: str) -> re.Pattern[str]:
    """A key is a regular expression for the last parts of a module's dotted name."""
    try:
        if key.isprintable():
            return re.compile(rf"(.*\.)?({key})")
    except (re.error, OverflowError, RecursionError):
        pass
    raise MalformedError(f"the pattern {quoted(key)} is not a regular expression")

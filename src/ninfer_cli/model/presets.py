"""Default sampling parameters. A model's `generation_config.json` overrides its family's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ninfer_cli.ops.batch import ALL_TOKENS, Sampling

SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.1, 10),
}
MAX_TOP_K = 2**31 - 1


@dataclass(frozen=True)
class Presets:
    """The sampling of a turn with reasoning, and of one without."""

    thinking: Sampling
    answering: Sampling
    thinking_only: tuple[Mapping[str, float], ...] = ()
    """Sets of values that the family's official files state, although they are meant only for thinking."""

    def under(self, generation_config: Mapping[str, Any]) -> "Presets":
        """Override these presets with the values of a `generation_config.json`."""
        stated = _stated(generation_config)
        answering = self.answering if stated in self.thinking_only else replace(self.answering, **stated)
        return Presets(replace(self.thinking, **stated), answering)


_LLAMA_CPP = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)
GENERAL_PRESETS = Presets(_LLAMA_CPP, _LLAMA_CPP)
"""llama.cpp's defaults, for a family that recommends none."""


def _stated(config: Mapping[str, Any]) -> dict[str, Any]:
    """Read the file's sampling values. They are advice, so one that is out of range is ignored."""
    stated: dict[str, Any] = {
        name: float(config[name])
        for name, (least, most) in SAMPLING_RANGES.items()
        if type(config.get(name)) in (int, float) and least <= config[name] <= most
    }
    if type(config.get("top_k")) is int and config["top_k"] <= MAX_TOP_K:
        stated["top_k"] = max(config["top_k"], 0)  # vLLM writes "all" as -1.
    if type(config.get("repeat_last_n")) is int and ALL_TOKENS <= config["repeat_last_n"] <= MAX_TOP_K:
        stated["repeat_last_n"] = config["repeat_last_n"]
    if config.get("do_sample") is False:
        stated["temperature"] = 0.0
    return stated

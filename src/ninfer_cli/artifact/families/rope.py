"""Turns the types of RoPE scaling that checkpoints and GGUF files state into the one that artifacts store."""

import math
from typing import Any

import numpy as np

from ninfer_cli.artifact.families.config import fp32
from ninfer_cli.base.validate import Fields, UnsupportedError, quoted

BY_PAIR = "by_pair"
"""The type of RoPE scaling that artifacts store: `factors` has what each pair's frequency is divided by.

Any `amplitude` is a factor on the rotated values.
"""
GGUF_YARN_KEYS = frozenset({"rope.scaling.type", "rope.scaling.factor"})
"""The keys that only a family with YaRN may have."""


def read_factors(scaling: Fields, pairs: int) -> list[float]:
    """Validate RoPE scaling of the type `BY_PAIR`."""
    factors = scaling.array("factors", pairs)
    if not all(type(factor) in (int, float) and 1e-6 <= factor <= 1e30 for factor in factors):
        scaling.refuse("factors", "positive numbers, one for each pair that RoPE rotates")
    return factors


def llama3_factors(rope: Fields, theta: float, pairs: int) -> list[float]:
    """Pairs that turn few times over the original context slow down by `factor`, fast ones stay, and others blend."""
    factor, few, many = (fp32(rope, key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    if many < few:
        rope.refuse("high_freq_factor", "at least low_freq_factor")
    turns = rope.size("original_max_position_embeddings") * theta ** (-np.arange(pairs) / pairs) / (2 * np.pi)
    kept = np.clip((turns - few) / (many - few), 0, 1) if many > few else turns > few
    factors: list[float] = (1 / (kept + (1 - kept) / factor)).tolist()
    return factors


def yarn_scaling(rope: Fields, theta: float, pairs: int) -> dict[str, Any]:
    """Compute YaRN's scaling as transformers does. It blends by the pair's index, where Llama 3 does by its turns."""
    factor, context = fp32(rope, "factor"), rope.size("original_max_position_embeddings")
    if theta <= 1:
        rope.refuse("rope_theta", "above 1")
    first, last = (
        pairs * math.log(context / (2 * math.pi * fp32(rope, key, turns))) / math.log(theta)
        for key, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    amplitude = yarn_magnitude(factor)
    if rope.get("attention_factor") is not None:
        amplitude = fp32(rope, "attention_factor")
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = yarn_magnitude(factor, fp32(rope, "mscale")) / yarn_magnitude(factor, fp32(rope, "mscale_all_dim"))
    return {"rope_type": BY_PAIR, "factors": (1 / (1 - slowed + slowed / factor)).tolist(), "amplitude": amplitude}


def yarn_magnitude(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def gguf_yarn(own: Fields, *, truncate: bool) -> dict[str, Any]:
    """Translate a GGUF file's YaRN to a checkpoint's `rope_scaling`. Older files do not say whether to `truncate`."""
    kind = own.get("rope.scaling.type", "linear")
    if kind == "none" or (kind == "linear" and own.get("rope.scaling.factor", 1) in (0, 1)):
        return {"rope_type": "default"}
    if kind != "yarn":
        raise UnsupportedError(f"RoPE scaling of the type {quoted(kind)}")
    own.require_neutral({"rope.scaling.yarn_ext_factor": (1, -1), "rope.scaling.yarn_attn_factor": ()})
    return {
        "rope_type": "yarn",
        "factor": own.real("rope.scaling.factor"),
        "original_max_position_embeddings": own.size("rope.scaling.original_context_length"),
        "beta_fast": own.real("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": own.real("rope.scaling.yarn_beta_slow", 1),
        "truncate": own.flag("rope.scaling.yarn_truncate", truncate),
    }

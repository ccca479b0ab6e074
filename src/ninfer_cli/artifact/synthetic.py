"""Artifacts with random weights that exist only in memory, for benchmarks and tests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ninfer_cli.artifact.architectures import FULL_ATTENTION, LINEAR_ATTENTION, MTP, QWEN35
from ninfer_cli.artifact.container import Artifact
from ninfer_cli.artifact.formats import Q6
from ninfer_cli.artifact.recipes import RECIPES, Parent, Recipe, find_recipe, plan, resource_id
from ninfer_cli.artifact.synthetic_drafters import PROPOSAL_ROWS_27B, drafter_27b, small_drafter
from ninfer_cli.artifact.synthetic_text import QWEN_ROWS, ROLES, text_resources
from ninfer_cli.artifact.synthetic_weights import RandomWeights
from ninfer_cli.base.errors import NinferError

OFFICIAL_RECIPES = {
    "qwen38-27b": RECIPES["groupwise-int"],
    "qwen36-27b": replace(RECIPES["groupwise-int"], vocabulary=Q6),
}
LAYERS_27B = 64
FULL_ATTENTION_INTERVAL = 4


def config_27b(layers: int = LAYERS_27B) -> dict[str, Any]:
    """The text config of Qwen3.6-27B and Qwen3.8-27B, or of their first layers."""
    return {
        "architectures": [QWEN35],
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "vocab_size": QWEN_ROWS,
        "num_hidden_layers": layers,
        "layer_types": [
            LINEAR_ATTENTION if (n + 1) % FULL_ATTENTION_INTERVAL else FULL_ATTENTION for n in range(layers)
        ],
        "max_position_embeddings": 262_144,
        "tie_word_embeddings": False,
        "rms_norm_eps": float(np.float32(1e-6)),
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "intermediate_size": 17_408,
    }


def synthetic_artifact(
    name: str, *, layers: int | None = None, seed: int = 0, drafters: Sequence[str] = ()
) -> Artifact:
    """The text component of an official artifact, with its config, tensors and formats, but random weights.

    With `drafters` it has those components too, and a proposal head.
    """
    if name not in OFFICIAL_RECIPES:
        raise NinferError(f"there is no synthetic model {name!r}; choose one of {', '.join(OFFICIAL_RECIPES)}")
    if layers is not None and not 1 <= layers <= LAYERS_27B:
        raise NinferError(f"{name} has from 1 to {LAYERS_27B} layers, not {layers}")
    config = config_27b(layers or LAYERS_27B)
    configs = {kind: drafter_27b(kind, config["num_hidden_layers"]) for kind in drafters}
    return _artifact(f"synthetic-{name}", config, OFFICIAL_RECIPES[name], seed, configs, PROPOSAL_ROWS_27B)


def random_artifact(
    config: Mapping[str, Any],
    recipe: str | Recipe = "groupwise-int",
    seed: int = 0,
    *,
    name: str = "random",
    drafters: Sequence[str] = (),
) -> Artifact:
    """A model with any dense Qwen3.5 or Llama config, given as an artifact holds it, and with small `drafters`."""
    if MTP in drafters and "rope_parameters" not in config:
        raise NinferError("only a Qwen3.5 model with attention can have an mtp drafter")
    recipe = find_recipe(recipe) if isinstance(recipe, str) else recipe
    configs = {kind: small_drafter(kind, config) for kind in drafters}
    return _artifact(name, config, recipe, seed, configs, config["vocab_size"] // 2)


def _artifact(
    name: str,
    config: Mapping[str, Any],
    recipe: Recipe,
    seed: int,
    drafters: Mapping[str, Mapping[str, Any]],
    proposal_rows: int,
) -> Artifact:
    directory, parents = plan(name, config, recipe, ROLES, drafters, proposal_rows if drafters else 0)
    return Artifact(Path(name), directory, _RandomStore(config, parents, seed))


class _RandomStore:
    """A `Store` that makes each object when it is first read."""

    def __init__(self, config: Mapping[str, Any], parents: Mapping[str, Parent], seed: int) -> None:
        self._vocab_size = config["vocab_size"]
        self._weights = RandomWeights(parents, seed, tied=config.get("tie_word_embeddings", False))

    @cached_property
    def _resources(self) -> dict[str, bytes]:
        return {resource_id(role): data for role, data in text_resources(self._vocab_size).items()}

    def require(self, id: str) -> None:
        """Every object can be read."""

    def read_into(self, id: str, offset: int, out: memoryview) -> None:
        self._weights.read_into(id, offset, out)

    def resource(self, id: str) -> bytes:
        return self._resources[id]

    def close(self) -> None:
        """No file is open."""

"""Artifacts with random weights that exist only in memory, for benchmarks and tests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.convert.recipes import RECIPES, Recipe, plan
from ninfer_cli.artifact.families.drafters import PROPOSAL_HEAD
from ninfer_cli.artifact.families.qwen3 import QWEN3
from ninfer_cli.artifact.families.qwen35 import FULLY_FUSED, QWEN35, QWEN35_MOE, layer_pattern
from ninfer_cli.artifact.families.vision import OFFICIAL_SIZES, VisionComponent, vision_type
from ninfer_cli.artifact.families.weights import HEAD
from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.artifact.ninfer.directory import resource_id
from ninfer_cli.artifact.quant.formats import FORMATS, FP8_ROWS, NVFP4, Q6, T2
from ninfer_cli.artifact.synthetic import far_families
from ninfer_cli.artifact.synthetic.drafters import PROPOSAL_ROWS, official_drafter
from ninfer_cli.artifact.synthetic.text import QWEN_ROWS, ROLES, text_resources, vision_resources
from ninfer_cli.artifact.synthetic.transforms import with_transforms
from ninfer_cli.artifact.synthetic.weights import RandomStore
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.memory import gc_paused

LAYERS_27B = 64
LAYERS_35B = 40
_8B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


def config_27b(layers: int = LAYERS_27B) -> dict[str, Any]:
    """Give the text config of Qwen3.6-27B and Qwen3.8-27B, or of their first layers."""
    return {
        "architectures": [QWEN35],
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "vocab_size": QWEN_ROWS,
        "num_hidden_layers": layers,
        "layer_types": layer_pattern(layers),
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


def config_35b(layers: int = LAYERS_35B) -> dict[str, Any]:
    """Give the text config of Qwen3.6-35B-A3B, or of its first layers."""
    return {key: value for key, value in config_27b(layers).items() if key != "intermediate_size"} | {
        "architectures": [QWEN35_MOE],
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }


def config_qwen3_8b(layers: int = 36) -> dict[str, Any]:
    sizes = {"vocab_size": 151_936, "intermediate_size": 12_288, "max_position_embeddings": 40_960}
    return artifact_config({"architectures": [QWEN3], **_8B, **sizes, "num_hidden_layers": layers, "rope_theta": 1e6})


def config_llama31_8b(layers: int = 32) -> dict[str, Any]:
    sizes = {"vocab_size": 128_256, "intermediate_size": 14_336, "max_position_embeddings": 131_072}
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    rope = {"rope_theta": 5e5, "rope_scaling": scaling | {"original_max_position_embeddings": 8192}}
    return artifact_config({"model_type": "llama", **_8B, **sizes, "num_hidden_layers": layers, **rope})


class Synthetic(NamedTuple):
    config: Callable[..., dict[str, Any]]
    """It takes a number of layers, which is by default the model's."""
    recipe: Recipe


_Q4_K, _Q5_K, _Q6_K, _Q8_0 = (FORMATS[f"gguf_{name}"] for name in ("q4_k", "q5_k", "q6_k", "q8_0"))
_PURE_Q4_K = Recipe("gguf", _Q4_K, _Q4_K, _Q4_K, exceptions=((HEAD, _Q6_K),))
_Q4_0 = FORMATS["gguf_q4_0"]
_PURE_Q4_0 = Recipe("gguf", _Q4_0, _Q4_0, _Q6_K)
_NVFP4_MLPS = r"text/layers/([1-4]?\d|5[0-5])/mlp/.*"
"""This matches the MLPs of layers 0 to 55."""
_NVFP4 = replace(
    Recipe("nvfp4", FP8_ROWS, FP8_ROWS, FP8_ROWS, exceptions=((_NVFP4_MLPS, NVFP4),)),
    followers=FULLY_FUSED,
    policies=((FP8_ROWS, "AllowA8"), (NVFP4, "AllowA4")),
)

SYNTHETIC = {
    "qwen38-27b": Synthetic(config_27b, RECIPES["groupwise-int"]),
    "qwen36-27b": Synthetic(config_27b, replace(RECIPES["groupwise-int"], vocabulary=Q6)),
    "qwen36-35b-a3b": Synthetic(config_35b, RECIPES["groupwise-int"]),
    "qwen38-27b-gguf": Synthetic(config_27b, Recipe("gguf", _Q4_K, _Q5_K, _Q8_0, _Q8_0, ((PROPOSAL_HEAD, _Q4_K),))),
    "qwen38-27b-nvfp4": Synthetic(config_27b, _NVFP4),
    "bonsai2-27b": Synthetic(config_27b, Recipe("ternary", T2, T2, T2, exceptions=((PROPOSAL_HEAD, T2),))),
    "qwen3-8b-gguf": Synthetic(config_qwen3_8b, _PURE_Q4_K),
    "llama31-8b-gguf": Synthetic(config_llama31_8b, _PURE_Q4_K),
    "gemma4-31b-gguf": Synthetic(far_families.config_gemma4_31b, _PURE_Q4_0),
    "gemma4-26b-a4b-gguf": Synthetic(far_families.config_gemma4_26b, _PURE_Q4_0),
    "gpt-oss-20b-gguf": Synthetic(far_families.config_gpt_oss_20b, Recipe("gguf", _Q8_0, _Q8_0, _Q8_0)),
    "glm47-flash-gguf": Synthetic(far_families.config_glm47_flash, _PURE_Q4_0),
}


def synthetic_artifact(
    name: str, *, layers: int | None = None, seed: int = 0, drafters: Sequence[str] = (), vision: bool = False
) -> Artifact:
    """Make the text component of an official artifact, with its config, tensors and formats, but random weights.

    With `drafters` it has those components too, and a proposal head. With `vision` it has the official tower.
    """
    if name not in SYNTHETIC:
        raise NinferError(f"there is no synthetic model {name!r}; choose one of {', '.join(SYNTHETIC)}")
    model = SYNTHETIC[name]
    most = {config_27b: LAYERS_27B, config_35b: LAYERS_35B}.get(model.config) or model.config()["num_hidden_layers"]
    if (drafters or vision) and model.config not in (config_27b, config_35b):
        raise NinferError(f"the synthetic {name} has no drafter and no vision tower")
    if layers is not None and not 1 <= layers <= most:
        raise NinferError(f"{name} has from 1 to {most} layers, not {layers}")
    config = model.config(layers or most)
    configs = {kind: official_drafter(kind, config) for kind in drafters}
    tower = OFFICIAL_SIZES if vision else None
    return with_random_weights(f"synthetic-{name}", config, model.recipe, seed, configs, PROPOSAL_ROWS, tower)


@gc_paused()
def with_random_weights(
    name: str,
    config: Mapping[str, Any],
    recipe: Recipe,
    seed: int,
    drafters: Mapping[str, Mapping[str, Any]],
    proposal_rows: int,
    tower_sizes: Mapping[str, int] | None,
    transforms: bool = True,
) -> Artifact:
    """Make a model of any config. `transforms` rotates and permutes matrices' inputs as published files do."""
    tower = None
    if tower_sizes:
        tower = VisionComponent({"model_type": vision_type(config), **tower_sizes}, vision_resources(tower_sizes))
    directory, planned = plan(name, config, recipe, ROLES, drafters, proposal_rows if drafters else 0, tower)
    directory, auxiliaries = with_transforms(directory, seed) if transforms else (directory, {})

    @cache
    def resources() -> dict[str, bytes]:
        text = text_resources(config["vocab_size"], vision=bool(tower))
        return {resource_id(role): data for role, data in text.items()} | (tower.objects() if tower else {})

    store = RandomStore(planned, auxiliaries, resources, seed, tied=config.get("tie_word_embeddings", False))
    return Artifact(Path(name), directory, store)

"""The configs of made-up drafters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ninfer_cli.artifact.families.drafters import DFLASH, DFLASH2, DRAFTERS, MTP, drafter_architecture
from ninfer_cli.artifact.families.qwen35 import has_experts
from ninfer_cli.artifact.families.weights import FULL_ATTENTION, SLIDING_ATTENTION
from ninfer_cli.base.errors import NinferError

PROPOSAL_ROWS = 131_072
TARGET_LAYERS_27B = 5, 19, 33, 47, 61
TARGET_LAYERS_35B = 1, 6, 11, 16, 22, 27, 32, 37


def official_drafter(kind: str, text: Mapping[str, Any]) -> dict[str, Any]:
    """Give the drafter config of Qwen3.8-27B or Qwen3.6-35B-A3B, over the layers that `text` has.

    The first has only a DFlash2 and the second only a DFlash. The other kind gets the same sizes.
    """
    targets: tuple[int, ...] = TARGET_LAYERS_27B
    sizes, mask = {"intermediate_size": 17_408, "num_hidden_layers": 5, "sliding_window": 2048}, 248_070
    if has_experts(text):
        targets = TARGET_LAYERS_35B
        sizes, mask = {"intermediate_size": 6144, "num_hidden_layers": 6, "sliding_window": 4096}, 248_077
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    own = {"target_layer_ids": [min(layer, text["num_hidden_layers"] - 1) for layer in targets], "mask_token_id": mask}
    return drafter_config(kind, text, sizes, own, rank=256)


def drafter_config(
    kind: str, text: Mapping[str, Any], sizes: dict[str, int], own: dict[str, Any], rank: int
) -> dict[str, Any]:
    """`own` starts the `dflash_config`, and `rank` is that of DFlash2's selector."""
    if kind not in DRAFTERS:
        raise NinferError(f"there is no drafter {kind!r}; choose from {', '.join(DRAFTERS)}")
    if kind == MTP:
        return {"architectures": [drafter_architecture(MTP, text)]}
    if kind == DFLASH2:
        own = {**own, "conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": rank, "selector_top_k": 16}
    last = FULL_ATTENTION if kind == DFLASH else SLIDING_ATTENTION
    return {
        "architectures": [DRAFTERS[kind]],
        "model_type": "qwen3",
        **sizes,
        "layer_types": [*[SLIDING_ATTENTION] * (sizes["num_hidden_layers"] - 1), last],
        "max_position_embeddings": 262_144,
        "rms_norm_eps": float(np.float32(1e-6)),
        "rope_parameters": {"rope_theta": 1e7},
        "dflash_config": own,
    }

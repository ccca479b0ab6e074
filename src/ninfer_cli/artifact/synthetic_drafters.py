"""The configs of made-up drafters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ninfer_cli.artifact.architectures import DFLASH, DFLASH2, DRAFTERS, FULL_ATTENTION, MTP, SLIDING_ATTENTION
from ninfer_cli.base.errors import NinferError

PROPOSAL_ROWS_27B = 131_072
TARGET_LAYERS_27B = 5, 19, 33, 47, 61


def drafter_27b(kind: str, layers: int) -> dict[str, Any]:
    """As in Qwen3.8-27B, over its first `layers`. That has no DFlash, which gets the sizes of its DFlash2."""
    sizes = {"intermediate_size": 17_408, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    own = {"target_layer_ids": [min(layer, layers - 1) for layer in TARGET_LAYERS_27B], "mask_token_id": 248_070}
    return _config(kind, {**sizes, "num_hidden_layers": 5, "sliding_window": 2048}, own, rank=256)


def small_drafter(kind: str, text: Mapping[str, Any]) -> dict[str, Any]:
    """For any text model. A short text is longer than its window."""
    sizes = {"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    own = {"target_layer_ids": [0, text["num_hidden_layers"] - 1], "mask_token_id": text["vocab_size"] - 1}
    return _config(kind, {**sizes, "num_hidden_layers": 2, "sliding_window": 64}, own, rank=64)


def _config(kind: str, sizes: dict[str, int], own: dict[str, Any], rank: int) -> dict[str, Any]:
    if kind not in DRAFTERS:
        raise NinferError(f"there is no drafter {kind!r}; choose from {', '.join(DRAFTERS)}")
    if kind == MTP:
        return {"architectures": [DRAFTERS[MTP]]}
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

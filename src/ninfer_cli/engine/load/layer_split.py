"""Divides a model's layers among the stages of a pipeline."""

from collections.abc import Sequence

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.summary import bound_totals
from ninfer_cli.base.memory import GIB
from ninfer_cli.engine.options import MAX_MERGED, RuntimeOptions
from ninfer_cli.gpu.device import Device
from ninfer_cli.model import read_config
from ninfer_cli.model.vision import read_tower
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.runtime.workspace import Workspace
from ninfer_cli.ops.cuda.vision import CudaTower

STAGE_BYTES = GIB
"""An estimate of a stage's scratch and headroom, which do not depend on its layers."""
GROUP = 4
"""Qwen3.5's layer pattern has this period. Whole groups even out the KV cache, and keep a split from changing."""


def split_layers(
    artifact: Artifact, options: RuntimeOptions, devices: Sequence[Device], drafter: str | None
) -> Sequence[int]:
    """Weights, KV and state all grow with the layers, so each stage gets them in proportion to its spare memory."""
    if options.placement.stage_layers:
        return options.placement.stage_layers
    free = [device.free_bytes() for device in devices]
    gpus = options.placement.devices
    spare = np.array(free, float) / [gpus.count(gpu) for gpu in gpus] - STAGE_BYTES
    embedding = _stored_bytes(artifact, "text/token_embedding")
    spare[0] -= embedding + _tower_bytes(artifact, options, devices[0])
    spare[-1] -= _stored_bytes(artifact, "text/output_head")
    if drafter:
        spare[-1] -= embedding + _stored_bytes(artifact, f"{drafter}/") + _stored_bytes(artifact, "proposal/")
    layers = read_config(artifact).layers
    unit = GROUP if layers % GROUP == 0 and layers >= 2 * GROUP * len(free) else 1
    return [unit * count for count in apportion(layers // unit, np.maximum(spare, 1).tolist())]


def apportion(count: int, weights: Sequence[float]) -> list[int]:
    """Divide `count` in proportion to `weights` by the D'Hondt method, with at least one for each."""
    shares = [1] * len(weights)
    for _ in range(count - len(weights)):
        shares[max(range(len(weights)), key=lambda at: weights[at] / (shares[at] + 1))] += 1
    return shares


def _tower_bytes(artifact: Artifact, options: RuntimeOptions, device: Device) -> int:
    """Return the GPU memory that the vision tower keeps, most of it scratch for the largest image."""
    if options.vision is None or options.vision.overlay:
        return 0
    tokens = min(options.vision.max_merged, options.max_context or options.kv_capacity or MAX_MERGED)
    return CudaTower(Workspace(device, BackendConfig(1, 1, 1)), read_tower(artifact), tokens).memory.weights


def _stored_bytes(artifact: Artifact, prefix: str) -> int:
    return bound_totals(artifact.directory, prefix)["bytes"]

"""Divides a model's layers among the stages of a pipeline."""

from collections.abc import Sequence

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.summary import bound_totals
from ninfer_cli.base.memory import GIB
from ninfer_cli.engine.load.weights import resolve_spec
from ninfer_cli.engine.options import MAX_MERGED, RuntimeOptions
from ninfer_cli.gpu.device import Device
from ninfer_cli.model import read_config
from ninfer_cli.model.vision.tower import read_tower
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.runtime.workspace import Workspace
from ninfer_cli.ops.cuda.vision import CudaTower

STAGE_BYTES = GIB
"""About what a stage needs whatever its layers: scratch and headroom."""
GROUP = 4
"""Qwen3.5 repeats after so many layers. Whole groups even out the KV cache, and keep a split from changing."""


def split_layers(artifact: Artifact, options: RuntimeOptions, devices: Sequence[Device]) -> Sequence[int]:
    """Weights, KV and state all grow with the layers, so each stage gets them in proportion to its spare memory."""
    if options.placement.stage_layers:
        return options.placement.stage_layers
    free = [device.free_bytes() for device in devices]
    spare = (
        np.array(free, float) / [options.placement.devices.count(gpu) for gpu in options.placement.devices]
        - STAGE_BYTES
    )
    embedding = _stored_bytes(artifact, "text/token_embedding")
    spare[0] -= embedding + _tower_bytes(artifact, options, devices[0])
    spare[-1] -= _stored_bytes(artifact, "text/output_head")
    if drafter := resolve_spec(artifact, options).drafter:
        spare[-1] -= embedding + _stored_bytes(artifact, f"{drafter}/") + _stored_bytes(artifact, "proposal/")
    layers = read_config(artifact).layers
    step = GROUP if layers % GROUP == 0 and layers >= 2 * GROUP * len(free) else 1
    return [step * count for count in apportion(layers // step, np.maximum(spare, 1).tolist())]


def apportion(count: int, weights: Sequence[float]) -> list[int]:
    """At least one each. Each further one goes where it leaves the most weight for each that is there."""
    shares = [1] * len(weights)
    for _ in range(count - len(weights)):
        shares[max(range(len(weights)), key=lambda at: weights[at] / (shares[at] + 1))] += 1
    return shares


def _tower_bytes(artifact: Artifact, options: RuntimeOptions, device: Device) -> int:
    """Most of them are scratch for the largest image."""
    if options.vision is None or options.vision.overlay:
        return 0
    tokens = min(options.vision.max_merged, options.max_context or options.kv_capacity or MAX_MERGED)
    return CudaTower(Workspace(device, BackendConfig(1, 1, 1)), read_tower(artifact), tokens).memory.weights


def _stored_bytes(artifact: Artifact, prefix: str) -> int:
    return bound_totals(artifact.directory, prefix)["bytes"]

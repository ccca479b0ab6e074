"""What a first start tunes: the few configs that can lose much, which are those of decoding's heaviest GEMMs."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.memory import gc_paused
from ninfer_cli.engine.autotune.plan import TuningPlan, TuningScope, TuningTarget, plan_tuning
from ninfer_cli.engine.autotune.tuner import is_measured
from ninfer_cli.gpu.compile.pool import usable_cores
from ninfer_cli.gpu.device import Device
from ninfer_cli.gpu.profile.entry import TunedConfigs
from ninfer_cli.model import build_model
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.gemm.configs.select import GemmOperation

MAX_TOKENS = 8
"""A pass of this many verifies one sequence's drafts, or decodes a few sequences."""
MAX_KEYS = 2
"""This bounds the time, as a key has about 14 kernels to compile. In the 27B, two read over half of a step's bytes."""
MIN_CORES = 6
"""With fewer, compiling the candidates would hold up a start for too long."""


def first_tuning(
    artifact: Artifact, device: Device, whole: TuningPlan, known: Mapping[str, TunedConfigs], stale: Collection[str]
) -> TuningPlan:
    """Cut the `whole` plan down to those of these configs that no profile has, not even a stale one."""

    def is_due(target: TuningTarget) -> bool:
        decodes = isinstance(target.operation, GemmOperation) and target.bucket <= MAX_TOKENS
        return decodes and target.key not in stale and not is_measured(target, known)

    due = {target.key for target in whole.targets if is_due(target)}
    if not due or usable_cores() < MIN_CORES or not (due := due & _heaviest_keys(artifact, device, whole)):
        return replace(whole, targets=())
    tuning = plan_tuning(artifact, device, TuningScope(MAX_TOKENS, MAX_TOKENS, whole.config.numerics))
    return replace(tuning, targets=tuple(target for target in tuning.targets if target.key in due and is_due(target)))


@gc_paused()
def _heaviest_keys(artifact: Artifact, device: Device, whole: TuningPlan) -> set[str]:
    """Return the keys of the GEMMs that read the most bytes in a step of the whole model."""
    ops = CudaBackend.on(device, whole.config).ops
    model = build_model(artifact, ops)
    sizes = Counter[str]()
    for matrix in ops.matrices.values():
        if matrix is model.head or matrix is not model.embedding:
            sizes[GemmOperation(matrix.shape).key] += matrix.shape.size
    keys = [key for key, _ in sizes.most_common() if key in whole.digests]
    return set(keys[:MAX_KEYS])

"""Lists the operations and buckets to tune for a model, without allocating GPU memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.memory import gc_paused
from ninfer_cli.engine.autotune.slicing import ModelSlice, slice_model
from ninfer_cli.engine.autotune.workloads import WorkloadSet, workloads_for
from ninfer_cli.gpu.device import Card, Device
from ninfer_cli.gpu.profile.entry import digest_of
from ninfer_cli.model import build_model
from ninfer_cli.ops.config import EXACT, BackendConfig, Numerics
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.gemm.configs.select import M_BUCKETS, GemmOperation
from ninfer_cli.ops.cuda.runtime.dispatch import Operation

MAX_SLOTS = 64
MAX_PASS_TOKENS = 4096
SMALL_MATRIX_BYTES = 4 << 20
"""For a smaller matrix, a prefill GEMM takes the GPU less time than the host needs to launch it."""


@dataclass(frozen=True)
class TuningScope:
    """The sizes of the engine to tune for. The defaults cover every bucket."""

    slots: int = MAX_SLOTS
    pass_tokens: int = MAX_PASS_TOKENS
    numerics: Numerics = EXACT
    brief: bool = False
    """Whether to skip the buckets in which only prefill uses a small matrix."""


@dataclass(frozen=True, eq=False)
class TuningTarget:
    """An operation in one bucket, where it has more than one candidate config."""

    operation: Operation[Any]
    key: str
    bucket: int
    candidates: Mapping[str, Any]
    workload_set: WorkloadSet

    @property
    def default(self) -> str:
        return next(iter(self.candidates))


@dataclass(frozen=True)
class TuningPlan:
    model: ModelSlice
    config: BackendConfig
    targets: tuple[TuningTarget, ...]
    """The targets, smallest bucket first."""
    digests: Mapping[str, str]
    """A digest of the buckets and candidates of each operation in the model, by its key."""


@gc_paused()
def plan_tuning(artifact: Artifact, device: Device, scope: TuningScope) -> TuningPlan:
    model = slice_model(artifact)
    # Choices are kept for later engines, so a bucket is measured at its own ends, whatever this engine's sizes.
    slots = min(_bucket(scope.slots), MAX_SLOTS)
    pass_tokens = max(min(_bucket(scope.pass_tokens), MAX_PASS_TOKENS), slots)
    config = BackendConfig(pass_tokens, slots, model.vocab_size, scope.numerics)
    backend = CudaBackend.on(device, config)
    decoder = build_model(model.artifact, backend.ops)
    backend.plan(decoder)

    head = GemmOperation(decoder.head.shape)
    targets = []
    for operation, bucket in sorted(backend.ops.dispatcher.picked, key=lambda pair: pair[1]):
        is_small = isinstance(operation, GemmOperation) and operation.shape.size < SMALL_MATRIX_BYTES
        if bucket > slots and (operation == head or (scope.brief and is_small)):
            continue
        if len(candidates := operation.candidates(device.card, bucket)) > 1:
            workload_set = workloads_for(operation, bucket, operation == head, config, model.native_context)
            targets.append(TuningTarget(operation, operation.key, bucket, candidates, workload_set))
    operations = dict.fromkeys(operation for operation, _ in backend.ops.dispatcher.picked)
    digests = {operation.key: _digest(operation, device.card) for operation in operations}
    return TuningPlan(model, config, tuple(targets), digests)


def _bucket(tokens: int) -> int:
    return next(bucket for bucket in M_BUCKETS if tokens <= bucket)


def _digest(operation: Operation[Any], card: Card) -> str:
    return digest_of([(bucket, list(operation.candidates(card, bucket))) for bucket in operation.buckets])

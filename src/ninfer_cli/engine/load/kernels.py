"""Finds out from a model's header whether the GPU has kernels for it, so that nothing large is fetched in vain."""

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.absent_device import AbsentDevice, absent_card
from ninfer_cli.model import build_model
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.ops import CudaOps
from ninfer_cli.ops.cuda.support import MissingKernelError

ANY_CAPABILITY = 89
"""Every tier has the same operations."""


def missing_kernel(artifact: Artifact) -> MissingKernelError | None:
    """Declare the model on a card that is not there, and return the refusal if it lacks an operation."""
    ops = CudaOps(AbsentDevice(absent_card(ANY_CAPABILITY)), BackendConfig(1, 1, 1), None)
    try:
        build_model(artifact, ops)
    except NinferError as error:  # Any other fault may not hold on the backend that starts, which reports it.
        return error if isinstance(error, MissingKernelError) else None
    return None

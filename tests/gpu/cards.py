"""Emulated cards with the code and the shared memory of a tier."""

from math import inf

from ninfer_cli.gpu.absent_device import absent_card
from ninfer_cli.ops.cuda.backend import CudaBackend
from tests.emulator import DEFAULT_CARD, EmulatedDevice
from tests.support.backends import BackendKind


class LazyDevice(EmulatedDevice):
    """Builds only the kernels that are launched."""

    def load(self, kernels, progress, seconds=inf):
        if len(kernels) == 1:
            super().load(kernels, progress)


def emulated_card(tier):
    return absent_card(tier, DEFAULT_CARD.sm_count)


def emulated(tier):
    return BackendKind(
        f"tier {tier}", lambda limits: CudaBackend.on(LazyDevice(emulated_card(tier)), limits), fp32=False
    )

from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from ninfer_cli.gpu.cuda_device import CudaDevice
from tests.emulator import EmulatedDevice
from tests.kernels.devices import WatchedDevice, card


class Hardware:
    """Opens devices of one kind, which are closed when the test ends."""

    def __init__(self, real, stack):
        self.real = real
        self._stack = stack

    def open(self, sm_count=None, shared_kib=None, capability=80):
        """A real GPU poses as the card that is asked for, as far as its own shared memory allows. It keeps its tier."""
        if self.real:
            device = CudaDevice(0)
            own = device.card
            posed = replace(
                own,
                sm_count=sm_count or own.sm_count,
                block_shared_bytes=min(shared_kib << 10, own.block_shared_bytes)
                if shared_kib
                else own.block_shared_bytes,
            )
            watched = WatchedDevice(device, posed, lazy=False)
        else:
            device = EmulatedDevice(card(sm_count or 4, shared_kib or 99, capability))
            watched = WatchedDevice(device, device.card, lazy=True)
        return self._stack.enter_context(closing(watched))


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def hardware(request):
    with ExitStack() as stack:
        yield Hardware(request.param == "gpu", stack)

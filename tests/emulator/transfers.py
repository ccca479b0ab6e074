"""Moves whole arrays to and from any `Device`, waiting for each."""

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ninfer_cli.gpu.device import Device, Pointer


def put(device: Device, array: NDArray) -> Pointer:
    """A new allocation that holds `array`."""
    target = device.allocate(array.nbytes)
    staging = device.pinned(array.nbytes)
    staging[:] = np.frombuffer(array.tobytes(), np.uint8)
    device.upload(target, staging)
    device.mark()()
    return target


def get(device: Device, source: Pointer, shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray:
    staging = device.pinned(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    device.download(staging, source)
    device.mark()()
    return staging.view(dtype).reshape(shape).copy()

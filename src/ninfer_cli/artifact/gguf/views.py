"""Stored tensors as views of a GGUF file's, with what llama.cpp's converter did to them undone as they are read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.gguf.files import GgufTensor
from ninfer_cli.artifact.quant.formats import Floats


class View(Protocol):
    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out` with the tensor's bytes from `offset` on."""


@dataclass(frozen=True)
class InPlace:
    """The file's own bytes."""

    tensor: GgufTensor

    def read_into(self, offset: int, out: memoryview) -> None:
        self.tensor.file.read_into(self.tensor.offset + offset, out)


@dataclass(frozen=True)
class Gathered:
    """The file's bytes in another order: from every `period` units, it takes those that `order` names."""

    tensor: GgufTensor
    unit: int
    """The bytes of a unit, which is some rows or some whole quantisation blocks of a row."""
    order: NDArray[np.int64]
    period: int

    def read_into(self, offset: int, out: memoryview) -> None:
        first, skip = divmod(offset, self.unit)
        periods, indices = np.divmod(np.arange(first, -(-(offset + len(out)) // self.unit)), len(self.order))
        sources = periods * self.period + self.order[indices]
        lowest = int(sources.min())
        units = np.empty((int(sources.max()) + 1 - lowest, self.unit), np.uint8)
        InPlace(self.tensor).read_into(lowest * self.unit, units.reshape(-1).data)
        np.frombuffer(out, np.uint8)[:] = units.take(sources - lowest, axis=0).reshape(-1)[skip : skip + len(out)]


@dataclass(frozen=True)
class Computed:
    """A small tensor of 32-bit words, computed whole at every read."""

    make: Callable[[], NDArray[Any]]

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = self.make().tobytes()[offset : offset + len(out)]


def values_of(tensor: GgufTensor) -> Floats:
    """Read and decode all of a small tensor."""
    data = np.frombuffer(tensor.file.read(tensor.offset, tensor.bytes), np.uint8)
    return tensor.format.decode([data.reshape(-1, tensor.row_bytes)], tensor.shape[-1]).reshape(tensor.shape)

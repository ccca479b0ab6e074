"""The bytes of an artifact's tensors, as views of a GGUF file's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.gguf.tensors import GgufTensor
from ninfer_cli.artifact.quant.formats import ROW_SCALE_BYTES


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
        self.tensor.read_into(lowest * self.unit, units.reshape(-1).data)
        np.frombuffer(out, np.uint8)[:] = units.take(sources - lowest, axis=0).reshape(-1)[skip : skip + len(out)]


@dataclass(frozen=True)
class Computed:
    """A small tensor of 32-bit words, computed whole at every read."""

    make: Callable[[], NDArray[Any]]

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = self.make().tobytes()[offset : offset + len(out)]


@dataclass(frozen=True)
class Scaled:
    """A matrix with a scale after each row."""

    blocks: "View"
    row_bytes: int
    """The bytes of a row in `blocks`."""
    scales: GgufTensor
    rows_per_scale: int

    def read_into(self, offset: int, out: memoryview) -> None:
        size = self.row_bytes + ROW_SCALE_BYTES
        first, skip = divmod(offset, size)
        rows = np.arange(first, -(-(offset + len(out)) // size))
        if not np.isfinite(scales := self.scales.values()).all():
            raise self.scales.corrupt("is not finite")
        blocks = np.empty((len(rows), self.row_bytes), np.uint8)
        self.blocks.read_into(first * self.row_bytes, blocks.reshape(-1).data)
        parts = blocks, scales.astype("<f4")[rows // self.rows_per_scale, None].view(np.uint8)
        target = np.frombuffer(out, np.uint8)
        if len(out) == len(rows) * size:  # Loading reads whole rows, which need no second copy.
            np.concatenate(parts, axis=1, out=target.reshape(-1, size))
        else:
            target[:] = np.hstack(parts).reshape(-1)[skip : skip + len(out)]


View = GgufTensor | Gathered | Computed | Scaled
"""The source of a stored tensor's bytes."""

"""Input transforms: a matrix W that has one computes `W T x`, where T is orthogonal."""

from dataclasses import dataclass, field
from functools import cache, reduce
from typing import ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.quant.formats import Floats
from ninfer_cli.base.validate import MalformedError

ROTATION_BLOCK = 1024
_FACTOR = 32
"""The block's Hadamard matrix is the Kronecker square of one of this size."""


@dataclass(frozen=True)
class Rotation:
    """The transform `Hadamard(signs * x)`, applied to each block of `ROTATION_BLOCK` values."""

    role: ClassVar[str] = "hadamard_signs"
    data: bytes = field(repr=False)

    @classmethod
    def of(cls, values: Floats) -> Self:
        if len(values) % ROTATION_BLOCK:
            raise MalformedError(f"is not a multiple of {ROTATION_BLOCK} long")
        if not (np.abs(values) == 1).all():
            raise MalformedError("holds more than +1 and -1")
        return cls(values.astype(np.int8).tobytes())

    @property
    def signs(self) -> NDArray[np.int8]:
        return np.frombuffer(self.data, np.int8)

    def apply(self, rows: Floats) -> Floats:
        return _hadamard(rows * self.signs)

    def undo(self, rows: Floats) -> Floats:
        return _hadamard(rows) * self.signs


@dataclass(frozen=True)
class Permutation:
    """The transform `x[columns]`."""

    role: ClassVar[str] = "input_columns"
    data: bytes = field(repr=False)

    @classmethod
    def of(cls, values: Floats) -> Self:
        if not np.array_equal(np.sort(values), np.arange(len(values))):
            raise MalformedError("does not name each column once")
        return cls(values.astype(np.int32).tobytes())

    @property
    def columns(self) -> NDArray[np.int32]:
        return np.frombuffer(self.data, np.int32)

    def apply(self, rows: Floats) -> Floats:
        return rows.take(self.columns, axis=-1)

    def undo(self, rows: Floats) -> Floats:
        return rows.take(np.argsort(self.columns), axis=-1)


Transform: TypeAlias = Rotation | Permutation
"""`apply` multiplies each row by T, and `undo` by its inverse. So `undo(W)` is the matrix that takes x as it is."""

TRANSFORMS: dict[str, type[Transform]] = {Rotation.role: Rotation, Permutation.role: Permutation}


def _hadamard(rows: Floats) -> Floats:
    squares = (rows.reshape(-1, _FACTOR) @ _factor()).reshape(-1, _FACTOR, _FACTOR)
    result: Floats = (_factor() @ squares).reshape(rows.shape)
    result /= _FACTOR
    return result


@cache
def _factor() -> Floats:
    return reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * (_FACTOR.bit_length() - 1))

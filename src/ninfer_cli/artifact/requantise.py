"""Requantises matrices as their rows are read, so that none is ever whole in memory."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families.weights import EMBEDDING, HEAD
from ninfer_cli.artifact.parameter import Parameter, Tensor, TensorPart
from ninfer_cli.artifact.quant.formats import Q4, Q6, Bytes, Floats, Format
from ninfer_cli.artifact.quant.quantise import QUICK_SEARCH, UnrepresentableError, encode
from ninfer_cli.artifact.quant.transforms import Transform
from ninfer_cli.base.errors import NinferError

FORMAT_BY_BITS = {4: Q4, 6: Q6}
MTP_EXPERTS = r"mtp/layers/\d+/moe/experts/\d+/(gate|up|down)"
ENCODE_BLOCK = 1 << 19
"""The number of values encoded at a time: few enough for the CPU's cache, and enough to need the GIL seldom."""


@dataclass(frozen=True)
class _RecodedTensor(Tensor):
    source: Parameter = field(kw_only=True)
    transform: Transform | None = field(kw_only=True)

    def _fill_planes(self, first: int, count: int, planes: list[memoryview]) -> None:
        step = max(ENCODE_BLOCK // self.shape[1], 1)
        targets = [np.frombuffer(plane, np.uint8) for plane in planes]
        for row in range(0, count, step):
            for target, plane in zip(targets, self._encode(first + row, min(step, count - row)), strict=True):
                target[row * plane.shape[1] :][: plane.size] = plane.ravel()

    def _decode(self, begin: int, end: int) -> Floats:
        columns = self.shape[1]
        first = begin // columns
        values = self.format.decode(self._encode(first, -(-end // columns) - first), columns)
        return values.ravel()[begin - first * columns : end - first * columns]

    def _encode(self, first: int, count: int) -> tuple[Bytes, ...]:
        if self.transform == self.source.transform:
            values = self.source.stored.decode_rows(first, count)
        else:
            values = self.source.decode_rows(first, count)
            values = values if self.transform is None else self.transform.apply(values)
        try:
            return encode(self.format, values, QUICK_SEARCH)
        except UnrepresentableError:
            raise NinferError(
                f"{self.source.name} has a value that is not finite, or too large for {self.format.name}; "
                "download or convert the model again"
            ) from None


def recoded(parameter: Parameter, format: Format, transform: Transform | None) -> Parameter:
    """Return a view of a matrix as if it were stored in `format`, for an input with `transform`."""
    first = parameter.parts[0].tensor
    tensor = _RecodedTensor(first.id, parameter.shape, format, first.store, source=parameter, transform=transform)
    return Parameter(parameter.name, parameter.shape, (TensorPart(tensor, 0, prod(parameter.shape)),), transform)


class _Requantised(Artifact):
    def __init__(self, artifact: Artifact, formats: Mapping[str, Format]) -> None:
        """`formats` maps a regular expression for parameter names to their new format."""
        super().__init__(artifact.path, artifact.directory, artifact.store)
        self._artifact = artifact
        self._formats = formats

    def parameter(self, name: str, shape: Sequence[int]) -> Parameter:
        parameter = self._artifact.parameter(name, shape)
        for pattern, format in self._formats.items():
            if re.fullmatch(pattern, name) and format.size(shape) < parameter.stored_bytes:
                return recoded(parameter, format, parameter.transform)
        return parameter


def requantised(
    artifact: Artifact,
    embedding_bits: int | None = None,
    head_bits: int | None = None,
    mtp_expert_bits: int | None = None,
) -> Artifact:
    """Return a view of an artifact with fewer bits in these matrices. Those that would not shrink are unchanged."""
    wanted = {EMBEDDING: embedding_bits, HEAD: head_bits, MTP_EXPERTS: mtp_expert_bits}
    formats = {pattern: FORMAT_BY_BITS[bits] for pattern, bits in wanted.items() if bits is not None}
    return _Requantised(artifact, formats) if formats else artifact

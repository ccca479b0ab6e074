"""Parameters made in memory."""

import numpy as np
from ml_dtypes import bfloat16

from ninfer_cli.artifact.parameter import Parameter, Tensor, TensorPart
from ninfer_cli.artifact.quant.formats import BF16, GGUF_BLOCKS, ROW_SPLIT_COLUMNS, round_up
from ninfer_cli.artifact.quant.quantise import encode, pack
from ninfer_cli.artifact.synthetic.random_rows import random_rows

SPECIAL_SCALES = np.array([2.0**-24, -(2.0**-24), 1023 * 2.0**-24, 2.0**-14, 65504, -65504, 0, -1], np.float16)


class _Bytes:
    """The `Store` of one tensor."""

    def __init__(self, data):
        self._data = data

    def read_into(self, id, offset, out):
        np.frombuffer(out, np.uint8)[:] = self._data[offset : offset + len(out)]


def from_planes(format, shape, planes, name="weights", divisors=()):
    count = max(len(divisors), 1)
    data = np.zeros(format.size(shape, count), np.uint8)
    data[len(data) - 4 * len(divisors) :] = np.array(divisors, "<f4").view(np.uint8)
    for offset, plane in zip(format.plane_offsets(*shape), planes, strict=False):
        data[offset : offset + plane.size] = plane.ravel()
    return Parameter(
        name, shape, (TensorPart(Tensor(name, shape, format, _Bytes(data), count), 0, shape[0] * shape[1]),)
    )


def bf16_matrix(values):
    """The values need not be finite."""
    words = np.asarray(values, np.float32).astype(bfloat16, order="C")
    return from_planes(BF16, words.shape, [words.view(np.uint8)])


def random_matrix(format, rows, columns, random):
    """It keeps the size of what it multiplies."""
    if format.layout == GGUF_BLOCKS:
        return from_planes(format, (rows, columns), random_rows(format, rows, columns, columns**-0.5, random))
    values = random.standard_normal((rows, columns), np.float32) / np.float32(np.sqrt(columns))
    return from_planes(format, (rows, columns), encode(format, values))


def every_code(format, rows, columns, random):
    """Each code under each of `SPECIAL_SCALES`, and in the other rows random codes under any finite scale."""
    levels, padded = 1 << format.bits, round_up(columns, ROW_SPLIT_COLUMNS)
    codes = np.zeros((rows, padded), np.int8)
    codes[:, :columns] = random.integers(-levels // 2, levels // 2, (rows, columns))
    shape = rows, padded // format.group
    scales = (random.integers(0x7C00, size=shape) | random.integers(2, size=shape) << 15).astype(np.uint16)
    scales = scales.view(np.float16)
    run = -(-levels // columns)
    for index, scale in enumerate(SPECIAL_SCALES):
        own = slice(index * run, (index + 1) * run)
        codes[own, :columns] = np.resize(np.arange(-levels // 2, levels // 2), (run, columns))
        scales[own] = scale
    return from_planes(format, (rows, columns), [*pack(format, codes), scales.view(np.uint8)])


def joined(columns, *cuts):
    """A binding of several parts, each given as (a whole matrix, its first value, its end)."""
    parts = tuple(TensorPart(whole.parts[0].tensor, begin, end) for whole, begin, end in cuts)
    return Parameter("joined", (sum(part.end - part.begin for part in parts) // columns, columns), parts)

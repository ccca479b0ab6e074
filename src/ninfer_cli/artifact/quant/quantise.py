"""From fp32 values to stored planes. The grouped quantiser gives the same bytes as NInfer's `grouped_absmax`."""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.quant.formats import (
    BF16,
    Q2,
    ROW_SPLIT,
    ROW_SPLIT_COLUMNS,
    WORD_TYPES,
    Bytes,
    Floats,
    Format,
    round_up,
)

MIN_SCALE = np.float16(2.0**-24)


class UnrepresentableError(ValueError):
    """A value is NaN, infinite, or too large for the format."""


def largest_code(format: Format) -> int:
    """The code that a group's largest magnitude gets."""
    return (1 << (format.bits - 1)) - 1


def encode(format: Format, values: Floats) -> tuple[Bytes, ...]:
    """Encode [rows, columns] values as [rows, row bytes] planes, in a contiguous or row-split integer format."""
    if format.layout == ROW_SPLIT:
        codes, scales = quantise(format, values)
        return *pack(format, codes), scales.view(np.uint8)
    with np.errstate(over="ignore", invalid="ignore"):
        words = values.astype(ml_dtypes.bfloat16 if format == BF16 else WORD_TYPES[format], order="C")
        if not np.isfinite(words).all():
            raise UnrepresentableError
    return (words.view(np.uint8),)


def quantise(format: Format, values: Floats) -> tuple[NDArray[np.int8], NDArray[np.float16]]:
    """Return the codes [rows, padded columns] and the absmax scales [rows, groups]."""
    rows, columns = values.shape
    padded = np.zeros((rows, round_up(columns, ROW_SPLIT_COLUMNS)), np.float32)
    padded[:, :columns] = values
    groups = padded.reshape(rows, -1, format.group)
    top = largest_code(format)
    with np.errstate(over="ignore", invalid="ignore"):
        peaks = np.abs(groups).max(axis=2)
        scales = (peaks / np.float32(top)).astype(np.float16)
    if not np.isfinite(scales).all():
        raise UnrepresentableError
    scales[(scales == 0) & (peaks > 0)] = MIN_SCALE
    # Multiplying by the rounded reciprocal picks other codes than dividing would, now and then.
    groups *= (1 / np.where(scales == 0, 1, scales).astype(np.float32))[..., None]
    np.rint(padded, out=padded)
    np.clip(padded, -top if format.bits in (2, 8) else -top - 1, top, out=padded)
    return padded.astype(np.int8), scales


def pack(format: Format, codes: NDArray[np.int8]) -> tuple[Bytes, Bytes]:
    """Pack [rows, a multiple of 8] codes into the base and high planes."""
    words = (codes + np.int8(1) if format == Q2 else codes).view(np.uint8)
    if format.bits == 8:
        return words, words[:, :0]
    high = _pack_fields(words, 4, format.bits - 4) if format.bits > 4 else words[:, :0]
    return _pack_fields(words, 0, min(format.bits, 4)), high


def _pack_fields(words: Bytes, lowest: int, bits: int) -> Bytes:
    """Take `bits` bits from `lowest` up out of each word, and join consecutive ones into bytes, the first lowest."""
    fields = ((words >> lowest) & ((1 << bits) - 1)).astype(np.uint8, copy=False)
    if bits == 1:
        return np.packbits(fields, axis=1, bitorder="little")
    count = 8 // bits
    packed = fields[:, ::count].copy()
    for index in range(1, count):
        packed |= fields[:, index::count] << (index * bits)
    return packed

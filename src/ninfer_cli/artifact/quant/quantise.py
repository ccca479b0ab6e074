"""From fp32 values to stored planes. Without a search, grouped formats get the bytes of NInfer's `grouped_absmax`."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.quant.formats import (
    BF16,
    Q2,
    Q4,
    Q5,
    Q6,
    ROW_SPLIT,
    ROW_SPLIT_COLUMNS,
    WORD_TYPES,
    Bytes,
    Floats,
    Format,
    round_up,
)

MIN_SCALE = np.float16(2.0**-24)
SEARCHED = Q4, Q5, Q6
FULL_SEARCH = -1, -2 / 3, -1 / 3, 0, 1 / 3, 2 / 3
"""A search tries the scales that put a group's peak this many steps past the lowest code. The first is absmax's."""
QUICK_SEARCH = -1, 0
SEARCH_GROUPS = 2048
"""The groups searched at a time: few enough for the CPU's cache, and enough to need the GIL seldom."""


class UnrepresentableError(ValueError):
    """A value is NaN, infinite, or too large for the format."""


def largest_code(format: Format) -> int:
    """The code that a group's largest magnitude gets."""
    return (1 << (format.bits - 1)) - 1


def encode(
    format: Format, values: Floats, search: Sequence[float] = (), importance: Floats | None = None
) -> tuple[Bytes, ...]:
    """Encode [rows, columns] values as [rows, row bytes] planes, in a contiguous or row-split integer format."""
    if format.layout == ROW_SPLIT:
        codes, scales = quantise(format, values, search, importance)
        return *pack(format, codes), scales.view(np.uint8)
    with np.errstate(over="ignore", invalid="ignore"):
        words = values.astype(ml_dtypes.bfloat16 if format == BF16 else WORD_TYPES[format], order="C")
        if not np.isfinite(words).all():
            raise UnrepresentableError
    return (words.view(np.uint8),)


def quantise(
    format: Format, values: Floats, search: Sequence[float] = (), importance: Floats | None = None
) -> tuple[NDArray[np.int8], NDArray[np.float16]]:
    """Return the codes [rows, padded columns] and the scales [rows, groups].

    A scale gives its group's largest magnitude the largest code, unless a `SEARCHED` format is given a `search`.
    A search multiplies the errors in each column by its `importance`.
    """
    rows, columns = values.shape
    padded = np.zeros((rows, round_up(columns, ROW_SPLIT_COLUMNS)), np.float32)
    padded[:, :columns] = values
    groups = padded.reshape(rows, -1, format.group)
    top = largest_code(format)
    with np.errstate(over="ignore", invalid="ignore"):
        if search and format in SEARCHED:
            step = max(SEARCH_GROUPS // groups.shape[1], 1)
            found = [_search(groups[at : at + step], top, search, importance) for at in range(0, rows, step)]
            wide = np.concatenate(found)
        else:
            wide = np.abs(groups).max(axis=2) / np.float32(top)
        scales = wide.astype(np.float16)
    if not np.isfinite(scales).all():
        raise UnrepresentableError
    vanished = scales == 0
    scales[vanished] = MIN_SCALE * groups[vanished].any(axis=1)
    # Multiplying by the rounded reciprocal picks other codes than dividing would, now and then.
    groups *= (1 / np.where(scales == 0, 1, scales).astype(np.float32))[..., None]
    np.rint(padded, out=padded)
    np.clip(padded, -top if format.bits in (2, 8) else -top - 1, top, out=padded)
    return padded.astype(np.int8), scales


def _search(groups: Floats, top: int, overshoots: Sequence[float], importance: Floats | None) -> Floats:
    """Find the scales of `groups`, [rows, groups, values], for codes from `-top - 1` to `top`.

    The peak, the value of largest magnitude, goes to the negative side, which has one code more; so a scale may be
    negative. Each candidate gives codes, and the scale that fits those best is found by weighted least squares. An
    error is weighted by its value's size: plain squared error clips peaks, which costs a model more than it gains.
    """
    rows, count, size = groups.shape
    values = groups.reshape(-1, size).T.copy()  # NumPy reduces far faster across rows than along short ones.
    highest, lowest = values.max(axis=0), values.min(axis=0)
    units = np.where(highest > -lowest, -highest, -lowest)
    values /= np.where(units == 0, 1, units)
    weights = np.abs(values)
    if importance is not None:
        by_group = np.pad(importance, (0, count * size - len(importance))).reshape(count, size).T
        weights *= np.tile(by_group, rows)
    weighted = weights * values
    codes = np.empty_like(values)
    products, norms = np.empty((2, len(overshoots), rows * count), np.float32)
    for overshoot, product, norm in zip(overshoots, products, norms, strict=True):
        np.multiply(values, np.float32(top + 1 + overshoot), out=codes)
        np.rint(codes, out=codes)
        codes.clip(-top - 1, top, out=codes)
        np.einsum("ij,ij->j", weighted, codes, out=product)
        codes *= codes
        np.einsum("ij,ij->j", weights, codes, out=norm)
    fitted = products / np.where(norms == 0, 1, norms)
    best = (fitted * products).argmax(axis=0)  # A fit lowers the weighted error by this much.
    scales: Floats = units * fitted[best, np.arange(rows * count)]
    np.abs(scales, out=scales, where=best == 0)  # Absmax's codes are symmetric, so its scale can stay positive.
    return scales.reshape(rows, count)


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

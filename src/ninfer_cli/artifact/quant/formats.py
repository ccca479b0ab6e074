"""Weight formats: where a tensor's bytes lie, and the fp32 values they stand for.

A stored matrix is one or more row-major planes, each starting at a multiple of `ALIGNMENT`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from math import prod
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.quant import ggml_blocks

Bytes: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.float32]

ALIGNMENT = 256

CONTIGUOUS = "contiguous_le_v1"
ROW_SPLIT = "row_split_k128_v1"
ROW_SCALE = "row_scale_v1"
ROW_INTERLEAVED = "row_interleaved_v1"
BLOCK_SCALE = "block_scale_k16_m128x4_v1"
GGUF_BLOCKS = "gguf_blocks_v1"
GGUF_SCALED = "gguf_scaled_blocks_v1"

ROW_SPLIT_COLUMNS = 128
"""Row-split rows are padded to a multiple of this."""
TILE_ROWS, TILE_COLUMNS = 128, 64
"""Block scales are interleaved within tiles of this size."""
DIVISOR_BYTES = 4
ROW_SCALE_BYTES = 4
"""The size of the fp32 scale that ends a row of scaled blocks."""
E8M0_BIAS = 127

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Format:
    """A way to store values, named as in the file."""

    name: str
    layout: str
    bits: int
    """The bits of one value's code, without its scale."""
    group: int = 0
    """The columns that share a scale or make a ggml block, or 0 if the scales are not by group."""
    block_bytes: int = 0
    """The size of a ggml block."""

    @property
    def short_name(self) -> str:
        """The name that a device profile's keys use: q4, fp8, q4_k."""
        return self.name.removeprefix("gguf_") if self.block_bytes else self.name.split("_")[0]

    def row_bytes(self, columns: int) -> tuple[int, ...]:
        """Bytes of one row in each plane. Row-split formats have (base, high, scale), and high may be empty."""
        if self.layout == ROW_SPLIT:
            padded = round_up(columns, ROW_SPLIT_COLUMNS)
            base_bits = 4 if self.bits in (5, 6) else self.bits
            scales = padded // self.group * (1 if self == MXFP8 else 2)
            return padded * base_bits // 8, padded * (self.bits - base_bits) // 8, scales
        if self.layout == ROW_SCALE:
            return columns, 2
        if self.layout == ROW_INTERLEAVED:
            return (columns + 2,)
        if self.layout == GGUF_BLOCKS:
            return (columns // self.group * self.block_bytes,)
        if self.layout == GGUF_SCALED:
            return (columns // self.group * self.block_bytes + ROW_SCALE_BYTES,)
        if self.layout == BLOCK_SCALE:
            return columns // 2, columns // self.group
        return (columns * self.bits // 8,)

    def plane_offsets(self, rows: int, columns: int) -> tuple[int, ...]:
        """Where each plane of a matrix starts."""
        sizes = (round_up(rows * size, ALIGNMENT) for size in self.row_bytes(columns)[:-1])
        return 0, *accumulate(sizes)

    def planes_bytes(self, rows: int, columns: int) -> int:
        """Where the last plane of a matrix ends."""
        return self.plane_offsets(rows, columns)[-1] + rows * self.row_bytes(columns)[-1]

    def holds(self, shape: Sequence[int], divisors: int = 1) -> bool:
        """Whether a tensor of this shape can be stored."""
        if self.layout == BLOCK_SCALE:
            return len(shape) == 2 and shape[0] % (TILE_ROWS * divisors) == 0 and shape[1] % TILE_COLUMNS == 0
        if self.layout in (GGUF_BLOCKS, GGUF_SCALED):
            return divisors == 1 and len(shape) == 2 and shape[1] % self.group == 0
        return divisors == 1 and (self.layout == CONTIGUOUS or len(shape) == 2)

    def size(self, shape: Sequence[int], divisors: int = 1) -> int:
        """Bytes of a whole tensor."""
        if self.layout == CONTIGUOUS:
            return prod(shape) * self.bits // 8
        return self.planes_bytes(*shape) + (DIVISOR_BYTES * divisors if self.layout == BLOCK_SCALE else 0)

    def decode(self, planes: Sequence[Bytes], columns: int) -> Floats:
        """Decode [rows, row bytes] planes to [rows, columns]. Block scales come in whole tiles, undivided."""
        if self.layout == ROW_SPLIT:
            return _decode_row_split(self, *planes)[:, :columns]
        if self.layout == ROW_SCALE:
            codes, scales = planes
            return _e4m3()[codes] * _widen_bf16(scales)
        if self.layout == ROW_INTERLEAVED:
            return _e4m3()[planes[0][:, :columns]] * planes[0][:, columns:].copy().view("<f2").astype(np.float32)
        if self.layout == GGUF_BLOCKS:
            blocks = planes[0].reshape(-1, self.block_bytes)
            return ggml_blocks.decode(GGML_IDS[self], blocks).reshape(-1, columns)
        if self.layout == GGUF_SCALED:
            blocks, scales = np.split(planes[0], [-ROW_SCALE_BYTES], axis=1)
            scaled: Floats = UNSCALED[self].decode([blocks], columns) * scales.copy().view("<f4")
            return scaled
        if self.layout == BLOCK_SCALE:
            return _decode_block_scale(self, *planes)
        if self == BF16:
            return _widen_bf16(planes[0])
        return planes[0].view(WORD_TYPES[self]).astype(np.float32, copy=False)


BF16 = Format("bf16", CONTIGUOUS, 16)
FP16 = Format("fp16", CONTIGUOUS, 16)
FP32 = Format("fp32", CONTIGUOUS, 32)
INT32 = Format("int32", CONTIGUOUS, 32)
UINT16 = Format("uint16", CONTIGUOUS, 16)
Q4 = Format("q4_g64_fp16", ROW_SPLIT, 4, 64)
Q5 = Format("q5_g64_fp16", ROW_SPLIT, 5, 64)
Q6 = Format("q6_g64_fp16", ROW_SPLIT, 6, 64)
Q8 = Format("q8_g32_fp16", ROW_SPLIT, 8, 32)
T2 = Format("t2_g128_fp16", ROW_SPLIT, 2, 128)
Q2 = Format("q2_g64_fp16", ROW_SPLIT, 2, 64)
MXFP8 = Format("mxfp8", ROW_SPLIT, 8, 32)
FP8_ROWS = Format("fp8_e4m3fn_row_bf16", ROW_SCALE, 8)
FP8_INTERLEAVED = Format("fp8_e4m3fn_row_fp16", ROW_INTERLEAVED, 8)
NVFP4 = Format("nvfp4", BLOCK_SCALE, 4, 16)

GGML_TYPES = {0: FP32, 1: FP16, 30: BF16} | {
    id: Format(f"gguf_{name}", GGUF_BLOCKS, bits, values, size) for id, name, bits, values, size in ggml_blocks.TYPES
}
"""The formats by ggml's type id."""
GGML_IDS = {format: id for id, format in GGML_TYPES.items()}
MXFP4 = next(format for format in GGML_IDS if format.name == "gguf_mxfp4")
SCALED = {
    format: replace(format, name=f"{format.name}_scaled", layout=GGUF_SCALED)
    for format in (GGML_TYPES[ggml_blocks.NVFP4], GGML_TYPES[ggml_blocks.F8_E4M3])
}
"""The ggml types that come with a scale for the whole matrix, each with the format whose rows end in that scale."""
UNSCALED = {scaled: format for format, scaled in SCALED.items()}

FORMATS = {
    format.name: format
    for format in (*GGML_IDS, *UNSCALED, INT32, UINT16, Q4, Q5, Q6, Q8, T2, Q2, MXFP8, FP8_ROWS, FP8_INTERLEAVED, NVFP4)
}
WORD_TYPES = {FP16: "<f2", FP32: "<f4", INT32: "<i4", UINT16: "<u2"}
"""The contiguous formats that NumPy has a type for."""


def find_format(name: str, layout: str) -> Format | None:
    """The format of that name, if it is one that we read in that layout."""
    format = FORMATS.get(name)
    return format if format is not None and format.layout == layout else None


def untile_scales(scales: Bytes) -> Bytes:
    """Put the interleaved block scales of whole tiles, [rows, row bytes], in row-major order."""
    rows = len(scales)
    # Within a tile the order is row % 32, row // 32, and then a word with the row's four scales.
    tiles = scales.view(np.uint32).reshape(rows // TILE_ROWS, -1, 32, TILE_ROWS // 32)
    return np.ascontiguousarray(tiles.transpose(0, 3, 2, 1)).reshape(rows, -1).view(np.uint8)


def _widen_bf16(data: Bytes) -> Floats:
    words = data.view("<u2").astype(np.uint32)
    words <<= 16
    return words.view(np.float32)


@cache
def _e4m3() -> Floats:
    """The value of each E4M3FN byte."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    magnitude = np.where(exponent == 0, mantissa * 2.0**-9, (1 + mantissa / 8) * 2.0 ** (exponent - 7))
    magnitude[-1] = np.nan
    return np.concatenate([magnitude, -magnitude]).astype(np.float32)


def _unpack(data: Bytes, bits: int) -> Bytes:
    """Split each byte into fields of `bits` bits, the lowest first."""
    if bits == 1:
        return np.unpackbits(data, axis=1, bitorder="little")
    fields = np.empty((*data.shape, 8 // bits), np.uint8)
    for index in range(8 // bits):
        np.bitwise_and(data >> (index * bits), (1 << bits) - 1, out=fields[..., index])
    return fields.reshape(len(data), -1)


def _decode_row_split(format: Format, base: Bytes, high: Bytes, scales: Bytes) -> Floats:
    if format == MXFP8:
        scaled = np.ldexp(_e4m3()[base].reshape(*scales.shape, -1), scales[..., None].astype(np.int32) - E8M0_BIAS)
        return scaled.reshape(base.shape)
    if format.bits == 8:
        codes = base.view(np.int8)
    elif format == Q2:
        codes = _unpack(base, 2).view(np.int8) - np.int8(1)
    else:
        words = _unpack(base, min(format.bits, 4))
        if format.bits > 4:
            words |= _unpack(high, format.bits - 4) << 4
        spare = 8 - format.bits
        codes = (words << spare).view(np.int8) >> spare
    values = codes.astype(np.float32)
    groups = values.reshape(len(base), -1, format.group)
    groups *= scales.view("<f2").astype(np.float32)[..., None]
    return values


def _decode_block_scale(format: Format, codes: Bytes, scales: Bytes) -> Floats:
    rows, by_row = len(codes), untile_scales(scales)[..., None]
    groups: Floats = _E2M1[_unpack(codes, 4)].reshape(rows, -1, format.group) * _e4m3()[by_row]
    return groups.reshape(rows, -1)

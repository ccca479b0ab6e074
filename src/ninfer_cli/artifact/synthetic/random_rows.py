"""Random stored rows in any format, made without quantising: random codes, and scales that give a chosen spread."""

from functools import cache
from math import log2

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.quant.formats import (
    CONTIGUOUS,
    E8M0_BIAS,
    FP8_ROWS,
    GGUF_BLOCKS,
    GGUF_SCALED,
    MXFP8,
    NVFP4,
    ROW_SPLIT,
    ROW_SPLIT_COLUMNS,
    UNSCALED,
    Bytes,
    Format,
    round_up,
)
from ninfer_cli.artifact.quant.quantise import encode, largest_code, pack

SCALE_SPREAD = 0.3
FP8_DEVIATION = 64.0
NVFP4_SCALES = 0x68, 0x78
"""The range of the E4M3 bytes whose values are 64 to 240."""
NVFP4_DEVIATION = 428.0
"""The standard deviation of a random NVFP4 code times such a scale."""
SAMPLE_BLOCKS = 512

_SCALES_AT = {"gguf_q2_k": 80, "gguf_q3_k": 108, "gguf_q6_k": 208, "gguf_ptq1_0": 26}
"""The byte offset of a block's fp16 scale, where it is not 0."""
_MINIMUMS = {"gguf_q4_1": -7.5, "gguf_q5_1": -15.5, "gguf_q2_k": 1.5, "gguf_q4_k": 7.5, "gguf_q5_k": 15.5}
"""A block's fp16 minimum follows its scale. This multiple of the scale centres the values on zero."""


def random_rows(
    format: Format, rows: int, columns: int, deviation: float, random: np.random.Generator
) -> tuple[Bytes, ...]:
    """Make the [rows, row bytes] planes of values with a mean of zero and about this standard deviation.

    Rows are independent, and so are groups, blocks and planes. NVFP4 rows go with the divisor `nvfp4_divisor`.
    """
    if format.layout == CONTIGUOUS:
        return encode(format, random.standard_normal((rows, columns), np.float32) * np.float32(deviation))
    if format.layout == GGUF_BLOCKS:
        blocks = _blocks(format, rows * columns // format.group, deviation / _block_deviation(format), random)
        return (blocks.reshape(rows, -1),)
    if format.layout == GGUF_SCALED:
        [blocks] = random_rows(UNSCALED[format], rows, columns, FP8_DEVIATION, random)
        return (np.hstack([blocks, np.full((rows, 1), deviation / FP8_DEVIATION, "<f4").view(np.uint8)]),)
    if format.layout == ROW_SPLIT:
        return _row_split(format, rows, columns, deviation, random)
    if format == NVFP4:
        codes = random.integers(0, 256, (rows, columns // 2), np.uint8)
        return codes, random.integers(*NVFP4_SCALES, (rows, columns // format.group), np.uint8)
    codes, scales = _fp8_codes((rows, columns), random), _around(deviation / FP8_DEVIATION, (rows, 1), random)
    if format == FP8_ROWS:
        return codes, scales.astype(ml_dtypes.bfloat16).view(np.uint8)
    return (np.hstack([codes, scales.astype("<f2").view(np.uint8)]),)


def nvfp4_divisor(deviation: float) -> float:
    return NVFP4_DEVIATION / deviation


def _around(middle: float, shape: tuple[int, int], random: np.random.Generator) -> NDArray[np.float64]:
    return random.uniform(1 - SCALE_SPREAD, 1 + SCALE_SPREAD, shape) * middle


def _fp8_codes(shape: tuple[int, int], random: np.random.Generator) -> Bytes:
    menu = np.clip(random.standard_normal(128) * FP8_DEVIATION, -448, 448)
    codes: Bytes = np.concatenate([menu, -menu]).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    return np.take(codes, random.integers(0, 256, shape, np.uint8))


def _exponents(scale: float, shape: tuple[int, int], random: np.random.Generator) -> Bytes:
    """Sample E8M0 bytes on either side of `scale`."""
    return (random.random(shape) + log2(scale) + E8M0_BIAS).astype(np.uint8)


def _row_split(
    format: Format, rows: int, columns: int, deviation: float, random: np.random.Generator
) -> tuple[Bytes, ...]:
    shape = rows, round_up(columns, ROW_SPLIT_COLUMNS)
    groups, used = (rows, shape[1] // format.group), -(-columns // format.group)
    if format == MXFP8:
        base, exponents = _fp8_codes(shape, random), _exponents(deviation / FP8_DEVIATION, groups, random)
        base[:, columns:], exponents[:, used:] = 0, E8M0_BIAS
        return base, base[:, :0], exponents
    top = largest_code(format)
    codes = random.integers(-top, top + 1, shape, np.int8)
    scales = _around(deviation / (top * (top + 1) / 3) ** 0.5, groups, random).astype("<f2")
    codes[:, columns:], scales[:, used:] = 0, 0
    return *pack(format, codes), scales.view(np.uint8)


def _blocks(format: Format, count: int, scale: float, random: np.random.Generator) -> Bytes:
    """Any bytes are valid codes. Scales of either sign cancel whatever mean the codes have."""
    blocks = random.integers(0, 256, (count, format.block_bytes), np.uint8)
    scales = _around(scale, (count, 1), random) * random.choice([-1, 1], (count, 1))
    if format.name == "gguf_mxfp4":
        blocks[:, :1] = _exponents(scale, (count, 1), random)
    elif format.name == "gguf_nvfp4":
        blocks[:, :4] = _around(scale, (count, 4), random).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    elif format.name == "gguf_f8_e4m3":
        blocks[:] = scales.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    elif format.name == "gguf_iq1_m":  # its scale is the top four bits of each of the last four words
        nibbles = scales.astype("<f2").view("<u2") >> np.arange(0, 16, 4, dtype=np.uint16) & 15
        blocks[:, -7::2] = blocks[:, -7::2] & 15 | nibbles.astype(np.uint8) << 4
    else:
        factors = [1, _MINIMUMS[format.name]] if format.name in _MINIMUMS else [1]
        at = _SCALES_AT.get(format.name, 0)
        blocks[:, at : at + 2 * len(factors)] = (scales * factors).astype("<f2").view(np.uint8)
    return blocks


@cache
def _block_deviation(format: Format) -> float:
    """Measure the standard deviation of random blocks whose scales are around 1."""
    return float(format.decode([_blocks(format, SAMPLE_BLOCKS, 1, np.random.default_rng(0))], format.group).std())

"""The formats that packing rewrites, from random stored bytes to the weights that kernels see.

The embedding shows a row's weights in fp32, and one table holds every format. tests/artifact checks the host's side.
"""

from contextlib import closing
from dataclasses import dataclass

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ninfer_cli.artifact.quant import formats
from ninfer_cli.artifact.quant.formats import FORMATS, GGML_IDS, GGUF_BLOCKS, GGUF_SCALED, NVFP4, SCALED, UNSCALED
from ninfer_cli.artifact.quant.ggml_blocks import F8_E4M3, PTQ1_0, Q1_0, Q2_0
from ninfer_cli.artifact.synthetic.random_rows import random_rows
from ninfer_cli.ops.cuda.weights.decoders import DECODERS
from ninfer_cli.ops.cuda.weights.layout import stack, tile_bytes
from tests.emulator import EmulatedDevice
from tests.ops.cuda.support.devices import WatchedDevice, card
from tests.ops.cuda.support.probe import LIBRARY_TOKENS, Probe, prompt
from tests.ops.cuda.support.rounding import BF16_UNIT, FP32_SLACK, as_library_weights, assert_within, to_bf16
from tests.ops.cuda.support.weights import SPECIAL_SCALES, bf16_matrix, from_planes, joined

ROWS, COLUMNS = 32, 512
TRANSCODED = [format for format, name in DECODERS.items() if name.startswith("formats::")]
COMMON = [formats.T2, NVFP4, FORMATS["gguf_q4_k"], FORMATS["gguf_iq3_s"]]
FP16_UNIT = 2.0**-11
LARGEST = 1e30

ROUNDED = {"gguf_q6_k", "gguf_iq2_xs", "gguf_iq2_s"}
"""A code times its scale may have more bits than an operand."""
MINIMUMS = {
    # Where the scale and the minimum's scale lie, and (begin, end, byte) of what makes every code the middle one.
    "gguf_q4_1": (0, [(4, 20, 0x88)]),
    "gguf_q5_1": (0, [(4, 8, 0xFF), (8, 24, 0)]),
    "gguf_q2_k": (80, [(16, 80, 0xAA)]),
    "gguf_q4_k": (0, [(16, 144, 0x88)]),
    "gguf_q5_k": (0, [(16, 48, 0xFF), (48, 176, 0)]),
}


@dataclass
class Case:
    cut: tuple
    """For `joined`."""
    expected: np.ndarray
    rounded: np.ndarray | float = 0.0
    """The sum of the magnitudes that are rounded to operands."""
    slack: np.ndarray | float = 0.0
    underflow: np.ndarray | float = 0.0
    """Of fp16 operands."""

    def bound(self, card):
        unit = BF16_UNIT if card.has_bf16 else FP16_UNIT
        return 1.01 * unit * self.rounded + self.slack + (not card.has_bf16) * self.underflow


def dequantise(format, blocks):
    if GGML_IDS[format] in (Q1_0, Q2_0, F8_E4M3, PTQ1_0):
        return format.decode([blocks], format.group)
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType(GGML_IDS[format]))


def block_case(format, columns, random):
    count = ROWS * columns // format.group
    blocks = random.integers(0, 256, (4 * count, format.block_bytes), np.uint8)
    at, middle_codes = MINIMUMS.get(format.name, (None, ()))
    if at is not None:
        scales = random.standard_normal((len(blocks), 1)) * 2.0 ** random.integers(-22, 0, (len(blocks), 1))
        scales = (scales * random.uniform([0.5, -20], [1, 20], (len(blocks), 2))).astype("<f2")
        scales[:3] = (0, 0.5), (0.5, 0), (0, 0)
        blocks[:, at : at + 4] = scales.view(np.uint8)
    with np.errstate(all="ignore"):
        blocks = blocks[(np.abs(dequantise(format, blocks)) < LARGEST).all(axis=1)][:count]
    values = dequantise(format, blocks).reshape(ROWS, columns)
    case = Case((from_planes(format, values.shape, [blocks]), 0, values.size), values)
    if format.name in ROUNDED:
        case.rounded = np.abs(values)
    if at is not None:
        for begin, end, byte in middle_codes:
            blocks[:, begin:end] = byte
        case.rounded = np.abs(values) + np.abs(dequantise(format, blocks)).reshape(values.shape)
        units = np.abs(blocks[:, at : at + 4].copy().view("<f2").astype(np.float32)).max(axis=1)
        units = np.repeat(units, format.group).reshape(values.shape)
        case.slack, case.underflow = units * 2.0**-11, units * 2.0**-6
    return case


def scaled_case(format, columns, random):
    """The scale changes in the middle of a strip."""
    plain = block_case(UNSCALED[format], columns, random)
    [(tensor, _, _)] = plain.cut[0].parts
    tensor.read_rows(0, ROWS, blocks := np.empty(tensor.rows_bytes(ROWS), np.uint8))
    scales = np.array([3e-7, 1 / 3, -0.7, 9e4], "<f4").repeat(ROWS // 4)[:, None]
    values, rows = plain.expected * scales, np.hstack([blocks.reshape(ROWS, -1), scales.view(np.uint8)])
    return Case((from_planes(format, values.shape, [rows]), 0, values.size), values, slack=FP32_SLACK * np.abs(values))


def planar_case(format, columns, random):
    planes = random_rows(format, ROWS, columns, 1.0, random)
    if format.bits == 8:  # every code but the two that are not numbers
        planes[0][:, :columns] = random.choice([*range(0x7F), *range(0x80, 0xFF)], (ROWS, columns))
    if format == formats.Q2:
        planes[0][:] = random.integers(0, 256, planes[0].shape)
    if format.bits == 2:
        planes[2].view("<f2")[: len(SPECIAL_SCALES), 0] = SPECIAL_SCALES
    if format == formats.MXFP8:
        planes[2][:3, 0] = 0, 1, 200
    parameter = from_planes(format, (ROWS, columns), planes)
    return Case((parameter, 0, ROWS * columns), parameter.decode())


def nvfp4_matrix(columns, random, divisors=(3, 7e3)):
    rows = 128 * len(divisors)
    codes = random.integers(0, 256, (rows, columns // 2), np.uint8)
    scales = random.integers(0, 0x7F, (rows, columns // 16), np.uint8)
    return from_planes(NVFP4, (rows, columns), [codes, scales], divisors=divisors)


def nvfp4_case(columns, random):
    """The divisor changes in the middle of a strip."""
    parameter, first = nvfp4_matrix(columns, random), 120
    values = parameter.decode_rows(first, ROWS)
    return Case((parameter, first * columns, (first + ROWS) * columns), values, slack=FP32_SLACK * np.abs(values))


def make_case(format, columns, random):
    if format == NVFP4:
        return nvfp4_case(columns, random)
    return {GGUF_BLOCKS: block_case, GGUF_SCALED: scaled_case}.get(format.layout, planar_case)(format, columns, random)


def check(device, chosen, columns=COLUMNS, multiply=()):
    """`multiply` has the widths of passes whose one-hot tokens must get the embedding's weights from a GEMM."""
    random = np.random.default_rng(0)
    cases = [make_case(format, columns, random) for format in chosen]
    table, rows = joined(columns, *(case.cut for case in cases)), ROWS * len(cases)
    assert [segment.format for segment in stack([table]).shape.segments] == chosen
    probe = Probe(device, max((rows, *multiply)))
    ops = probe.ops
    matrix, one_hot = ops.matrix(table), ops.matrix(bf16_matrix(np.eye(rows, columns, columns - rows)))
    norm = ops.norm(np.full(columns, columns**-0.5, np.float32), 1e-12)

    def forward(batch):
        hidden = ops.embed(batch, matrix, norm)
        probe.keep_residual(hidden)
        if multiply:
            hidden = ops.embed(batch, one_hot, norm)
            probe.keep(*ops.linear(hidden, matrix))
        return hidden

    probe.start(forward, matrix)
    weights, *_ = probe.run(prompt(range(rows)))
    for format, case, actual in zip(chosen, cases, np.split(weights, len(cases)), strict=True):
        try:
            assert_within(actual, case.expected, case.bound(device.card))
        except AssertionError as error:
            raise AssertionError(f"{format.name}: {error}") from None
    for width in multiply:
        ids = np.arange(width) * 5 % rows
        multiplied = as_library_weights(weights, device.card) if width >= LIBRARY_TOKENS else weights
        assert_array_equal(probe.run(prompt(ids))[1], to_bf16(multiplied.T[columns - rows + ids]))


def test_common_formats(hardware):
    check(hardware.open(), COMMON)


@pytest.mark.slow
def test_every_format(hardware):
    check(hardware.open(), TRANSCODED)


@pytest.mark.slow
def test_with_fp16_operands():
    """Each kind of code and of scaling."""
    names = "q4_1", "q2_k", "q4_k", "q6_k", "iq4_xs", "iq1_m", "iq2_xs", "mxfp4", "f8_e4m3_scaled"
    device = EmulatedDevice(card(4, 64, 75))
    with closing(WatchedDevice(device, device.card, lazy=True)) as watched:
        check(watched, [formats.T2, formats.FP8_ROWS, NVFP4, *(FORMATS[f"gguf_{name}"] for name in names)])


@pytest.mark.slow
def test_gemms_see_the_same_weights(hardware):
    check(hardware.open(), COMMON, multiply=(8, LIBRARY_TOKENS))


@pytest.mark.slow
def test_gemms_see_the_same_signs_and_scaled_blocks(hardware):
    check(hardware.open(), [FORMATS["gguf_q1_0"], FORMATS["gguf_f8_e4m3"], *UNSCALED], multiply=(8, LIBRARY_TOKENS))


@pytest.mark.slow
def test_rows_that_end_inside_a_tile(hardware):
    check(
        hardware.open(),
        [formats.T2, formats.FP8_INTERLEAVED, FORMATS["gguf_q4_1"], SCALED[FORMATS["gguf_f8_e4m3"]]],
        columns=160,
    )


def test_rows_whose_side_would_have_two_divisors_are_rounded():
    parameter = nvfp4_matrix(64, np.random.default_rng(0))
    [segment] = stack([joined(64, (parameter, 124 * 64, 140 * 64))]).shape.segments
    assert segment.format == formats.BF16


@pytest.mark.parametrize("format", TRANSCODED, ids=lambda format: format.name)
def test_tiles_are_about_as_large_as_stored_rows(format):
    most = {"gguf_iq1_s": 1.2, "gguf_ptq1_0": 1.29, "gguf_q1_0": 2}.get(format.name, 1.16)
    assert tile_bytes(format) * 8 * 80 <= most * format.size((128, 5120))

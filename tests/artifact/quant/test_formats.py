"""Decoders against the format's definition, value by value, and quantisers against the decoders."""

from operator import attrgetter

import gguf
import ml_dtypes
import numpy as np
import pytest

from ninfer_cli.artifact.parameter import Parameter, Tensor, TensorPart
from ninfer_cli.artifact.quant.formats import (
    BF16,
    FORMATS,
    FP8_INTERLEAVED,
    FP8_ROWS,
    FP16,
    FP32,
    GGML_IDS,
    INT32,
    MXFP8,
    NVFP4,
    Q2,
    Q4,
    Q5,
    Q6,
    Q8,
    SCALED,
    T2,
    UINT16,
)
from ninfer_cli.artifact.quant.quantise import UnrepresentableError, encode, quantise
from ninfer_cli.artifact.synthetic.random_rows import nvfp4_divisor, random_rows

NAME = attrgetter("name")
NOT_IN_PACKAGE = "q1_0", "q2_0", "f8_e4m3", "ptq1_0"
GROUPED = pytest.mark.parametrize("format", [Q4, Q5, Q6, Q8], ids=NAME)


class Memory:
    def __init__(self, data):
        self.data = data

    def read_into(self, id, offset, out):
        out[:] = self.data[offset : offset + len(out)]


def stored(format, shape, planes, tail=b"", divisors=1):
    """A parameter whose planes are laid out here, without the format's help."""
    data = b""
    for plane in planes:
        data += bytes(-len(data) % 256) + plane.tobytes()
    assert format.size(shape, divisors) == len(data + tail)
    tensor = Tensor("t", shape, format, Memory(data + tail), divisors)
    return Parameter("p", shape, (TensorPart(tensor, 0, shape[0] * shape[1]),))


def e4m3(codes):
    return codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)


@pytest.mark.parametrize(
    ("format", "shape", "size"),
    [
        (Q5, (2, 130), 528),
        (Q4, (7168, 5120), 19_496_960),
        (Q5, (7168, 5120), 24_084_480),
        (Q6, (248_320, 5120), 993_280_000),
        (Q8, (248_320, 5120), 1_350_860_800),
        (FP8_ROWS, (14_336, 5120), 73_428_992),
        (NVFP4, (14_336, 5120), 41_287_684),
        (FP32, (), 4),
    ],
)
def test_sizes(format, shape, size):
    assert format.size(shape) == size


@GROUPED
def test_row_split_with_padding_and_negative_and_subnormal_scales(format):
    random, bits = np.random.default_rng(0), format.bits
    base = random.integers(0, 256, (3, 256 if bits == 8 else 128), np.uint8)
    high = random.integers(0, 256, (3, 0 if bits == 8 else 32 * (bits - 4)), np.uint8)
    scales = random.standard_normal((3, 256 // format.group)).astype("<f2")
    scales[0, :2] = -1.5, 2.0**-24
    expected = np.empty((3, 130), np.float32)
    for n, k in np.ndindex(expected.shape):
        word = int(base[n, k]) if bits == 8 else int(base[n, k // 2]) >> 4 * (k % 2) & 15
        if bits == 5:
            word += 16 * (int(high[n, k // 8]) >> k % 8 & 1)
        if bits == 6:
            word += 16 * (int(high[n, k // 4]) >> 2 * (k % 4) & 3)
        expected[n, k] = (word - (word >> (bits - 1) << bits)) * float(scales[n, k // format.group])
    assert np.array_equal(stored(format, (3, 130), [base, high, scales]).decode(), expected)


def test_fp8_rows_with_every_code():
    codes = np.array([range(0x7F), range(0x80, 0xFF)], np.uint8)
    scales = np.array([[0.5], [3]], ml_dtypes.bfloat16)
    expected = e4m3(codes) * scales.astype(np.float32)
    assert np.array_equal(stored(FP8_ROWS, codes.shape, [codes, scales]).decode(), expected)


def test_fp8_rows_that_end_in_their_scales():
    codes = np.array([range(0x7F), range(0x80, 0xFF)], np.uint8)
    scales = np.array([[0.5], [3]], "<f2")
    parameter = stored(FP8_INTERLEAVED, codes.shape, [np.hstack([codes, scales.view(np.uint8)])])
    assert np.array_equal(parameter.decode(), e4m3(codes) * scales)
    assert np.array_equal(parameter.decode_rows(1, 1), e4m3(codes[1:]) * 3)


@pytest.mark.parametrize(("format", "levels"), [(T2, {0: 0, 1: 1, 3: -1}), (Q2, {0: -1, 1: 0, 2: 1, 3: 2})])
def test_two_bits(format, levels):
    random = np.random.default_rng(0)
    words = random.choice(list(levels), (3, 256))
    base = (words.reshape(3, -1, 4) << [0, 2, 4, 6]).sum(axis=2).astype(np.uint8)
    scales = random.standard_normal((3, 256 // format.group)).astype("<f2")
    expected = [[levels[words[n, k]] * float(scales[n, k // format.group]) for k in range(130)] for n in range(3)]
    assert stored(format, (3, 130), [base, scales]).decode().tolist() == expected


def test_mxfp8():
    codes = np.resize(np.array([*range(0x7F), *range(0x80, 0xFF)], np.uint8), (2, 128))
    exponents = np.array([[0, 1, 120, 127], [128, 140, 200, 127]], np.uint8)
    expected = e4m3(codes) * 2.0 ** (exponents.repeat(32, axis=1) - 127.0)
    assert np.array_equal(stored(MXFP8, (2, 120), [codes, exponents]).decode(), expected[:, :120])


@pytest.mark.parametrize("format", [each for each in GGML_IDS if each.short_name not in NOT_IN_PACKAGE], ids=NAME)
def test_ggml_types_are_those_of_the_gguf_package(format):
    type = gguf.GGMLQuantizationType(GGML_IDS[format])
    assert type.name == {FP16: "F16", FP32: "F32"}.get(format, format.short_name.upper())
    [blocks] = random_rows(format, 3, 512, 1.0, np.random.default_rng(0))
    assert np.array_equal(stored(format, (3, 512), [blocks]).decode_rows(1, 2), gguf.dequantize(blocks, type)[1:])


def test_q1_0():
    [block] = random_rows(FORMATS["gguf_q1_0"], 1, 128, 1.0, np.random.default_rng(0))[0]
    scale = float(block[:2].view("<f2")[0])
    expected = [scale if int(block[2 + j // 8]) >> j % 8 & 1 else -scale for j in range(128)]
    assert stored(FORMATS["gguf_q1_0"], (1, 128), [block]).decode().tolist() == [expected]


def test_f8_e4m3():
    values = stored(FORMATS["gguf_f8_e4m3"], (2, 3), [np.array([0, 1, 0x38, 0x7E, 0x88, 0xC3], np.uint8)]).decode()
    assert values.tolist() == [[0, 2**-9, 1], [448, -(2**-6), -2.75]]


@pytest.mark.parametrize("format", SCALED, ids=NAME)
def test_scaled_blocks(format):
    [blocks], scales = random_rows(format, 3, 128, 1.0, np.random.default_rng(0)), np.array([[1e-7], [0.3], [5]], "<f4")
    parameter = stored(SCALED[format], (3, 128), [np.hstack([blocks, scales.view(np.uint8)])])
    assert np.array_equal(parameter.decode(), stored(format, (3, 128), [blocks]).decode() * scales)


def test_q2_0():
    [block] = random_rows(FORMATS["gguf_q2_0"], 1, 64, 1.0, np.random.default_rng(0))[0]
    scale = float(block[:2].view("<f2")[0])
    expected = [scale * ((int(block[2 + j // 4]) >> 2 * (j % 4) & 3) - 1) for j in range(64)]
    assert stored(FORMATS["gguf_q2_0"], (1, 64), [block]).decode().tolist() == [expected]


def test_ptq1_0():
    [block] = random_rows(FORMATS["gguf_ptq1_0"], 1, 128, 1.0, np.random.default_rng(0))[0]
    expected = np.full(128, np.nan)
    for first_value, first_byte, count, digits in (0, 0, 16, 5), (80, 16, 8, 5), (120, 24, 2, 4):
        for t, m in np.ndindex(digits, count):
            expected[first_value + count * t + m] = ((int(block[first_byte + m]) * 3**t & 255) * 3 >> 8) - 1
    expected *= float(block[26:].view("<f2")[0])
    assert np.array_equal(stored(FORMATS["gguf_ptq1_0"], (1, 128), [block]).decode(), [expected])


def test_uint16():
    assert stored(UINT16, (1, 2), [np.array([7, 65535], "<u2")]).decode().tolist() == [[7, 65535]]


def test_rows_are_whole_blocks():
    assert FORMATS["gguf_q4_k"].holds((3, 512))
    assert not FORMATS["gguf_q4_k"].holds((4, 384))


@pytest.mark.parametrize("format", [each for each in FORMATS.values() if each not in (INT32, UINT16)], ids=NAME)
def test_random_rows_have_the_spread_that_is_asked_for(format):
    values = format.decode(random_rows(format, 128, 512, 0.02, np.random.default_rng(0)), 512)
    values = values / (nvfp4_divisor(0.02) if format == NVFP4 else 1)
    assert values.std() == pytest.approx(0.02, rel=0.1)
    assert abs(values.mean()) < 0.001


def test_nvfp4_with_two_divisors():
    random, (rows, columns) = np.random.default_rng(0), (256, 128)
    codes = random.integers(0, 256, (rows, columns // 2), np.uint8)
    scales = random.integers(0, 0x7F, rows * columns // 16, np.uint8)
    divisors = np.array([3, 7], "<f4")
    n, k = np.indices((rows, columns))
    nibbles = (codes[n, k // 2] >> 4 * (k % 2) & 15).astype(np.uint8)
    at = (n // 128 * (columns // 64) + k // 64) * 512 + n % 32 * 16 + n % 128 // 32 * 4 + k // 16 % 4
    expected = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * e4m3(scales)[at] / divisors[n // 128]
    parameter = stored(NVFP4, (rows, columns), [codes, scales], divisors.tobytes(), divisors=2)
    assert np.array_equal(parameter.decode(), expected)
    assert np.array_equal(parameter.decode_rows(130, 3), expected[130:133])


@pytest.mark.parametrize(("format", "type"), [(BF16, ml_dtypes.bfloat16), (FP16, "<f2"), (FP32, "<f4"), (INT32, "<i4")])
def test_contiguous(format, type):
    words = (np.random.default_rng(0).standard_normal((3, 5)) * 100).astype(type)
    assert np.array_equal(stored(format, (3, 5), [words]).decode(), words.astype(np.float32))
    assert encode(format, words.astype(np.float32))[0].tobytes() == words.tobytes()


@GROUPED
def test_quantising_errs_by_half_a_step_and_pads_with_zeros(format):
    values = np.random.default_rng(0).standard_normal((5, 130), np.float32)
    codes, scales = quantise(format, values)
    steps = np.repeat(scales.astype(np.float32), format.group, axis=1)[:, :130]
    decoded = stored(format, values.shape, encode(format, values)).decode()
    assert np.array_equal(decoded, codes[:, :130] * steps)
    assert (np.abs(decoded - values) <= 0.5001 * steps).all()
    assert np.abs(codes[:, : format.group]).max(axis=1).tolist() == [2 ** (format.bits - 1) - 1] * 5
    assert not codes[:, 130:].any()
    assert not scales[:, -1].any()


def test_ties_go_to_the_even_code():
    codes, scales = quantise(Q4, np.array([[7, 0.5, 1.5, 2.5, -0.5, -3.5]], np.float32))
    assert (codes[0, :6].tolist(), scales[0].tolist()) == ([7, 0, 2, 2, 0, -4], [1, 0])


def test_codes_come_from_the_reciprocal_of_the_scale():
    values = np.float32(41) * np.array([[7, 1.5, 3.5, 5.5]], np.float32)
    expected = np.rint(values * (np.float32(1) / np.float32(41)))
    assert not np.array_equal(expected, np.rint(values / 41))
    assert np.array_equal(quantise(Q4, values)[0][:, :4], expected)


@pytest.mark.parametrize(("format", "low", "high"), [(Q4, -8, 7), (Q8, -127, 127)])
def test_tiny_scales(format, low, high):
    peak = 1.4 * high * 2.0**-24
    codes, scales = quantise(format, np.array([[peak, -peak], [1e-12, 0]], np.float32))
    assert scales[:, 0].tolist() == [2.0**-24] * 2
    assert codes[:, :2].tolist() == [[high, low], [0, 0]]


@pytest.mark.parametrize("format", [Q4, Q8, BF16])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 3.4e38])
def test_values_that_cannot_be_stored_are_refused(format, value):
    with pytest.raises(UnrepresentableError):
        encode(format, np.array([[1, value]], np.float32))

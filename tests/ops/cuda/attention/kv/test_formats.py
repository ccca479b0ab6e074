"""The formats besides int8: what they store against their definitions, and attention over that against float64."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.gpu.compile.nvrtc import compile_kernel
from ninfer_cli.ops.batch import PAGE_TOKENS
from ninfer_cli.ops.cuda.attention import configs as attention_configs
from ninfer_cli.ops.cuda.attention import launch as launcher
from ninfer_cli.ops.cuda.attention.codecs import CODECS
from ninfer_cli.ops.reference.kv_formats import KV_FORMATS
from tests.emulator import EmulatedDevice
from tests.ops.cuda.attention.heads import LLAMA, QWEN, WIDE, attend, prepared
from tests.ops.cuda.attention.kv.definitions import CODINGS, FORMATS, ROOTS, ROTATE_VALUES, through
from tests.ops.cuda.attention.kv.inputs import random_inputs
from tests.ops.cuda.attention.kv.int8_format import rotate
from tests.ops.cuda.attention.kv.layers import on_reference, shrink_slices, start_layer, whole_span
from tests.ops.cuda.attention.kv.pages import stored
from tests.ops.cuda.support.devices import WatchedDevice, card
from tests.ops.cuda.support.rounding import BF16_UNIT, DEVIATIONS, FP32_SLACK, assert_within, to_bf16
from tests.ops.cuda.support.sequences import alone
from tests.support.backends import rms

TOKEN_BYTES = {"fp8": 516, "rk8v4": 408, "k8v4": 402, "nvfp4": 288, "rk4v4": 280, "rk2v4-e8": 216}
TIES = 0.01
"""The fraction of keys that fp32 may round the other way, where quantising takes a square root or a search."""
PASSES = (1, 2, 60, 1, 1, 2, 40, 1)
SCALE_ROUNDINGS = 2
"""How far past bf16's bound the rounding of a scale, and then of its products, may take attention."""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


CASES = [
    ("rk4v4", LLAMA),
    slow("rk4v4", QWEN),
    slow("nvfp4", QWEN),
    slow("k8v4", LLAMA),
    slow("fp8", WIDE),
    slow("rk8v4", WIDE),
    slow("rk2v4-e8", LLAMA),
]
"""Each coding of keys and of values, and each size of head."""


def hard_heads(kv_heads, size, tokens=24):
    """Values with exact fp32 sums, magnitudes past both ends of every kind of scale, and halves that make ties."""
    random = np.random.default_rng(0)
    shape, sizes = (tokens, kv_heads, size), np.rint(np.linspace(-36, 24, tokens))[:, None, None]
    heads = random.integers(-200, 200, shape) * 2.0 ** (
        sizes + random.integers(0, 3, (*shape[:2], size // 16)).repeat(16, -1)
    )
    heads[0] = 0
    heads[1] = random.integers(-14, 14, shape[1:]) * 1.5
    heads[1, :, ::16] = 21
    heads[2, :, 8:16] = 0
    return to_bf16(heads)


def rotated_in_fp32(heads):
    root = np.sqrt(heads.shape[-1])
    return (rotate(heads) * root).astype(np.float32) * (1 / np.float32(root))


def assert_quantised(actual, coding, heads):
    assert np.mean(actual != through(coding, heads)) <= (TIES if coding in ("Lloyd", "E8") else 0)


def run(device, kv_dtype, heads, inputs, lengths, first_page=0, positions=None, after_nan=False):
    """The outputs, and the keys and values that the pages then hold."""
    tokens = sum(lengths)
    probe, layer, _ = start_layer(device, heads, heads.attention(), alone(*lengths), kv_dtype, first_page)
    table = first_page + np.arange(pages_for(tokens), dtype=np.int32)[::-1]
    for fed in [[rows * np.nan for rows in inputs]] * after_nan + [inputs]:
        outputs = []
        for length, end in zip(lengths, np.cumsum(lengths).tolist(), strict=True):
            span = replace(whole_span(length, positions), start=end - length, pages=table[: pages_for(end)])
            outputs += probe.run([span], *(rows[end - length : end] for rows in fed))
    return np.concatenate(outputs), stored(device, layer, kv_dtype, heads, table, tokens)


def attended(kv_dtype, heads, query, keys, values):
    """The outputs before any gate, and their bounds, as [tokens, heads, size]."""
    attention, positions = heads.attention(), np.tile(np.arange(len(query)), (3, 1))
    queries = rotate(prepared(attention, query, attention.query_norm, positions))
    own = np.arange(heads.heads) * heads.kv_heads // heads.heads
    results = [attend(each, keys[:, at], values[:, at]) for each, at in zip(queries, own, strict=True)]
    outputs, bounds = np.transpose(results, (1, 2, 0, 3))
    if kv_dtype in ROTATE_VALUES:
        return rotate(outputs), np.broadcast_to(rms(bounds, axis=-1)[..., None], bounds.shape)
    return outputs, bounds


def check(device, kv_dtype, heads, lengths=PASSES, **settings):
    (inputs,) = random_inputs(heads, [sum(lengths)])
    actual, (keys, values) = run(device, kv_dtype, heads, inputs, lengths, **settings)
    expected, bound = (each.reshape(actual.shape) for each in attended(kv_dtype, heads, inputs[0], keys, values))
    opened = 1 / (1 + np.exp(-inputs[3].astype(np.float64))) if heads.gated else 1
    bound = SCALE_ROUNDINGS * bound + (DEVIATIONS * BF16_UNIT / 3 + FP32_SLACK) * np.abs(expected)
    assert_within(actual, expected * opened, bound * opened)
    reference = on_reference(heads.attention(), *inputs[:3], kv_dtype=kv_dtype)[0]
    assert rms(expected - reference) <= 0.02 * rms(reference), "only a few codes may be rounded the other way"


@pytest.mark.parametrize(("kv_dtype", "heads"), CASES, ids=str)
def test_the_kernel_stores_the_format(hardware, kv_dtype, heads):
    heads = replace(heads, normed=False) if heads.normed else heads
    hard = hard_heads(heads.kv_heads, heads.size)
    inputs = [np.zeros((len(hard), width), np.float32) for width in heads.widths]
    inputs[1:3] = 2 * [hard.reshape(len(hard), -1)]
    unturned = np.zeros((3, len(hard)), np.int32)
    outputs, (keys, values) = run(hardware.open(4, 99), kv_dtype, heads, inputs, [len(hard)], positions=unturned)
    assert_quantised(keys, FORMATS[kv_dtype][0], rotated_in_fp32(hard))
    assert_quantised(values, FORMATS[kv_dtype][1], rotated_in_fp32(hard) if kv_dtype in ROTATE_VALUES else hard)
    assert np.isfinite(outputs).all()


@pytest.mark.parametrize(("kv_dtype", "heads"), CASES, ids=str)
def test_attention_in_pages_that_held_nan(hardware, kv_dtype, heads):
    check(hardware.open(4, 99), kv_dtype, heads, after_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("kv_dtype", ["rk4v4", "k8v4", "rk2v4-e8"])
def test_wide_passes_go_slice_by_slice(hardware, monkeypatch, kv_dtype):
    shrink_slices(monkeypatch, LLAMA, pages=1)
    device = hardware.open(1, 99)
    check(device, kv_dtype, LLAMA, (100, 70), after_nan=True)
    assert "attention_dequantise" in device.names


@pytest.mark.gpu
@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
@pytest.mark.parametrize("kv_dtype", TOKEN_BYTES)
def test_the_largest_heads_at_every_width(hardware, monkeypatch, kv_dtype):
    shrink_slices(monkeypatch, QWEN, pages=2)
    check(hardware.open(32), kv_dtype, QWEN, (400, 1, 4, 8, 16, 100), after_nan=True)


@pytest.mark.parametrize(("kv_dtype", "heads"), CASES, ids=str)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_one_number_that_is_not_finite_reaches_the_output(hardware, kv_dtype, heads):
    for spoiled, poison in ((1, np.inf), (2, np.nan)):
        (inputs,) = random_inputs(heads, [23])
        inputs[spoiled][1, 9] = poison
        actual, _ = run(hardware.open(4, 99), kv_dtype, heads, inputs, (2, 20, 1))
        for output in (actual, on_reference(heads.attention(), *inputs[:3], kv_dtype=kv_dtype)[0]):
            assert np.isnan(output[1:, 9]).all()


@pytest.mark.slow
@pytest.mark.parametrize("kv_dtype", ["rk4v4", "rk2v4-e8", "k8v4"])
def test_fp16_operands(kv_dtype):
    turing = card(2, 64, capability=75)
    with closing(WatchedDevice(EmulatedDevice(turing), turing, lazy=True)) as device:
        check(device, kv_dtype, LLAMA, (1, 2, 2, 1))
        huge = hard_heads(LLAMA.kv_heads, LLAMA.size, tokens=5).reshape(5, -1)
        outputs, _ = run(device, kv_dtype, LLAMA, [np.ones((5, LLAMA.widths[0])), huge, huge], (1, 2, 2))
    assert np.isfinite(outputs).all(), "what is past fp16's range saturates"


@pytest.mark.gpu
@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
def test_pages_past_four_gibibytes(hardware):
    first_page = 2**32 // (CODECS["rk4v4"].page_bytes(QWEN.size) * QWEN.kv_heads) + 1
    check(hardware.open(4, 99), "rk4v4", QWEN, first_page=first_page)


@pytest.mark.parametrize("size", [64, 256])
@pytest.mark.parametrize("coding", CODINGS)
def test_the_reference_stores_what_a_coding_decodes_to(coding, size):
    kv_dtype, plane = next((name, codings.index(coding)) for name, codings in FORMATS.items() if coding in codings)
    function = KV_FORMATS[kv_dtype].stored_values if plane else KV_FORMATS[kv_dtype].stored_keys
    heads = hard_heads(1, size)
    heads[3:] = rotated_in_fp32(heads[3:])
    heads = heads[2:] if coding == "E8" else heads  # Few different values make many roots equally near.
    assert_quantised(function(heads), coding, heads)


@pytest.mark.parametrize(("kv_dtype", "token_bytes"), TOKEN_BYTES.items())
def test_bytes_in_a_page(kv_dtype, token_bytes):
    assert CODECS[kv_dtype].page_bytes(256) == PAGE_TOKENS * token_bytes


@pytest.mark.slow
def test_the_table_of_roots_is_in_the_compiled_kernel():
    """The emulator cannot show this: NVRTC drops some initialisers without a word."""
    shape = attention_configs.AttentionShape(1, 1, 64, "rk2v4-e8")
    plain = {"by_index": False, "biased": False, "normed": False, "values_normed": False}
    kernel = launcher._prepare_kernel(shape, 64, **plain, warp_heads=1, first_head=0)
    nibbles = ((4 * ROOTS + 8) @ 16 ** np.arange(8)).astype(np.uint32)
    assert nibbles.tobytes() in compile_kernel(kernel, 90).cubin

"""What the int8 cache holds, bit for bit."""

import numpy as np
import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.ops.batch import PAGE_TOKENS
from ninfer_cli.ops.config import KV_DTYPES
from ninfer_cli.ops.cuda.attention.codecs import CODECS
from ninfer_cli.ops.reference.attention import AttentionLayer
from ninfer_cli.ops.reference.kv_formats import KV_FORMATS
from tests.emulator.transfers import get
from tests.ops.cuda.attention.heads import Heads
from tests.ops.cuda.attention.kv import int8_format
from tests.ops.cuda.attention.kv.layers import on_reference, start_layer, whole_span
from tests.ops.cuda.support.devices import DryDevice, card
from tests.ops.cuda.support.probe import Probe
from tests.ops.cuda.support.rounding import to_bf16
from tests.ops.cuda.support.sequences import alone

TOKENS = 70
UNTURNED = np.zeros((3, TOKENS), np.int32)
SIZES = (64, 128, 256)


def plain_heads(size):
    return Heads(2, 2, size, 64, gated=False, normed=False)


def hard_inputs(size):
    """Keys whose sums are exact in fp32, and values at every edge of the format. Both are [tokens, 2, size]."""
    random, shape = np.random.default_rng(0), (TOKENS, 2, size)
    keys = random.integers(-200, 200, shape) * 2.0 ** random.integers(-24, 24, (TOKENS, 2, 1))
    keys[0] = 0
    magnitudes = 2.0 ** random.integers(-30, 30, (TOKENS, 2, size // int8_format.GROUP))
    values = random.normal(size=shape) * np.repeat(magnitudes, int8_format.GROUP, axis=-1)
    values[0] = 0
    values[1] = random.integers(-127, 127, shape[1:]) + 0.5  # ties, under a scale of 1
    values[1, :, :: int8_format.GROUP] = -127
    values[2] = 3 * (random.integers(-42, 42, shape[1:]) + 0.5)  # ties, under a scale of 3 that has no exact inverse
    values[2, :, :: int8_format.GROUP] = 381
    values[3] = random.uniform(-3e38, 3e38, shape[1:])
    values[4] = random.choice([-127, 127], shape[1:]) * 1.25 * 2.0**-24  # the scale rounds far down, so codes clamp
    return to_bf16(keys), to_bf16(values)


def cached(device, size, keys, values):
    """(codes, scales) of the keys and of the values, read from the device's pages."""
    heads = plain_heads(size)
    probe, layer, _ = start_layer(device, heads, heads.attention(), alone(TOKENS))
    probe.run([whole_span(TOKENS, UNTURNED)], *(rows.reshape(TOKENS, -1) for rows in (0 * keys, keys, values)))
    plane = [("codes", np.uint8, (PAGE_TOKENS, size // 16, 8, 2)), ("scales", np.float16, (size // 64, PAGE_TOKENS))]
    pages = get(device, layer.cache.pointer, (pages_for(TOKENS), heads.kv_heads, 2), np.dtype(plane))
    codes = pages["codes"].transpose(2, 0, 3, 1, 4, 6, 5).reshape(2, -1, heads.kv_heads, size).astype(np.int64) - 128
    scales = pages["scales"].transpose(2, 0, 4, 1, 3).reshape(2, -1, heads.kv_heads, size // 64)
    return list(zip(codes[:, :TOKENS], scales[:, :TOKENS], strict=True))


@pytest.mark.parametrize("size", SIZES)
def test_the_kernel_stores_the_format(hardware, size):
    keys, values = hard_inputs(size)
    expected = int8_format.encode(int8_format.rotate(keys)), int8_format.encode(values)
    assert {0, 2.0**-24, 1, int8_format.MAX_HALF} <= set(expected[1][1].ravel().tolist())
    for actual, (codes, scales) in zip(cached(hardware.open(4, 99), size, keys, values), expected, strict=True):
        assert np.array_equal(actual[0], codes)
        assert np.array_equal(actual[1], scales)


@pytest.mark.parametrize("size", SIZES)
def test_the_reference_stores_what_the_format_decodes_to(size):
    keys, values = hard_inputs(size)
    rows = (each.reshape(TOKENS, -1) for each in (0 * keys, keys, values))
    _, stored_keys, stored_values = on_reference(plain_heads(size).attention(), *rows, UNTURNED)
    assert np.array_equal(stored_keys, int8_format.decode(*int8_format.encode(int8_format.rotate(keys))))
    assert np.array_equal(stored_values, int8_format.decode(*int8_format.encode(values)))


@pytest.mark.parametrize(("kv_dtype", "token_bytes"), [("bf16", 1024), ("int8", 528)])
@pytest.mark.parametrize("size", SIZES)
def test_bytes_in_a_page(kv_dtype, token_bytes, size):
    ops = Probe(DryDevice(card(4, 99)), 1, kv_dtype=kv_dtype).ops
    ops.attention_layer(plain_heads(size).attention())
    assert ops.workspace.page_bytes == 2 * PAGE_TOKENS * token_bytes * size // 256


@pytest.mark.parametrize("size", [32, 80, 192])
def test_other_head_sizes_are_refused(size):
    attention = Heads(1, 1, size, 32, gated=False, normed=False).attention()
    line = rf"\Aint8 KV .* {size}; use --kv-dtype bf16\Z"
    with pytest.raises(NinferError, match=line):
        AttentionLayer(attention, "int8")
    with pytest.raises(NinferError, match=line):
        Probe(DryDevice(card(4, 99)), 1, kv_dtype="int8").ops.attention_layer(attention)


def test_an_unknown_format_is_refused():
    with pytest.raises(NinferError, match=r"'int3'.*bf16, int8"):
        AttentionLayer(plain_heads(64).attention(), "int3")


def test_both_backends_have_every_format():
    assert tuple(CODECS) == tuple(KV_FORMATS) == KV_DTYPES

"""Attention over the int8 cache, against the reference with the same format."""

from contextlib import closing

import numpy as np
import pytest

from ninfer_cli.gpu.compile.nvrtc import compile_kernel
from ninfer_cli.gpu.tiers import TIERS
from ninfer_cli.ops.config import KV_DTYPES
from ninfer_cli.ops.cuda.attention import configs as attention_configs
from ninfer_cli.ops.cuda.attention import launch as launcher
from tests.emulator import EmulatedDevice
from tests.ops.cuda.attention.heads import LLAMA, QWEN, WIDE, Heads, attend, prepared
from tests.ops.cuda.attention.kv import int8_format
from tests.ops.cuda.attention.kv.inputs import random_inputs
from tests.ops.cuda.attention.kv.layers import on_reference, shrink_slices, start_layer
from tests.ops.cuda.support.devices import WatchedDevice, card
from tests.ops.cuda.support.rounding import BF16_UNIT, FP32_SLACK, assert_within, to_bf16
from tests.ops.cuda.support.sequences import alone, run_passes, totals
from tests.support.backends import rms
from tests.support.ptxas import spill_bytes

OUTLIER = 30
SHARED_KIB = {LLAMA: 99, WIDE: 99, QWEN: 227}
"""One card for each shape, so that few kernels are compiled."""


def assert_attended(actual, attention, query, key, value, gate=None):
    """The bound is that of unquantised attention, and decoded values are rounded to operands as well as weights."""
    expected, keys, values = on_reference(attention, query, key, value)
    positions = np.tile(np.arange(len(query)), (3, 1))
    queries = int8_format.rotate(prepared(attention, query, attention.query_norm, positions))
    bounds = []
    for head in range(attention.heads):
        own = head * attention.kv_heads // attention.heads
        own_keys, own_values = keys[:, own].astype(np.float64), values[:, own].astype(np.float64)
        bounds.append(np.sqrt(2) * attend(queries[head], own_keys, own_values)[1])
    opened = 1 if gate is None else 1 / (1 + np.exp(-gate.astype(np.float64)))
    bound = np.concatenate(bounds, axis=1) + (BF16_UNIT + FP32_SLACK) * np.abs(expected)
    assert_within(actual, expected * opened, bound * opened)


def check(device, heads, passes, sharpness=1, inputs=None, after_nan=False):
    attention, inputs = heads.attention(sharpness), inputs or random_inputs(heads, totals(passes), sharpness)
    probe, _, pages = start_layer(device, heads, attention, passes)
    if after_nan:
        spoiled = run_passes(probe, passes, [[rows * np.nan for rows in own] for own in inputs], pages)
        assert all(np.isnan(output).all() for output in spoiled)
    for output, own in zip(run_passes(probe, passes, inputs, pages), inputs, strict=True):
        assert_attended(output, attention, *own)


def with_outliers(heads, tokens):
    """Two channels of every key are huge, as in trained models, and queries hardly look at them."""
    ((query, key, value),) = random_inputs(heads, [tokens])
    channels = [heads.size // 2 - 1, heads.size - 1]  # the pair that turns slowest
    key.reshape(tokens, -1, heads.size)[..., channels] *= OUTLIER
    query.reshape(tokens, -1, heads.size)[..., channels] /= OUTLIER
    return [to_bf16(rows) for rows in (query, key, value)]


@pytest.mark.parametrize("heads", [LLAMA, WIDE, QWEN], ids=str)
def test_prefill_and_decode_around_the_edges_of_pages(hardware, heads):
    check(hardware.open(4, SHARED_KIB[heads]), heads, alone(1, 1, 60, 1, 1, 1, 2, 5, 6, 49, 1, 1, 11))


@pytest.mark.parametrize(("heads", "sm_count", "shared_kib"), [(LLAMA, 36, 99), (QWEN, 8, 227)])
def test_ragged_batches_of_prefill_and_decode(hardware, heads, sm_count, shared_kib):
    passes = [(63, 1, 0, 5), (1, 66, 2, 0), (1, 1, 1, 1), (2, 1, 0, 4), (0, 1, 30, 1), (1, 0, 1, 0)]
    check(hardware.open(sm_count, shared_kib), heads, passes)


@pytest.mark.parametrize("sm_count", [2, 36])
def test_a_context_that_wraps_the_pipeline_or_is_split(hardware, sm_count):
    check(hardware.open(sm_count, 99), LLAMA, alone(440, 1, 40, 1, 3), sharpness=2)


@pytest.mark.parametrize("heads", [LLAMA, QWEN], ids=str)
def test_scores_beyond_the_range_of_exp(hardware, heads):
    check(hardware.open(4, SHARED_KIB[heads]), heads, alone(70, 1, 1, 3, 30, 1), sharpness=40)


@pytest.mark.parametrize(
    ("heads", "shared_kib", "capability"),
    [(LLAMA, 99, 80), pytest.param(QWEN, 227, 90, marks=pytest.mark.slow)],
    ids=str,
)
def test_wide_passes_go_slice_by_slice(hardware, monkeypatch, heads, shared_kib, capability):
    """Slices end inside chunks, at their edges, and after one span's last key but before another's."""
    shrink_slices(monkeypatch, heads, pages=2)
    device = hardware.open(1, shared_kib, capability)
    check(device, heads, [(0, 128), (1, 70), (140, 3), (1, 1)], sharpness=2)
    assert "attention_dequantise" in device.names


def test_fp16_operands_and_synchronous_copies():
    volta = card(4, 96, capability=70)
    with closing(WatchedDevice(EmulatedDevice(volta), volta, lazy=True)) as device:
        check(device, LLAMA, alone(63, 1, 1, 7))


def test_outlier_channels(hardware):
    check(hardware.open(4, 99), LLAMA, alone(70, 1, 3), inputs=[with_outliers(LLAMA, 74)])


def test_the_transform_keeps_outliers_from_costing_precision():
    query, key, value = with_outliers(LLAMA, 74)
    _, exact, _ = on_reference(LLAMA.attention(), query, key, value, kv_dtype="bf16")
    _, stored, _ = on_reference(LLAMA.attention(), query, key, value)
    untransformed = int8_format.decode(*int8_format.encode(exact))
    assert rms(int8_format.rotate(stored) - exact) <= rms(untransformed - exact) / 3


def test_pages_that_held_nan_can_be_used_again(hardware):
    check(hardware.open(36, 99), LLAMA, [(1, 3), (1, 1), (40, 70), (1, 1)], after_nan=True)


@pytest.mark.parametrize("spoiled", [1, 2], ids=["key", "value"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_one_number_that_is_not_finite_reaches_the_output(hardware, monkeypatch, spoiled, poison):
    shrink_slices(monkeypatch, LLAMA, pages=1)
    passes, attention = alone(5, 64, 1), LLAMA.attention()
    (inputs,) = random_inputs(LLAMA, totals(passes))
    inputs[spoiled][4, 9] = poison
    probe, _, pages = start_layer(hardware.open(4, 99), LLAMA, attention, passes)
    for output in (*run_passes(probe, passes, [inputs], pages), on_reference(attention, *inputs)[0]):
        of_first_kv_head, of_second = np.split(output[4:], 2, axis=1)
        assert np.isnan(of_first_kv_head).all()
        assert np.isfinite(of_second).all()


@pytest.mark.gpu
@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
def test_heads_that_fill_a_gpu(hardware):
    passes = [(400, 1, 100), (1, 1, 1), (100, 70, 1), (1, 0, 0), (4, 4, 4)]
    check(hardware.open(), Heads(24, 4, 256, 64, gated=True, normed=True), passes, sharpness=2)


@pytest.mark.parametrize("capability", TIERS)
def test_every_card_has_a_config_for_each_format(capability):
    shared_kib = TIERS[capability].block_shared_bytes >> 10
    geometries = [attention_configs.AttentionShape(24, 4, 256, kv_dtype) for kv_dtype in KV_DTYPES]
    operations = [attention_configs.AttentionOperation(each, decode=True) for each in geometries]
    operations.append(attention_configs.AttentionOperation(geometries[0].dequantised, decode=False))
    assert len({operation.key for operation in operations}) == len(operations)
    for operation in operations:
        configs = operation.candidates(card(4, shared_kib, capability), operation.buckets[0]).values()
        sizes = [launcher._attention_kernel(operation.geometry, True, each).shared_bytes for each in configs]
        assert 0 < max(sizes) <= shared_kib << 10


@pytest.mark.parametrize("decode", [True, False], ids=["decode", "prefill"])
def test_the_largest_heads_fit_the_registers(decode):
    geometry = attention_configs.AttentionShape(24, 4, 256, "int8")
    operation = attention_configs.AttentionOperation(geometry if decode else geometry.dequantised, decode)
    default, *_ = operation.candidates(card(132, 227, 90), operation.buckets[0]).values()
    assert spill_bytes(compile_kernel(launcher._attention_kernel(geometry, True, default, sliced=not decode), 90)) == 0

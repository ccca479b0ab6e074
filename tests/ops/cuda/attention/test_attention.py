"""Attention over the paged cache, against float64."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.cache.pools import pages_for
from tests.ops.cuda.attention.heads import LLAMA, QWEN, SPARE_PAGES, WIDE, Heads, attend, prepared
from tests.ops.cuda.support.devices import DryDevice, card
from tests.ops.cuda.support.probe import Probe
from tests.ops.cuda.support.rounding import BF16_UNIT, FP32_SLACK, assert_within, to_bf16
from tests.ops.cuda.support.sequences import alone, run_passes, totals

QUERY_BLOCK = 256


SINGLE = Heads(1, 1, 64, 64, gated=False, normed=True)
ODD = Heads(3, 3, 80, 48, gated=True, normed=False)


def assert_attended(actual, attention, positions, query, key, value, gate=None):
    query = prepared(attention, query, attention.query_norm, positions)
    key = prepared(attention, key, attention.key_norm, positions)
    value = value.astype(np.float64).reshape(len(value), -1, attention.head_size).swapaxes(0, 1)
    expected, bound = results = np.empty((2, len(actual), attention.heads, attention.head_size))
    for head in range(attention.heads):
        own = head * attention.kv_heads // attention.heads
        for first in range(0, len(actual), QUERY_BLOCK):
            end = first + QUERY_BLOCK
            results[:, first:end, head] = attend(query[head, first:end], key[own, :end], value[own, :end])
    if gate is not None:
        results /= 1 + np.exp(-gate.astype(np.float64).reshape(expected.shape))
    bound += (BF16_UNIT + FP32_SLACK) * np.abs(expected)
    assert_within(actual.reshape(expected.shape), expected, bound)


def check(device, heads, passes, sharpness=1, positions=None, after_nan=False):
    """Scores have a deviation of about `sharpness`."""
    random, attention, lengths = np.random.default_rng(1), heads.attention(sharpness), totals(passes)
    widths = heads.widths
    probe = Probe(device, max(map(sum, passes)), slots=len(lengths))
    layer = probe.ops.attention_layer(attention)
    pages = sum(map(pages_for, lengths)) + SPARE_PAGES
    probe.start_mixer(widths, lambda batch, q, k, v, gate=None: probe.ops.attend(batch, layer, q, k, v, gate), pages)

    sizes = list(zip(widths, (sharpness, 1, 1, 3), strict=False))
    inputs = [[to_bf16(random.normal(0, size, (length, width))) for width, size in sizes] for length in lengths]
    if after_nan:
        spoiled = run_passes(probe, passes, [[values * np.nan for values in own] for own in inputs], pages)
        assert all(np.isnan(output).all() for output in spoiled)
    for index, output in enumerate(run_passes(probe, passes, inputs, pages, positions)):
        own = np.tile(np.arange(len(output)), (3, 1)) if positions is None else positions[index]
        assert_attended(output, attention, own, *inputs[index])


@pytest.mark.parametrize("heads", [SINGLE, LLAMA, ODD, WIDE, QWEN], ids=str)
def test_prefill_and_decode_around_the_edges_of_pages(hardware, heads):
    check(hardware.open(4, 99), heads, alone(1, 1, 60, 1, 1, 1, 2, 5, 6, 49, 1, 1, 11))


@pytest.mark.parametrize("heads", [LLAMA, QWEN], ids=str)
@pytest.mark.parametrize(("sm_count", "shared_kib"), [(4, 99), (36, 99), (132, 227)])
def test_ragged_batches_of_prefill_and_decode(hardware, heads, sm_count, shared_kib):
    passes = [(63, 1, 0, 5), (1, 66, 2, 0), (1, 1, 1, 1), (2, 1, 0, 4), (0, 1, 30, 1), (1, 0, 1, 0)]
    check(hardware.open(sm_count, shared_kib), heads, passes)


@pytest.mark.parametrize(("sm_count", "shared_kib"), [(4, 99), (36, 99), (132, 227)])
def test_a_long_context_is_split_between_blocks(hardware, sm_count, shared_kib):
    check(hardware.open(sm_count, shared_kib), SINGLE, alone(1300, 1, 1218, 40, 1, 1, 3, 20), sharpness=2)


@pytest.mark.parametrize(("sm_count", "shared_kib"), [(4, 99), (132, 227)])
def test_one_long_context_among_short_ones_gets_most_of_the_blocks(hardware, sm_count, shared_kib):
    passes = [(0, 0, 3600, 0, 0, 0), (1, 70, 0, 9, 200, 1), (1, 1, 1, 1, 1, 1), (1, 4, 2, 1, 3, 1)]
    device, grids = hardware.open(sm_count, shared_kib), []

    def launch(kernel, grid, arguments, pdl=True, real=device.launch):
        grids.append((kernel.name, grid))
        real(kernel, grid, arguments, pdl)

    device.launch = launch
    check(device, SINGLE, passes, sharpness=2)
    assert [grid for name, grid in grids if name == "attention_flash_decode"][-3][2] >= 6 + sm_count * 9 // 10


def test_decode_steps_that_ride_with_prompts_are_split_as_in_a_pass_of_their_own(hardware):
    device, grids = hardware.open(36, 99), []

    def launch(kernel, grid, arguments, pdl=True, real=device.launch):
        grids.extend([(kernel, grid)] * kernel.name.startswith("attention_flash"))
        real(kernel, grid, arguments, pdl)

    device.launch = launch
    check(device, SINGLE, [(300, 20, 0, 130), (1, 1, 0, 0), (1, 1, 40, 3)], sharpness=2)
    _, alone, riding, _ = grids
    assert riding == alone


@pytest.mark.parametrize("heads", [LLAMA, QWEN], ids=str)
def test_scores_beyond_the_range_of_exp(hardware, heads):
    check(hardware.open(36, 99), heads, alone(100, 1, 1, 3, 30, 1), sharpness=40)


@pytest.mark.parametrize("heads", [LLAMA, QWEN], ids=str)
def test_mrope_at_large_positions(hardware, heads):
    """Every pair turns fast, so an error that grows with the angle shows in all of them."""
    heads = replace(heads, theta=1.2)
    positions = np.random.default_rng(2).integers(1 << 20, size=(3, 40))
    positions[:, ::2] >>= 10
    positions[:, -12:] = (1 << 20) - np.arange(12)[::-1]
    check(hardware.open(4, 99), heads, alone(37, 1, 1, 1), sharpness=2, positions=[positions])


def test_pages_that_held_nan_can_be_used_again(hardware):
    check(hardware.open(36, 99), LLAMA, [(1, 3), (1, 1), (40, 70), (1, 1)], after_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "sm_count"), [(LLAMA, 36), (QWEN, 1)], ids=str)
def test_wgmma_prefill_wraps_its_pipeline_with_and_without_split_kv(hardware, heads, sm_count):
    device = hardware.open(sm_count, 227, 90)
    check(device, heads, [(20, 0), (190, 70), (40, 1)], sharpness=2, after_nan=True)
    assert ("attention_flash_wgmma" in device.names) == (device.card.tier == 90)


@pytest.mark.gpu
@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
@pytest.mark.parametrize("size", [128, 256])
def test_heads_that_fill_a_gpu(hardware, size):
    passes = [(600, 1, 100), (1, 1, 1), (300, 70, 1), (1, 0, 0), (4, 4, 4)]
    check(hardware.open(), Heads(24, 4, size, 64, gated=True, normed=True), [*passes, (40, 0, 0)], 2, after_nan=True)


@pytest.mark.parametrize(("size", "rotated"), [(72, 64), (64, 24), (512, 64)])
def test_heads_that_the_gpu_cannot_run_are_refused(size, rotated):
    with pytest.raises(NinferError, match=rf"\Aheads of {size} .*--backend cpu.*\Z"):
        Probe(DryDevice(card(4, 99)), 1).ops.attention_layer(Heads(1, 1, size, rotated, False, False).attention())

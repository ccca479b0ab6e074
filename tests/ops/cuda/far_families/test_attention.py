"""Sliding windows, sinks, wide heads and latents, against the reference."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from ninfer_cli.artifact.quant.formats import FORMATS, Q8
from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.ops.cuda.attention import expanded
from ninfer_cli.ops.protocol import Latent, RmsNorm
from ninfer_cli.ops.reference.attention import AttentionLayer
from ninfer_cli.ops.reference.functions import span_rows
from ninfer_cli.ops.reference.latent import LatentLayer
from tests.ops.cuda.attention.heads import SPARE_PAGES, Heads
from tests.ops.cuda.support.devices import DryDevice, card
from tests.ops.cuda.support.probe import Probe
from tests.ops.cuda.support.rounding import BF16_UNIT, to_bf16
from tests.ops.cuda.support.sequences import alone, run_passes, totals
from tests.ops.cuda.support.weights import random_matrix
from tests.support.backends import rms

MAX_ERROR = 5 * BF16_UNIT
"""Of one head of one token, as a share of its RMS. One key too many among 130 gives several times this."""
MAX_QUANTISED_ERROR = 0.05
"""Rounding gives some codes their neighbour."""
LONG_SPANS = [(66, 1, 0), (1, 65, 3), (330, 200, 67), (1, 1, 1), (16, 2, 0), (1, 129, 66), (3, 0, 1)]
"""They overflow a ring at several offsets in a page, side by side, and behind a decode step."""
SHORT_SPANS = [(63, 1, 0), (1, 40, 2), (1, 1, 1), (20, 3, 0), (1, 0, 5)]
TURING, HOPPER = (4, 64, 75), (12, 227, 90)
CARDS = [pytest.param((36, 99), id="80"), pytest.param(TURING, id="75", marks=pytest.mark.slow)]


def factor(size):
    return np.random.default_rng(size).uniform(0.5, 1.5, size).astype(np.float32)


def with_sinks(heads, window):
    sinks = np.random.default_rng(0).normal(3, 2, heads.heads).astype(np.float32)
    return replace(heads.attention(), window=window, sinks=sinks)


def like_gemma(heads, window=None):
    return replace(heads.attention(), window=window, score_scale=0.7 / heads.size**0.5, value_norm=factor(heads.size))


def with_latent(heads, size, rotated, plain, value, rank):
    random = np.random.default_rng(0)

    def matrix(format, rows, columns):
        return random_matrix(format, rows, columns, random)

    latent = Latent(
        RmsNorm(factor(size), 1e-6),
        matrix(FORMATS["gguf_q8_0"], heads * size, plain),
        matrix(FORMATS["gguf_iq4_xs"] if size % 256 == 0 else Q8, heads * value, size),
        *((RmsNorm(factor(rank), 1e-6), matrix(Q8, heads * (plain + rotated), rank)) if rank else ()),
    )
    spec = Heads(heads, 1, size + rotated, rotated, gated=False, normed=False).attention()
    return replace(spec, latent=latent, score_scale=0.5 / (size + rotated) ** 0.5, amplitude=1.1)


def input_widths(attention):
    if latent := attention.latent:
        own = latent.query_up.shape[1] if latent.query_up else None
        return [own or attention.heads * (latent.key_up.shape[1] + attention.rotated), attention.head_size]
    return [attention.head_size * count for count in (attention.heads, attention.kv_heads, attention.kv_heads)]


def reference(attention, kv_dtype, slots, pages):
    """Something that runs passes as a `Probe` does."""
    if attention.latent:
        layer = LatentLayer(attention, kv_dtype, lambda parameter: [SimpleNamespace(values=parameter.decode())])
    else:
        layer = AttentionLayer(attention, kv_dtype)
    layer.allocate(slots if attention.window else pages)

    def run(batch, query, key, value=None):
        value = key if value is None else value
        return [np.concatenate([layer.attend(span, query[at], key[at], value[at]) for span, at in span_rows(batch)])]

    return SimpleNamespace(run=run)


def check(device, attention, passes, kv_dtype="bf16"):
    """The same slots and pages first serve sequences of NaN, which must leave no trace."""
    random, widths, lengths = np.random.default_rng(1), input_widths(attention), totals(passes)
    probe = Probe(device, max(map(sum, passes)), slots=len(lengths), kv_dtype=kv_dtype)
    layer, pages = probe.ops.attention_layer(attention), sum(map(pages_for, lengths)) + SPARE_PAGES
    probe.start_mixer(widths, lambda batch, q, k, v=None: probe.ops.attend(batch, layer, q, k, v or k, None), pages)
    inputs = [[to_bf16(random.normal(0, 1, (length, width))) for width in widths] for length in lengths]
    spoiled = run_passes(probe, passes[:3], [[values * np.nan for values in own] for own in inputs], pages)
    assert all(np.isnan(output).all() for output in spoiled)

    outputs = run_passes(probe, passes, inputs, pages)
    expected = run_passes(reference(attention, kv_dtype, len(lengths), pages), passes, inputs, pages)
    actual, wanted = (np.concatenate(each).reshape(sum(lengths), attention.heads, -1) for each in (outputs, expected))
    errors = rms(actual - wanted, axis=-1) / rms(wanted, axis=-1)
    assert errors.max() <= (MAX_ERROR if kv_dtype == "bf16" else MAX_QUANTISED_ERROR)
    return outputs


NARROW = Heads(4, 2, 64, 64, gated=False, normed=False)
NORMED = Heads(2, 1, 64, 64, gated=False, normed=True)
WIDEST = Heads(4, 2, 512, 512, gated=False, normed=True)


@pytest.mark.parametrize("limits", [*CARDS, pytest.param(HOPPER, id="90", marks=pytest.mark.slow)])
def test_a_window_with_sinks(hardware, limits):
    check(hardware.open(*limits), with_sinks(NARROW, 130), LONG_SPANS)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 9])
def test_sinks_with_other_windows(hardware, window):
    check(hardware.open(36, 99), with_sinks(NARROW, window), LONG_SPANS)


@pytest.mark.slow
def test_a_quantised_window_with_normed_values(hardware):
    check(hardware.open(*HOPPER), like_gemma(NORMED, 260), LONG_SPANS, "int8")


@pytest.mark.slow
@pytest.mark.parametrize("limits", CARDS)
def test_heads_of_512(hardware, limits):
    check(hardware.open(*limits), like_gemma(WIDEST), SHORT_SPANS)


@pytest.mark.slow
@pytest.mark.parametrize("limits", CARDS)
def test_a_latent_of_512(hardware, limits):
    check(hardware.open(*limits), with_latent(3, 512, 64, plain=64, value=32, rank=128), SHORT_SPANS)


def test_a_small_latent_without_a_compressed_query(hardware):
    check(hardware.open(36, 99), with_latent(5, 128, 16, plain=32, value=48, rank=0), SHORT_SPANS)


@pytest.mark.slow
@pytest.mark.parametrize("limits", [(36, 99), (4, 96, 70), TURING, HOPPER], ids=["80", "70", "75", "90"])
@pytest.mark.parametrize("sizes", [(2, 160, 32, 32, 64, 64), (3, 64, 16, 32, 48, 0)], ids=["compressed", "plain"])
def test_long_spans_attend_to_expanded_latents(hardware, monkeypatch, limits, sizes):
    """Contexts take several slices, of even and odd counts of pages, alone, side by side and behind riders."""
    monkeypatch.setattr(expanded, "MIN_SPAN_TOKENS", 64)
    device = hardware.open(*limits)
    check(device, with_latent(*sizes), [(70, 150, 0), (1, 1, 130), (20, 3, 2), (1, 0, 300), (200, 0, 64), (1, 1, 1)])
    assert {"attention_expand_latent", "attention_flash_wide"} <= device.names


@pytest.mark.gpu
@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
def test_latents_expand_at_real_sizes(hardware):
    device = hardware.open()
    check(device, with_latent(4, 512, 64, plain=192, value=256, rank=128), [(5, 1100), (1, 1030), (1, 1)])
    assert "attention_expand_latent" in device.names


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["window", "latent"])
def test_a_token_has_the_same_bits_alone_and_among_drafts(hardware, kind):
    attention = with_sinks(NARROW, 260) if kind == "window" else with_latent(5, 128, 16, plain=32, value=48, rank=0)
    steps, drafts = (check(hardware.open(36, 99), attention, alone(316, *sizes)) for sizes in ([1] * 12, [9, 3]))
    np.testing.assert_array_equal(steps, drafts)


@pytest.mark.parametrize(
    ("attention", "kv_dtype", "reason"),
    [
        (like_gemma(WIDEST), "int8", "int8 KV takes heads of 64, 128, 256, and this model's are 512"),
        (like_gemma(WIDEST, 64), "bf16", "heads of 512 with a window"),
        (like_gemma(replace(WIDEST, rotated=64)), "bf16", "rotated whole"),
        (like_gemma(replace(WIDEST, size=1024, rotated=1024)), "bf16", "up to 512"),
        (with_latent(1, 128, 16, plain=32, value=20, rank=0), "bf16", "a multiple of 16 rows for each head"),
    ],
)
def test_what_no_kernel_takes_is_refused(attention, kv_dtype, reason):
    with pytest.raises(NinferError, match=reason):
        Probe(DryDevice(card(4, 99)), 1, kv_dtype=kv_dtype).ops.attention_layer(attention)

"""W4A4 GEMMs, against activations that ml_dtypes rounds. A real GPU runs them only if it is an sm_120."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import float4_e2m1fn, float8_e4m3fn

from ninfer_cli.artifact.quant.formats import NVFP4, Q4
from ninfer_cli.ops.cuda.gemm.fp4 import has_fp4
from tests.ops.cuda.support.devices import H100, DryDevice, card
from tests.ops.cuda.support.layer import product, swiglu
from tests.ops.cuda.support.probe import LIBRARY_TOKENS, Probe, prompt
from tests.ops.cuda.support.rounding import FP32_SLACK, assert_within, to_bf16
from tests.ops.cuda.support.weights import bf16_matrix, from_planes, joined, random_matrix

WIDTH, LARGEST = 128, 6 * 448
TOKENS = 260


@pytest.fixture
def device(hardware):
    device = hardware.open()
    if not hardware.real:
        device.card = replace(device.card, capability=120, tier=120)
    if not has_fp4(device.card):
        pytest.skip("this GPU has no 4-bit tensor cores")
    return device


def nvfp4(rows, columns, random, first=0):
    """Rows of a parent whose divisor changes after 128."""
    codes = random.integers(0, 256, (256, columns // 2), np.uint8)
    steps = random.integers(0, 0x7F, (256, columns // 16), np.uint8)
    parent = from_planes(NVFP4, (256, columns), [codes, steps], divisors=(3e3, 7e3))
    return joined(columns, (parent, first * columns, (first + rows) * columns))


def activations(columns, random):
    """Each token's largest value is a power of two times `LARGEST`, so that no rounding depends on how it is scaled."""
    values = random.standard_normal((TOKENS, columns // 16, 16)) * 2.0 ** random.integers(
        -12, 8, (TOKENS, columns // 16, 1)
    )
    values = values.reshape(TOKENS, columns)
    values[np.arange(TOKENS), random.integers(columns, size=TOKENS)] = LARGEST
    return to_bf16(values * 2.0 ** random.integers(-14, -6, (TOKENS, 1)))


def as_nvfp4(rows):
    scales = np.abs(rows).max(-1)[:, None, None] / LARGEST
    groups = rows.reshape(len(rows), -1, 16) / scales
    steps = np.maximum(np.abs(groups).max(-1, keepdims=True) / 6, 2.0**-9).astype(float8_e4m3fn).astype(np.float32)
    codes = np.clip(groups / steps, -6, 6).astype(float4_e2m1fn).astype(np.float32)
    return (codes * steps * scales).reshape(rows.shape)


@pytest.mark.parametrize("columns", [192, 640], ids=["odd tiles", "wraps the pipeline"])
def test_each_epilogue(device, columns):
    random = np.random.default_rng(columns)
    parameters = [nvfp4(rows, columns, random, first) for rows, first in ((WIDTH, 120), (144, 8), (72, 0), (72, 128))]
    probe = Probe(device, LIBRARY_TOKENS, prefill_a4=True)
    ops = probe.ops
    table, norm = ops.matrix(bf16_matrix(np.ones((16, WIDTH)))), ops.norm(np.ones(WIDTH, np.float32), 0)
    down, plain, gated = ops.matrix(parameters[0]), ops.matrix(parameters[1]), ops.gated_matrix(*parameters[2:])

    def forward(batch):
        hidden = ops.embed(batch, table, norm)
        [rows] = probe.feed(hidden, columns)
        probe.keep(*ops.linear(replace(hidden, normed=rows), plain))
        probe.keep(ops.swiglu(replace(hidden, normed=rows), gated))
        hidden = ops.add_linear(hidden, rows, down, norm)
        probe.keep_residual(hidden)
        return hidden

    probe.start(forward, table)
    rows = activations(columns, random)
    rows[7, 3], rows[8, 5], rows[9] = np.nan, np.inf, 0
    projected, multiplied, residual = outputs = probe.run(prompt([0] * TOKENS), rows)
    assert not any(np.isfinite(output[7:9]).any() for output in outputs)
    assert (device.gemms, np.abs(projected[9]).max()) == (0, 0)

    usual = np.delete(np.arange(TOKENS), [7, 8, 9])
    added, stored, gate, up = (product(as_nvfp4(rows[usual]), each.decode(), 0) for each in parameters)
    assert_within(residual[usual], 1 + added.values, added.bound + FP32_SLACK)
    stored.rounded().check(projected[usual])
    swiglu(gate, up).rounded().check(multiplied[usual])


@pytest.mark.parametrize(
    ("gpu", "asked", "expected"),
    [
        (card(170, 99, 120), True, True),
        (card(170, 99, 120), False, False),
        (card(48, 99, 121), True, False),
        (H100, True, False),
    ],
)
def test_only_nvfp4_takes_fp4_and_only_when_asked_on_sm_120(gpu, asked, expected):
    random, ops = np.random.default_rng(0), Probe(DryDevice(gpu), 1, prefill_a4=asked).ops
    own, other = nvfp4(16, 64, random), random_matrix(Q4, 16, 64, random)
    assert [ops.matrix(*group).fp4 for group in ([own], [other], [own, other])] == [expected, False, False]

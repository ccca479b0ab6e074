"""The twins of the primitives, against the PTX ISA's definitions. tests/tiers has the matrix instructions."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from ninfer_cli.gpu.device import Kernel
from tests.emulator import EmulatedDevice
from tests.emulator.transfers import get, put

SOURCES = Path(__file__).parent / "kernels"
THREADS = 64
WARPS = THREADS // 32


@pytest.fixture
def device():
    with closing(EmulatedDevice(sources=SOURCES)) as device:
        yield device


def test_shuffles_and_votes(device):
    wide = np.random.default_rng(0).integers(0, 1 << 63, THREADS, np.uint64)
    narrow = wide.astype(np.uint32)
    thread = np.arange(THREADS)
    lane = thread % 32
    expected = [
        wide[thread - lane + 5],
        narrow[thread - thread % 8 + 3],
        wide[thread ^ 9],
        narrow[np.where(lane >= 3, thread - 3, thread)],
        narrow[np.where(thread % 8 < 5, thread + 3, thread)],
        np.repeat(((narrow & 1) << lane).reshape(WARPS, 32).sum(axis=1), 32),
        thread >= 32,
        thread < 32,
        narrow[thread ^ np.where(lane < 16, 1, 2)],
        np.ones(THREADS),
        np.zeros(THREADS),
        thread ^ 16,
    ]
    for _ in range(2):
        out = device.allocate(len(expected) * wide.nbytes)
        device.launch(Kernel.of("warp_exchanges", THREADS), (1, 1, 1), [out, put(device, wide)])
        result = get(device, out, (len(expected), THREADS), np.uint64)
        np.testing.assert_array_equal(result, np.array(expected, np.uint64))


def test_scalar_instructions(device):
    count = 1 << 16
    scale = 1 / 256
    index = np.arange(count)
    words = np.random.default_rng(0).integers(0, 1 << 32, (count, 2), np.uint32)
    words[:1000] = words[:1000] & 0xFFFF0000 | 0x8000  # halfway between two bf16
    x, y = words.T.copy()
    out = device.allocate(11 * x.nbytes)
    device.launch(Kernel.of("scalar_instructions", 256), (count // 256, 1, 1), [out, put(device, words), scale])
    half, pair, difference, masked, permuted, shifted, counts, *floats = get(device, out, (11, count), np.uint32)

    def widen(pairs):
        return pairs.view(bfloat16).astype(np.float32).ravel()

    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(half.view(np.float32), index.astype(np.uint16).view(np.float16))
        np.testing.assert_array_equal(widen(pair), widen(words.view(np.float32).astype(bfloat16)))
        np.testing.assert_array_equal(widen(difference), widen(x.view(bfloat16) - y.view(bfloat16)))
    np.testing.assert_array_equal(masked, x & 0x0F0F0F0F | y)
    np.testing.assert_array_equal(permuted.view(np.uint8).reshape(-1, 4), words.view(np.uint8)[:, [0, 5, 2, 7]])
    np.testing.assert_array_equal(shifted, (words.view(np.int64)[:, 0] >> index % 32).astype(np.uint32))
    leading = np.array([32 - i.bit_length() for i in range(count)])
    first = np.array([(i & -i).bit_length() for i in range(count)])
    np.testing.assert_array_equal(counts, np.bitwise_count(x) | leading << 8 | first << 16)
    power, reciprocal, sine, cosine = np.array(floats).view(np.float32)
    np.testing.assert_allclose(power, np.where(index * scale > 126, 0, np.exp2(-index * scale)), rtol=1e-6)
    np.testing.assert_allclose(reciprocal, 1 / (index + 1), rtol=1e-6)
    np.testing.assert_allclose(cosine + 1j * sine, np.exp(1j * np.pi * index * scale), atol=1e-6)

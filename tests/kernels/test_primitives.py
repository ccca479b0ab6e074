"""Each tier's primitives keep the one contract that kernels are written against."""

from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from ninfer_cli.gpu import cuda_device
from ninfer_cli.gpu.compile.nvrtc import INCLUDE_PATH
from ninfer_cli.gpu.device import Kernel
from ninfer_cli.gpu.tiers import TIERS, forced_tier
from tests.emulator import EmulatedDevice
from tests.emulator.transfers import get, put
from tests.gpu.cards import emulated_card
from tests.ops.cuda.support.rounding import FP16_LARGEST

SOURCES = Path(__file__).parent / "sources"
THREADS = 64
WARPS = THREADS // 32

# The ISA's groupID and threadID_in_group, as columns that broadcast against the number of an element.
GROUP = np.arange(32)[:, None] >> 2
IN_GROUP = np.arange(32)[:, None] % 4

REGISTERS = np.dtype(
    [
        ("a", np.uint16, 8),
        ("b", np.uint16, 4),
        ("c", np.float32, 4),
        ("loaded", np.uint16, (4, 2)),
        ("loaded_transposed", np.uint16, (4, 2)),
        ("a0_transposed", np.uint16, 2),
    ]
)

pytestmark = [
    pytest.mark.parametrize("tier", [70, 75, 80]),
    pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["emulator", "gpu"]),
    pytest.mark.usefixtures("own_settings"),
]


@pytest.fixture
def open_device(real, tier, monkeypatch):
    """A GPU runs every tier that it can, unless NINFER_TIER holds it to one tier's primitives."""
    if not real:
        return lambda: closing(EmulatedDevice(emulated_card(tier), sources=SOURCES))
    with closing(cuda_device.CudaDevice(0)) as device:
        card = device.card
    if card.capability < tier:
        pytest.skip(f"the {card.name} is older than tier {tier}")
    if forced_tier(card.capability) is None:
        monkeypatch.setenv("NINFER_TIER", str(tier))
    elif TIERS[card.tier].primitives != TIERS[tier].primitives:
        pytest.skip(f"tier {card.tier} is forced")
    cache = partial(cuda_device.KernelCache, include_path=(*INCLUDE_PATH, SOURCES))
    monkeypatch.setattr(cuda_device, "KernelCache", cache)
    return lambda: closing(cuda_device.CudaDevice(0))


def operand_type(tier):
    return bfloat16 if tier >= 80 else np.float16


def a_fragments(a):
    i = np.arange(8)
    rows = np.where((i < 2) | ((i >= 4) & (i < 6)), GROUP, GROUP + 8)
    return a[..., rows, IN_GROUP * 2 + (i & 1) + np.where(i >= 4, 8, 0)]


def b_fragments(b):
    i = np.arange(4)
    return b[..., IN_GROUP * 2 + (i & 1) + np.where(i >= 2, 8, 0), GROUP]


def c_fragments(c):
    i = np.arange(4)
    return c[..., np.where(i < 2, GROUP, GROUP + 8), IN_GROUP * 2 + (i & 1)]


def square_fragments(matrix):
    """Four neighbouring threads hold a row of an 8 x 8 matrix."""
    return matrix[..., GROUP, IN_GROUP * 2 + np.arange(2)]


def test_matrix_primitives(open_device, tier):
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-99, 99, (WARPS, 16, n)).astype(np.float32) for n in (16, 8, 8))
    c *= 1 << 10  # past fp16, so sums are fp32
    a[1, 3, 5] = b[1, 2, 6] = np.nan  # and each spoils only its own row or column
    a_bits = a.astype(operand_type(tier)).view(np.uint16)
    rows = random.integers(0, 1 << 16, (THREADS, 8), np.uint16)
    row_of_thread = random.permutation(THREADS).astype(np.int32)
    registers = np.zeros((WARPS, 32), REGISTERS)
    registers["a"] = a_fragments(a_bits)
    registers["b"] = b_fragments(b.astype(operand_type(tier)).view(np.uint16))
    registers["c"] = c_fragments(c)
    matrices = rows[row_of_thread].reshape(WARPS, 4, 8, 8)

    with open_device() as device:
        for _ in range(2):
            arguments = [put(device, array) for array in (registers, rows, row_of_thread)]
            device.launch(Kernel.of("matrix_instructions", THREADS, rows.nbytes), (1, 1, 1), arguments)
            result = get(device, arguments[0], registers.shape, REGISTERS)
            np.testing.assert_array_equal(result["c"], c_fragments(a @ b + c))
            np.testing.assert_array_equal(result["loaded"].swapaxes(1, 2), square_fragments(matrices))
            np.testing.assert_array_equal(result["loaded_transposed"].swapaxes(1, 2), square_fragments(matrices.mT))
            np.testing.assert_array_equal(result["a0_transposed"], square_fragments(a_bits[:, :8, :8].mT))


def test_a_product_gives_equal_rows_and_columns_equal_bits(open_device, tier):
    """A token must get the same sums wherever it stands among its drafts."""
    random, operand = np.random.default_rng(0), operand_type(tier)
    row, column = (random.standard_normal((WARPS, 16)) * 2.0 ** random.integers(-6, 7, (WARPS, 16)) for _ in range(2))
    registers = np.zeros((WARPS, 32), REGISTERS)
    registers["a"] = a_fragments(np.repeat(row[:, None, :], 16, axis=1).astype(operand).view(np.uint16))
    registers["b"] = b_fragments(np.repeat(column[:, :, None], 8, axis=2).astype(operand).view(np.uint16))
    rows, row_of_thread = np.zeros((THREADS, 8), np.uint16), np.arange(THREADS, dtype=np.int32)

    with open_device() as device:
        arguments = [put(device, array) for array in (registers, rows, row_of_thread)]
        device.launch(Kernel.of("matrix_instructions", THREADS, rows.nbytes), (1, 1, 1), arguments)
        sums = get(device, arguments[0], registers.shape, REGISTERS)["c"].reshape(WARPS, -1)
    assert sums.all()
    assert (sums == sums[:, :1]).all()


def test_rounding_saturation_and_subtraction(open_device, tier):
    random, operand = np.random.default_rng(0), operand_type(tier)
    anything = random.integers(0, 1 << 32, 1 << 14, np.uint32)
    within_fp16 = (random.standard_normal(1 << 14) * 2.0 ** random.integers(-27, 18, 1 << 14)).astype(np.float32)
    bf16_ties = anything & 0xFFFF0000 | 0x8000
    fp16_ties = within_fp16.view(np.uint32) & 0xFFFFE000 | 0x1000
    words = np.concatenate([anything, within_fp16.view(np.uint32), bf16_ties, fp16_ties])
    words[:8] = np.float32([0, -0.0, FP16_LARGEST, 65520, -1e9, np.inf, -np.inf, 3.4e38]).view(np.uint32)
    words[8:12] = [0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF800001]  # NaNs that adding or cutting bits would lose
    pairs = words.reshape(-1, 2)

    with open_device() as device:
        out = device.allocate(3 * 4 * len(pairs))
        device.launch(Kernel.of("convert_pairs", 256), (len(pairs) // 256, 1, 1), [out, put(device, pairs)])
        as_bf16, as_operands, difference = get(device, out, (len(pairs), 3), np.uint32).T.copy()

    def assert_same(bits, expected):
        np.testing.assert_array_equal(bits.view(expected.dtype).astype(np.float32), expected.astype(np.float32))

    values, (x, y) = words.view(np.float32), pairs.T.copy()
    with np.errstate(all="ignore"):
        saturated = values if operand is bfloat16 else np.clip(values, -FP16_LARGEST, FP16_LARGEST)
        assert_same(as_bf16, values.astype(bfloat16))
        assert_same(as_operands, saturated.astype(operand))
        assert_same(difference, x.view(operand) - y.view(operand))


def test_a_copy_that_is_not_valid_reads_nothing_and_writes_zeros(open_device):
    vectors = np.arange(1, 4 * THREADS + 1, dtype=np.uint32).reshape(THREADS, 4)
    with open_device() as device:
        out = device.allocate(vectors.nbytes)
        device.launch(Kernel.of("copy_some", THREADS, vectors.nbytes), (1, 1, 1), [out, put(device, vectors)])
        result = get(device, out, vectors.shape, np.uint32)
    vectors[::3] = 0
    np.testing.assert_array_equal(result, vectors[::-1])

"""Each kind of mistake in a kernel shows, as a wrong result or as an error."""

import re
from pathlib import Path

import numpy as np
import pytest

from ninfer_cli.gpu.device import Kernel
from tests.emulator import EmulatedDevice, EmulatorError
from tests.emulator.transfers import get, put

SOURCES = Path(__file__).parent / "kernels"
THREADS = 64
PLANTED = Kernel.of("planted", THREADS, THREADS * 16)
MISTAKES = re.findall(r"^  ([A-Z_]+),$", (SOURCES / "planted.cu").read_text(), re.MULTILINE)
TILES = np.arange(2 * THREADS * 4, dtype=np.float32).reshape(2, THREADS, 4)


def reverse_tiles(device: EmulatedDevice, mistake: str) -> np.ndarray:
    out = device.allocate(TILES.nbytes)
    device.launch(PLANTED, (1, 1, 1), [out, put(device, TILES), MISTAKES.index(mistake), 0])
    return get(device, out, TILES.shape, np.float32)


def test_the_kernel_without_a_mistake_is_right_in_both_orders():
    device = EmulatedDevice(sources=SOURCES)
    for _ in range(2):
        np.testing.assert_array_equal(reverse_tiles(device, "NONE"), TILES[:, ::-1])


@pytest.mark.parametrize("mistake", ["NO_WAIT", "NO_COMMIT", "WAIT_TOO_SHORT", "NO_BARRIER_AFTER_WAIT", "NO_STORE"])
def test_a_missing_step_leaves_nan(mistake):
    device = EmulatedDevice(sources=SOURCES)
    for _ in range(2):
        assert np.isnan(reverse_tiles(device, mistake)).any()


def test_reusing_a_slot_too_early_spoils_a_different_warp_in_each_order():
    device = EmulatedDevice(sources=SOURCES)
    for spoilt in (slice(32, 64), slice(0, 32)):
        result = reverse_tiles(device, "NO_BARRIER_BEFORE_REUSE")
        assert (result[0, spoilt] != TILES[0, ::-1][spoilt]).all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("NO_PDL_WAIT", r"block \(0, 0, 0\): it ended without calling pdl_wait"),
        ("COPY_FROM_MISALIGNED", r"planted.cu:\d+: the source of an async copy is misaligned.*offset 8 of allocation"),
        ("COPY_TO_MISALIGNED", "the target of an async copy is misaligned"),
        ("COPY_PAST_SHARED", "outside shared memory: offset 1024 of 1024"),
        ("MATRIX_ROW_MISALIGNED", "a row of ldmatrix is misaligned"),
        ("MATRIX_ROW_IN_GLOBAL", "a row of ldmatrix is outside shared memory"),
        ("VECTOR_MISALIGNED", r"planted.cu:\d+: misaligned access"),
        ("INDEX_PAST_ARRAY", "index 4 is outside its array"),
        ("STORE_PAST_SHARED", "illegal access.*offset 1024 of shared memory"),
        ("LAYOUT_TOO_LARGE", "takes 1040 bytes of shared memory, but the launch has 1024"),
        ("LOAD_PAST_GLOBAL", "illegal access.*offset 2048 of allocation 1"),
        ("STORE_BEFORE_GLOBAL", "wrote out of bounds.*offset -16 of allocation 0"),
        ("SHUFFLE_AFTER_RETURN", "a shuffle can never complete.*00000008 have returned"),
        ("SHUFFLE_AGAINST_BARRIER", "a shuffle can never complete.*00000008 at __syncthreads"),
        ("DIVERGENT_MMA", "mma can never complete"),
        ("MASK_WITHOUT_CALLER", "leaves out the calling lane"),
        ("SHIFT_TOO_FAR", "a shift by 32 bits"),
        ("DIVISION_BY_ZERO", "divided an integer by zero"),
        ("STACK_OVERFLOW", "illegal access"),
    ],
)
def test_a_fault_is_an_error_that_the_process_survives(mistake, message):
    with pytest.raises(EmulatorError, match=message):
        reverse_tiles(EmulatedDevice(sources=SOURCES), mistake)
    np.testing.assert_array_equal(reverse_tiles(EmulatedDevice(sources=SOURCES), "NONE"), TILES[:, ::-1])


def test_a_copy_poisons_its_target_and_lands_at_the_wait_that_covers_it():
    device = EmulatedDevice(sources=SOURCES)
    out = device.allocate(9 * 16)
    source = put(device, np.repeat(np.float32([1, 2, 3]), 4))
    device.launch(Kernel.of("pipeline", 1, 3 * 16), (2, 1, 1), [out, source])
    nan = np.nan
    slots = get(device, out, (3, 3, 4), np.float32)[..., 0]
    np.testing.assert_array_equal(slots, [[nan, nan, nan], [1, nan, nan], [1, 0, 3]])

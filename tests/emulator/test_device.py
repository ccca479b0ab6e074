"""The emulated device keeps the `Device` contract, and catches launchers that do not."""

from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import silent
from ninfer_cli.gpu.device import NULL, Gemm, Kernel
from tests.emulator import EmulatedDevice, EmulatorError
from tests.emulator.build import build_kernel
from tests.emulator.transfers import get, put

COUNT_BLOCKS = Kernel.of("count_blocks", 40)
ONE_BLOCK = (1, 1, 1)


@pytest.fixture
def device():
    return EmulatedDevice(memory=1 << 20, sources=Path(__file__).parent / "kernels")


def test_blocks_run_forwards_and_then_backwards(device):
    places = device.allocate(24 * 4)
    for expected in (np.arange(24), np.arange(24)[::-1]):
        device.launch(COUNT_BLOCKS, (2, 3, 4), [put(device, np.int32([0])), places, -3])
        np.testing.assert_array_equal(get(device, places, 24, np.int32), -3 * expected)


def test_memory_is_aligned_poisoned_and_limited(device):
    pointer = device.allocate(100)
    device.clear(pointer + 4, 4)
    assert pointer % 256 == 0
    np.testing.assert_array_equal(get(device, pointer, 3, np.float32), [np.nan, 0, np.nan])
    assert device.free_bytes() == (1 << 20) - 256
    with pytest.raises(NinferError, match="out of GPU memory"):
        device.allocate(1 << 20)
    with pytest.raises(EmulatorError, match="not within one allocation"):
        device.clear(pointer + 4, 100)
    device.close()
    assert device.free_bytes() == 1 << 20


def test_a_store_just_past_an_allocation_is_an_error(device):
    with pytest.raises(EmulatorError, match="offset 12 of allocation 1, which has 12 bytes"):
        device.launch(COUNT_BLOCKS, (4, 1, 1), [put(device, np.int32([0])), device.allocate(12), 1])


@pytest.mark.parametrize(
    ("grid", "arguments", "message"),
    [
        (ONE_BLOCK, [NULL, NULL], "takes 3 arguments, not 2"),
        (ONE_BLOCK, [NULL, 0, 1], "argument 1 of count_blocks must be a Pointer"),
        (ONE_BLOCK, [NULL, NULL, NULL], "must be an int, not Pointer"),
        (ONE_BLOCK, [NULL, NULL, 1.0], "must be an int, not float"),
        (ONE_BLOCK, [NULL, NULL, 1 << 31], "must be an int"),
        (ONE_BLOCK, [NULL, NULL, 1], "illegal access to address 0x0"),
        ((0, 1, 1), [NULL, NULL, 1], "cannot be launched on a grid"),
        ((1, 65536, 1), [NULL, NULL, 1], "cannot be launched on a grid"),
    ],
)
def test_a_bad_launch_is_an_error(device, grid, arguments, message):
    with pytest.raises(EmulatorError, match=message):
        device.launch(COUNT_BLOCKS, grid, arguments)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (Kernel.of("count_blocks", 2048), "2048 threads"),
        (Kernel.of("count_blocks", 32, 100 << 10), "102400 bytes of shared memory"),
        (Kernel.of("absent", 32), "absent.cu"),
    ],
)
def test_an_impossible_kernel_is_refused(device, kernel, message):
    with pytest.raises(EmulatorError, match=message):
        device.load([kernel], silent)


def test_a_download_lands_only_at_a_later_mark(device):
    source = put(device, np.uint8([5]))
    target = np.zeros(1, np.uint8)
    earlier = device.mark()
    device.download(target, source)
    device.clear(source, 1)
    later = device.mark()
    earlier()
    assert target[0] == 0xFF
    later()
    assert target[0] == 5


def test_changing_the_source_of_an_unfinished_upload_is_an_error(device):
    source = device.pinned(4)
    device.upload(device.allocate(4), source)
    source[0] = 1
    with pytest.raises(EmulatorError, match="source of an upload changed"):
        device.mark()()


def test_a_capture_runs_only_when_replayed_and_keeps_its_arguments(device):
    counter = put(device, np.int32([0]))
    arguments = [counter, device.allocate(4), 5]
    replay = device.capture(lambda: device.launch(COUNT_BLOCKS, ONE_BLOCK, arguments))
    arguments[2] = 1000
    assert device.launches == 0
    replay()
    replay()
    assert get(device, counter, 1, np.int32)[0] == 10
    assert (device.launches, device.replays) == (2, 2)


@pytest.mark.parametrize(
    "action",
    [
        lambda device: device.allocate(4),
        lambda device: device.mark(),
        lambda device: device.gemm(Gemm(1, 1, 1, NULL, 1, NULL, 1, NULL, 1, True, False)),
    ],
)
def test_what_cannot_be_captured_raises_and_ends_the_capture(device, action):
    with pytest.raises(EmulatorError, match="during a capture"):
        device.capture(lambda: action(device))
    assert get(device, put(device, np.int32([7])), 1, np.int32)[0] == 7


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_gemm_follows_its_strides(device, dtype, accumulate):
    random = np.random.default_rng(0)
    x, weights, y = (random.integers(-4, 5, shape).astype(np.float32) for shape in ((3, 10), (5, 12), (3, 7)))
    x_at, weights_at = put(device, x.astype(bfloat16)), put(device, weights.astype(bfloat16))
    y_at = put(device, y.astype(dtype))
    device.gemm(Gemm(3, 5, 8, x_at, 10, weights_at, 12, y_at, 7, dtype is np.float32, accumulate))
    y[:, :5] = x[:, :8] @ weights[:, :8].T + accumulate * y[:, :5]
    np.testing.assert_array_equal(get(device, y_at, y.shape, dtype).astype(np.float32), y)


def test_a_build_is_reused_until_a_header_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.emulator.build.CACHE", tmp_path / "cache")
    (tmp_path / "common").mkdir()
    (tmp_path / "common/prelude.cuh").write_text(
        "using u64 = unsigned long long;\nnamespace emulator { using ::u64; }\n"
    )
    (tmp_path / "empty.cu").write_text('#include "inner.cuh"\nextern "C" void empty() {}\n')
    (tmp_path / "inner.cuh").write_text("// one\n")
    kernel = Kernel.of("empty", 32)
    first = build_kernel(kernel, [tmp_path])
    inode = first.stat().st_ino
    assert build_kernel(kernel, [tmp_path]).stat().st_ino == inode
    (tmp_path / "inner.cuh").write_text("// two\n")
    assert build_kernel(kernel, [tmp_path]) != first

"""Measures a card's peak memory bandwidth and bf16 throughput, which our rates are compared with."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import numpy as np

from ninfer_cli.gpu.device import Device, Gemm, Kernel, Pointer, host_buffer
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES

BUFFER_BYTES = 1 << 30
PATTERN_BYTES = 16 << 20
READ_THREADS, READ_ROUNDS, VECTOR_BYTES = 512, 4, 16
GEMM_TOKENS, GEMM_ROWS, GEMM_COLUMNS = 4096, 16384, 5120
CALLS = 100
"""The calls in one timing: enough for the card to settle at the clock that its power limit allows."""
TIMINGS = 5


@dataclass(frozen=True)
class Peaks:
    read_bytes_per_second: float
    bf16_flops: float


def measure_peaks(device: Device) -> Peaks:
    """This allocates `BUFFER_BYTES`, which the device keeps until it is closed."""
    buffer = _random_values(device)
    read = Kernel.of("memory/read", READ_THREADS, ROUNDS=READ_ROUNDS)
    grid = (BUFFER_BYTES // (READ_THREADS * READ_ROUNDS * VECTOR_BYTES), 1, 1)
    x = buffer + GEMM_ROWS * GEMM_COLUMNS * BF16_BYTES
    y = x + GEMM_TOKENS * GEMM_COLUMNS * BF16_BYTES
    gemm = Gemm(GEMM_TOKENS, GEMM_ROWS, GEMM_COLUMNS, x, GEMM_COLUMNS, buffer, GEMM_COLUMNS, y, GEMM_ROWS, False, False)
    return Peaks(
        read_bytes_per_second=BUFFER_BYTES / _seconds(device, lambda: device.launch(read, grid, (buffer, y))),
        bf16_flops=2 * GEMM_TOKENS * GEMM_ROWS * GEMM_COLUMNS / _seconds(device, lambda: device.gemm(gemm)),
    )


def _random_values(device: Device) -> Pointer:
    """Zeros would use less power, and so run faster than any real GEMM."""
    buffer, pattern = device.allocate(BUFFER_BYTES), host_buffer(device, PATTERN_BYTES)
    values = np.random.default_rng(0).standard_normal(PATTERN_BYTES // BF16_BYTES, np.float32)
    pattern.view(np.uint16)[:] = values.view(np.uint32) >> 16
    for offset in range(0, BUFFER_BYTES, PATTERN_BYTES):
        device.upload(buffer + offset, pattern)
    device.mark()()
    return buffer


def _seconds(device: Device, call: Callable[[], None]) -> float:
    call()
    timings = []
    for _ in range(TIMINGS):
        device.mark()()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        device.mark()()
        timings.append((time.perf_counter() - start) / CALLS)
    return median(timings)

"""The queue of kernels, and the processes that compile them."""

import logging
import queue
import sys
import threading
from contextlib import closing

import psutil
import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import silent
from ninfer_cli.gpu.compile import pool
from ninfer_cli.gpu.compile import worker as workers
from ninfer_cli.gpu.compile.cache import KernelCache, start_wait
from ninfer_cli.gpu.compile.nvrtc import INCLUDE_PATH, CompileError, compile_kernel
from ninfer_cli.gpu.compile.worker import Worker
from ninfer_cli.gpu.device import Kernel

KERNELS = [Kernel.of("memory/read", 32, ROUNDS=rounds) for rounds in range(1, 7)]
REQUEST = (KERNELS[0], 80, INCLUDE_PATH, 80)
PATIENCE = 60


class HeldCompiler:
    """Says which kernel it has begun, and finishes one for each permit."""

    def __init__(self):
        self.begun = queue.Queue()
        self.permits = threading.Semaphore(0)

    def __call__(self, kernel, *target):
        self.begun.put(kernel)
        assert self.permits.acquire(timeout=PATIENCE)
        return repr(kernel).encode()

    def next(self, count):
        return [self.begun.get(timeout=PATIENCE) for _ in range(count)]


@pytest.fixture
def held(monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 1)
    monkeypatch.setattr(Worker, "compile", HeldCompiler())
    return Worker.compile


@pytest.fixture
def cache(tmp_path, held):
    with closing(KernelCache(80, tmp_path)) as cache:
        yield cache
        held.permits.release(len(KERNELS))


def test_kernels_compile_side_by_side(cache, held, monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)
    assert cache.fetch(KERNELS, silent, seconds=0) == {}
    assert set(held.next(2)) == set(KERNELS[:2])


def test_a_fetch_that_runs_out_of_time_leaves_the_rest_to_the_background(cache, held, caplog):
    reports = []
    with caplog.at_level(logging.INFO, "ninfer"):
        assert cache.fetch(KERNELS, lambda phase, *counts: reports.append(counts[:2]), seconds=0.01) == {}
    assert reports == [(0, 6), (0, 0)]
    assert "6 more kernels compile in the background" in caplog.text
    held.permits.release(len(KERNELS))
    assert held.next(len(KERNELS)) == KERNELS
    assert cache.fetch(KERNELS, silent) == {kernel: repr(kernel).encode() for kernel in KERNELS}
    assert held.begun.empty()
    assert len(list(cache.folder.iterdir())) == len(KERNELS)


def test_a_kernel_that_is_waited_for_goes_first_and_those_after_it_follow(cache, held):
    cache.fetch(KERNELS, silent, seconds=0)
    assert held.next(1) == KERNELS[:1]
    cubins = cache.fetch([KERNELS[3]], lambda *report: held.permits.release(2))
    assert list(cubins) == [KERNELS[3]]
    held.permits.release(len(KERNELS))
    assert held.next(5) == KERNELS[3:] + KERNELS[1:3]


@pytest.mark.slow
def test_a_worker_gives_the_same_cubin_and_errors_and_leaves_no_process(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('Being chatty', end='', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(workers, "compile_kernel", None)
    before = set(psutil.Process().children())
    with closing(Worker()) as worker:
        with pytest.raises(CompileError, match='"ROUNDS" is undefined'):
            worker.compile(Kernel.of("memory/read", 32), *REQUEST[1:])
        assert worker.compile(*REQUEST) == compile_kernel(*REQUEST).cubin
        [process] = set(psutil.Process().children()) - before
        worker.kill()
        with pytest.raises(CompileError, match="cancelled"):
            worker.compile(*REQUEST)
    assert not process.is_running()


@pytest.mark.parametrize("python", [None, "/bin/false"])
def test_without_a_process_the_thread_compiles(monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    with closing(Worker()) as worker:
        assert {worker.compile(*REQUEST) for _ in range(2)} == {compile_kernel(*REQUEST).cubin}


def test_the_wait_of_a_start_can_be_set(monkeypatch):
    for value, seconds in {"": 1, "0": 0, "2.5": 2.5, "3600": 3600}.items():
        monkeypatch.setenv("NINFER_KERNEL_WAIT", value)
        assert start_wait() == seconds
    for value in ("-1", "nan", "soon", "1e99"):
        monkeypatch.setenv("NINFER_KERNEL_WAIT", value)
        with pytest.raises(NinferError, match="a number of seconds"):
            start_wait()

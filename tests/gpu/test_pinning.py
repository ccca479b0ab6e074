"""Pinning memory for weights is all or nothing. CuPy is a mock."""

import threading
from types import SimpleNamespace

import pytest

from ninfer_cli.base.progress import silent
from ninfer_cli.gpu.device import PinError, host_bytes
from ninfer_cli.gpu.pinning import pin_all

SIZES = [3 << 20, 256, 5000, 1 << 20]


class RefusedError(Exception):
    pass


class Driver:
    def __init__(self, limit):
        self.registered = {}
        self._limit, self._lock = limit, threading.Lock()
        calls = {"setDevice": int, "hostRegister": self._register, "hostUnregister": self.registered.pop}
        self.cuda = SimpleNamespace(runtime=SimpleNamespace(CUDARuntimeError=RefusedError, **calls))

    def _register(self, address, size, flags):
        with self._lock:
            if sum(self.registered.values()) + size > self._limit:
                raise RefusedError
            self.registered[address] = size


def test_each_piece_is_usable_and_pinned_until_it_is_dropped():
    driver = Driver(sum(SIZES))
    pieces = pin_all(driver.cuda, 0, SIZES, True, silent)
    assert [driver.registered[piece.ptr] for piece in pieces] == SIZES
    for address, size in driver.registered.items():
        host_bytes(address, size).fill(1)
    pieces.clear()
    assert not driver.registered


def test_after_a_refusal_nothing_stays_pinned():
    driver = Driver(sum(SIZES) - 1)
    with pytest.raises(PinError) as refusal:
        pin_all(driver.cuda, 0, SIZES, True, silent)
    assert 0 < refusal.value.granted < sum(SIZES)
    assert not driver.registered


def test_it_stops_when_another_process_has_taken_the_hosts_memory(monkeypatch):
    driver = Driver(sum(SIZES))
    monkeypatch.setattr("ninfer_cli.gpu.pinning.free_host_bytes", lambda: (1 << 30) + (2 << 20))
    with pytest.raises(PinError):
        pin_all(driver.cuda, 0, SIZES, True, silent)
    assert not driver.registered

"""Runtimes with a folder, and ways to wait for their threads."""

import threading
from contextlib import contextmanager

from ninfer_cli.base.memory import GIB
from ninfer_cli.engine.cache.disk import readers, writer
from ninfer_cli.engine.options import DiskOptions
from ninfer_cli.ops.batch import Sampling
from tests.engine.toys import following, toy_runtime
from tests.support.scripted import HOST_PAGE_WORDS
from tests.support.waiting import PATIENCE_SECONDS, eventually

GREEDY = Sampling()
PAGE_BYTES = 4 * HOST_PAGE_WORDS


def on_disk(folder, pages=None, restore=True):
    """The options of a runtime whose folder holds about so many of the toy's pages."""
    gib = 1 if pages is None else pages * PAGE_BYTES / GIB
    return {"prefix_cache": True, "host_cache_mib": 0, "disk": DiskOptions(folder, gib, restore)}


def toy_on_disk(folder, pages=None, restore=True, **options):
    return toy_runtime(**{"max_context": 4096, **on_disk(folder, pages, restore), **options})


def settle(runtime, condition=None):
    """Tend an idle runtime until the condition holds, by default until it has nothing more to write."""
    eventually(lambda: runtime.poll() or (condition() if condition else not runtime.occupancy().disk_pending))
    return runtime.occupancy()


def answer(runtime, prompt, breakpoints=(), limit=5, **options):
    sequence = runtime.add(prompt, GREEDY, limit, breakpoints=breakpoints, **options)
    eventually(lambda: not sequence.remaining, runtime.step)
    runtime.release(sequence)
    return sequence


def ask(runtime, prompt, breakpoints=(), limit=5, **options):
    """Of a toy."""
    sequence = answer(runtime, prompt, breakpoints, limit, **options)
    assert sequence.tokens[-1] == following(sequence.tokens[:-1])
    return sequence


def files(folder, suffix=""):
    """The largest first."""
    return sorted(folder.glob(f"ninfer-kv*/*{suffix}"), key=lambda path: -path.stat().st_size)


@contextmanager
def held_up(monkeypatch, name):
    """Makes `read_page` or `write_page` wait until the block ends. Gives an event that is set once one does."""
    module, reached, released = {"read_page": readers, "write_page": writer}[name], threading.Event(), threading.Event()
    real = getattr(module, name)

    def held(*arguments):
        reached.set()
        assert released.wait(PATIENCE_SECONDS)
        return real(*arguments)

    monkeypatch.setattr(module, name, held)
    try:
        yield reached
    finally:
        released.set()

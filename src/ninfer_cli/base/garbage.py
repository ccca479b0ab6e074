"""Keeps the cycle collector out of code that makes very many lasting objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Also a decorator. Collections would take half the time of declaring the 35B-A3B's 31,000 matrices."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()

"""Hides the GPU driver's start behind the tokenizer's.

Parsing a large tokenizer holds the GIL throughout, so only one long call into C can run beside it. `cuInit` is such a
call. It makes no context, and whoever opens the GPU calls it again and reports its result.
"""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@contextmanager
def driver_starting(backend: str) -> Iterator[None]:
    """Start the driver on a thread while the block runs, if `backend` may want it and there is one."""
    thread = None if backend == "cpu" else _start_driver()
    try:
        yield
    finally:
        if thread is not None:
            thread.join()


def _start_driver() -> threading.Thread | None:
    try:
        initialise = ctypes.CDLL(DRIVER_LIBRARY).cuInit
    except (OSError, AttributeError):
        return None
    thread = threading.Thread(target=initialise, args=(0,), name="cuInit")
    thread.start()
    return thread

"""Lets a command that writes large temporary files remove them when it is told to stop."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

SIGNAL_EXIT_BASE = 128
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """`kill` and a closed terminal unwind the block as Ctrl-C does, unless they are ignored, as under `nohup`.

    Not for work on the GPU: Python handles no signal during a call that hangs, so the process would outlive `kill`.
    """
    fatal = [number for number in _SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, frame: sys.exit(SIGNAL_EXIT_BASE + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)

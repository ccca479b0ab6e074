"""Waiting for other threads and processes. The limit only turns a hang into a failure."""

import time

PATIENCE_SECONDS = 60


def eventually(probe, between=lambda: time.sleep(0.002), seconds=PATIENCE_SECONDS):
    """Call `probe` until it gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, "it never happened"
        between()
    return found

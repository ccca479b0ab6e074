"""Host memory: units, how much is free, and the garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
HOST_HEADROOM = GIB
"""Pinned memory cannot be swapped, so this much is left for the process itself and for the system."""

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
"""For cgroups v2 and v1: the limit, the statistics, and the statistic for memory that cannot be reclaimed."""


def free_host_bytes(cgroup: Path = CGROUP_ROOT) -> int:
    """The machine's available memory, or what a container's limit leaves if that is less."""
    import psutil

    free = int(psutil.virtual_memory().available)
    for limit_file, statistics_file, held in CGROUP_FILES:
        try:
            limit = int((cgroup / limit_file).read_text())
            statistics = dict(line.split() for line in (cgroup / statistics_file).read_text().splitlines())
            free = min(free, max(limit - int(statistics[held]), 0))
        except (OSError, ValueError, KeyError):
            continue  # No such cgroup, or its limit is "max".
    return free


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause garbage collection, which would take half the time of declaring the 35B-A3B's 31,000 matrices."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()

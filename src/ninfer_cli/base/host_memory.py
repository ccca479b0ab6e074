"""How much more memory this process may take."""

from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
"""For cgroups v2 and v1: the limit, the statistics, and the statistic for memory that cannot be reclaimed."""


def free_host_bytes(cgroup: Path = CGROUP_ROOT) -> int:
    """The machine's available memory, or what a container's limit leaves if that is less."""
    free = int(psutil.virtual_memory().available)
    for limit_file, statistics_file, held in CGROUP_FILES:
        try:
            limit = int((cgroup / limit_file).read_text())
            statistics = dict(line.split() for line in (cgroup / statistics_file).read_text().splitlines())
            free = min(free, max(limit - int(statistics[held]), 0))
        except (OSError, ValueError, KeyError):
            continue  # No such cgroup, or its limit is "max".
    return free

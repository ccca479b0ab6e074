"""Cubins on disk, so that a kernel is compiled once for a card.

An entry is one file, named by a hash of all that decides its cubin: `_MAGIC`, a SHA-256 of the name and the cubin,
then the cubin. It is renamed into place, so readers need no lock, and concurrent writers at worst repeat some work.
"""

import hashlib
import logging
import os
import re
import tempfile
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import Future, as_completed
from functools import partial
from math import inf
from pathlib import Path

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import cache_folder, replacing
from ninfer_cli.base.progress import Progress
from ninfer_cli.gpu.compile.nvrtc import (
    INCLUDE_PATH,
    SourceTree,
    check_target,
    compiler_options,
    compiler_version,
    primitives_folder,
)
from ninfer_cli.gpu.compile.pool import CompilerPool
from ninfer_cli.gpu.compile.worker import Worker
from ninfer_cli.gpu.device import Kernel
from ninfer_cli.gpu.tiers import nearest_tier

_MAGIC = b"ninfer cubin 1\n"
_HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size
_MAX_ENTRY_BYTES = 64 << 20
_START_WAIT_SECONDS = 1
_PHASE = "Compiling kernels"
_ADVICE = "to keep compiled kernels, set NINFER_KERNEL_CACHE to a writable folder"

_log = logging.getLogger("ninfer")


def default_folder() -> Path:
    return Path(os.environ.get("NINFER_KERNEL_CACHE") or cache_folder() / "kernels")


def start_wait() -> float:
    """The most seconds for which a user's start waits for kernels, once the weights are loaded."""
    value = os.environ.get("NINFER_KERNEL_WAIT") or str(_START_WAIT_SECONDS)
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", value):
        raise NinferError(f"NINFER_KERNEL_WAIT is {value!r}; unset it or use a number of seconds")
    return float(value)


class KernelCache:
    """The cubins of one target and one tier, which is by default the nearest."""

    def __init__(
        self,
        capability: int,
        folder: Path | None = None,
        include_path: Sequence[Path] = INCLUDE_PATH,
        tier: int | None = None,
    ) -> None:
        self.folder = folder or default_folder()
        self._capability = capability
        self._tier = tier or nearest_tier(capability)
        self._include_path = include_path
        self._pool = CompilerPool()
        self._pending: dict[Kernel, Future[bytes]] = {}
        self._failing = threading.Lock()
        self.writable = True
        """This becomes false when a write fails."""

    def require_folder(self) -> None:
        """Refuse early if the cache cannot be written, for callers that compile only to fill it."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise NinferError(f"cannot write to {self.folder}: {error.strerror}; {_ADVICE}") from None

    def fetch(self, kernels: Collection[Kernel], progress: Progress, seconds: float = inf) -> dict[Kernel, bytes]:
        """Return the cubins that are ready within `seconds`. The others go on compiling, for a later fetch.

        `progress` is called only while some are waited for.
        """
        sources = self._sources()
        entries = {kernel: self._entry(kernel, sources) for kernel in kernels if kernel not in self._pending}
        cubins = {kernel: cubin for kernel, entry in entries.items() if (cubin := _read(entry)) is not None}
        if missing := {kernel: entry for kernel, entry in entries.items() if kernel not in cubins}:
            check_target(self._capability)
            jobs = {kernel: partial(self._compile, kernel, entry) for kernel, entry in missing.items()}
            self._pending |= self._pool.submit(jobs)
        pending = {kernel: self._pending[kernel] for kernel in kernels if kernel not in cubins}
        if pending and seconds:
            self._pool.hurry(pending)
            _wait(pending.values(), progress, seconds)
        return cubins | {kernel: self._pending.pop(kernel).result() for kernel, job in pending.items() if job.done()}

    def close(self) -> None:
        """Stop compiling. What is finished stays on disk."""
        self._pool.close()
        self._pool, self._pending = CompilerPool(), {}

    def _sources(self) -> SourceTree:
        return SourceTree((*self._include_path, primitives_folder(self._tier)))

    def _entry(self, kernel: Kernel, sources: SourceTree) -> Path:
        options = compiler_options(self._capability, self._tier)
        inputs = (_MAGIC, sources.digest(kernel.source()), options, self._tier, compiler_version())
        key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
        return self.folder / f"{kernel.name}-sm{self._capability}-tier{self._tier}-{key}.bin"

    def _compile(self, kernel: Kernel, entry: Path, worker: Worker) -> bytes:
        if (cubin := _read(entry)) is not None:  # Another device or process was quicker.
            return cubin
        cubin = worker.compile(kernel, self._capability, self._include_path, self._tier)
        # If a source was edited meanwhile, the cubin may not be what the entry's name promises.
        if self._entry(kernel, self._sources()) == entry:
            self._write(entry, cubin)
        return cubin

    def _write(self, entry: Path, cubin: bytes) -> None:
        if not self.writable:
            return
        try:
            with replacing(entry) as file:
                file.write(_header(entry, cubin) + cubin)
        except NinferError as error:
            with self._failing:
                if self.writable:
                    _log.warning("%s; %s", error, _ADVICE)
                self.writable = False


def _wait(jobs: Collection[Future[bytes]], progress: Progress, seconds: float) -> None:
    """Wait until all are done, one fails or the time is up."""
    done = 0
    progress(_PHASE, done, len(jobs), "kernel")
    try:
        for job in as_completed(jobs, None if seconds == inf else seconds):
            if job.exception():
                return
            done += 1
            progress(_PHASE, done, len(jobs), "kernel")
    except TimeoutError:
        progress(_PHASE, done, done, "kernel")
        _log.info("%d more kernels compile in the background; a request may wait a moment for one", len(jobs) - done)


def _header(entry: Path, cubin: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(entry.name.encode() + cubin).digest()


def _read(entry: Path) -> bytes | None:
    """The cubin, unless the entry is absent or damaged."""
    try:
        if entry.stat().st_size > _MAX_ENTRY_BYTES:
            return None
        data = entry.read_bytes()
    except OSError:
        return None
    cubin = data[_HEADER_BYTES:]
    return cubin if data[:_HEADER_BYTES] == _header(entry, cubin) else None

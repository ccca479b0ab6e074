"""Cubins on disk, so that a kernel is compiled once for a card.

An entry is one file, named by a hash of all that decides its cubin: `_MAGIC`, a SHA-256 of the name and the cubin,
then the cubin. It is renamed into place, so readers need no lock, and concurrent writers at worst repeat some work.
"""

import hashlib
import logging
import os
import tempfile
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import cache_folder, replacing
from ninfer_cli.base.progress import Progress
from ninfer_cli.gpu.compile.nvrtc import (
    INCLUDE_PATH,
    SourceTree,
    check_target,
    compile_kernel,
    compiler_options,
    compiler_version,
    primitives_folder,
)
from ninfer_cli.gpu.device import Kernel
from ninfer_cli.gpu.tiers import nearest_tier

_MAGIC = b"ninfer cubin 1\n"
_HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size
_MAX_ENTRY_BYTES = 64 << 20
_MAX_WORKERS = 16  # each holds the working memory of a compiler
_PHASE = "Compiling kernels"
_ADVICE = "to keep compiled kernels, set NINFER_KERNEL_CACHE to a writable folder"

_log = logging.getLogger("ninfer")


def default_folder() -> Path:
    return Path(os.environ.get("NINFER_KERNEL_CACHE") or cache_folder() / "kernels")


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
        self.writable = True
        """This becomes false when a write fails."""

    def require_folder(self) -> None:
        """Refuse early if the cache cannot be written, for callers that compile only to fill it."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise NinferError(f"cannot write to {self.folder}: {error.strerror}; {_ADVICE}") from None

    def fetch(self, kernels: Collection[Kernel], progress: Progress) -> dict[Kernel, bytes]:
        """The cubin of each kernel. `progress` is called only if some have to be compiled."""
        sources = self._sources()
        entries = {kernel: self._entry(kernel, sources) for kernel in kernels}
        cubins = {kernel: cubin for kernel, entry in entries.items() if (cubin := _read(entry)) is not None}
        if missing := {kernel: entry for kernel, entry in entries.items() if kernel not in cubins}:
            cubins |= self._compile(missing, progress)
        return {kernel: cubins[kernel] for kernel in entries}

    def _sources(self) -> SourceTree:
        return SourceTree((*self._include_path, primitives_folder(self._tier)))

    def _entry(self, kernel: Kernel, sources: SourceTree) -> Path:
        options = compiler_options(self._capability, self._tier)
        inputs = (_MAGIC, sources.digest(kernel.source()), options, self._tier, compiler_version())
        key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
        return self.folder / f"{kernel.name}-sm{self._capability}-tier{self._tier}-{key}.bin"

    def _compile(self, entries: dict[Kernel, Path], progress: Progress) -> dict[Kernel, bytes]:
        check_target(self._capability)
        progress(_PHASE, 0, len(entries), "kernel")
        cubins: dict[Kernel, bytes] = {}
        cancel = threading.Event()
        pool = ThreadPoolExecutor(min(_cores(), _MAX_WORKERS), "nvrtc")
        try:
            jobs = {
                pool.submit(compile_kernel, kernel, self._capability, self._include_path, cancel, self._tier): kernel
                for kernel in entries
            }
            for job in as_completed(jobs):
                kernel = jobs[job]
                cubins[kernel] = job.result().cubin
                # If a source was edited meanwhile, the cubin may not be what the entry's name promises.
                if self._entry(kernel, self._sources()) == entries[kernel]:
                    self._write(entries[kernel], cubins[kernel])
                progress(_PHASE, len(cubins), len(entries), "kernel")
        finally:
            # A thread that is still inside NVRTC when the process exits may crash it, so they are waited for.
            cancel.set()
            pool.shutdown(cancel_futures=True)
        return cubins

    def _write(self, entry: Path, cubin: bytes) -> None:
        if not self.writable:
            return
        try:
            with replacing(entry) as file:
                file.write(_header(entry, cubin) + cubin)
        except NinferError as error:
            self.writable = False
            _log.warning("%s; %s", error, _ADVICE)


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


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

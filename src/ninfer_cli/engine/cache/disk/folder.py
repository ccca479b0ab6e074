"""The cache's files on disk, their LRU eviction, and I/O counters.

Each key has a subfolder, its *namespace*. Whoever adds or deletes a file holds the folder's lock, so under the lock a
block that no record names is garbage. Readers take no lock: a file that has gone is a miss.
"""

import errno
import logging
import os
import re
import shutil
import stat
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.cache.disk.formats import (
    BLOCK,
    MAX_RECORD_BYTES,
    RECORD,
    UNFINISHED,
    VERSION,
    DamagedError,
    Record,
    new_name,
)

log = logging.getLogger("ninfer")

LOCK = "ninfer-kv.lock"
NAMESPACE_NAME = re.compile(r"ninfer-kv([1-9][0-9]*)-([0-9a-f]{32})")
FILE_NAME = re.compile(rf"[0-9a-f]{{32}}(\{BLOCK}|\{RECORD}|\{UNFINISHED})")
MAX_RECORDS = 2048
"""The limit on records bounds the time of a lookup and of a scan."""
SPARE_BYTES, SPARE_SHARE = 256 << 20, 20
"""The cache leaves `SPARE_BYTES` of the disk free, or 1 / `SPARE_SHARE` of a small disk."""
LOCK_SECONDS = 0.1
TRANSIENT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
"""Errors that do not mean that the file is bad."""
SHARED = "others can write to it"
"""This is true of any folder made under a umask of 002, which is usual on Ubuntu."""


class _File(NamedTuple):
    size: int
    used: int
    needs: frozenset[str] | None
    """The paths of the blocks that a record needs. None for a file that is not evicted by age, such as a block."""


def prepare(path: Path) -> None:
    """Make the folder if it is missing. Refuse one that cannot be used, or that other users can write to."""
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        problem = _not_private(path.stat())
    except OSError as error:
        problem = "it is not a folder" if isinstance(error, FileExistsError) else str(error.strerror).lower()
    if problem is None and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        problem = "it cannot be written"
    if problem:
        advice = ("run chmod 700 on it, or " if problem == SHARED else "") + "give --disk-kv-path a new folder"
        raise NinferError(f"cannot keep the prefix cache in {path}: {problem}; {advice}")


def entry_counts(root: Path) -> Counter[str]:
    """Count each key's records without reading them."""
    counts = Counter[str]()
    with suppress(OSError):
        for name in filter(None, map(NAMESPACE_NAME.fullmatch, os.listdir(root))):
            with suppress(OSError):
                counts[name[2]] += sum(file.endswith(RECORD) for file in os.listdir(root / name[0]))
    return +counts


def _not_private(status: os.stat_result) -> str | None:
    if sys.platform == "win32":
        return None
    if status.st_uid != os.geteuid():
        return "it belongs to another user"
    return SHARED if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) else None


class Folder:
    """One thread changes the folder. Any thread may read `records` and `size`, and touch or invalidate a file."""

    def __init__(self, root: Path, key: str, budget: int) -> None:
        self.root = root
        self.namespace = root / f"ninfer-kv{VERSION}-{key}"
        self.records: tuple[Record, ...] = ()
        """The records in our namespace that have all their blocks."""
        self.budget = budget
        self.size = 0
        self.stats = DiskStats(root)
        self.invalid: set[str] = set()
        """The names of files in our namespace that must not be read. The next `make_room` deletes them."""
        self._key = key
        self._files: dict[str, _File] = {}
        self._own: dict[str, Record] = {}
        """`_files` and `_own` are keyed by path."""
        self._listed: set[str] = set()

    def trusts(self, record: Record) -> bool:
        return record.name not in self.invalid and self.invalid.isdisjoint(record.blocks)

    def invalidate(self, keys: Collection[bytes]) -> None:
        self.invalid.update([record.name for record in self.records if record.key in keys])

    def has_block(self, name: str) -> bool:
        return self._path(name) in self._files and name not in self.invalid

    def touch(self, record: Record) -> None:
        with suppress(OSError):
            os.utime(self.namespace / record.name, ns=(time.time_ns(),) * 2)

    def refresh(self) -> None:
        """Scan again if another server has changed our namespace."""
        if self._list_namespace() != self._listed:
            self.scan()

    def scan(self) -> None:
        listed = self._list_namespace()
        files: dict[str, _File] = {}
        for namespace, version, key in self._namespaces():
            with suppress(FileNotFoundError):
                files |= self._scan_namespace(namespace, version, key)
        self._listed, self._files = listed, files
        self._publish()

    @contextmanager
    def locked(self, given_up: Callable[[], bool]) -> Iterator[None]:
        """Take the folder's lock and scan. The methods below need the lock."""
        from filelock import FileLock, Timeout

        prepare(self.root)
        lock = FileLock(self.root / LOCK, mode=0o600)
        while not lock.is_locked:
            if given_up():
                raise CancelledError
            with suppress(Timeout):
                lock.acquire(LOCK_SECONDS)
        try:
            self.scan()
            yield
        finally:
            lock.release()

    def make_room(self, size: int = 0, kept: Collection[str] = (), obsolete: Collection[Record] = ()) -> None:
        """Delete garbage, and the least recently used records until `size` more bytes fit. The `kept` blocks stay.

        Nothing is evicted for an entry that could never fit.
        """
        spared = {self._path(name) for name in kept}
        self._delete({*map(self._path, (*self.invalid.copy(), *(record.name for record in obsolete)))} - spared)
        whole = {path: file for path, file in self._files.items() if self._is_whole(file)}
        users = Counter(spared) + Counter(block for file in whole.values() for block in file.needs or ())
        self._delete([path for path in self._files if path not in whole and not users[path]])
        self._publish()
        limit = self._limit(size + sum(self._files[path].size for path in spared)) if size else self.budget
        count = len(whole) + bool(size)
        for path in sorted(whole, key=lambda path: whole[path].used):
            if self.size + size <= limit and count <= MAX_RECORDS:
                break
            blocks, count = whole[path].needs or frozenset(), count - 1
            users.subtract(blocks)
            self._delete([path, *(block for block in blocks if not users[block])])
        self._publish()
        for namespace, _, _ in self._namespaces():
            with suppress(OSError):
                os.rmdir(namespace)  # Only if it is empty.

    def create(self, name: str) -> BufferedIOBase:
        if self.namespace.is_symlink():  # No scan would count its files.
            raise NinferError(f"{self.namespace.name} is a link; remove it")
        prepare(self.namespace)
        return open(self.namespace / name, "xb", opener=lambda path, flags: os.open(path, flags, 0o600))

    def add(self, record: Record) -> None:
        """Publish a record whose blocks are written. There is no fsync: a torn file fails its checksum."""
        temporary = new_name(UNFINISHED)
        with self.create(temporary) as file:
            file.write(record.encode(self._key))
        os.replace(self.namespace / temporary, self.namespace / record.name)
        self.touch(record)

    def _path(self, name: str) -> str:
        return os.path.join(os.fspath(self.root), self.namespace.name, name)

    def _list_namespace(self) -> set[str]:
        try:
            return set(os.listdir(self.namespace))
        except FileNotFoundError:
            return set()

    def _namespaces(self) -> list[tuple[str, int, str]]:
        namespaces = []
        with suppress(FileNotFoundError), os.scandir(self.root) as items:
            for item in items:
                if (name := NAMESPACE_NAME.fullmatch(item.name)) and item.is_dir(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        if not _not_private(item.stat()):
                            namespaces.append((item.path, int(name[1]), name[2]))
        return namespaces

    def _scan_namespace(self, namespace: str, version: int, key: str) -> dict[str, _File]:
        """List a namespace's files. Those of another format version cannot be parsed, so each is evicted by age."""
        files = {}
        with os.scandir(namespace) as items:
            for item in items:
                if FILE_NAME.fullmatch(item.name) and item.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        status = item.stat()
                        needs = self._needs(item.path, key) if version == VERSION else frozenset()
                        files[item.path] = _File(status.st_size, status.st_mtime_ns, needs)
        return files

    def _needs(self, path: str, key: str) -> frozenset[str] | None:
        if not path.endswith(RECORD):
            return None
        if path in self._files:
            return self._files[path].needs
        namespace, name = os.path.split(path)
        try:
            with open(path, "rb") as file:
                size = min(os.fstat(file.fileno()).st_size, MAX_RECORD_BYTES)
                record = Record.parse(name, file.read(size), key)
        except DamagedError:
            return None
        except OSError as error:
            if error.errno in TRANSIENT_ERRORS:
                raise
            return None
        if key == self._key:
            self._own[path] = record
        return frozenset(os.path.join(namespace, block) for block in record.blocks)

    def _is_whole(self, file: _File) -> bool:
        return file.needs is not None and file.needs <= self._files.keys()

    def _limit(self, least: int) -> int:
        """How many bytes the folder may hold. Raises if that is under `least`."""
        if least > self.budget:
            raise NinferError(f"an entry of {least:,} bytes is larger than --disk-kv-gib")
        disk = shutil.disk_usage(self.root)
        available = self.size + disk.free - min(SPARE_BYTES, disk.total // SPARE_SHARE)
        if least > available:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return min(self.budget, available)

    def _delete(self, paths: Iterable[str]) -> None:
        """A file that cannot be deleted, as when Windows has it open, is found again by the next scan."""
        for path in paths:
            if file := self._files.pop(path, None):
                self.size -= file.size
                with suppress(OSError):
                    os.unlink(path)

    def _publish(self) -> None:
        self._own = {path: record for path, record in self._own.items() if path in self._files}
        self.records = tuple(record for path, record in self._own.items() if self._is_whole(self._files[path]))
        self.size = sum(file.size for file in self._files.values())


class DiskStats:
    def __init__(self, root: Path) -> None:
        self.writes = self.written_bytes = self.restores = self.restored_tokens = self.failures = 0
        self._root = root
        self._logged: set[tuple[str, type, int | None]] = set()
        self._failing = threading.Lock()

    def fail(self, action: str, error: Exception) -> None:
        """Count a failure, from any thread. Each kind of failure is logged once."""
        kind = action, type(error), error.errno if isinstance(error, OSError) else None
        with self._failing:
            self.failures += 1
            if kind in self._logged:
                return
            self._logged.add(kind)
        if isinstance(error, OSError):
            reason = error.strerror or str(error)
        elif isinstance(error, DamagedError):
            reason = f"a file is damaged ({error})"
        else:
            reason = str(error) if isinstance(error, NinferError) else repr(error)
        log.warning("cannot %s the prefix cache in %s, which costs only a miss: %s", action, self._root, reason)

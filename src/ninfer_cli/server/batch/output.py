"""The output file of a batch. One run at a time appends results as they come, and at the end puts them in order."""

import json
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import replacing
from ninfer_cli.server.batch.index import Entry, Index
from ninfer_cli.server.batch.results import ID_PATTERN, LINE_START, VERSION, Result

RESUME = "then run the same command again to resume"


class Output:
    """Nothing in the file changes until `resume` has found that all of it belongs to this batch."""

    def __init__(self, path: Path, descriptor: int, index: Index, fingerprint: str) -> None:
        self.path = path
        self._descriptor = descriptor
        self._index = index
        self._fingerprint = fingerprint
        self._has_results = False
        self._size = 0
        self._lines = 0
        """The lines in the file, with blank ones and failures that have been tried again."""

    def resume(self, *, retry_failed: bool) -> None:
        """Put the file's results in the index, and cut off a last line that an interruption tore."""
        ended = True
        with self._reader() as file:
            while start := file.readline(len(LINE_START)):
                if not (start.isspace() or self._may_be_ours(start)):
                    raise self._foreign(f"its line {self._lines + 1} is not a result of ninfer batch")
                line = start if start.endswith(b"\n") else start + file.readline()
                if not line.isspace() and not self._take(line, retry_failed):
                    break
                self._size, self._lines, ended = self._size + len(line), self._lines + 1, line.endswith(b"\n")
        if retry_failed:
            self._index.forget_failures()
        if self._size < os.fstat(self._descriptor).st_size:
            os.ftruncate(self._descriptor, self._size)
        if not ended:
            self._write(b"\n")

    def append(self, entry: Entry, result: Result) -> None:
        offset = self._size
        self._write(result.line(self._fingerprint, entry.key))
        self._lines += 1
        self._index.record(entry.number, offset, result.error is not None)

    def finish(self, report: Callable[[int, int], None]) -> None:
        """Leave one result for each line of the input, in its order. The file is replaced in one step, if need be."""
        count = self._index.counts()[1]
        if not _is_at(self._descriptor, self.path):
            raise NinferError(f"{self.path} was moved or replaced while the batch ran, so its results are not sorted")
        if count == self._lines and all(one < following for one, following in pairwise(self._index.offsets())):
            os.fsync(self._descriptor)
            return
        try:
            with self._reader() as old, replacing(Path(os.path.realpath(self.path))) as new:
                status = os.fstat(self._descriptor)
                with suppress(OSError):  # Some file systems have no owners or modes.
                    os.fchown(new.fileno(), -1, status.st_gid)
                with suppress(OSError):
                    os.fchmod(new.fileno(), stat.S_IMODE(status.st_mode))
                for done, offset in enumerate(self._index.offsets(), 1):
                    old.seek(offset)
                    new.write(old.readline())
                    report(done, count)
        except NinferError as error:
            raise NinferError(
                f"{error}; it has every result, and sorting them needs room for a copy; {RESUME}"
            ) from None

    def _reader(self) -> BinaryIO:
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        return open(self._descriptor, "rb", closefd=False)

    def _may_be_ours(self, start: bytes) -> bool:
        """After a result, a line may be torn anywhere. A crash of the machine can leave zeros for its last bytes."""
        return start == LINE_START or (self._has_results and LINE_START.startswith(start.rstrip(b"\0")))

    def _take(self, line: bytes, retry_failed: bool) -> bool:
        """Index one line. Returns False for a torn one, which has no line end and so is the last."""
        where = f"its line {self._lines + 1}"
        version, fingerprint, key = found.groups() if (found := ID_PATTERN.match(line)) else (None, None, None)
        if version is not None and int(version) > VERSION:
            raise self._foreign(f"{where} is from a newer ninfer", "upgrade")
        if fingerprint is not None and fingerprint.decode() != self._fingerprint:
            cause = "another model, chat template, or flags for sampling, thinking or length"
            raise self._foreign(f"{where} was made with {cause}", "repeat the first command to resume")
        try:
            failed = json.loads(line.decode())["error"] is not None
            entry = self._index.by_key(bytes.fromhex((key or b"?").decode()))
        except json.JSONDecodeError as error:
            written = line.rstrip(b"\0")
            has_more = error.msg == "Extra data" and written[error.pos :].strip()
            if not (line.endswith(b"\n") or b"\0" in written or has_more):
                return False
            raise self._foreign(f"{where} is damaged", "delete that line to have it done again") from None
        except (ValueError, KeyError, RecursionError):
            raise self._foreign(f"{where} is not a result of ninfer batch") from None
        if entry is None and failed and not retry_failed:
            raise self._foreign(f"{where} is the failure of a line that is not in the input", "add --retry-failed")
        if entry is None and not failed:
            raise self._foreign(f"{where} answers a line that is not in the input")
        if entry is not None and entry.offset is not None and not entry.failed:
            raise self._foreign(f"{where} is a second result for line {entry.number} of the input", "delete one")
        if entry is not None:
            self._index.record(entry.number, self._size, failed)
        self._has_results = True
        return True

    def _foreign(self, reason: str, remedy: str | None = None) -> NinferError:
        advice = f"{remedy}, or name another output file" if remedy else "name another output file"
        return NinferError(f"{self.path} is left as it is, as {reason}; {advice}")

    def _write(self, data: bytes) -> None:
        """Hand the data to the system at once, so that it outlives the process."""
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(self._descriptor, memoryview(data)[written:], self._size + written)
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
            raise NinferError(f"cannot write {self.path}: {error.strerror}; make room, {RESUME}") from None
        self._size += len(data)


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Open or make the file, and hold its lock. If this made it and it stays empty, it is removed again."""
    if sys.platform == "win32":
        raise NinferError("ninfer batch locks its output in a way that Windows lacks; run it under WSL2")
    import fcntl

    existed = os.path.lexists(path)
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise NinferError(f"cannot write {path}: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = _is_at(descriptor, path)  # The lock's last holder may have replaced the file.
        except BlockingIOError:
            ours = False
        if not ours:
            raise NinferError(f"another ninfer batch is writing {path}; wait for it, or name another output file")
        try:
            yield descriptor
        finally:
            if not existed and not os.fstat(descriptor).st_size and _is_at(descriptor, path):
                path.unlink()
    finally:
        os.close(descriptor)


def _is_at(descriptor: int, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())

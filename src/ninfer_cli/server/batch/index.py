"""Pairs the lines of a batch's input with their results, in a temporary database, so that memory stays bounded."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from ninfer_cli.base.errors import NinferError
from ninfer_cli.server.batch.requests import DIGEST_BYTES

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -32768;
CREATE TABLE lines (
    number INTEGER PRIMARY KEY, digest BLOB, key BLOB UNIQUE, repeats INTEGER, offset INTEGER, failed INTEGER DEFAULT 0
);
CREATE TABLE custom_ids (custom_id TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;
CREATE TABLE digests (digest BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID;
"""


class Entry(NamedTuple):
    number: int
    digest: bytes
    key: bytes
    """The line's digest, made unique if the same text came before. Moving the line does not change it."""
    repeats: int | None
    """The number of an earlier line with the same `custom_id`."""
    offset: int | None
    """Where its result starts in the output, if it has one."""
    failed: bool


class Index:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute
        database.executescript(_SCHEMA)

    def add(self, number: int, digest: bytes, custom_id: str | None) -> None:
        [copies] = self._run("SELECT count FROM digests WHERE digest = ?", [digest]).fetchone() or [0]
        self._run("REPLACE INTO digests VALUES (?, ?)", [digest, copies + 1])
        key = hashlib.sha256(b"%b%d" % (digest, copies)).digest()[:DIGEST_BYTES] if copies else digest
        repeats = None
        if custom_id and not self._run("INSERT OR IGNORE INTO custom_ids VALUES (?, ?)", [custom_id, number]).rowcount:
            [repeats] = self._run("SELECT number FROM custom_ids WHERE custom_id = ?", [custom_id]).fetchone()
        self._run("INSERT INTO lines VALUES (?, ?, ?, ?, NULL, 0)", [number, digest, key, repeats])

    def by_number(self, number: int) -> Entry | None:
        row = self._run("SELECT * FROM lines WHERE number = ?", [number]).fetchone()
        return Entry(*row) if row else None

    def by_key(self, key: bytes) -> Entry | None:
        row = self._run("SELECT * FROM lines WHERE key = ?", [key]).fetchone()
        return Entry(*row) if row else None

    def record(self, number: int, offset: int, failed: bool) -> None:
        self._run("UPDATE lines SET offset = ?, failed = ? WHERE number = ?", [offset, failed, number])

    def forget_failures(self) -> None:
        self._run("UPDATE lines SET offset = NULL, failed = 0 WHERE failed")

    def counts(self) -> tuple[int, int, int]:
        """All lines, those with a result, and those of them that failed."""
        lines, done, failed = self._run("SELECT count(*), count(offset), total(failed) FROM lines").fetchone()
        return lines, done, int(failed)

    def offsets(self) -> Iterator[int]:
        """The results' offsets, in the order of the input."""
        return (offset for [offset] in self._run("SELECT offset FROM lines WHERE offset NOT NULL ORDER BY number"))


@contextmanager
def temporary_index() -> Iterator[Index]:
    """SQLite keeps a database with no name in memory while it is small, and then in a file that has no name either."""
    try:
        with closing(sqlite3.connect("")) as database:
            yield Index(database)
    except sqlite3.OperationalError as error:
        raise NinferError(f"cannot keep the batch's index: {error}; make room, or set TMPDIR to another disk") from None

"""The two kinds of file: a *block* holds pages, and a *record* says which of them make up an entry.

docs/prefix-cache.md gives their bytes. A file is never changed, and its name is never used again.
"""

import struct
import uuid
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from io import BufferedIOBase
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.engine.cache.prefix import SALT_BYTES, UNSALTED, Tokens, tokens_of

VERSION = 1
ID_BYTES = 16
TOKEN_BYTES = 4
BLOCK, RECORD, UNFINISHED = ".pages", ".entry", ".tmp"
BLOCK_MAGIC = b"NINKVP\0" + bytes([VERSION])
RECORD_MAGIC = b"NINKVE\0" + bytes([VERSION])
SALTED_MAGIC = b"NINKVS\0" + bytes([VERSION])
"""A record with this magic has the digest of its salt before its tokens."""
HEADER = struct.Struct(f"<8s{ID_BYTES}sII")
"""Magic; the key; the number of tokens; the number of pages in the snapshot."""
ADDRESS = struct.Struct(f"<{ID_BYTES}sII")
CHECKSUM = struct.Struct("<I")
MAX_RECORD_BYTES = 128 << 20

Pieces: TypeAlias = Sequence[NDArray[np.uint8]]
"""The memory of one host page."""


class DamagedError(Exception):
    """A file is not as it was written."""


class DiskAddress(NamedTuple):
    """Where a page is on disk. Equal addresses hold equal bytes, which pages of equal tokens need not."""

    block: str
    """The file's name."""
    number: int
    checksum: int


@dataclass(frozen=True, eq=False)
class Record:
    name: str
    key: bytes
    """The digest of the salt and the tokens, as in an `Entry`."""
    packed_addresses: bytes

    @classmethod
    def of(cls, key: bytes, addresses: Iterable[DiskAddress]) -> "Record":
        packed = (ADDRESS.pack(bytes.fromhex(block.removesuffix(BLOCK)), *rest) for block, *rest in addresses)
        return cls(new_name(RECORD), key, b"".join(packed))

    @classmethod
    def parse(cls, name: str, data: bytes, key: str) -> "Record":
        """Raises `DamagedError` unless the record is intact and was written under this key."""
        body = data[: -CHECKSUM.size]
        if len(body) < HEADER.size or data[len(body) :] != CHECKSUM.pack(zlib.crc32(body)):
            raise DamagedError("its checksum is wrong")
        magic, own_key, length, snapshot_pages = HEADER.unpack_from(body)
        salted = magic == SALTED_MAGIC
        end = HEADER.size + salted * SALT_BYTES + length * TOKEN_BYTES
        size = end + (pages_for(length) + snapshot_pages) * ADDRESS.size
        if magic not in (RECORD_MAGIC, SALTED_MAGIC) or (own_key.hex(), len(body)) != (key, size) or not length:
            raise DamagedError("its header is wrong")
        if len(set(ADDRESS.iter_unpack(body[end:]))) < pages_for(length) + snapshot_pages:
            raise DamagedError("it names a page twice")
        return cls(name, (b"" if salted else UNSALTED) + body[HEADER.size : end], body[end:])

    def encode(self, key: str) -> bytes:
        magic = RECORD_MAGIC if self.key.startswith(UNSALTED) else SALTED_MAGIC
        header = HEADER.pack(magic, bytes.fromhex(key), len(self.tokens), self.snapshot_pages)
        body = header + self.key.removeprefix(UNSALTED) + self.packed_addresses
        return body + CHECKSUM.pack(zlib.crc32(body))

    @property
    def tokens(self) -> Tokens:
        return tokens_of(self.key)

    @property
    def snapshot_pages(self) -> int:
        return len(self.packed_addresses) // ADDRESS.size - pages_for(len(self.tokens))

    @cached_property
    def blocks(self) -> frozenset[str]:
        return frozenset(id.hex() + BLOCK for id in {id for id, _, _ in ADDRESS.iter_unpack(self.packed_addresses)})

    def addresses(self) -> list[DiskAddress]:
        """The addresses of the KV pages, and then of the snapshot's."""
        return [DiskAddress(id.hex() + BLOCK, *rest) for id, *rest in ADDRESS.iter_unpack(self.packed_addresses)]


def new_name(suffix: str) -> str:
    return uuid.uuid4().hex + suffix


def record_bytes(key: bytes, pages: int) -> int:
    return HEADER.size + len(key.removeprefix(UNSALTED)) + pages * ADDRESS.size + CHECKSUM.size


def write_page(file: BufferedIOBase, pieces: Pieces) -> int:
    """Append a page to a block, and return its checksum."""
    checksum = 0
    for piece in pieces:
        file.write(piece.data)
        checksum = zlib.crc32(piece.data, checksum)
    return checksum


def check_block(file: BufferedIOBase) -> None:
    if file.read(len(BLOCK_MAGIC)) != BLOCK_MAGIC:
        raise DamagedError("its header is wrong")


def read_page(file: BufferedIOBase, address: DiskAddress, pieces: Pieces) -> None:
    file.seek(len(BLOCK_MAGIC) + address.number * sum(piece.nbytes for piece in pieces))
    checksum = 0
    for piece in pieces:
        if file.readinto(piece.data) != piece.nbytes:
            raise DamagedError("it is cut short")
        checksum = zlib.crc32(piece.data, checksum)
    if checksum != address.checksum:
        raise DamagedError("a page's checksum is wrong")

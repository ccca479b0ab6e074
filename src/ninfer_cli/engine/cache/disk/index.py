"""Finds the record that serves a prompt best."""

from typing import NamedTuple

from ninfer_cli.engine.cache.disk.folder import Folder
from ninfer_cli.engine.cache.disk.formats import TOKEN_BYTES, Record
from ninfer_cli.engine.cache.prefix import SALT_BYTES, common_length, tokens_of


class Found(NamedTuple):
    record: Record
    length: int
    """How many of the prompt's tokens the record covers."""


def longest(folder: Folder, key: bytes, snapshot_pages: int, beyond: int = 0) -> Found | None:
    """Find the record with the key's salt that holds the most of its tokens, if that is more than `beyond`.

    A record with a snapshot is used whole.
    """
    best, tokens = None, tokens_of(key)
    needed = shortened(key, beyond + 1)
    for record in folder.records:
        if beyond >= len(tokens):
            break
        if not record.key.startswith(needed) or (snapshot_pages and not key.startswith(record.key)):
            continue
        if record.snapshot_pages == snapshot_pages and folder.trusts(record):
            beyond = common_length(record.tokens, tokens)
            best, needed = Found(record, beyond), shortened(key, beyond + 1)
    return best


def shortened(key: bytes, tokens: int) -> bytes:
    return key[: SALT_BYTES + tokens * TOKEN_BYTES]

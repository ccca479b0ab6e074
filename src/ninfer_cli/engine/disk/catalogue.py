"""Finds the record that serves a prompt best."""

from typing import NamedTuple

from ninfer_cli.engine.disk.folder import Folder
from ninfer_cli.engine.disk.formats import TOKEN_BYTES, Record
from ninfer_cli.engine.prefix_cache import Tokens, common_length


class Found(NamedTuple):
    record: Record
    length: int
    """The tokens that it saves."""


def longest(folder: Folder, tokens: Tokens, image_pages: int, beyond: int = 0) -> Found | None:
    """The record that holds the most of `tokens`, if that is more than `beyond`. One with an image is used whole."""
    best, key = None, tokens.tobytes()
    needed = key[: (beyond + 1) * TOKEN_BYTES]
    for record in folder.records:
        if beyond >= len(tokens):
            break
        if not record.key.startswith(needed) or (image_pages and not key.startswith(record.key)):
            continue
        if record.image_pages == image_pages and folder.trusts(record):
            beyond = common_length(record.tokens, tokens)
            best, needed = Found(record, beyond), key[: (beyond + 1) * TOKEN_BYTES]
    return best

"""Finds what the disk holds: the longest record for a prompt, and the address of a page."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from ninfer_cli.engine.cache.disk.folder import Folder
from ninfer_cli.engine.cache.disk.formats import TOKEN_BYTES, DiskAddress, Record
from ninfer_cli.engine.cache.pools import Page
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


class PageIndex:
    """Maps pages in memory to their copies on disk, by identity: two runs of equal tokens may round differently."""

    def __init__(self) -> None:
        self._addresses: WeakKeyDictionary[Page, DiskAddress] = WeakKeyDictionary()
        self._pages: WeakValueDictionary[DiskAddress, Page] = WeakValueDictionary()

    def note(self, pages: Sequence[Page], addresses: Sequence[DiskAddress]) -> None:
        """Record full pages' addresses, on the engine's thread. A partial page may still change."""
        for page, address in zip(pages, addresses, strict=True):
            self._addresses[page], self._pages[address] = address, page

    def address_of(self, page: Page) -> DiskAddress | None:
        """The page's address, whose block may have been deleted since."""
        return self._addresses.get(page)

    def page_at(self, address: DiskAddress) -> Page | None:
        page = self._pages.get(address)
        return page if page and (page.refcount or page.pins) else None

"""Which pages in memory have a copy on disk."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary, WeakValueDictionary

from ninfer_cli.engine.cache.disk.formats import DiskAddress
from ninfer_cli.engine.cache.pools import Page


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

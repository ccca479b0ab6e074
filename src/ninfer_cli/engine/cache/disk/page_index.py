"""Which pages in memory have a copy on disk."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary, WeakValueDictionary

from ninfer_cli.engine.cache.disk.formats import DiskAddress
from ninfer_cli.engine.cache.pools import Page


class PageIndex:
    """It goes by the page and not by its tokens: two runs of the same tokens may differ by rounding."""

    def __init__(self) -> None:
        self._addresses: WeakKeyDictionary[Page, DiskAddress] = WeakKeyDictionary()
        self._pages: WeakValueDictionary[DiskAddress, Page] = WeakValueDictionary()

    def note(self, pages: Sequence[Page], addresses: Sequence[DiskAddress]) -> None:
        """On the engine's thread. Only whole pages count, since the others may still change."""
        for page, address in zip(pages, addresses, strict=True):
            self._addresses[page], self._pages[address] = address, page

    def address_of(self, page: Page) -> DiskAddress | None:
        """Its block may have been deleted since."""
        return self._addresses.get(page)

    def page_at(self, address: DiskAddress) -> Page | None:
        page = self._pages.get(address)
        return page if page and (page.refcount or page.pins) else None

"""Allocates KV pages and state slots."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from ninfer_cli.ops.backend import Copier
from ninfer_cli.ops.batch import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Pool:
    """A free list of `size` numbers from `first`. It is LIFO, so that untouched memory stays untouched."""

    def __init__(self, size: int, first: int = 0) -> None:
        self.size = size
        self._free = list(range(first + size - 1, first - 1, -1))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        return self._free.pop()

    def give_back(self, number: int) -> None:
        self._free.append(number)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Page:
    """A page of the cache, on the device or the host. It is freed when `pins` and `refcount` are both 0."""

    number: int
    pins: int = 1
    """How many running sequences or restores from disk use the page. A pinned page is not spilled."""
    refcount: int = 0
    """How many entries of the prefix cache hold the page."""


class PageStore:
    """The device's pages and, numbered after them, the host's. Copies are queued in order with the passes."""

    def __init__(self, copier: Copier, device_pages: int, host_pages: int) -> None:
        self.device = Pool(device_pages)
        self.host = Pool(host_pages, first=device_pages)
        self._copier = copier
        self._idle: dict[Page, None] = {}
        """Device pages that are cached but not pinned, the coldest first."""

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        """Device pages that are free, or would be without the cache."""
        return self.device.free + len(self._idle)

    def on_host(self, page: Page) -> bool:
        return page.number >= self.device.size

    def pin(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.pins += 1
            self._idle.pop(page, None)

    def unpin(self, pages: Sequence[Page]) -> None:
        """A sequence's later pages count as colder, since fewer prompts share them."""
        for page in reversed(pages):
            page.pins -= 1
            self._settle(page)

    def keep(self, pages: Iterable[Page]) -> None:
        """Add a cache entry's reference to each of these pinned pages."""
        for page in pages:
            page.refcount += 1

    def drop(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.refcount -= 1
            self._settle(page)

    def spill(self, count: int) -> None:
        """Move up to `count` of the coldest idle pages to the host, as far as it has room."""
        pages = list(islice(self._idle, min(count, self.host.free)))
        for page in pages:
            del self._idle[page]
        self._move(pages, self.device, self.host)

    def fetch(self, pages: Sequence[Page]) -> None:
        """Move pinned pages from the host to free pages of the device."""
        self._move(pages, self.host, self.device)

    def _move(self, pages: Sequence[Page], source: Pool, target: Pool) -> None:
        numbers = [page.number for page in pages]
        for page in pages:
            source.give_back(page.number)
            page.number = target.take()
        self._copier.copy_pages(numbers, [page.number for page in pages])

    def _settle(self, page: Page) -> None:
        if page.pins:
            return
        if not page.refcount:
            self._idle.pop(page, None)
            (self.host if self.on_host(page) else self.device).give_back(page.number)
        elif not self.on_host(page):
            self._idle.setdefault(page)

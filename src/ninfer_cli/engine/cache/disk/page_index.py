"""Which pages in memory have a copy on disk."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary, WeakValueDictionary

from ninfer_cli.engine.cache.disk.formats import Place
from ninfer_cli.engine.cache.pools import Page


class Shelved:
    """It goes by the page and not by its tokens: two runs of the same tokens may differ by rounding."""

    def __init__(self) -> None:
        self._places: WeakKeyDictionary[Page, Place] = WeakKeyDictionary()
        self._pages: WeakValueDictionary[Place, Page] = WeakValueDictionary()

    def note(self, pages: Sequence[Page], places: Sequence[Place]) -> None:
        """On the engine's thread. Only whole pages count, since the others may still change."""
        for page, place in zip(pages, places, strict=True):
            self._places[page], self._pages[place] = place, page

    def place_of(self, page: Page) -> Place | None:
        """Its block may have been deleted since."""
        return self._places.get(page)

    def page_at(self, place: Place) -> Page | None:
        page = self._pages.get(place)
        return page if page and (page.keepers or page.pins) else None

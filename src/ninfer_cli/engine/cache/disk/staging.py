"""The host pages through which everything passes between the disk and the cache."""

from typing import NamedTuple

from ninfer_cli.engine.cache.disk.formats import Pieces
from ninfer_cli.ops.backend import Copier

STAGING_BYTES = 256 << 20
MIN_PAGES, MAX_PAGES = 4, 256
READERS = 8
WRITER_SHARE = 8
"""Each of the writer's two buffers gets one in this many of the staging pages."""


class StagingBuffer(NamedTuple):
    """Host pages that belong to one I/O thread."""

    numbers: list[int]
    pieces: list[Pieces]


def staging_pages(page_bytes: int) -> int:
    return min(max(STAGING_BYTES // page_bytes, MIN_PAGES), MAX_PAGES)


class Staging:
    def __init__(self, copier: Copier, pages: range) -> None:
        def buffer(numbers: range) -> StagingBuffer:
            return StagingBuffer(list(numbers), [copier.host_page(number) for number in numbers])

        self.page_bytes = sum(piece.nbytes for piece in copier.host_page(pages[0]))
        size = max(len(pages) // WRITER_SHARE, 1)
        self.writing = [buffer(pages[:size]), buffer(pages[size : 2 * size])]
        pages = pages[2 * size :]
        size = max(len(pages) // READERS, 1)
        self.reading = [buffer(pages[index * size :][:size]) for index in range(min(READERS, len(pages)))]

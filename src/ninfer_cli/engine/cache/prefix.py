"""Prefix caching: a prompt that begins like an earlier one runs only its new tokens.

KV can be cut at any token, but recurrent state cannot. So an *entry* is a prefix with its KV pages and a *snapshot* of
the state at its end. Snapshots are stored in pages too, so they share the KV's pool, budget and host offload. A model
without recurrent state has empty snapshots, and resumes from any part of an entry.
"""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.engine.cache.pools import Page, PageStore, pages_for
from ninfer_cli.ops.backend import Copier
from ninfer_cli.ops.batch import PAGE_TOKENS

Tokens: TypeAlias = NDArray[np.int32]

MAX_ENTRIES = 512
"""The limit on entries bounds the time of a lookup."""
LADDER_TOKENS = 4096
"""The snapshot ladder: a long prompt keeps snapshots at about 1, 2, 4... times this many tokens from its end."""
FETCH_PAGES = 64
"""Pages come back from the host this many at a time, which frees room there for those that they displace."""
SUPERSEDED = -inf
SALT_BYTES = 32
UNSALTED = bytes(SALT_BYTES)


def salt_digest(salt: str | None) -> bytes:
    """The cache knows a request's salt only by this digest."""
    return UNSALTED if salt is None else hashlib.sha256(salt.encode(errors="surrogatepass")).digest()


def tokens_of(key: bytes) -> Tokens:
    """An entry's key is the digest of its salt, followed by its tokens."""
    return np.frombuffer(key, np.int32, offset=SALT_BYTES)


@dataclass(eq=False)
class Entry:
    key: bytes
    pages: list[Page]
    """The KV pages. The last may hold other tokens after the entry's own."""
    snapshot: list[Page]
    branched_from: bytes | None
    """If the entry ends an answer, the key of the last entry in that answer's prompt."""
    priority: float = 0.0
    forgotten: bool = False
    """Whether the entry has left the cache, after which its pages may hold anything."""

    @property
    def tokens(self) -> Tokens:
        return tokens_of(self.key)


class Match(NamedTuple):
    entry: Entry | None
    length: int
    """How many of the prompt's tokens `entry` covers."""
    known: int
    """The length of the longest prefix that the prompt shares with any entry, with or without a snapshot there."""
    prefixes: list[Entry]
    """The entries that the prompt begins with."""


NO_MATCH = Match(None, 0, 0, [])


def common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    at = int(differs.argmax())
    return at if differs[at] else length


class PrefixCache:
    """Allocates all pages, since an entry may have to be evicted first.

    Eviction is GreedyDual-Size: a used entry's priority is its tokens per page, plus a floor that rises to the priority
    of each evicted entry. Many short requests thus do not flush a long chat.
    """

    def __init__(self, copier: Copier, store: PageStore, snapshot_pages: int) -> None:
        self.evictions = 0
        self._copier = copier
        self._store = store
        self._snapshot_pages = snapshot_pages
        self._entries: dict[bytes, Entry] = {}
        """The entries, least recently used first."""
        self._floor = 0.0
        self._reserved: list[Page] = []

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: bytes) -> Entry | None:
        return self._entries.get(key)

    def take(self, count: int) -> list[Page]:
        """Allocate `count` pinned device pages. That many must be available."""
        self._make_room(count)
        return [Page(self._store.device.take()) for _ in range(count)]

    def find(self, key: bytes) -> Match:
        """Find the entry with the key's salt that covers most of the prompt but leaves a token to compute."""
        best, saved, known, prefixes = None, 0, 0, []
        salt, prompt = key[:SALT_BYTES], tokens_of(key)
        for entry in self._entries.values():
            if not entry.key.startswith(salt):
                continue
            common = common_length(entry.tokens, prompt)
            known = max(known, common)
            usable = min(common, len(prompt) - 1)
            if common == len(entry.tokens):
                prefixes.append(entry)
            if usable > saved and (usable == len(entry.tokens) or not self._snapshot_pages):
                best, saved = entry, usable
        return Match(best, saved, known, prefixes)

    def pages_in_use(self, match: Match) -> int:
        """How many of the match's pages running sequences already pin, which makes them free to share."""
        return sum(page.pins > 0 and not self._store.on_host(page) for page in _whole_pages(match))

    def resume(self, match: Match, slot: int) -> list[Page]:
        """Put the match's state in a slot, and return its KV, pinned. A page that is not full is copied."""
        if match.entry is None:
            return []
        store, entry, pages = self._store, match.entry, _whole_pages(match)
        self._copier.load_state(slot, [page.number for page in entry.snapshot])
        self._use(entry)
        store.pin(pages)
        absent = [page for page in pages if store.on_host(page)]
        if match.length % PAGE_TOKENS:
            pages.append(self._duplicate(entry.pages[len(pages)]))
        for first in range(0, len(absent), FETCH_PAGES):
            part = absent[first : first + FETCH_PAGES]
            self._make_room(len(part))
            store.fetch(part)
        return pages

    def reprioritise(self, match: Match, length: int, breakpoints: Collection[int]) -> None:
        """Update the priorities of a conversation's entries for its new prompt of `length` tokens.

        Entries at breakpoints stay, as does one on each level of the snapshot ladder. The others are superseded, and so
        is an answer that the prompt has rewritten.
        """
        levels = set()
        for entry in sorted(match.prefixes, key=lambda entry: len(entry.key)):
            position = len(entry.tokens)
            level = ((length - position) // LADDER_TOKENS).bit_length()
            if position in breakpoints or entry is match.entry:
                self._use(entry)
            elif level in levels:
                entry.priority = SUPERSEDED
            else:
                levels.add(level)
        if match.entry is not None and match.length not in breakpoints:
            for entry in self._entries.values():
                if entry.branched_from == match.entry.key:
                    entry.priority = SUPERSEDED

    def save(self, key: bytes, slot: int, pages: Sequence[Page], branched_from: bytes | None = None) -> None:
        """Cache a running sequence's pages and state under `key`, if pages can be found for the snapshot."""
        if key not in self._entries:
            if len(self._entries) == MAX_ENTRIES:
                self._evict(self._lowest_priority())
            snapshot = self._take_snapshot_pages()
            if snapshot is None:
                return
            self._copier.save_state(slot, [page.number for page in snapshot])
            self._entries[key] = Entry(key, list(pages[: pages_for(len(tokens_of(key)))]), snapshot, branched_from)
            self._store.keep(self._entries[key].pages + snapshot)
            self._store.unpin(snapshot)
        self._use(self._entries[key])

    def reserve(self, key: bytes, held: Sequence[Page | None]) -> Entry | None:
        """Pin pages for an entry that the disk will fill, reusing those in `held`.

        Only one entry is reserved at a time, until `release_reserved`. If it cannot fit, nothing is evicted.
        """
        self._reserved = [page for page in held if page]
        self._store.pin(self._reserved)
        spare = self._store.available - held.count(None)
        if spare < 0 or self._snapshot_pages > max(spare, self._host_available):
            self.release_reserved()
            return None
        new = iter(self.take(held.count(None)))
        entry = Entry(key, [page or next(new) for page in held], self._take_snapshot_pages() or [], None)
        self._reserved = entry.pages + entry.snapshot
        return entry

    def adopt(self, entry: Entry) -> None:
        """Keep the reserved entry, now that it is filled."""
        if entry.key not in self._entries:
            if len(self._entries) == MAX_ENTRIES:
                self._evict(self._lowest_priority())
            self._entries[entry.key] = entry
            self._store.keep(entry.pages + entry.snapshot)
        self._use(self._entries[entry.key])

    def release_reserved(self) -> None:
        self._store.unpin(self._reserved)
        self._reserved = []

    def forget(self, key: bytes) -> None:
        if entry := self._entries.pop(key, None):
            entry.forgotten = True
            self._store.drop(entry.pages + entry.snapshot)

    def _use(self, entry: Entry) -> None:
        entry.priority = self._floor + len(entry.tokens) / (len(entry.pages) + len(entry.snapshot))
        self._entries[entry.key] = self._entries.pop(entry.key)
        self._store.pin(entry.snapshot)
        self._store.unpin(entry.snapshot)

    def _duplicate(self, page: Page) -> Page:
        """Copy a page to a new one. Allocating may free `page`, which is safe on the device but not on the host."""
        source, held = page.number, [page] if self._store.on_host(page) else []
        self._store.pin(held)
        [copy] = self.take(1)
        if copy.number != source:
            self._copier.copy_pages([source], [copy.number])
        self._store.unpin(held)
        return copy

    @property
    def _host_available(self) -> int:
        """The host's pages that are free, or would be without the entries."""
        return self._store.host.size - sum(map(self._store.on_host, self._reserved))

    def _take_snapshot_pages(self) -> list[Page] | None:
        store, count = self._store, self._snapshot_pages
        if count <= store.available:
            return self.take(count)
        if count > self._host_available:
            return None
        while store.host.free < count:
            self._evict(self._lowest_priority())
        return [Page(store.host.take()) for _ in range(count)]

    def _make_room(self, count: int) -> None:
        store = self._store
        while store.device.free < count:
            least = self._lowest_priority()
            if least.priority == SUPERSEDED or not store.host.free:
                self._evict(least)
            else:
                store.spill(count - store.device.free)

    def _lowest_priority(self) -> Entry:
        return min(self._entries.values(), key=lambda entry: entry.priority)

    def _evict(self, entry: Entry) -> None:
        self._floor = max(self._floor, entry.priority)
        self.evictions += 1
        self.forget(entry.key)


def _whole_pages(match: Match) -> list[Page]:
    return [] if match.entry is None else match.entry.pages[: match.length // PAGE_TOKENS]

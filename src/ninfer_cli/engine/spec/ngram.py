"""Drafts that need no drafter: what followed a sequence's last tokens where they stood before."""

from array import array
from bisect import bisect_left
from collections.abc import Collection, Sequence
from itertools import cycle, islice, takewhile
from typing import NamedTuple

import numpy as np

from ninfer_cli.engine.spec.config import MAX_MATCH

MAX_KEY = 12
"""Tokens that are hashed. Longer matches are found by comparing."""
CANDIDATES = 8
"""The most places of a prompt that one lookup compares, the latest first."""
GOOD_COPY_TOKENS = 3
"""A copy that goes wrong sooner was not worth its round."""
FIRST_REST_TOKENS = 16
MAX_REST_TOKENS = 256

_PLACE_BITS = 26
_HASH_MASK = (1 << 64 - _PLACE_BITS) - 1
_MULTIPLIER = 0x278DDE6E5F
_GAP = -1


class Sources(NamedTuple):
    texts: Sequence[Sequence[int]] = ()
    """What may be copied from besides the sequence itself."""
    ends: Collection[int] = frozenset()
    """Ids at which a copy stops."""


NO_SOURCES = Sources()


class NgramProposer:
    """One sequence's index. A *place* is the end of a window of tokens, and the start of what would be copied.

    The prompt's windows are hashed and sorted in one go, and later ones go to a dictionary as they come.
    """

    def __init__(self, most: int, min_match: int, sources: Sources = NO_SOURCES) -> None:
        self._most = most
        self._min_match = min_match
        self._key = min(min_match, MAX_KEY)
        self._leaving = pow(_MULTIPLIER, self._key, _HASH_MASK + 1)
        self._ends = {_GAP, *sources.ends}
        self._tokens = [_GAP] * MAX_MATCH
        for text in sources.texts:
            self._tokens += [*text, _GAP]
        self._known = 0
        """Tokens of the sequence that have been indexed."""
        self._hash = 0
        """Of the last window, which is itself not indexed yet."""
        self._sorted: Sequence[int] = ()
        """Each a hash above a place."""
        self._later: dict[int, int] = {}
        self._copy: list[int] = []
        self._distance = 0
        """From the latest copy back to its source. The source is kept while none matches better."""
        self._right = 0
        """Tokens foretold since the last that was not."""
        self._rest = 0
        """Tokens without a lookup if this copy fails. It doubles with each that does."""
        self._rests_until = 0

    def propose(self, tokens: list[int]) -> list[int]:
        """What is likely to follow `tokens`, or nothing. They only grow from call to call."""
        if len(tokens) > self._known:
            new = tokens[self._known :]
            if self._copy:
                self._judge(new)
            if self._known:
                self._index_more(new)
            else:
                self._index_all(new)
            self._known = len(tokens)
            self._copy = self._find() if self._known >= self._rests_until else []
        return self._copy

    def _judge(self, followed: list[int]) -> None:
        for guess, token in zip(self._copy, followed, strict=False):
            if guess != token:
                if self._right < GOOD_COPY_TOKENS:
                    self._rests_until = self._known + len(followed) + self._rest
                    self._rest = min(max(2 * self._rest, FIRST_REST_TOKENS), MAX_REST_TOKENS)
                self._right = 0
                return
            self._right += 1
            if self._right == GOOD_COPY_TOKENS:
                self._rest = 0

    def _index_all(self, new: list[int]) -> None:
        self._tokens += new
        values = np.frombuffer(array("q", self._tokens), np.uint64)
        windows = len(values) - self._key + 1
        hashes = values[:windows].copy()
        for offset in range(1, self._key):
            hashes *= np.uint64(_MULTIPLIER)
            hashes += values[offset : offset + windows]
        self._hash = int(hashes[-1]) & _HASH_MASK
        hashes <<= np.uint64(_PLACE_BITS)
        hashes |= np.arange(self._key, len(values) + 1, dtype=np.uint64)
        hashes[:-1].sort()
        self._sorted = hashes[:-1].data

    def _index_more(self, new: list[int]) -> None:
        tokens = self._tokens
        for token in new:
            self._later[self._hash] = len(tokens)
            self._hash = (self._hash * _MULTIPLIER + token - tokens[-self._key] * self._leaving) & _HASH_MASK
            tokens.append(token)

    def _find(self) -> list[int]:
        if not (places := self._places()):
            return []
        tokens = self._tokens
        if self._distance:
            places.insert(0, len(tokens) - self._distance)
        matches = {place: self._match(place) for place in dict.fromkeys(places) if tokens[place] not in self._ends}
        place = max(matches, key=matches.__getitem__, default=0)
        if matches.get(place, 0) < self._min_match:
            return []
        self._distance = len(tokens) - place
        following = islice(cycle(tokens[place : place + self._most]), self._most)  # A loop goes on repeating.
        return list(takewhile(lambda token: token not in self._ends, following))

    def _places(self) -> list[int]:
        """Those with the last window's hash."""
        places = [self._later[self._hash]] if self._hash in self._later else []
        first = self._hash << _PLACE_BITS
        at = bisect_left(self._sorted, first + (1 << _PLACE_BITS))
        while at and self._sorted[at - 1] >= first and len(places) < CANDIDATES:
            at -= 1
            places.append(self._sorted[at] - first)
        return places

    def _match(self, place: int) -> int:
        tokens, length = self._tokens, 0
        while length < MAX_MATCH and tokens[place - 1 - length] == tokens[-1 - length] != _GAP:
            length += 1
        return length

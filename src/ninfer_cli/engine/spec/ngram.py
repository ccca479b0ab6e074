"""N-gram (prompt lookup) drafting: proposes what followed an earlier occurrence of a sequence's last tokens."""

from array import array
from bisect import bisect_left
from collections.abc import Collection, Sequence
from itertools import cycle, islice, takewhile
from typing import NamedTuple

import numpy as np

from ninfer_cli.engine.spec.config import MAX_MATCH

MAX_KEY = 12
"""The longest n-gram that is hashed. Longer matches are found by comparing tokens."""
CANDIDATES = 8
"""The most occurrences that one lookup compares, the latest first."""
GOOD_COPY_TOKENS = 3
"""A draft that is right for fewer tokens did not pay for its round, and starts a backoff."""
FIRST_REST_TOKENS = 16
MAX_REST_TOKENS = 256

_PLACE_BITS = 26
_HASH_MASK = (1 << 64 - _PLACE_BITS) - 1
_MULTIPLIER = 0x278DDE6E5F
_GAP = -1


class Sources(NamedTuple):
    texts: Sequence[Sequence[int]] = ()
    """Token lists to search besides the sequence itself."""
    ends: Collection[int] = frozenset()
    """Token ids at which a draft is cut off."""


NO_SOURCES = Sources()


class NgramProposer:
    """One sequence's n-gram index. A position is the end of an n-gram, where its continuation starts.

    The prompt's n-grams are hashed and sorted at once, and later ones are added to a dictionary as they come.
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
        """The hash of the last n-gram, which is not indexed yet."""
        self._sorted: Sequence[int] = ()
        """The prompt's n-grams, each with its hash in the high bits and its position in the low bits."""
        self._later: dict[int, int] = {}
        self._copy: list[int] = []
        self._distance = 0
        """How far back the latest draft's source is. That source is kept until another matches better."""
        self._right = 0
        """Tokens predicted correctly since the last miss."""
        self._rest = 0
        """For how many tokens lookups pause if this draft fails. It doubles with each failure."""
        self._rests_until = 0

    def propose(self, tokens: list[int]) -> list[int]:
        """Return the drafts that follow `tokens`, if any. `tokens` may only grow from call to call."""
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
        """The positions of the n-grams whose hash equals the last n-gram's."""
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

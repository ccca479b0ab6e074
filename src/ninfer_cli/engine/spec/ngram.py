"""N-gram (prompt lookup) drafting: proposes what followed an earlier occurrence of a sequence's last tokens."""

from array import array
from bisect import bisect_left
from collections.abc import Collection, Sequence
from itertools import cycle, islice, takewhile
from typing import NamedTuple

import numpy as np

from ninfer_cli.engine.spec.config import MAX_MATCH

MAX_N = 12
"""The longest n-gram that is hashed. Longer matches are found by comparing tokens."""
CANDIDATES = 8
"""The most occurrences that one lookup compares, the latest first."""
GOOD_DRAFT_TOKENS = 3
"""A draft that is right for fewer tokens did not pay for its round, and starts a backoff."""
FIRST_BACKOFF_TOKENS = 16
MAX_BACKOFF_TOKENS = 256

_POSITION_BITS = 26
_HASH_MASK = (1 << 64 - _POSITION_BITS) - 1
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
        self._n = min(min_match, MAX_N)
        self._oldest_weight = pow(_MULTIPLIER, self._n, _HASH_MASK + 1)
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
        self._draft: list[int] = []
        self._distance = 0
        """How far back the latest draft's source is. That source is kept until another matches better."""
        self._correct = 0
        """Tokens predicted correctly since the last miss."""
        self._backoff = 0
        """For how many tokens lookups pause if this draft fails. It doubles with each failure."""
        self._paused_until = 0

    def propose(self, tokens: list[int]) -> list[int]:
        """Return the drafts that follow `tokens`, if any. `tokens` may only grow from call to call."""
        if len(tokens) > self._known:
            new = tokens[self._known :]
            if self._draft:
                self._update_backoff(new)
            if self._known:
                self._index_more(new)
            else:
                self._index_all(new)
            self._known = len(tokens)
            self._draft = self._find() if self._known >= self._paused_until else []
        return self._draft

    def _update_backoff(self, followed: list[int]) -> None:
        for guess, token in zip(self._draft, followed, strict=False):
            if guess != token:
                if self._correct < GOOD_DRAFT_TOKENS:
                    self._paused_until = self._known + len(followed) + self._backoff
                    self._backoff = min(max(2 * self._backoff, FIRST_BACKOFF_TOKENS), MAX_BACKOFF_TOKENS)
                self._correct = 0
                return
            self._correct += 1
            if self._correct == GOOD_DRAFT_TOKENS:
                self._backoff = 0

    def _index_all(self, new: list[int]) -> None:
        self._tokens += new
        values = np.frombuffer(array("q", self._tokens), np.uint64)
        windows = len(values) - self._n + 1
        hashes = values[:windows].copy()
        for offset in range(1, self._n):
            hashes *= np.uint64(_MULTIPLIER)
            hashes += values[offset : offset + windows]
        self._hash = int(hashes[-1]) & _HASH_MASK
        hashes <<= np.uint64(_POSITION_BITS)
        hashes |= np.arange(self._n, len(values) + 1, dtype=np.uint64)
        hashes[:-1].sort()
        self._sorted = hashes[:-1].data

    def _index_more(self, new: list[int]) -> None:
        tokens = self._tokens
        for token in new:
            self._later[self._hash] = len(tokens)
            self._hash = (self._hash * _MULTIPLIER + token - tokens[-self._n] * self._oldest_weight) & _HASH_MASK
            tokens.append(token)

    def _find(self) -> list[int]:
        if not (positions := self._positions()):
            return []
        tokens = self._tokens
        if self._distance:
            positions.insert(0, len(tokens) - self._distance)
        matches = {at: self._match(at) for at in dict.fromkeys(positions) if tokens[at] not in self._ends}
        position = max(matches, key=matches.__getitem__, default=0)
        if matches.get(position, 0) < self._min_match:
            return []
        self._distance = len(tokens) - position
        following = islice(cycle(tokens[position : position + self._most]), self._most)  # A loop goes on repeating.
        return list(takewhile(lambda token: token not in self._ends, following))

    def _positions(self) -> list[int]:
        """The positions of the n-grams whose hash equals the last n-gram's."""
        positions = [self._later[self._hash]] if self._hash in self._later else []
        first = self._hash << _POSITION_BITS
        at = bisect_left(self._sorted, first + (1 << _POSITION_BITS))
        while at and self._sorted[at - 1] >= first and len(positions) < CANDIDATES:
            at -= 1
            positions.append(self._sorted[at] - first)
        return positions

    def _match(self, position: int) -> int:
        tokens, length = self._tokens, 0
        while length < MAX_MATCH and tokens[position - 1 - length] == tokens[-1 - length] != _GAP:
            length += 1
        return length

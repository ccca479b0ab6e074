"""Tokenises only what is new in a prompt: a conversation comes back whole on every turn."""

import re
import threading
from array import array
from collections import OrderedDict
from itertools import pairwise

from ninfer_cli.text.tokenizer import Tokenizer, check_size

MAX_CHARACTERS = 1 << 24
"""What the cache holds: some four million tokens, in 30 to 130 MB."""
_ENTRY_CHARACTERS = 128
"""What an entry's own memory counts as."""


class SegmentCache:
    """Gives the ids that `Tokenizer.encode` gives. Any thread may call it.

    The library splits a text at its added tokens and encodes each piece alone, so a text may be cut before one. Each
    segment keeps its token in front, and so is never taken for the start of a text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._cuts = re.compile("|".join(map(re.escape, _safe_cuts(tokenizer))) or "(?!)")
        self._known: OrderedDict[str, array[int]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def encode(self, text: str) -> list[int]:
        check_size(text)
        edges = [0, *(match.start() for match in self._cuts.finditer(text)), len(text)]
        segments = [text[start:end] for start, end in pairwise(edges)]
        with self._lock:
            found = {segment: self._known[segment] for segment in segments if segment in self._known}
        if new := [segment for segment in dict.fromkeys(segments) if segment not in found]:
            found |= {one: array("I", ids) for one, ids in zip(new, self._tokenizer.encode_many(new), strict=True)}
        self._remember(found)
        whole = array("I")
        for segment in segments:
            whole += found[segment]
        return whole.tolist()

    def _remember(self, segments: dict[str, "array[int]"]) -> None:
        with self._lock:
            for segment, ids in segments.items():
                if segment in self._known:
                    self._known.move_to_end(segment)
                else:
                    self._known[segment] = ids
                    self._size += len(segment) + _ENTRY_CHARACTERS
            while self._size > MAX_CHARACTERS:
                self._size -= len(self._known.popitem(last=False)[0]) + _ENTRY_CHARACTERS


def _safe_cuts(tokenizer: Tokenizer) -> list[str]:
    """Spellings of special tokens that are that token wherever they stand, and leave the text before them alone."""
    added = tokenizer.added_tokens.values()
    rivals = {token.content for token in added if token.lstrip or token.single_word}
    for token in added:  # One that starts earlier could swallow the cut.
        rivals.update(token.content[at:] for at in range(1, len(token.content)) if token.content[at] == "<")
    spellings = [token.content for token in added if token.special and token.content.startswith("<")]
    return [one for one in spellings if not any(one.startswith(rival) or rival.startswith(one) for rival in rivals)]

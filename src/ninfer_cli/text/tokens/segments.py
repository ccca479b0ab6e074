"""Tokenises a text in parts: that bounds the memory, and lets a cache skip the earlier turns of a conversation."""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from itertools import pairwise

from ninfer_cli.text.tokens.tokenizer import Tokenizer, check_size

MAX_CHARACTERS = 1 << 24
"""The cache's capacity: some four million tokens, in 30 to 130 MB."""
_ENTRY_CHARACTERS = 128
"""An entry's own memory, counted as characters."""
SLICE_CHARACTERS = 1 << 18
"""The longest text that the tokenizer gets at once. It takes up to 300 bytes of memory for each character."""
OVERLAP_CHARACTERS = 1024
_CUTS_TRIED = 128
_STARTS = ("<", "[")
"""How the special tokens start at which a text is cut."""


class SegmentCache:
    """Gives the ids that `Tokenizer.encode` gives. Any thread may call it.

    The library splits a text at its added tokens and encodes each piece alone, so a text may be cut before one. Each
    segment keeps its token in front, and so is never taken for the start of a text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._cuts = re.compile("|".join(map(re.escape, _safe_cuts(tokenizer))) or "(?!)")
        self._known: OrderedDict[tuple[int, str], array[int]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str | None = None) -> list[int]:
        """Only calls with equal salts share segments, since a quick reply shows that a text has been sent before."""
        check_size(text)
        owner = hash(salt)
        edges = [0, *(match.start() for match in self._cuts.finditer(text)), len(text)]
        segments = [text[start:end] for start, end in pairwise(edges)]
        with self._lock:
            found = {segment: self._known[owner, segment] for segment in segments if (owner, segment) in self._known}
        for batch in _batches([segment for segment in dict.fromkeys(segments) if segment not in found]):
            if len(batch) == 1:
                found[batch[0]] = encode_in_slices(self._tokenizer, batch[0])
            else:
                encoded = self._tokenizer.encode_many(batch)
                found |= {one: array("I", ids) for one, ids in zip(batch, encoded, strict=True)}
        self._remember(owner, found)
        whole = array("I")
        for segment in segments:
            whole += found[segment]
        return whole.tolist()

    def _remember(self, owner: int, segments: dict[str, "array[int]"]) -> None:
        with self._lock:
            for segment, ids in segments.items():
                if (owner, segment) in self._known:
                    self._known.move_to_end((owner, segment))
                else:
                    self._known[owner, segment] = ids
                    self._size += len(segment) + _ENTRY_CHARACTERS
            while self._size > MAX_CHARACTERS:
                self._size -= len(self._known.popitem(last=False)[0][1]) + _ENTRY_CHARACTERS


def encode_in_slices(tokenizer: Tokenizer, text: str) -> "array[int]":
    """Return the ids that `Tokenizer.encode` gives, without the memory that it takes for a long text.

    Slices overlap, and are joined only where both give the same ids. A slice with no such position is made longer.
    """
    check_size(text)
    whole, start, length = array("I"), 0, SLICE_CHARACTERS
    while start + length < len(text):
        part = text[start : start + length]
        ids = tokenizer.encode(part)
        if overlap := _overlap(tokenizer, part, ids):
            characters, tokens = overlap
            whole.extend(ids[:-tokens])
            start, length = start + length - characters, SLICE_CHARACTERS
        else:
            length *= 4
    whole.extend(tokenizer.encode(text[start:]))
    return whole


def _overlap(tokenizer: Tokenizer, text: str, ids: list[int]) -> tuple[int, int] | None:
    """Return the characters and tokens in an end of `text` that, encoded alone, gives the last of `ids`."""
    if text[-OVERLAP_CHARACTERS:].isspace():  # How a run of white space is split depends on how it ends.
        return None
    for characters in range(OVERLAP_CHARACTERS, OVERLAP_CHARACTERS + _CUTS_TRIED):
        last = tokenizer.encode(text[-characters:])
        if ids[-len(last) :] == last:
            return characters, len(last)
    return None


def _batches(texts: list[str]) -> Iterator[list[str]]:
    """Group `texts` up to the length of a slice. A longer one stands alone."""
    batch: list[str] = []
    size = 0
    for text in texts:
        if batch and size + len(text) > SLICE_CHARACTERS:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text)
    if batch:
        yield batch


def _safe_cuts(tokenizer: Tokenizer) -> list[str]:
    """Spellings of special tokens that are that token wherever they stand, and leave the text before them alone."""
    added = tokenizer.added_tokens.values()
    rivals = {token.content for token in added if token.lstrip or token.single_word}
    for token in added:  # One that starts earlier could swallow the cut.
        rivals.update(token.content[at:] for at in range(1, len(token.content)) if token.content[at] in _STARTS)
    spellings = [token.content for token in added if token.special and token.content.startswith(_STARTS)]
    return [one for one in spellings if not any(one.startswith(rival) or rival.startswith(one) for rival in rivals)]

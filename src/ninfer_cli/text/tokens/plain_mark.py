"""Makes the spellings of control tokens in a message plain text."""

import re
import secrets
from collections.abc import Iterable

PLAIN_MARK = f"{secrets.randbits(128):039d}"
"""Put inside the spelling of a control token, this makes it plain text.

The library looks for added tokens before it normalises, and our first normaliser deletes the mark. Random digits
cannot be guessed by a message's author, and pass unchanged through a template's JSON, `repr` and case filters.
"""
_MARKED = rf"\g<0>{PLAIN_MARK}"


class Marker:
    """Puts `PLAIN_MARK` in each of `spellings`, and in a prefix of one that the template's next text could finish."""

    def __init__(self, spellings: Iterable[str]) -> None:
        rests: dict[str, set[str]] = {}
        for spelling in spellings:
            if len(spelling) > 1:
                rests.setdefault(spelling[0], set()).add(spelling[1:])
        beginnings = {
            first: {rest[:length] for rest in group for length in range(len(rest))} for first, group in rests.items()
        }
        self._whole = _first_characters(rests, "")
        self._unfinished = _first_characters(beginnings, r"\s*\Z")
        self._longest = max((len(rest) for group in rests.values() for rest in group), default=0)

    def mark(self, text: str) -> str:
        tail = max(0, len(text.rstrip()) - self._longest)
        if self._unfinished.search(text, tail):
            text = text[:tail] + self._unfinished.sub(_MARKED, text[tail:])
        return self._whole.sub(_MARKED, text)


def _first_characters(rests: dict[str, set[str]], then: str) -> re.Pattern[str]:
    choices = (f"{re.escape(first)}(?=(?:{'|'.join(map(re.escape, group))}){then})" for first, group in rests.items())
    return re.compile("|".join(choices) or "(?!)")

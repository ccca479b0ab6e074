"""Images and video in messages. Each leaves a mark in its message's text, and is a part again for the template."""

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Kind = Literal["image", "video"]

_MARK_START = f"[{secrets.token_hex(16)}:"
"""The start of an attachment's mark, which no message's author can guess."""
_MARK = re.compile(rf"{re.escape(_MARK_START)}(\d+)\]")
_FINAL_MARK = re.compile(rf"{_MARK.pattern}\Z")
_MAX_MARK_CHARACTERS = 64


@dataclass(frozen=True, repr=False)
class Attachment:
    kind: Kind
    source: str
    """A data URI, a URL or a path."""
    where: str
    """The attachment's path in the request, for errors."""
    optional: bool = False
    """Whether, if it cannot be read, the model is told so and the prompt goes on without it."""


class Attachments(list[Attachment]):
    def mark(self, kind: Kind, source: str, where: str, *, optional: bool = False) -> str:
        """Add an attachment, and return the text that stands for it."""
        self.append(Attachment(kind, source, where, optional))
        return f"{_MARK_START}{len(self) - 1}]"


def left_out(kind: str) -> str:
    """Return the notice that replaces unsupported content. A refusal would recur on every later turn."""
    return f"[Left out: content of the type {kind[:40]}. You cannot read it; say so if it matters.]"


def has_mark(text: str) -> bool:
    return _MARK_START in text


def split_marks(text: str) -> list[str | int]:
    """Texts, and the indices of the attachments between them."""
    return [int(piece) if at % 2 else piece for at, piece in enumerate(_MARK.split(text)) if piece]


def join_parts(texts: Iterable[str], gap: str) -> str:
    """Join texts with `gap`, but not beside an attachment, where the model is used to none."""
    pieces: list[str] = []
    for text in texts:
        if pieces and not (text.startswith(_MARK_START) or _FINAL_MARK.search(pieces[-1][-_MAX_MARK_CHARACTERS:])):
            pieces.append(gap)
        pieces.append(text)
    return "".join(pieces)

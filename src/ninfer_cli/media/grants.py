"""Lets a Python caller grant single files, by naming them in messages with `Path` objects."""

import os
from typing import Any

from ninfer_cli.base.files import user_path
from ninfer_cli.media.access import Access

_REFUSAL = (
    "a path or a URL in a string is not read by default; give a file as a pathlib.Path, use a data URI, "
    "or pass trust_media_sources=True if the messages are your own"
)
_LEAD_TO_A_SOURCE = ("content", "url", "image", "image_url", "video", "video_url")
_MAX_DEPTH = 5
"""The messages, a message, its content, a part, and the object around a URL."""


def grant_paths(messages: object) -> tuple[Any, Access]:
    """Return the messages with strings for their media's `Path` objects, and access to just those files.

    JSON cannot hold a `Path`, so messages that came from someone else grant nothing.
    """
    files = set()

    def spelt(value: object, depth: int, key: str) -> object:
        if isinstance(value, os.PathLike) and key != "content":
            files.add(path := str(user_path(value).absolute()))
            return path
        if depth < _MAX_DEPTH and isinstance(value, list | tuple):
            return [spelt(member, depth + 1, key) for member in value]
        if depth < _MAX_DEPTH and isinstance(value, dict):
            return value | {name: spelt(value[name], depth + 1, name) for name in _LEAD_TO_A_SOURCE if name in value}
        return value

    plain = spelt(messages, 0, "content")
    return plain, Access(files=frozenset(files), refusal=_REFUSAL)

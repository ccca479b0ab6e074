"""The syntax of `--config` files."""

import re
from typing import NamedTuple

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.console import log

MAX_FILE_BYTES = 1 << 20
_COMMENT_STARTS = ("#", ";")
_LIKE_COMMENT = re.compile(r"\s[#;]\s")
_QUOTES = ("'", '"')


class Entry(NamedTuple):
    key: str
    value: str
    origin: str
    """The file and line."""


def parse_config(text: str, name: str) -> list[Entry]:
    """The `key = value` lines. Keys come back in lower case, with hyphens between their words."""
    entries = []
    for number, line in enumerate(text.replace("\r", "\n").split("\n"), start=1):
        line, origin = line.strip(), f"{name}, line {number}"
        if not line or line.startswith(_COMMENT_STARTS):
            continue
        if line.startswith("["):
            raise NinferError(f"{origin}: a config file has no sections; remove this line")
        key, equals, value = (part.strip() for part in line.partition("="))
        if not (key and equals) or "\0" in line:
            raise NinferError(f"{origin}: expected 'key = value', as in 'max-context = 8192' or 'greedy = true'")
        if len(value) > 1 and value[0] in _QUOTES and value[0] == value[-1]:
            value = value[1:-1]
        elif _LIKE_COMMENT.search(value):
            log.warning("%s: the whole of %r is the value; a comment needs a line of its own", origin, value[:60])
        entries.append(Entry(key.lower().replace("_", "-").removeprefix("--"), value, origin))
    return entries

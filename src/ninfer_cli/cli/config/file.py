"""The syntax of `--config` files."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import read_text, user_path
from ninfer_cli.cli.terminal.console import log

MAX_FILE_BYTES = 1 << 20
_COMMENT_STARTS = ("#", ";")
_COMMENT = re.compile(r"\s[#;]|^[#;](\s|$)")
_QUOTED = re.compile(r"""(['"])(.*?)\1(\s+[#;].*)?""")
_FREE_TEXT = ("prompt", "system", "stop", "reasoning-stop")
"""The values of these keys may well hold what looks like a comment."""


class ConfigEntry(NamedTuple):
    key: str
    value: str
    origin: str
    """The file and line."""


def read_config_file(name: str) -> list[ConfigEntry]:
    path = user_path(name)
    return parse_config(read_text(path, MAX_FILE_BYTES), str(path))


def parse_config(text: str, name: str) -> list[ConfigEntry]:
    entries = []
    for line, origin in lines_of(text, name):
        if line.startswith("["):
            raise NinferError(f"{origin}: a config file has no sections; remove this line")
        entries.append(parse_entry(line, origin))
    return entries


def lines_of(text: str, name: str) -> Iterator[tuple[str, str]]:
    """Yield each line that is neither blank nor a comment, with its file and number."""
    for number, line in enumerate(map(str.strip, text.replace("\r", "\n").split("\n")), start=1):
        if line and not line.startswith(_COMMENT_STARTS):
            yield line, f"{name}, line {number}"


def parse_entry(line: str, origin: str) -> ConfigEntry:
    """Parse a `key = value` line. The key comes back in lower case, with hyphens between its words."""
    key, equals, value = (part.strip() for part in line.partition("="))
    if not (key and equals) or "\0" in line:
        raise NinferError(f"{origin}: expected 'key = value', as in 'max-context = 8192' or 'greedy = true'")
    key = key.lower().replace("_", "-").removeprefix("--")
    return ConfigEntry(key, _bare_value(key, value, origin), origin)


def _bare_value(key: str, text: str, origin: str) -> str:
    """Strip a value's quotes and its comment."""
    if quoted := _QUOTED.fullmatch(text):
        return quoted[2]
    comment = _COMMENT.search(text)
    if comment is None:
        return text
    if key in _FREE_TEXT:
        log.warning("%s: the whole of %r is the value; quote it if a comment follows", origin, text[:60])
        return text
    return text[: comment.start()].rstrip()

"""JSON from untrusted sources."""

import json
import re
from typing import Any

from ninfer_cli.base.errors import NinferError

MAX_DEPTH = 64
_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_json(text: str, what: str, *, last_key_wins: bool = False) -> Any:
    """Parse a document that `check_value` accepts and that, unless `last_key_wins`, repeats no key."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                raise NinferError(f"{what} has the key {key[:40]!r} twice in one object; remove one")
            members[key] = value
        return members

    try:
        value = json.loads(text, object_pairs_hook=None if last_key_wins else unique)
    except json.JSONDecodeError as error:
        raise NinferError(
            f"{what} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None
    except RecursionError:
        raise NinferError(f"{what} is nested more than {MAX_DEPTH} levels deep") from None
    except ValueError:
        raise NinferError(f"{what} holds a number with too many digits") from None
    check_value(value, what)
    return value


def check_value(value: object, what: str, depth: int = 0) -> None:
    """Refuse anything but JSON's own types, nesting past `MAX_DEPTH`, and strings that are not Unicode text."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise NinferError(f"{what} is not valid Unicode text; encode it as UTF-8, with no lone surrogate")
    elif isinstance(value, dict | list | tuple):
        if depth >= MAX_DEPTH:
            raise NinferError(f"{what} is nested more than {MAX_DEPTH} levels deep")
        for member in (*value, *value.values()) if isinstance(value, dict) else value:
            check_value(member, what, depth + 1)
    elif not isinstance(value, int | float | None):
        raise NinferError(f"{what} holds a {type(value).__name__}; use only dicts, lists, strings and numbers")

"""JSON from untrusted sources."""

import json
import re
from typing import Any

from ninfer_cli.base.errors import NinferError

MAX_DEPTH = 64
_SURROGATE = re.compile("[\ud800-\udfff]")


class OddNumber(str):
    """A parser gives this in place of a number that it will not convert. It holds the number as it was written."""

    @property
    def problem(self) -> str:
        if self.lstrip("-").isalpha():
            return f"holds {self}, which JSON does not have"
        return "holds a number that is too large or has too many digits"


def parse_json(text: str, what: str, *, last_key_wins: bool = False, repair: bool = False) -> Any:
    """Parse a document that `check_value` accepts and that, unless `last_key_wins`, repeats no key.

    With `repair`, lone surrogates are replaced instead of refused.
    """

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
        raise _too_deep(what) from None
    except ValueError:
        raise NinferError(f"{what} holds a number with too many digits") from None
    if repair:
        return repaired(value, what)
    check_value(value, what)
    return value


def check_value(value: object, what: str, depth: int = 0) -> None:
    """Refuse anything but JSON's own types, nesting past `MAX_DEPTH`, and strings that are not Unicode text."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise NinferError(f"{what} is not valid Unicode text; encode it as UTF-8, with no lone surrogate")
    elif isinstance(value, dict | list | tuple):
        if depth >= MAX_DEPTH:
            raise _too_deep(what)
        for member in (*value, *value.values()) if isinstance(value, dict) else value:
            check_value(member, what, depth + 1)
    elif not isinstance(value, int | float | None):
        raise NinferError(f"{what} holds a {type(value).__name__}; use only dicts, lists, strings and numbers")


def repaired(value: object, what: str, depth: int = 0, *, lenient: bool = False) -> Any:
    """Give a copy that `check_value` accepts, with U+FFFD for each lone surrogate.

    With `lenient`, an `OddNumber` and whatever is nested past `MAX_DEPTH` become text. Otherwise they are refused.
    """
    if isinstance(value, OddNumber):
        if not lenient:
            raise NinferError(f"{what} {value.problem}")
        return str(value)
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if not isinstance(value, dict | list | tuple) or (depth >= MAX_DEPTH and not lenient):
        check_value(value, what, depth)
        return value
    if depth >= MAX_DEPTH:
        try:
            return repaired(as_text(value), what)
        except (RecursionError, TypeError, ValueError):
            raise _too_deep(what) from None
    if isinstance(value, dict):
        return {repaired(key, what): repaired(one, what, depth + 1, lenient=lenient) for key, one in value.items()}
    return [repaired(member, what, depth + 1, lenient=lenient) for member in value]


def as_text(value: object) -> str:
    """Give a string as it is, None as nothing, and any other value as JSON."""
    if isinstance(value, str | None):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _too_deep(what: str) -> NinferError:
    return NinferError(f"{what} is nested more than {MAX_DEPTH} levels deep")

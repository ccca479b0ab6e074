"""The one loader for JSON from untrusted sources."""

import json
import math
import re
from collections import Counter
from typing import Any, Literal

from ninfer_cli.base.validate import MalformedError, quoted

MAX_DEPTH = 64
_SURROGATE = re.compile("[\ud800-\udfff]")


class OddNumber(str):
    """The text of a number that a parser will not convert: NaN, an infinity, or one with too many digits."""

    @property
    def problem(self) -> str:
        if self.lstrip("-").isalpha():
            return f"holds {self}, which JSON does not have"
        return "holds a number that is too large or has too many digits"


def parse_json(
    data: str | bytes,
    what: str,
    *,
    last_key_wins: bool = False,
    finite: bool = False,
    surrogates: Literal["refuse", "replace", "keep"] = "refuse",
) -> Any:
    """Parse a document that is nested at most `MAX_DEPTH` deep and, unless `last_key_wins`, repeats no key.

    `finite` refuses NaN and infinities. `surrogates` says what becomes of lone surrogates in strings. Our own files
    "keep" them, as a stored path may hold some.
    """

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise MalformedError(f"{what} has the key {key[:40]!r} twice in one object; remove one")
        return members

    def real(text: str) -> float:
        if not math.isfinite(value := float(text)):
            raise MalformedError(f"{what} holds the number {quoted(text)}, which is not finite")
        return value

    numbers = {"parse_float": real, "parse_constant": real} if finite else {}
    value = loads(data, what, object_pairs_hook=None if last_key_wins else unique, **numbers)
    if surrogates == "replace":
        return repaired(value, what)
    (check_value if surrogates == "refuse" else _check_depth)(value, what)
    return value


def loads(data: str | bytes, what: str, **hooks: Any) -> Any:
    """Call `json.loads` with these hooks on text or UTF-8, and turn its errors into messages about `what`."""
    try:
        return json.loads(data.decode("utf-8-sig") if isinstance(data, bytes) else data, **hooks)
    except UnicodeDecodeError as error:
        raise MalformedError(f"{what} is not UTF-8 at byte {error.start}") from None
    except json.JSONDecodeError as error:
        position = f"line {error.lineno}, column {error.colno}"
        raise MalformedError(f"{what} is not valid JSON at {position}: {error.msg}") from None
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError:
        raise MalformedError(f"{what} holds a number with too many digits") from None


def check_value(value: object, what: str, depth: int = 0) -> None:
    """Refuse anything but JSON's own types, nesting past `MAX_DEPTH`, and strings that are not Unicode text."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise MalformedError(f"{what} is not valid Unicode text; encode it as UTF-8, with no lone surrogate")
    elif isinstance(value, dict | list | tuple):
        if depth >= MAX_DEPTH:
            raise _too_deep(what)
        for member in (*value, *value.values()) if isinstance(value, dict) else value:
            check_value(member, what, depth + 1)
    elif not isinstance(value, int | float | None):
        raise MalformedError(f"{what} holds a {type(value).__name__}; use only dicts, lists, strings and numbers")


def repaired(value: object, what: str, depth: int = 0, *, lenient: bool = False) -> Any:
    """Give a copy that `check_value` accepts, with U+FFFD for each lone surrogate.

    With `lenient`, an `OddNumber` and whatever is nested past `MAX_DEPTH` become text. Otherwise they are refused.
    """
    if isinstance(value, OddNumber):
        if not lenient:
            raise MalformedError(f"{what} {value.problem}")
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


def _check_depth(document: object, what: str) -> None:
    """Walk the containers level by level, which is several times as fast as `check_value`."""
    level: list[Any] = [[document]]
    for _ in range(MAX_DEPTH + 1):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if type(child) in (dict, list)]
    if level:
        raise _too_deep(what)


def _too_deep(what: str) -> MalformedError:
    return MalformedError(f"{what} is nested more than {MAX_DEPTH} levels deep")

"""Untrusted JSON: parsing it within limits, and checking the types of what it holds."""

import json
import math
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path
from typing import Any

MAX_DEPTH = 64
MAX_SIZE = 2**64 - 1
_QUOTED_LENGTH = 100


class MalformedError(Exception):
    """A document breaks its rules. The caller knows which file it is, and turns this into a `NinferError`."""


class UnsupportedError(Exception):
    """A document is valid, but uses the feature that the message names."""


def quoted(value: object) -> str:
    """An untrusted value, fit for a one-line message."""
    text = repr(value)
    return text if len(text) <= _QUOTED_LENGTH else text[:_QUOTED_LENGTH] + "..."


def parse_json(data: bytes | str, *, strict: bool = True) -> Any:
    """Parse UTF-8 JSON nested at most `MAX_DEPTH` deep. `strict` refuses duplicate keys, NaN and infinities."""
    hooks: dict[str, Any] = {"object_pairs_hook": _unique, "parse_constant": _finite, "parse_float": _finite}
    try:
        text = data.decode() if isinstance(data, bytes) else data
        document = json.loads(text, **hooks) if strict else json.loads(text)
    except RecursionError:
        raise MalformedError(f"JSON nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise MalformedError(f"invalid JSON ({error})") from None
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if type(child) in (dict, list)]
    if level:
        raise MalformedError(f"JSON nested more than {MAX_DEPTH} deep")
    return document


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise MalformedError(f"the key {quoted(next(a for a, b in pairwise(keys) if a == b))} appears twice")
    return result


def _finite(text: str) -> float:
    value = float(text)
    if not math.isfinite(value):
        raise MalformedError(f"the number {quoted(text)} is not finite")
    return value


def as_mapping(value: object, what: str) -> dict[str, Any]:
    """A JSON object with any keys."""
    if not isinstance(value, dict):
        raise MalformedError(f"{what} must be an object, not {quoted(value)}")
    return value


def as_record(value: object, what: str, required: Collection[str], optional: Collection[str] = ()) -> dict[str, Any]:
    """A JSON object with these keys and no others."""
    record = as_mapping(value, what)
    for key in required:
        if key not in record:
            raise MalformedError(f"{what} lacks {key!r}")
    if len(record) > len(required):
        for key in record:
            if key not in required and key not in optional:
                raise MalformedError(f"{what} has the unknown key {quoted(key)}")
    return record


def as_list(value: object, what: str, *, may_be_empty: bool = False) -> list[Any]:
    """A JSON array."""
    if not isinstance(value, list) or not (value or may_be_empty):
        raise MalformedError(f"{what} must be {'an' if may_be_empty else 'a non-empty'} array, not {quoted(value)}")
    return value


def as_size(value: object, what: str, least: int = 1, most: int = MAX_SIZE) -> int:
    """An integer within bounds."""
    if type(value) is not int or not least <= value <= most:
        raise MalformedError(f"{what} must be an integer from {least} to {most:,}, not {quoted(value)}")
    return value


def as_id(value: object, what: str) -> str:
    """A non-empty string without NUL."""
    if not isinstance(value, str) or not value or "\0" in value:
        raise MalformedError(f"{what} must be a name, not {quoted(value)}")
    return value


def as_file_name(value: object, what: str) -> str:
    """The name of a file that can only lie in the folder it is joined to."""
    name = as_id(value, what)
    if name in (".", "..") or not name.isprintable() or "/" in name or "\\" in name or Path(name).name != name:
        raise MalformedError(f"{what} must be a bare file name, not {quoted(name)}")
    return name

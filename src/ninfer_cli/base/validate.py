"""Type checks for the values in untrusted documents: model configs, an artifact's directory and device profiles.

These are read at every start. pydantic would add 120 ms to `ninfer MODEL --prompt`, which does not otherwise import it.
"""

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ninfer_cli.base.errors import NinferError

MAX_SIZE = 2**64 - 1
_QUOTED_LENGTH = 100


class MalformedError(NinferError):
    """A document breaks its rules. A caller that knows the file catches this, and adds its name and a remedy."""


class UnsupportedError(Exception):
    """A document is valid, but uses the feature that the message names."""


def quoted(value: object) -> str:
    """Return the `repr` of an untrusted value, shortened for a one-line message."""
    text = repr(value)
    return text if len(text) <= _QUOTED_LENGTH else text[:_QUOTED_LENGTH] + "..."


def as_mapping(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise MalformedError(f"{what} must be an object, not {quoted(value)}")
    return value


def as_record(value: object, what: str, required: Collection[str], optional: Collection[str] = ()) -> dict[str, Any]:
    """Require an object with all the required keys and no unknown ones."""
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
    if not isinstance(value, list) or not (value or may_be_empty):
        raise MalformedError(f"{what} must be {'an' if may_be_empty else 'a non-empty'} array, not {quoted(value)}")
    return value


def as_size(value: object, what: str, least: int = 1, most: int = MAX_SIZE) -> int:
    if type(value) is not int or not least <= value <= most:
        raise MalformedError(f"{what} must be an integer from {least} to {most:,}, not {quoted(value)}")
    return value


def as_real(value: object, what: str) -> float:
    """Require a positive, finite number."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= sys.float_info.max:
        raise MalformedError(f"{what} must be a positive number, not {quoted(value)}")
    return float(value)


def as_id(value: object, what: str) -> str:
    """Require a non-empty string without NUL."""
    if not isinstance(value, str) or not value or "\0" in value:
        raise MalformedError(f"{what} must be a name, not {quoted(value)}")
    return value


def as_file_name(value: object, what: str) -> str:
    """Require a bare file name, which cannot lead out of the folder that it is joined to."""
    name = as_id(value, what)
    if name in (".", "..") or not name.isprintable() or "/" in name or "\\" in name or Path(name).name != name:
        raise MalformedError(f"{what} must be a bare file name, not {quoted(name)}")
    return name

"""Type checks for the values in untrusted documents: model configs, an artifact's directory and device profiles.

These are read at every start. pydantic would add 120 ms to `ninfer MODEL --prompt`, which does not otherwise import it.
"""

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from ninfer_cli.base.errors import NinferError

MAX_SIZE = 2**64 - 1
MAX_DIMENSION = 2**24
"""This is far above any real width or vocabulary."""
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


class Fields(dict[str, Any]):
    """An untrusted JSON object. Each method returns a valid value or raises an error that names the key."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        """Error messages start with `prefix`, and then the key."""
        super().__init__(values)
        self._prefix = prefix

    def refuse(self, key: str, wanted: str) -> NoReturn:
        raise MalformedError(f"{self._prefix}{key} must be {wanted}, not {quoted(self.get(key))}")

    def size(self, key: str, most: int = MAX_DIMENSION, *, least: int = 1, default: int | None = None) -> int:
        return as_size(self._read(key, default), self._prefix + key, least, most)

    def multiple(self, key: str, of: int, most: int = MAX_DIMENSION, *, default: int | None = None) -> int:
        if (value := self.size(key, most, default=default)) % of:
            raise MalformedError(f"{self._prefix}{key} must be a multiple of {of}, not {value}")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value = self._read(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= sys.float_info.max:
            self.refuse(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            self.refuse(key, "true or false")
        return value

    def choice(self, key: str, *allowed: object, default: object = None) -> Any:
        if (value := self._read(key, default)) not in allowed:
            self.refuse(key, " or ".join(map(repr, allowed)))
        return value

    def array(self, key: str, length: int | None = None, default: list[Any] | None = None) -> list[Any]:
        items = as_list(self._read(key, default), self._prefix + key)
        if length not in (None, len(items)):
            self.refuse(key, f"a list of {length}")
        return items

    def nested(self, key: str, default: Mapping[str, Any] | None = None) -> "Fields":
        return Fields(as_mapping(self._read(key, default), self._prefix + key), f"{self._prefix}{key}.")

    def require_neutral(self, neutral: Mapping[str, tuple[object, ...]]) -> None:
        """Raise `UnsupportedError` for a key of `neutral` that is neither null nor one of the values listed for it."""
        for key, values in neutral.items():
            if self.get(key) not in (None, *values):
                raise UnsupportedError(f"{key} = {quoted(self[key])}")

    def _read(self, key: str, default: object) -> Any:
        if key not in self and default is None:
            raise MalformedError(f"{self._prefix}{key} is missing")
        return self.get(key, default)

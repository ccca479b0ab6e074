"""Typed access to a model's config, whether it comes from a checkpoint, GGUF metadata or an artifact.

pydantic would do this, but importing it adds over 120 ms to `ninfer MODEL --prompt`.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from ninfer_cli.base.validate import MalformedError, UnsupportedError, as_list, as_mapping, as_real, as_size, quoted

MAX_DIMENSION = 2**24
"""This is far above any real width or vocabulary."""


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
        return as_real(self._read(key, default), self._prefix + key)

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

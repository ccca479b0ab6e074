"""Typed access to a config, which is untrusted JSON."""

import reprlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from ninfer_cli.base.errors import NinferError

MAX_COUNT = 2**24
"""Far above any real dimension, vocabulary or context."""

_brief = reprlib.Repr()
_brief.maxstring = 60


@dataclass(frozen=True)
class Fields:
    """One JSON object. Each reader returns a valid value or refuses the field by name."""

    values: Mapping[str, Any]
    prefix: str = ""

    def refuse(self, key: str, wanted: str) -> NoReturn:
        found = _brief.repr(self.values[key]) if key in self.values else "missing"
        raise NinferError(f"cannot run this model: {self.prefix}{key} in its config is {found}, but must be {wanted}")

    def count(self, key: str, multiple_of: int = 1) -> int:
        value = self.values.get(key)
        if type(value) is not int or not 1 <= value <= MAX_COUNT:
            self.refuse(key, f"a whole number from 1 to {MAX_COUNT:,}")
        if value % multiple_of:
            self.refuse(key, f"a multiple of {multiple_of}")
        return value

    def index(self, key: str, size: int) -> int:
        value = self.values.get(key)
        if type(value) is not int or not 0 <= value < size:
            self.refuse(key, f"a whole number from 0 to {size - 1:,}")
        return value

    def exactly(self, key: str, wanted: object) -> None:
        if self.values.get(key) != wanted:
            self.refuse(key, repr(wanted))

    def positive(self, key: str) -> float:
        value = self.values.get(key)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= sys.float_info.max:
            self.refuse(key, "a positive number")
        return float(value)

    def items(self, key: str, length: int) -> list[Any]:
        value = self.values.get(key)
        if not isinstance(value, list) or len(value) != length:
            self.refuse(key, f"a list of {length}")
        return value

    def nested(self, key: str) -> "Fields":
        value = self.values.get(key)
        if not isinstance(value, Mapping):
            self.refuse(key, "an object")
        return Fields(value, f"{self.prefix}{key}.")

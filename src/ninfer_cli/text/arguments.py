"""Turns a call's parameters into a stream of JSON. The schema decides each type, not the look of the text."""

import ast
import json
from collections.abc import Callable
from contextlib import suppress

from ninfer_cli.base.errors import NinferError
from ninfer_cli.text.schemas import GUESSED, Schema, property_branches
from ninfer_cli.text.strict_json import check_value, parse_json

MAX_PYTHON_CHARACTERS = 1 << 16
_NULLS = ("null", "None")
"""Qwen's templates spell a null in the history as Python does, and models copy that."""
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Arguments:
    """Writes the members of one call. For each: `begin`, then `text` any number of times and `end`, or `literal`."""

    def __init__(self, parameters: Schema, write: Callable[[str], None]) -> None:
        self._parameters = parameters
        self._write = write
        self._separator = ""
        self._branches: list[Schema] = []
        self._free_text = False
        self._held: list[str] | None = []
        """None once the value is streaming as a string."""
        self._nulls: tuple[str, ...] = ()

    def begin(self, key: str, *, in_quotes: bool = False) -> None:
        self._write(f"{self._separator}{quoted(key)}: ")
        self._separator = ", "
        self._branches = property_branches(self._parameters, key)
        self._free_text = any(one["type"] == "string" and "const" not in one for one in self._branches)
        self._nulls = _NULLS if not in_quotes and any(one["type"] == "null" for one in self._branches) else ()
        self._held = []

    def text(self, text: str) -> None:
        if self._held is None:
            self._write(quoted(text)[1:-1])
        elif text:
            self._held.append(text)
            if self._free_text and not any(null.startswith("".join(self._held)) for null in self._nulls):
                self._write(quoted("".join(self._held))[:-1])
                self._held = None

    def end(self) -> None:
        if self._held is None:
            self._write('"')
            return
        text = "".join(self._held)
        if any(one.get("const") == text for one in self._branches):
            self._write(quoted(text))
        elif text in self._nulls:
            self._write("null")
        else:
            self._write(quoted(text) if self._free_text else as_json(text) or quoted(text))

    def literal(self, text: str) -> None:
        """A value that stood bare in a call written as JSON. It keeps its type, unless the schema says string."""
        wants_string = all(one["type"] == "string" and GUESSED not in one for one in self._branches)
        value = as_json(text)
        self._write(value if value and (value == "null" or not wants_string) else quoted(text.strip()))


def as_json(text: str) -> str | None:
    """Valid JSON for a value written in JSON or in Python, or None."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    with suppress(NinferError, ValueError):
        json.dumps(parse_json(text, "a value", last_key_wins=True), allow_nan=False)
        return text
    if len(text) <= MAX_PYTHON_CHARACTERS:
        with suppress(NinferError, ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = ast.literal_eval(text)
            check_value(value, "a value")
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return None

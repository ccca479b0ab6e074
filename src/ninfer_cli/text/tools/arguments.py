"""Writes a call's parameters as JSON while they arrive. The schema decides each type, not the look of the text."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from contextlib import suppress

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.json import check_value, parse_json
from ninfer_cli.text.grammar.schemas import GUESSED, Schema, property_branches

MAX_PYTHON_CHARACTERS = 1 << 16
_NULLS = ("null", "None")
"""Qwen's templates spell a null in the history as Python does, and models copy that."""
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
BRACKETS = {"array": "[", "object": "{"}
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_SLIP = re.compile(rf"{_STRING}|\b(?:True|False|None)\b|,(?=\s*[\]}}])", re.DOTALL)
_ESCAPE = re.compile(r"\\(u[\da-fA-F]{4}|.)", re.DOTALL)
_KNOWN_ESCAPE = re.compile(r'u.{4}|["\\/bfnrt]')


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
        """The value's text so far, or None once it is streaming as a string."""
        self._nulls: tuple[str, ...] = ()
        self._brackets: tuple[str, ...] = ()
        """How the arrays and objects start that may stand in place of free text."""

    def begin(self, key: str, *, in_quotes: bool = False) -> None:
        self._write(f"{self._separator}{quoted(key)}: ")
        self._separator = ", "
        self._branches = property_branches(self._parameters, key)
        self._free_text = any(one["type"] == "string" and "const" not in one for one in self._branches)
        self._nulls = _NULLS if not in_quotes and any(one["type"] == "null" for one in self._branches) else ()
        self._brackets = tuple(
            bracket
            for kind, bracket in BRACKETS.items()
            if not in_quotes and any(one["type"] == kind or GUESSED in one for one in self._branches)
        )
        self._held = []

    def text(self, text: str) -> None:
        if self._held is None:
            self._write(quoted(text)[1:-1])
        elif text:
            self._held.append(text)
            if self._free_text and not self._may_be_json():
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
            is_text = self._free_text and not text.startswith(self._brackets)
            self._write(quoted(text) if is_text else as_json(text) or quoted(text))

    def _may_be_json(self) -> bool:
        held = self._held or [""]
        return held[0].startswith(self._brackets) or any(null.startswith("".join(held)) for null in self._nulls)

    def literal(self, text: str) -> bool:
        """Write a value that stood bare in a call written as JSON. It keeps its type, unless the schema says string.

        False if it is missing, or is a string, array or object that cannot be read.
        """
        text = text.strip()
        value = as_json(text)
        if value is None and (text[:1] in ("", *BRACKETS.values()) or '"' in text):
            return False
        wants_string = all(one["type"] == "string" and GUESSED not in one for one in self._branches)
        self._write(value if value and (value == "null" or not wants_string) else quoted(text))
        return True


def as_json(text: str) -> str | None:
    """Valid JSON for a value written in JSON, in JSON with small slips, or in Python. None for anything else."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _is_json(text):
        return text
    if _is_json(mended := _SLIP.sub(_mend, text)):
        return mended
    if len(text) <= MAX_PYTHON_CHARACTERS:
        with (
            suppress(NinferError, ValueError, SyntaxError, TypeError, MemoryError, RecursionError),
            warnings.catch_warnings(action="ignore"),  # Of unknown escapes.
        ):
            value = ast.literal_eval(text)
            check_value(value, "a value")
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return None


def _is_json(text: str) -> bool:
    with suppress(NinferError, ValueError):
        json.dumps(parse_json(text, "a value", last_key_wins=True), allow_nan=False)
        return True
    return False


def _mend(slip: re.Match[str]) -> str:
    """JSON for Python's constants, a trailing comma, and a string with raw line breaks or unknown escapes."""
    text = slip[0]
    if not text.startswith('"'):
        return _WORDS.get(text.lower(), "")
    if not all(map(_KNOWN_ESCAPE.fullmatch, _ESCAPE.findall(text))):
        # Backslashes are not being escaped here, so \\b is a word boundary rather than a backspace.
        text = _ESCAPE.sub(lambda one: "\\" * (one[1] in "bf" or not _KNOWN_ESCAPE.fullmatch(one[1])) + one[0], text)
    return text.replace("\n", "\\n").replace("\r", "\\r").replace("\t", "\\t")

"""Collects the rules of a grammar in Lark, and writes those that every call form needs."""

import json
import re
from collections.abc import Container, Iterable

from ninfer_cli.text.grammar.schemas import GrammarError, properties
from ninfer_cli.text.tools.calls import Tool

MAX_GRAMMAR_CHARACTERS = 1 << 21
WHITESPACE = r"[ \t]{1,2}|\n[ \t]{0,48}"
"""The whitespace allowed in JSON. It is bounded, or a constrained model could write spaces for ever."""
SPACES = r"\s\x1c-\x1f"
"""A character class of what Python counts as whitespace, which is four characters more than Rust does."""
SPELLABLE = re.compile(r"""[^<>\s"']([^<>\n]{0,254}[^<>\s"'])?""")


def escaped(text: str) -> str:
    """Escape `text` for a regular expression in Lark."""
    return re.escape(text).replace("/", r"\/")


def json_rule(schema: object) -> str:
    """The rule for a JSON document. Its options replace any from the client, which could turn enforcement off."""
    options = {"x-guidance": {"whitespace_pattern": WHITESPACE}}
    document = schema if isinstance(schema, dict) else {"allOf": [schema]}
    return f"%json {json.dumps(document | options, ensure_ascii=False)}"


def check_name(name: str, reserved: str = "") -> None:
    """Refuse a tool's name that could not be read back from a call, or that has one of the `reserved` characters."""
    if not SPELLABLE.fullmatch(name) or any(character in name for character in reserved):
        raise GrammarError(f"the tool name {name[:64]!r} cannot be written in a call; use letters, digits and _")


class Rules:
    """Each method adds a rule and returns its name. The arguments of the `typed` tools follow their schemas."""

    def __init__(self, typed: Container[str]) -> None:
        self.typed = typed
        self.lines: list[str] = []
        self._size = 0

    def add(self, definition: str, kind: str = "rule", suffix: str = "") -> str:
        return self.define(f"{kind}{len(self.lines)}", definition, suffix)

    def define(self, name: str, definition: str, suffix: str = "") -> str:
        self._size += len(definition)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise GrammarError(f"the grammar to enforce grows past the limit of {MAX_GRAMMAR_CHARACTERS:,} characters")
        self.lines.append(f"{name}{suffix}: {definition}")
        return name

    def choice(self, alternatives: Iterable[str]) -> str:
        return self.add(" | ".join(alternatives))

    def text(self) -> str:
        return self.add("/(?s:.*)/", "TEXT")

    def text_through(self, pattern: str) -> str:
        """Any text, up to the end of the first match of `pattern`."""
        return self.add(f"/(?s:.*){pattern}/", suffix="[lazy]")

    def arguments(self, name: str, tool: Tool) -> str:
        """A call's arguments as a JSON object."""
        check_name(name, '"\\{}')
        typed = name in self.typed
        schema = {**(tool.parameters if typed else {}), "type": "object"}
        if typed and (properties(schema) or not tool.parameters):
            schema.setdefault("additionalProperties", False)
        return self.add(json_rule(schema))

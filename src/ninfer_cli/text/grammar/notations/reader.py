"""Reads what GBNF and Lark have in common: rules made of choices, series, groups and repeats."""

import re
import sys
from abc import ABC, abstractmethod
from typing import ClassVar

from ninfer_cli.text.grammar.notations.tree import Choice, Node, Reference, Repeat, Series
from ninfer_cli.text.grammar.schemas import GrammarError

MAX_RULES = 4096
MAX_ITEMS = 20_000
MAX_NESTING = 32
MAX_REPEATS = 100_000
HEX_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_BRACES = re.compile(r"\{\s*+(?=[0-9,])(?P<least>[0-9]*+)\s*+(?:(?P<comma>,)\s*+(?P<most>[0-9]*+)\s*+)?\}")


class RuleReader(ABC):
    """Line breaks mean nothing: a rule ends where the next statement begins."""

    notation: ClassVar[str]
    gap: ClassVar[re.Pattern[str]]
    """Matches whitespace and comments."""
    statement: ClassVar[re.Pattern[str]]
    """Matches the start of a rule, whose name is its first group, or of a directive."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._position = self._latest = self._items = 0
        self._uses: dict[str, int] = {}
        """Where each name is first referred to."""
        self._rules: dict[str, Node] = {}
        self._advance(0)

    @abstractmethod
    def _item(self, depth: int) -> Node:
        """Read an item that is not in parentheses, without its operators."""

    def _counts(self) -> tuple[int, int | None] | None:
        """Read an operator that repeats an item, if one is next."""
        if (operator := self._peek()) in _OPERATORS:
            self._accept(operator)
            return _OPERATORS[operator]
        if braces := self._match(_BRACES):
            return self._range(braces["least"] or "0", braces["most" if braces["comma"] else "least"])
        return None

    def _choice(self, depth: int = 0) -> Node:
        if depth > MAX_NESTING:
            raise self._error(f"groups may nest at most {MAX_NESTING} deep")
        members = [self._series(depth)]
        while self._accept("|"):
            members.append(self._series(depth))
        return Choice(tuple(members)) if len(members) > 1 else members[0]

    def _series(self, depth: int) -> Node:
        members = []
        while self._peek() not in "|)]" and not self.statement.match(self._source, self._position):
            self._items += 1
            if self._items > MAX_ITEMS:
                raise self._error(f"there may be at most {MAX_ITEMS:,} items")
            member = self._group(depth, ")") if self._accept("(") else self._item(depth)
            if counts := self._counts():
                member = Repeat(member, *counts)
                if counts := self._counts():
                    member = Repeat(member, *counts)
            members.append(member)
        return members[0] if len(members) == 1 else Series(tuple(members))

    def _group(self, depth: int, closing: str) -> Node:
        inside = self._choice(depth + 1)
        if not self._accept(closing):
            raise self._unexpected(repr(closing))
        return inside

    def _define(self, name: str) -> None:
        if len(self._rules) >= MAX_RULES:
            raise self._error(f"there may be at most {MAX_RULES:,} rules")
        self._rules[name] = self._choice()

    def _reference(self, name: str) -> Reference:
        self._uses.setdefault(name, self._latest)
        return Reference(name)

    def _check_names(self, start: str) -> None:
        if start not in self._rules:
            raise GrammarError(f"the {self.notation} grammar has no rule named {start}; add one for the whole text")
        for name, position in self._uses.items():
            if name not in self._rules:
                self._latest = position
                raise self._error(f"{name[:64]} is not defined")

    def _range(self, least: str, most: str) -> tuple[int, int | None]:
        """Counts from their digits. There is no upper one if `most` is empty."""
        if any(len(digits) > 16 or int(digits or 0) > MAX_REPEATS for digits in (least, most)):
            raise self._error(f"a count may be at most {MAX_REPEATS:,}")
        if most and int(most) < int(least):
            raise self._error("the smaller count must come first")
        return int(least), int(most) if most else None

    def _hex_character(self, escape: str) -> str:
        if int(escape[2:], 16) > sys.maxunicode:
            raise self._error(f"{escape} is not a character")
        return chr(int(escape[2:], 16))

    def _peek(self) -> str:
        return self._source[self._position : self._position + 1]

    def _accept(self, literal: str) -> bool:
        if found := self._source.startswith(literal, self._position):
            self._advance(self._position + len(literal))
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._source, self._position):
            self._advance(found.end())
        return found

    def _advance(self, end: int) -> None:
        gap = self.gap.match(self._source, end)
        self._latest, self._position = self._position, gap.end() if gap else end

    def _unexpected(self, wanted: str) -> GrammarError:
        self._latest = self._position
        found = self._source[self._position : self._position + 20].partition("\n")[0].rstrip()
        return self._error(f"expected {wanted}, but found {repr(found) if found else 'its end'}")

    def _error(self, problem: str) -> GrammarError:
        """An error about what was read last."""
        line = self._source.count("\n", 0, self._latest) + 1
        return GrammarError(f"line {line} of the {self.notation} grammar: {problem}")

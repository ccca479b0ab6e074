"""Writes the parts of a grammar that have no recursion as regular expressions."""

from collections.abc import Mapping

from ninfer_cli.text.grammar.notations.tree import Characters, Choice, Node, Pattern, Reference, Repeat, Series, Text

MAX_REGEX_CHARACTERS = 1 << 22
"""The most that one writer joins, counting a part again in each part that holds it. Rules that each use the next
one twice double in length."""
MAX_REGEX_DEPTH = 80
"""Rust's parser takes 250 levels, of which a node needs up to two."""


class _TooComplex(Exception):
    pass


class RegexWriter:
    def __init__(self, rules: Mapping[str, Node]) -> None:
        self._rules = rules
        self._written: dict[str, tuple[str, int]] = {}
        """Each rule's regular expression, and the depth at which it was found to fit."""
        self._room = MAX_REGEX_CHARACTERS

    def write(self, node: Node) -> str | None:
        """None if the node is recursive, or too deep or too long for a regular expression."""
        try:
            return self._write(node, 0)
        except _TooComplex:
            return None

    def _write(self, node: Node, depth: int) -> str:
        """The result binds at least as tightly as a series does."""
        if depth > MAX_REGEX_DEPTH:
            raise _TooComplex
        match node:
            case Text():
                regex = escaped(node.text)
            case Characters():
                regex = character_class(node)
            case Pattern():
                regex = f"(?:{node.regex})"
            case Reference():
                if self._written.get(node.name, ("", -1))[1] < depth:
                    self._written[node.name] = self._write(self._rules[node.name], depth + 1), depth
                regex = self._written[node.name][0]
            case Series():
                regex = "".join([self._write(member, depth + 1) for member in node.members])
            case Choice():
                regex = f"(?:{'|'.join([self._write(member, depth + 1) for member in node.members])})"
            case Repeat():
                regex = f"(?:{self._write(node.member, depth + 1)}){node.operator}"
        self._room -= len(regex) + 1
        if self._room < 0:
            raise _TooComplex
        return regex


def escaped(text: str) -> str:
    """A regular expression that matches only `text`, and has none of the characters that mean something in one."""
    return "".join(one if one.isalnum() else f"\\x{{{ord(one):x}}}" for one in text)


def character_class(characters: Characters) -> str:
    ranges = "".join(escaped(chr(low)) + f"-{escaped(chr(high))}" * (high > low) for low, high in characters.ranges)
    return f"[{ranges}]" if ranges else r"[^\s\S]"

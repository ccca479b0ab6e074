"""Reads GBNF, llama.cpp's notation.

llguidance's own converter is not used. It turns rules into terminals of a lexer that never backs up, so that
`[a-z]+ "a"` in two rules can never end.
"""

import re

from ninfer_cli.text.grammar.notations.reader import HEX_ESCAPE, RuleReader
from ninfer_cli.text.grammar.notations.tree import Characters, Node, Reference, Text, Tree

START = "root"
_NAME = re.compile(r"[\w-]++")
_LITERAL = re.compile(r'"((?:[^"\\]|\\.)*+)"', re.DOTALL)
_CLASS = re.compile(r"\[(\^?+)((?:[^\]\\]|\\.)*+)\]", re.DOTALL)
_ESCAPE = re.compile(rf"{HEX_ESCAPE}|\\.", re.DOTALL)
_RANGE = re.compile(rf"({_ESCAPE.pattern}|.)(?:-({_ESCAPE.pattern}|.))?", re.DOTALL)
_ESCAPED = {"t": "\t", "r": "\r", "n": "\n"} | {mark: mark for mark in "\\\"[]-'/^"}


class GbnfReader(RuleReader):
    notation = "GBNF"
    gap = re.compile(r"(?:\s|#[^\r\n]*+)*+")
    statement = re.compile(rf"({_NAME.pattern})\s*+::=")

    def read(self) -> Tree:
        while self._peek():
            if not (head := self._match(self.statement)):
                raise self._unexpected("a name and ::=")
            self._define(head[1])
        self._check_names(START)
        return Tree(Reference(START), self._rules)

    def _item(self, depth: int) -> Node:
        if literal := self._match(_LITERAL):
            return Text(self._unescaped(literal[1]))
        if characters := self._match(_CLASS):
            spelled = _RANGE.findall(characters[2])
            ranges = [(ord(self._unescaped(low)), ord(self._unescaped(high or low))) for low, high in spelled]
            if any(low > high for low, high in ranges):
                raise self._error("a range of characters runs backwards")
            return Characters.of(ranges, negated=bool(characters[1]))
        if self._accept("."):
            return Characters.of((), negated=True)
        if name := self._match(_NAME):
            return self._reference(name[0])
        if self._accept("<") or self._accept("!<"):
            raise self._error("tokens such as <think> or <[7]> are not supported; write their text in quotes")
        raise self._unexpected("a name, a closed string or a class of characters")

    def _unescaped(self, text: str) -> str:
        def character(escape: re.Match[str]) -> str:
            if len(escape[0]) > 2:
                return self._hex_character(escape[0])
            if escape[0][1] not in _ESCAPED:
                raise self._error(f"there is no escape {escape[0]}")
            return _ESCAPED[escape[0][1]]

        return _ESCAPE.sub(character, text)

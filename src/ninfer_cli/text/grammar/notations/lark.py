"""Reads Lark, without its templates. Priorities and aliases only shape a parse tree, so they are passed over."""

import re

from ninfer_cli.text.grammar.notations.reader import HEX_ESCAPE, RuleReader
from ninfer_cli.text.grammar.notations.regular import RegexWriter, escaped
from ninfer_cli.text.grammar.notations.tree import (
    Characters,
    Choice,
    Node,
    Pattern,
    Reference,
    Repeat,
    Series,
    Text,
    Tree,
)
from ninfer_cli.text.grammar.schemas import GrammarError

START = "start"
_NAME = re.compile(r"[A-Za-z_](?:\w|-(?!>))*+")
_LITERAL = re.compile(r'"((?:[^"\\\n]|\\.)*+)"(i\b)?')
_REGEX = re.compile(r"/((?:[^/\\\n]|\\.)++)/([imsu]*+)(?!\w)")
_ESCAPE = re.compile(rf"{HEX_ESCAPE}|\\.")
_ESCAPED = {"t": "\t", "r": "\r", "n": "\n", "f": "\f", "\\": "\\", '"': '"'}
_TILDE = re.compile(r"~\s*+([0-9]++)(?:\s*+\.\.\s*+([0-9]++))?")
_IMPORT = re.compile(r"common(?:\.(\w++)(?:[ \t]*+->[ \t]*+(\w++))?|[ \t]*+\(([\w\s,]++)\))")
_OPTIONS = re.compile(r"\{[^{}]*+\}")

_INT = "[0-9]+"
_DECIMAL = rf"{_INT}\.[0-9]*|\.{_INT}"
_FLOAT = rf"{_INT}[eE][+-]?{_INT}|(?:{_DECIMAL})(?:[eE][+-]?{_INT})?"
_NUMBERS = {"INT": _INT, "FLOAT": _FLOAT, "NUMBER": f"{_FLOAT}|{_INT}"}
COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?(?:{regex})" for name, regex in _NUMBERS.items()},
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "DECIMAL": _DECIMAL,
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}
"""The terminals that `%import common` offers."""


class LarkReader(RuleReader):
    """In the tree that it gives, every terminal is a `Pattern`, and ignored text is part of the rules."""

    notation = "Lark"
    gap = re.compile(r"(?:\s|\\\r?\n|(?:#|//)[^\r\n]*+|->[ \t]*+\w++)*+")
    statement = re.compile(rf"[?!]{{0,2}}({_NAME.pattern})(?:\.-?[0-9]++)?[ \t]*+:|%(\w++)")

    def read(self) -> Tree:
        ignored = []
        while self._peek():
            if not (head := self._match(self.statement)):
                raise self._unexpected("a name and a colon")
            if head[1] in self._rules:
                raise self._error(f"{head[1][:64]} is defined twice")
            if head[1]:
                self._define(head[1])
            elif head[2] == "ignore":
                ignored.append(self._choice())
            elif head[2] == "import":
                self._import()
            elif not (head[2] == "llguidance" and self._match(_OPTIONS)):
                raise self._error(f"%{head[2][:64]} is not supported")
        self._check_names(START)
        return _Lexer(self._rules, ignored).tree()

    def _import(self) -> None:
        if not (found := self._match(_IMPORT)):
            raise self._unexpected("a terminal of common, the only module")
        for name in (found[1] or found[3]).replace(",", " ").split():
            if name not in COMMON:
                raise self._error(f"common has no terminal {name[:64]}")
            self._rules[found[2] or name] = Pattern(COMMON[name])

    def _counts(self) -> tuple[int, int | None] | None:
        if self._source[self._position - 1].isspace() and self.statement.match(self._source, self._position):
            return None  # This is the ? before the next rule's name.
        if tilde := self._match(_TILDE):
            return self._range(tilde[1], tilde[2] or tilde[1])
        return super()._counts()

    def _item(self, depth: int) -> Node:
        if self._accept("["):
            return Repeat(self._group(depth, "]"), 0, 1)
        if literal := self._match(_LITERAL):
            text = self._unescaped(literal[1])
            if self._accept(".."):
                return self._characters_from(text)
            return Pattern(f"(?i:{escaped(text)})") if literal[2] else Text(text)
        if regex := self._match(_REGEX):
            return Pattern(f"(?{regex[2]}:{regex[1]})" if regex[2] else regex[1])
        if name := self._match(_NAME):
            return self._reference(name[0])
        raise self._unexpected("a name, a closed string or a regular expression")

    def _characters_from(self, low: str) -> Characters:
        high = self._unescaped(literal[1]) if (literal := self._match(_LITERAL)) else ""
        if len(low) != 1 or len(high) != 1 or low > high:
            raise self._error("a range must run from one character up to another")
        return Characters.of([(ord(low), ord(high))])

    def _unescaped(self, text: str) -> str:
        def character(escape: re.Match[str]) -> str:
            return self._hex_character(escape[0]) if len(escape[0]) > 2 else _ESCAPED.get(escape[0][1], escape[0])

        return _ESCAPE.sub(character, text)


class _Lexer:
    """Turns terminals into patterns, each after any ignored text."""

    def __init__(self, rules: dict[str, Node], ignored: list[Node]) -> None:
        self._rules = rules
        self._writer = RegexWriter(rules)
        self._gap = (Repeat(self._pattern(Repeat(Choice(tuple(ignored)), 1, None)), 0, 1),) if ignored else ()

    def tree(self) -> Tree:
        rules = {name: self._lexed(rule) for name, rule in self._rules.items() if not _is_terminal(name)}
        return Tree(Series((Reference(START), *self._gap)), rules)

    def _lexed(self, node: Node) -> Node:
        match node:
            case Series() | Choice():
                return type(node)(tuple(map(self._lexed, node.members)))
            case Repeat():
                return Repeat(self._lexed(node.member), node.least, node.most)
            case Reference() if not _is_terminal(node.name):
                return node
        return Series((*self._gap, self._pattern(node))) if self._gap else self._pattern(node)

    def _pattern(self, node: Node) -> Pattern:
        if (regex := self._writer.write(node)) is None:
            name = f" {node.name[:64]}" if isinstance(node, Reference) else ""
            raise GrammarError(f"the Lark grammar's terminal{name} refers to itself or is too large; make it a rule")
        return Pattern(regex)


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()

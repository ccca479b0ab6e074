"""A grammar as a request gives it, and the rules that enforce it."""

import re
from dataclasses import dataclass
from typing import Literal, Self

from ninfer_cli.base.json import check_value
from ninfer_cli.text.grammar.notations.gbnf import GbnfReader
from ninfer_cli.text.grammar.notations.lark import LarkReader
from ninfer_cli.text.grammar.notations.regular import RegexWriter, character_class, escaped
from ninfer_cli.text.grammar.notations.runs import exact_runs, split_run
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
from ninfer_cli.text.grammar.patterns import MAX_OPERATORS, check_operators, operators
from ninfer_cli.text.grammar.rules import Rules
from ninfer_cli.text.grammar.schemas import GrammarError

MAX_SOURCE_CHARACTERS = 1 << 17
"""The longest grammar or regular expression, and the most characters in all choices together."""
MAX_OPTIONS = 10_000
MAX_SYMBOLS = 30_000
"""llguidance numbers its symbols in 16 bits, and makes up to two of each of ours."""
_GBNF_START = re.compile(GbnfReader.gap.pattern + GbnfReader.statement.pattern)
_BOM = "\ufeff"


@dataclass(frozen=True)
class Grammar:
    notation: Literal["regex", "choice", "gbnf", "lark"]
    source: str | tuple[str, ...]
    """The choices, or the text in any other notation."""

    def __post_init__(self) -> None:
        if self.notation == "choice" and not 0 < len(self.source) <= MAX_OPTIONS:
            raise GrammarError(f"there must be from 1 to {MAX_OPTIONS:,} choices")
        if len(self._text) > MAX_SOURCE_CHARACTERS:
            raise GrammarError(f"{self.name} may have at most {MAX_SOURCE_CHARACTERS:,} characters")
        check_value(self._text, self.name)

    @classmethod
    def of_rules(cls, source: str) -> Self:
        """GBNF if its first rule has `::=`, and otherwise Lark."""
        return cls("gbnf" if _GBNF_START.match(source.removeprefix(_BOM)) else "lark", source)

    @property
    def name(self) -> str:
        """What messages call it."""
        return {"regex": "the regular expression", "choice": "the list of choices"}.get(self.notation, "the grammar")

    def as_regex(self) -> str | None:
        """None if the grammar is recursive, or too large for a regular expression."""
        return _regex(self._tree())

    def rules(self) -> str:
        """The rule `answer` and those that it uses, in llguidance's Lark. One regular expression is the fastest."""
        tree, rules = self._tree(), Rules(())
        regex = _regex(tree)
        rules.define("answer", _RuleWriter(tree, rules).write() if regex is None else _terminal(regex))
        return "\n".join(rules.lines)

    @property
    def _text(self) -> str:
        return self.source if isinstance(self.source, str) else "".join(self.source)

    def _tree(self) -> Tree:
        if self.notation == "choice":
            return Tree(Choice(tuple(map(Text, self.source))), {})
        if self.notation == "regex":
            return Tree(Pattern(self._text), {})
        source = self._text.removeprefix(_BOM)
        return GbnfReader(source).read() if self.notation == "gbnf" else LarkReader(source).read()


class _RuleWriter:
    """Every group gets a rule of its own, as llguidance limits their nesting."""

    def __init__(self, tree: Tree, rules: Rules) -> None:
        self._tree = tree
        self._rules = rules
        self._runs = exact_runs(tree)
        self._names = {name: f"given{index}" for index, name in enumerate(tree.rules)}
        self._terminals: dict[str, str] = {}
        self._items = 0

    def write(self) -> str:
        for name, rule in self._tree.rules.items():
            self._rules.define(self._names[name], self._item(rule))
        return self._item(self._tree.start)

    def _item(self, node: Node) -> str:
        self._items += len(node.text) if isinstance(node, Text) else 1
        if self._items > MAX_SYMBOLS:
            raise GrammarError(f"the grammar has more than {MAX_SYMBOLS:,} items, operators and quoted characters")
        match node:
            case Text():
                return self._rules.add(" ".join(self._lexeme(escaped(one)) for one in node.text) or '""')
            case Characters():
                return self._lexeme(character_class(node))
            case Pattern():
                return self._lexeme(node.regex)
            case Reference():
                return self._names[node.name]
            case Series():
                return self._rules.add(" ".join(map(self._item, node.members)) or '""')
            case Choice():
                return self._rules.choice(map(self._item, node.members))
            case Repeat():
                return '""' if node.most == 0 else self._rules.add(self._repeated(node) + node.operator)

    def _repeated(self, repeat: Repeat) -> str:
        run = split_run(repeat, self._tree.rules) if self._runs else None
        if run is None or run[0] not in self._runs:
            return self._item(repeat.member)
        return self._rules.choice([self._lexeme(character_class(run[0]) + "+"), *map(self._item, run[1])])

    def _lexeme(self, regex: str) -> str:
        if regex not in self._terminals:
            self._terminals[regex] = self._rules.add(_terminal(regex), "T")
        return self._terminals[regex]


def _regex(tree: Tree) -> str | None:
    if isinstance(tree.start, Pattern):
        return tree.start.regex
    regex = RegexWriter(tree.rules).write(tree.start)
    return None if regex is None or operators(regex) > MAX_OPERATORS else regex


def _terminal(regex: str) -> str:
    """As in a schema's `pattern`, digits and word characters are ASCII."""
    from llguidance import regex_to_lark

    check_operators(regex)
    return f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'

"""A client's grammar as a tree, whatever its notation was."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

_SURROGATES = (0xD800, 0xDFFF)


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Characters:
    """One character out of `ranges`, which are inclusive, ascending and apart."""

    ranges: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, ranges: Iterable[tuple[int, int]], *, negated: bool = False) -> Self:
        """The ranges may come in any order, and overlap. Surrogates are left out, as no text has them."""
        return cls(_others([*(ranges if negated else _others(ranges)), _SURROGATES]))


@dataclass(frozen=True)
class Pattern:
    """A regular expression, in the syntax of Rust's `regex`."""

    regex: str


@dataclass(frozen=True)
class Reference:
    name: str


@dataclass(frozen=True)
class Series:
    members: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    members: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    member: "Node"
    least: int
    most: int | None

    @property
    def operator(self) -> str:
        """The postfix operator, which is the same in regular expressions and in llguidance's Lark."""
        short = {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((self.least, self.most))
        return short or f"{{{self.least},{'' if self.most is None else self.most}}}"


Node = Text | Characters | Pattern | Reference | Series | Choice | Repeat


@dataclass(frozen=True)
class Tree:
    """Every reference names one of `rules`."""

    start: Node
    rules: dict[str, Node]


def _others(ranges: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    gaps, free = [], 0
    for low, high in [*sorted(ranges), (sys.maxunicode + 1, sys.maxunicode + 1)]:
        if low > free:
            gaps.append((free, low - 1))
        free = max(free, high + 1)
    return tuple(gaps)

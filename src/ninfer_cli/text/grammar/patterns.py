"""Bounds on regular expressions, for work that llguidance does in one piece on the engine's thread."""

import math
import re
import sys

from ninfer_cli.text.grammar.schemas import GrammarError

MAX_OPERATORS = 2048
"""Groups and repeats. One step over a series of optional parts takes time by the square of their number."""
_OPERATOR = re.compile(r"\\[xuUpP]\{\w*+\}|\\.|\(\?|(\)[?*{]?|[?*{])", re.DOTALL)
_COUNT = re.compile(r"\\[xuU]\{|\\\\|([\]\w])?\{\s*+([0-9]++)")


def operators(regex: str) -> int:
    return sum(map(bool, _OPERATOR.findall(regex)))


def check_operators(regex: str) -> None:
    if operators(regex) > MAX_OPERATORS:
        raise GrammarError(f"a regular expression may have at most {MAX_OPERATORS:,} groups and repeats; simplify it")


def most_fixed_text(regex: str) -> int:
    """At least as many characters as the regex can force in a row. Only the counts of groups can multiply."""
    counts = [(single, int(digits[:12])) for single, digits in _COUNT.findall(regex) if digits]
    nested = math.prod(max(count, 1) for single, count in counts if not single)
    if re.search(r"\(\?\w*x", regex):  # Comments may stand inside a count.
        return sys.maxsize
    return nested * (len(regex) + sum(count for single, count in counts if single))

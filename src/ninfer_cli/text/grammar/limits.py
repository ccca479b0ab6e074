"""Refuses schemas that llguidance's own limits let through, and that would stall it or overflow its stack."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from ninfer_cli.text.grammar.patterns import check_operators
from ninfer_cli.text.grammar.schemas import GrammarError, Schema, properties

MAX_CHARACTERS = 1 << 19
"""The total length of the schemas as compact JSON."""
MAX_PROPERTIES = 4096
MAX_PATTERN_PROPERTIES = 32
MAX_PATTERNS = 256
MAX_ALTERNATIVES = 1024
"""Objects, arrays and references that compete in an `anyOf` or a `oneOf`. The parser follows all of them at once."""
MAX_REFERENCE_DEPTH = 1000
"""The limit on the sum, over the targets of `$ref`, of each one's deepest use. It bounds the recursion."""
_STRUCTURE = ("properties", "required", "additionalProperties", "items", "prefixItems", "$ref")


def check_schemas(schemas: Iterable[Schema]) -> list[str]:
    """Return their regular expressions. `MAX_REFERENCE_DEPTH` holds for each schema, and the rest for all together."""
    regexes: list[str] = []
    total: Counter[str] = Counter()
    for schema in schemas:
        total["characters"] += len(json.dumps(schema, separators=(",", ":"), ensure_ascii=False))
        _check(total["characters"], MAX_CHARACTERS, "characters")
        depths: dict[str, int] = {}
        for node, depth in _objects(schema, 1):
            total["properties"] += len(properties(node))
            if isinstance(patterns := node.get("patternProperties"), dict):
                total["patternProperties"] += len(patterns)
                regexes += map(str, patterns)
            if isinstance(node.get("pattern"), str):
                total["patterns"] += 1
                regexes.append(node["pattern"])
            total["alternatives"] += _alternatives(node.get("anyOf")) + _alternatives(node.get("oneOf"))
            if isinstance(target := node.get("$ref"), str):
                depths[target] = max(depth, depths.get(target, 0))
        _check(sum(depths.values()), MAX_REFERENCE_DEPTH, "levels of $ref")
        _check(total["properties"], MAX_PROPERTIES, "properties")
        _check(total["patternProperties"], MAX_PATTERN_PROPERTIES, "patternProperties")
        _check(total["patterns"], MAX_PATTERNS, "patterns")
        _check(total["alternatives"], MAX_ALTERNATIVES, "alternatives that are objects, arrays or references")
    for regex in regexes:
        check_operators(regex)
    return regexes


def _alternatives(choices: object) -> int:
    """A lone object beside null or a string competes with nothing."""
    schemas = [one for one in choices if isinstance(one, dict)] if isinstance(choices, list) else []
    count = sum(not one.keys().isdisjoint(_STRUCTURE) for one in schemas)
    return count if count > 1 else 0


def _objects(value: Any, depth: int) -> Iterator[tuple[Schema, int]]:
    if isinstance(value, dict):
        yield value, depth
    for member in value.values() if isinstance(value, dict) else value:
        if isinstance(member, dict | list | tuple):
            yield from _objects(member, depth + 1)


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise GrammarError(f"the schemas to enforce are past the limit of {limit:,} {what}; simplify them")

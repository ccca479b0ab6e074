"""The grammar of Gemma 4's arguments: JSON with bare keys, and with strings that stand unescaped between two markers.

A value whose schema this spelling cannot express exactly is written as plain JSON, which the parser reads too.
"""

import json
import re
from contextlib import suppress

from ninfer_cli.text.grammar.rules import Rules, escaped, json_rule
from ninfer_cli.text.grammar.schemas import ANNOTATIONS, GrammarError, Schema, branches
from ninfer_cli.text.grammar.values import (
    ANY_ORDER,
    APPLICATORS,
    declared_members,
    refuse_keywords,
    string_conditions,
    with_root,
    without,
)
from ninfer_cli.text.tools.arguments import quoted
from ninfer_cli.text.tools.calls import Tool

QUOTE = '<|"|>'
MAX_DEPTH = 4
"""Deeper values are JSON, which also ends a recursive schema."""
MAX_COUNTED_ITEMS = 256

_BARE_KEY = r"[A-Za-z0-9_$@.-]{1,64}"
_ARRAY_RULES = APPLICATORS | {"const", "prefixItems", "contains", "uniqueItems", "unevaluatedItems"}
_NO_QUOTE = without(escaped(QUOTE))
_ANY_VALUE = (
    rf"string[lazy]: /{escaped(QUOTE)}(?s:.*){escaped(QUOTE)}/",
    r"SCALAR: /true|false|null|-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,18})?([eE][+-]?[0-9]{1,2})?/",
    rf"KEY: /{_BARE_KEY}:/",
    'object: "{" (KEY value ("," KEY value)*)? "}"',
    'value: string | SCALAR | object | "[" (value ("," value)*)? "]"',
)


class ArgumentRules:
    def __init__(self, rules: Rules) -> None:
        rules.lines += _ANY_VALUE
        self._rules = rules
        self._root: Schema = {}
        self._known: dict[tuple[str, int], str] = {}

    def arguments(self, name: str, tool: Tool) -> str:
        """Add the rule for a call's arguments with their braces, and return its name."""
        if name not in self._rules.typed:
            return "object"
        self._root, self._known = tool.parameters, {}
        closed = {} if tool.parameters else {"additionalProperties": False}
        choices = branches({"type": "object"} | closed | tool.parameters, tool.parameters)
        with suppress(GrammarError):
            if len(choices) == 1:
                return self._object(choices[0], 0)
        return self._rules.arguments(name, tool)

    def _value(self, schema: object, depth: int) -> str:
        text = json.dumps(schema)
        if (text, depth) not in self._known:
            self._known[text, depth] = self._new_value(schema, text, depth)
        return self._known[text, depth]

    def _new_value(self, schema: object, text: str, depth: int) -> str:
        if schema is True or (isinstance(schema, dict) and schema.keys() <= ANNOTATIONS):
            return "value"
        choices = branches(schema, self._root) if isinstance(schema, dict) else []
        # `branches` does not keep the alternatives of a `oneOf` apart.
        has_one_of = '"oneOf"' in (json.dumps(self._root) if '"$ref"' in text else text)
        one_type_each = len({one["type"] for one in choices if "const" not in one}) == sum(
            "const" not in one for one in choices
        )
        scalars = sorted({one["type"] for one in choices} - {"string", "array", "object"})
        with suppress(GrammarError):
            if choices and depth < MAX_DEPTH and (len(choices) == 1 or (one_type_each and not has_one_of)):
                spelled = [self._spelled(one, depth) for one in choices if one["type"] not in scalars]
                if scalars:
                    spelled.append(self._json({"allOf": [schema, {"type": scalars}]}))
                return self._rules.choice(spelled)
        return self._json(schema)

    def _json(self, schema: object) -> str:
        return self._rules.add(json_rule(with_root(schema, self._root)))

    def _spelled(self, branch: Schema, depth: int) -> str:
        """Raises `GrammarError` if it cannot be exact."""
        if branch["type"] == "object":
            return self._object(branch, depth + 1)
        if branch["type"] == "array":
            return self._array(branch, depth + 1)
        if QUOTE in str(branch.get("const")):
            raise GrammarError("a string cannot hold its own marker")
        if not (conditions := string_conditions(branch)):
            return "string"
        return self._rules.add(f"{quoted(QUOTE)} ({' & '.join([*conditions, _NO_QUOTE])}) {quoted(QUOTE)}", "STRING")

    def _array(self, branch: Schema, depth: int) -> str:
        refuse_keywords(branch, _ARRAY_RULES)
        items, least, most = branch.get("items", True), branch.get("minItems", 0), branch.get("maxItems")
        counts = [least] if most is None else [least, most]
        if not all(type(count) is int and least <= count <= MAX_COUNTED_ITEMS for count in counts) or least < 0:
            raise GrammarError("the items cannot be counted")
        if most == 0 or not (items is True or isinstance(items, dict)):
            raise GrammarError("the items have no one schema")
        item = self._value(items, depth)
        more = "" if most == 1 else f' ("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return self._rules.add(f'"[" ({item}{more}){"?" * (not least)} "]"')

    def _object(self, branch: Schema, depth: int) -> str:
        """Only declared members are written, each at most once and in any order."""
        refuse_keywords(branch, frozenset({"unevaluatedProperties"}))
        declared, needed = declared_members(branch)
        if not declared:
            others = branch.get("additionalProperties", True)
            if others is True:
                return "object"
            member = "" if others is False else f"KEY {self._value(others, depth)}"
            return self._rules.add(f'"{{" ({member} ("," {member})*)? "}}"' if member else '"{" "}"')
        if len(declared) > ANY_ORDER or not all(re.fullmatch(_BARE_KEY, key) for key in declared):
            raise GrammarError("the members cannot be listed")
        members = [f"{quoted(key + ':')} {self._value(schema, depth)}" for key, schema in declared.items()]
        rest = f"rule{len(self._rules.lines)}"
        steps = [f'"," {member} {rest}::set_bit({at}) %if bit_clear({at})' for at, member in enumerate(members)]
        self._rules.add("\n | ".join([f'"" %if is_ones([0:{needed}])' if needed else '""', *steps]), suffix="::_")
        firsts = " | ".join(f"{member} {rest}::{1 << at:#x}" for at, member in enumerate(members))
        return self._rules.add(f'"{{" ({firsts}){"?" * (not needed)} "}}"')

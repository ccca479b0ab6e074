"""The calls of Llama 3.1 to 3.3: a JSON object, with or without the marker, and perhaps more after semicolons.

<|python_tag|>{"name": NAME, "parameters": {...}}
"""

import json
from collections.abc import Container
from typing import Any

from ninfer_cli.text.forms.form import CallForm
from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.rules import SPACES, WHITESPACE, Rules, escaped
from ninfer_cli.text.grammar.schemas import GUESSED, INEXACT, Schema, branches, properties
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX, Syntax
from ninfer_cli.text.tools import json_calls
from ninfer_cli.text.tools.arguments import quoted
from ninfer_cli.text.tools.cursor import Reader
from ninfer_cli.text.tools.parser import CallParser

LLAMA3_SYNTAX = Syntax(
    call_form="llama3", call_open="<|python_tag|>", call_close="", turn_ends=(*DEFAULT_SYNTAX.turn_ends, "<|eom_id|>")
)

_NAME_KEYS = ("name", "function")
_ARGUMENT_KEYS = ("parameters", "arguments")


class _Parser(CallParser):
    """Without the marker, an object is a call only at the answer's start or after a call, and if it names a tool."""

    def _read_calls(self) -> Reader[None]:
        cursor = self._cursor
        while (yield from cursor.peek()).isspace():
            self._emit_text(cursor.take(1))
        yield from self._bare_calls()
        while (yield from cursor.until((self._syntax.call_open,), self._emit_text)):
            cursor.mark()
            cursor.take(len(self._syntax.call_open))
            if (yield from self._marked_call()):
                yield from cursor.accept(";", ",")
                yield from self._bare_calls()

    def _at_call(self) -> Reader[bool]:
        return (yield from super()._at_call()) or (not self._calling.needs_marker and bool((yield from self._head())))

    def _marked_call(self) -> Reader[bool]:
        cursor = self._cursor
        if head := (yield from self._head()):
            return (yield from self._call(*head))
        bracket, end = yield from cursor.one_of("{[")
        if bracket:
            cursor.take(end - 1)
            return (yield from self._json_object() if bracket == "{" else self._whole_json())
        if (yield from cursor.peek(1, end)):  # Python, or a call of one of Meta's built-in tools.
            yield from self._unreadable(surely_a_call=True)
        return False

    def _bare_calls(self) -> Reader[None]:
        while head := (yield from self._head()):
            self._cursor.mark()
            if not (yield from self._call(*head)):
                return
            yield from self._cursor.accept(";", ",")

    def _head(self) -> Reader[tuple[str, int] | None]:
        """If a call to a declared tool is next, its name and the distance to its arguments."""
        names = {f'"{name}"': name for name in (*self._tools, *self._calling.forbidden)}
        if (start := (yield from self._follow(0, ["{"]))) is None:
            return None
        start = (yield from self._follow(start, ['"type"'], [":"], ['"function"'], [","])) or start
        if (start := (yield from self._follow(start, list(map(quoted, _NAME_KEYS)), [":"]))) is None:
            return None
        name, start = yield from self._cursor.one_of(names, start)
        end = (yield from self._follow(start, [","], list(map(quoted, _ARGUMENT_KEYS)), [":"])) if name else None
        return None if end is None else (names[name], (yield from self._cursor.one_of((), end))[1])

    def _follow(self, offset: int, *steps: list[str]) -> Reader[int | None]:
        """Where the text ends that has one literal of each step in turn, or None if it does not come."""
        for literals in steps:
            found, offset = yield from self._cursor.one_of(literals, offset)
            if not found:
                return None
        return offset

    def _call(self, name: str, head_length: int) -> Reader[bool]:
        cursor = self._cursor
        head = cursor.take(head_length)
        if self._is_name(name) and (yield from json_calls.opens_members(cursor)):
            return (yield from self._json_call(name, json_calls.rest_of_object))
        cursor.unread(head)
        return (yield from self._whole_json())


class Llama3(CallForm):
    name = LLAMA3_SYNTAX.call_form
    parser = _Parser

    def recognise(self, template: str, tokens: Container[str], default: Syntax) -> Syntax | None:
        teaches = "<|start_header_id|>" in template and '"parameters": ' in template
        return LLAMA3_SYNTAX if teaches and DEFAULT_SYNTAX.call_open not in template else None

    def write(self, function: dict[str, Any], syntax: Syntax) -> str:
        return json.dumps({"name": function["name"], "parameters": function["arguments"]}, ensure_ascii=False)

    def grammar(self, rules: Rules, constraints: Constraints, syntax: Syntax) -> str:
        arguments = {name: rules.arguments(name, tool) for name, tool in constraints.tools.items()}
        # llguidance's lexer never backs up, so a head that competes with a JSON answer is cut as JSON is.
        named = (
            f'{quoted(quoted(name))} "," " "? "\\"parameters\\"" ":" " "? {one}' for name, one in arguments.items()
        )
        call = rules.add(f'"{{" "\\"name\\"" ":" " "? {rules.choice(named)} "}}"')
        if not constraints.allows_text:
            marker = quoted(syntax.call_open) + "?" * (not constraints.needs_marker)
            return f"{marker} {call}" + ("" if constraints.one_call else f' ("; " {call})*')
        gap = f"/{WHITESPACE}/?"
        bare = [
            f'{rules.text_through(_head_pattern(name))} {gap} {arguments[name]} {gap} "}}"'
            for name in sorted(constraints.enforced)
        ]
        marked = f"{rules.text_through(escaped(syntax.call_open))} {call}"
        return f"{rules.choice([marked, *bare])}* {rules.text()}"

    def needs_marker(self, schema: Schema) -> bool:
        return any(map(_may_start_as_call, branches(schema, schema)))


def _head_pattern(name: str) -> str:
    """Matches the end of every head that the parser takes for a call to `name`."""
    parts = f'"({"|".join(_NAME_KEYS)})"', ":", f'"{escaped(name)}"', ",", f'"({"|".join(_ARGUMENT_KEYS)})"', ":"
    return f"[{SPACES}]*".join(parts)


def _may_start_as_call(branch: Schema) -> bool:
    """An answer's declared properties come before any others, so one that is required rules a call's head out."""
    if INEXACT in branch or "$dynamicRef" in branch or properties(branch).keys() & _ARGUMENT_KEYS:
        return True
    if branch["type"] != "object" and GUESSED not in branch:
        return False
    required = branch["required"] if isinstance(branch.get("required"), list) else []
    if "const" in branch or any(key in required for key in _ARGUMENT_KEYS):
        return True
    closed = branch.get("additionalProperties") is False and "patternProperties" not in branch
    return not closed and not any(key in required for key in properties(branch).keys() - {"type", *_NAME_KEYS})

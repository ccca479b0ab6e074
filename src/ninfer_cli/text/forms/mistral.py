"""Mistral's calls. Up to Nemo and Small 3.1 they share an array. Later, each has its own marker, and perhaps an id:

[TOOL_CALLS][{"name": NAME, "arguments": {...}, "id": ID}, ...]
[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]{...}
"""

import json
import re
from abc import abstractmethod
from collections.abc import Container
from dataclasses import replace
from typing import Any

from ninfer_cli.text.forms.form import CallForm
from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.rules import Rules, check_name, escaped
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX, Syntax
from ninfer_cli.text.tools import json_calls
from ninfer_cli.text.tools.arguments import quoted
from ninfer_cli.text.tools.cursor import MAX_TAG, Reader
from ninfer_cli.text.tools.parser import CallParser

CALLS, CALL_ID, ARGS, THINK = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]"
MISTRAL_SYNTAX = Syntax(
    call_form="mistral-array",
    call_open=CALLS,
    call_close="",
    inner_markers=(CALL_ID, ARGS),
    turn_ends=(*DEFAULT_SYNTAX.turn_ends, "</s>"),
)

_WORDS = re.compile(rf"[^\[{{\n]{{0,{MAX_TAG}}}")
_ID_RULE = "/[A-Za-z0-9]{9}/"


class _Parser(CallParser):
    """Reads both forms, whichever the template teaches."""

    def _read_calls(self) -> Reader[None]:
        cursor = self._cursor
        while (yield from cursor.until((CALLS,), self._emit_text)):
            cursor.mark()
            cursor.take(len(CALLS))
            if not (yield from cursor.one_of([CALLS]))[0]:
                yield from (self._array() if (yield from cursor.one_of("[{"))[0] else self._named())

    def _array(self) -> Reader[None]:
        """Read objects that are calls. The brackets around them may be missing."""
        cursor = self._cursor
        opened = yield from cursor.accept("[")
        while (following := (yield from cursor.one_of(("{", "]", CALLS))))[0] == "{":
            cursor.take(following[1] - 1)
            if not (yield from self._json_object()):
                return
            yield from cursor.accept(",")
        if following[0] == "]":
            cursor.take(following[1])
        elif opened and not following[0] and (yield from cursor.peek(1, following[1])):
            yield from self._unreadable(surely_a_call=True)

    def _named(self) -> Reader[None]:
        cursor = self._cursor
        name = cursor.take(len((yield from cursor.look(_WORDS))[0])).strip()
        if has_id := (yield from cursor.accept(CALL_ID)):
            cursor.take(len((yield from cursor.look(_WORDS))[0]))
        is_call = bool((yield from cursor.accept(ARGS)) or has_id) or name in self._tools
        gap = (yield from cursor.one_of(()))[1]
        if is_call and self._is_name(name) and (yield from cursor.peek(1, gap)) in ("{", '"'):
            cursor.take(gap)
            streams = yield from json_calls.opens_members(cursor)
            yield from (self._json_call(name, json_calls.arguments_ended) if streams else self._whole_json(name))
        elif (yield from self._cut_in_head(gap)) and (is_call or " " not in name):
            cursor.take_rest()
        elif is_call:
            yield from self._unreadable(surely_a_call=True)
        else:
            self._emit_text(cursor.since_mark())

    def _cut_in_head(self, offset: int) -> Reader[bool]:
        """Whether a limit ended the output at `offset`, or in a marker that starts there."""
        rest = yield from self._cursor.peek(len(CALL_ID), offset)
        return not self._cursor.finished and any(one.startswith(rest) and one != rest for one in (CALL_ID, ARGS))


class _Mistral(CallForm):
    parser = _Parser

    def recognise(self, template: str, tokens: Container[str], default: Syntax) -> Syntax | None:
        """Some of Mistral's templates show no tools, although the vocabulary has the markers."""
        knows = CALLS in tokens and "[INST]" in template and DEFAULT_SYNTAX.call_open not in template
        if CALLS not in template and not knows:
            return None
        syntax = replace(MISTRAL_SYNTAX, call_form=self.name)
        if THINK in template or THINK in tokens:
            return replace(syntax, think_open=THINK, think_close="[/THINK]", think_on_lines=False)
        return syntax

    def grammar(self, rules: Rules, constraints: Constraints, syntax: Syntax) -> str:
        """No text follows the calls."""
        calls = self._calls(rules, constraints)
        if constraints.allows_text:
            return f"{rules.text_through(escaped(CALLS))} {calls} | {rules.text()}"
        return f"{quoted(CALLS)} {calls}"

    @abstractmethod
    def _calls(self, rules: Rules, constraints: Constraints) -> str:
        """The expression for all that follows the first marker."""


class MistralArray(_Mistral):
    name = MISTRAL_SYNTAX.call_form

    def write(self, function: dict[str, Any], syntax: Syntax) -> str:
        return CALLS + json.dumps([function], ensure_ascii=False)

    def _calls(self, rules: Rules, constraints: Constraints) -> str:
        heads = {name: quoted(f'{{"name": {quoted(name)}, "arguments": ') for name in constraints.tools}
        named = rules.choice(f"{heads[name]} {rules.arguments(name, tool)}" for name, tool in constraints.tools.items())
        call = rules.add(rf'{named} (", \"id\": \"" {_ID_RULE} "\"")? "}}"')
        return f'" "? "[" {call}' + ("" if constraints.one_call else f' (", " {call})*') + ' "]"'


class MistralNamed(_Mistral):
    name = "mistral-named"

    def recognise(self, template: str, tokens: Container[str], default: Syntax) -> Syntax | None:
        has_separator = ARGS in (template if CALLS in template else tokens)
        return super().recognise(template, tokens, default) if has_separator else None

    def write(self, function: dict[str, Any], syntax: Syntax) -> str:
        return f"{CALLS}{function['name']}{ARGS}{json.dumps(function['arguments'], ensure_ascii=False)}"

    def _calls(self, rules: Rules, constraints: Constraints) -> str:
        for name in constraints.tools:
            check_name(name, "[")
        between = f"({quoted(CALL_ID)} {_ID_RULE})? {quoted(ARGS)}"
        call = rules.choice(
            f"{quoted(name)} {between} {rules.arguments(name, tool)}" for name, tool in constraints.tools.items()
        )
        return call + ("" if constraints.one_call else f" ({quoted(CALLS)} {call})*")

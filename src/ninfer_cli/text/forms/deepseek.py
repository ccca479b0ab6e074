"""DeepSeek's calls, which share two outer markers. V3.1 writes the first spelling, and V3 and R1 the second:

BEGIN NAME SEPARATOR {...} END
BEGIN function SEPARATOR NAME\\n```json\\n{...}\\n``` END
"""

import json
import re
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

from ninfer_cli.text.forms.form import CallForm, marked_calls
from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.rules import Rules, check_name
from ninfer_cli.text.output.syntax import ANSWER_GAP, Syntax
from ninfer_cli.text.tools import json_calls
from ninfer_cli.text.tools.arguments import quoted
from ninfer_cli.text.tools.cursor import MAX_GAP, MAX_TAG, Reader
from ninfer_cli.text.tools.parser import CallParser


def _marker(words: str, space: str = "\N{LOWER ONE EIGHTH BLOCK}") -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}{words}{bar}>".replace(" ", space)


BEGIN, SEPARATOR, END = map(_marker, ("tool call begin", "tool sep", "tool call end"))
FENCE, JSON_FENCE = "```", "```json"
DEEPSEEK_SYNTAX = Syntax(
    think_on_lines=False,
    answer_gap="",
    call_form="deepseek",
    call_open=_marker("tool calls begin"),
    call_close=_marker("tool calls end"),
    inner_markers=(BEGIN, SEPARATOR, END, FENCE),
    quotable=(Syntax.think_close,),
    result_open=_marker("tool output begin"),
    result_close=_marker("tool output end"),
    turn_ends=(_marker("end of sentence"),),
)

_MISSPELLED = (*(_marker("tool calls begin", space) for space in ("_", " ", "\\_")), _marker("tool calls"))
"""R1's distills have no tokens for the markers, and llama.cpp has seen them open their calls in these ways."""
_TYPE = "function"
_CALL_STARTS = (BEGIN, _TYPE + SEPARATOR)
_NAME = re.compile(rf"[^<{{`\n]{{0,{MAX_TAG}}}")
_FENCE_START = re.compile(rf"\s{{0,{MAX_GAP}}}`{{0,3}}j?s?o?")


class _Parser(CallParser):
    """Reads both spellings, whichever the template teaches. The fence may be missing, and so may BEGIN."""

    def _read_calls(self) -> Reader[None]:
        cursor = self._cursor
        while opening := (yield from cursor.until((self._syntax.call_open, *_MISSPELLED), self._emit_text)):
            cursor.mark()
            cursor.take(len(opening))
            if (yield from cursor.one_of(_CALL_STARTS))[0]:
                yield from self._calls()
            elif not (yield from self._drop_if_cut()):
                yield from self._unreadable(surely_a_call=False)

    def _calls(self) -> Reader[None]:
        cursor = self._cursor
        while (yield from cursor.one_of(_CALL_STARTS))[0]:
            if not (name := (yield from self._head())):
                if not (yield from self._cut_in_fence()) and not (yield from self._drop_if_cut()):
                    yield from self._unreadable(surely_a_call=True)
                return
            if not (yield from self._json_call(name, json_calls.arguments_ended)):
                return
            if not (yield from cursor.accept(FENCE)):
                yield from self._cut_in_fence()
            yield from cursor.accept(END)
            cursor.mark()
        if not (yield from cursor.accept(self._syntax.call_close)):
            yield from self._drop_if_cut()

    def _head(self) -> Reader[str | None]:
        """Take all before a call's arguments, and give the tool's name. None if either is missing."""
        cursor = self._cursor
        yield from cursor.accept(BEGIN)
        name = yield from self._name()
        if not (yield from cursor.accept(SEPARATOR)):
            return None
        if name == _TYPE:
            name = (yield from self._name()) or name
        yield from cursor.accept(JSON_FENCE)
        yield from cursor.accept(FENCE)
        cursor.take((yield from cursor.one_of(()))[1])
        return name if (yield from json_calls.opens_members(cursor)) and self._is_name(name) else None

    def _name(self) -> Reader[str]:
        self._cursor.take((yield from self._cursor.one_of(()))[1])
        return self._cursor.take(len((yield from self._cursor.look(_NAME))[0])).strip()

    def _cut_in_fence(self) -> Reader[bool]:
        """If a limit ended the output inside a fence, drop the rest and return True."""
        cursor = self._cursor
        rest = (yield from cursor.look(_FENCE_START))[0]
        if cut := not (yield from cursor.peek(1, len(rest))) and not cursor.finished:
            cursor.take_rest()
        return cut


class Deepseek(CallForm):
    name = DEEPSEEK_SYNTAX.call_form
    parser = _Parser
    _closing, _between = END, ""

    def recognise(self, template: str, tokens: Container[str], default: Syntax) -> Syntax | None:
        return DEEPSEEK_SYNTAX if SEPARATOR in template else None

    def write(self, function: dict[str, Any], syntax: Syntax) -> str:
        return self.write_message("", [function], syntax)

    def write_message(self, text: str, functions: Sequence[dict[str, Any]], syntax: Syntax) -> str:
        calls = (
            self._opening(one["name"]) + json.dumps(one["arguments"], ensure_ascii=False) + self._closing
            for one in functions
        )
        return text + syntax.call_open + self._between.join(calls) + syntax.call_close

    def grammar(self, rules: Rules, constraints: Constraints, syntax: Syntax) -> str:
        for name in constraints.tools:
            check_name(name, "`")
        call = rules.choice(
            f"{quoted(self._opening(name))} {rules.arguments(name, tool)} {quoted(self._closing)}"
            for name, tool in constraints.tools.items()
        )
        more = "" if constraints.one_call else rf' ("\n"? {call})*'
        block = rules.add(f"{call}{more} {quoted(syntax.call_close)}")
        return marked_calls(rules, syntax.call_open, block, constraints, _MISSPELLED)

    def _opening(self, name: str) -> str:
        return BEGIN + name + SEPARATOR


class DeepseekFenced(Deepseek):
    name = "deepseek-fenced"
    _closing, _between = f"\n{FENCE}{END}", "\n"

    def recognise(self, template: str, tokens: Container[str], default: Syntax) -> Syntax | None:
        """R1's templates differ from V3's in that they take the reasoning out of earlier answers."""
        if SEPARATOR not in template or JSON_FENCE not in template:
            return None
        lines = replace(DEEPSEEK_SYNTAX, think_on_lines=True, answer_gap=ANSWER_GAP)
        return replace(lines, call_form=self.name, always_reasons=lines.think_close in template)

    def _opening(self, name: str) -> str:
        return f"{BEGIN}{_TYPE}{SEPARATOR}{name}\n{JSON_FENCE}\n"

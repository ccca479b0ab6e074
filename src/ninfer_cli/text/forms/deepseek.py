"""The calls of DeepSeek-V3.1. Between two outer markers, each is BEGIN NAME SEPARATOR {...} END."""

import json
import re
from collections.abc import Container
from typing import Any

from ninfer_cli.text.forms.form import CallForm, marked_calls
from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.rules import Rules
from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.tools import json_calls
from ninfer_cli.text.tools.arguments import quoted
from ninfer_cli.text.tools.cursor import MAX_TAG, Reader
from ninfer_cli.text.tools.parser import CallParser


def _marker(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}{words}{bar}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


BEGIN, SEPARATOR, END = map(_marker, ("tool call begin", "tool sep", "tool call end"))
DEEPSEEK_SYNTAX = Syntax(
    think_on_lines=False,
    answer_gap="",
    call_form="deepseek",
    call_open=_marker("tool calls begin"),
    call_close=_marker("tool calls end"),
    inner_markers=(BEGIN, SEPARATOR, END),
    quotable=(Syntax.think_close,),
    turn_ends=(_marker("end of sentence"),),
)

_NAME = re.compile(rf"[^<\n]{{0,{MAX_TAG}}}")


class _Parser(CallParser):
    def _read_calls(self) -> Reader[None]:
        cursor, syntax = self._cursor, self._syntax
        while (yield from cursor.until((syntax.call_open,), self._emit_text)):
            cursor.mark()
            cursor.take(len(syntax.call_open))
            if (yield from cursor.one_of([BEGIN]))[0]:
                yield from self._calls()
            elif not (yield from self._drop_if_cut()):
                yield from self._unreadable(surely_a_call=False)

    def _calls(self) -> Reader[None]:
        cursor = self._cursor
        while (yield from cursor.accept(BEGIN)):
            name = cursor.take(len((yield from cursor.look(_NAME))[0])).strip()
            has_arguments = (yield from cursor.accept(SEPARATOR)) and (yield from json_calls.opens_members(cursor))
            if not (has_arguments and self._is_name(name)):
                if not (yield from self._drop_if_cut()):
                    yield from self._unreadable(surely_a_call=True)
                return
            if not (yield from self._json_call(name, json_calls.arguments_ended)):
                return
            yield from cursor.accept(END)
            cursor.mark()
        if not (yield from cursor.accept(self._syntax.call_close)):
            yield from self._drop_if_cut()


class Deepseek(CallForm):
    name = DEEPSEEK_SYNTAX.call_form
    parser = _Parser

    def recognise(self, template: str, tokens: Container[str], default: Syntax) -> Syntax | None:
        """The templates of V3 and R1 have these markers too, but with the arguments in a code fence."""
        return DEEPSEEK_SYNTAX if SEPARATOR in template and "```" not in template else None

    def write(self, function: dict[str, Any], syntax: Syntax) -> str:
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        return f"{syntax.call_open}{BEGIN}{function['name']}{SEPARATOR}{arguments}{END}{syntax.call_close}"

    def grammar(self, rules: Rules, constraints: Constraints, syntax: Syntax) -> str:
        call = rules.choice(
            f"{quoted(BEGIN + name + SEPARATOR)} {rules.arguments(name, tool)} {quoted(END)}"
            for name, tool in constraints.tools.items()
        )
        block = rules.add(f"{call}{'+' * (not constraints.one_call)} {quoted(syntax.call_close)}")
        return marked_calls(rules, syntax.call_open, block, constraints)

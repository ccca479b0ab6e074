"""Gemma 4's calls. Keys are bare, and a string stands unescaped between two markers:

<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:[1,{KEY:true}]}<tool_call|>
"""

import json
import re
from collections.abc import Container
from typing import Any

from ninfer_cli.text.forms.form import CallForm, marked_calls
from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.gemma import QUOTE, ArgumentRules
from ninfer_cli.text.grammar.rules import Rules, check_name, escaped
from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.tools.arguments import Arguments, as_json, quoted
from ninfer_cli.text.tools.cursor import MAX_TAG, Reader
from ninfer_cli.text.tools.parser import CallParser

OPEN, CLOSE = "<|tool_call>", "<tool_call|>"
GEMMA_SYNTAX = Syntax(
    think_open="<|channel>thought",
    think_close="<channel|>",
    think_on_lines=False,
    think_opens_line=True,
    answer_gap="",
    call_form="gemma",
    call_open=OPEN,
    call_close=CLOSE,
    inner_markers=("<|channel>", QUOTE),
    quotable=("<channel|>", QUOTE),
    result_open="<|tool_response>",
    result_close="<tool_response|>",
    turn_ends=("<turn|>", "<|tool_response>"),
)

_HEAD = "call:"
_NAME = re.compile(rf"[^{{<\n]{{0,{MAX_TAG}}}")
_KEY = re.compile(rf'[^:,{{}}<"]{{0,{MAX_TAG}}}')
_STRUCTURE = tuple('<"{}[],:')


class _Parser(CallParser):
    """Also reads keys and strings in JSON's quotes."""

    def _read_calls(self) -> Reader[None]:
        cursor = self._cursor
        while (yield from cursor.until((OPEN,), self._emit_text)):
            cursor.mark()
            cursor.take(len(OPEN))
            is_call = bool((yield from cursor.accept(_HEAD)))
            name = cursor.take(len((yield from cursor.look(_NAME))[0])).strip()
            following = yield from cursor.peek()
            if following == "{" and self._is_name(name):
                yield from self._call(name)
            elif not following and not cursor.finished and (is_call or _HEAD.startswith(name)):
                return
            else:
                yield from self._unreadable(surely_a_call=is_call)

    def _call(self, name: str) -> Reader[None]:
        if (yield from self._members(self._open(name))) and (yield from self._ends()):
            self._close()
        else:
            yield from self._abandon()

    def _ends(self) -> Reader[bool]:
        """Take the closing marker. It may be missing before another call, and at the output's end."""
        if (yield from self._cursor.accept(CLOSE)) or (yield from self._at_call()):
            return True
        rest = yield from self._cursor.peek(len(CLOSE), (yield from self._cursor.one_of(()))[1])
        if ends := CLOSE.startswith(rest):
            self._cursor.take_rest()
        return ends

    def _members(self, arguments: Arguments) -> Reader[bool]:
        """Read the object whose opening brace is next. False if the output was cut off, or is beyond repair."""
        cursor = self._cursor
        cursor.take(1)
        while not (yield from cursor.accept("}")):
            if (key := (yield from self._key())) is None:
                return False
            arguments.begin(key, in_quotes=True)
            if (yield from cursor.accept(QUOTE)):
                if not (yield from cursor.until((QUOTE,), arguments.text)):
                    return False
                cursor.take(len(QUOTE))
                arguments.end()
            elif (text := (yield from self._value())) is None:
                return False
            elif text.startswith('"') and (string := as_json(text)):
                arguments.text(json.loads(string) if string.startswith('"') else text)
                arguments.end()
            elif not arguments.literal(text):
                return False
            if not (yield from cursor.accept(",")) and not (yield from cursor.one_of("}"))[0]:
                return False
        return True

    def _key(self) -> Reader[str | None]:
        cursor = self._cursor
        if mark := (yield from cursor.accept(QUOTE, '"')):
            string = as_json((yield from self._string(mark)))
            key = json.loads(string) if string else None
        else:
            key = cursor.take(len((yield from cursor.look(_KEY))[0])).strip().strip("'") or None
        return key if isinstance(key, str) and (yield from cursor.accept(":")) else None

    def _value(self) -> Reader[str | None]:
        """Respell the next value as JSON, up to the comma or brace after it. None if that does not come."""
        cursor, parts, depth = self._cursor, list[str](), 0
        while True:
            words: list[str] = []
            found = yield from cursor.until(_STRUCTURE, words.append)
            if found == "<":
                found = (yield from cursor.one_of((QUOTE, CLOSE)))[0] or found
            word = "".join(words)
            parts.append(quoted(word.strip().strip("'")) if found == ":" and depth and word.strip() else word)
            if found in ("", CLOSE):
                return None
            if not depth and found in ",]}":
                return "".join(parts).strip()
            cursor.take(len(found))
            parts.append((yield from self._string(found)) if found in (QUOTE, '"') else found)
            depth += (found in "[{") - (found in "]}")

    def _string(self, mark: str) -> Reader[str]:
        """Read a string whose opening `mark` has been taken, and return it as JSON spells it."""
        cursor, parts = self._cursor, list[str]()
        while (yield from cursor.until((mark,) if mark == QUOTE else (mark, "\\"), parts.append)) == "\\":
            yield from cursor.peek(2)
            parts.append(cursor.take(2))
        cursor.take(len(mark))
        return quoted("".join(parts)) if mark == QUOTE else f'"{"".join(parts)}"'


class Gemma(CallForm):
    name = GEMMA_SYNTAX.call_form
    parser = _Parser

    def recognise(self, template: str, tokens: Container[str], default: Syntax) -> Syntax | None:
        return GEMMA_SYNTAX if OPEN in template or "<|turn>" in template else None

    def write(self, function: dict[str, Any], syntax: Syntax) -> str:
        return f"{OPEN}{_HEAD}{function['name']}{_spelled(function['arguments'])}{CLOSE}"

    def grammar(self, rules: Rules, constraints: Constraints, syntax: Syntax) -> str:
        spelled, calls = ArgumentRules(rules), []
        unshaped = rules.text_through(escaped(CLOSE))
        for name, tool in constraints.tools.items():
            check_name(name, "{")
            if name in constraints.enforced:
                calls.append(f"{quoted(_HEAD + name)} {spelled.arguments(name, tool)} {quoted(CLOSE)}")
            else:
                calls.append(f'{quoted(_HEAD + name)} "{{" {unshaped}')
        return marked_calls(rules, OPEN, rules.choice(calls), constraints)


def _spelled(value: object) -> str:
    if isinstance(value, dict):
        keys = (key if _KEY.fullmatch(key) and key.strip(" \n'") == key != "" else quoted(key) for key in value)
        return "{" + ",".join(f"{key}:{_spelled(one)}" for key, one in zip(keys, value.values(), strict=True)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    is_bare = isinstance(value, str) and QUOTE not in value
    return f"{QUOTE}{value}{QUOTE}" if is_bare else json.dumps(value, ensure_ascii=False)

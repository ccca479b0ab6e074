"""GLM's calls. A string stands bare between its tags, and any other value is JSON:

<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
"""

import json
import re
from collections.abc import Container
from typing import Any

from ninfer_cli.text.forms.form import CallForm, marked_calls
from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.parameters import ParameterRules, Tags
from ninfer_cli.text.grammar.rules import Rules, check_name, escaped
from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.tools.arguments import Arguments, quoted
from ninfer_cli.text.tools.cursor import MAX_TAG, Reader
from ninfer_cli.text.tools.parser import CallParser

KEY, KEY_END, VALUE, VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
GLM_SYNTAX = Syntax(
    think_on_lines=False,
    answer_gap="",
    call_form="glm",
    inner_markers=(KEY, KEY_END, VALUE, VALUE_END),
    quotable=(Syntax.think_close, VALUE_END),
    turn_ends=("<|user|>", "<|observation|>", "<|endoftext|>"),
)

_WORDS = re.compile(rf"[^<\n]{{0,{MAX_TAG}}}")
_TAGS = Tags(KEY, KEY_END + VALUE, "", VALUE_END, escaped(VALUE_END), (f"text[lazy]: /(?s:.*){escaped(VALUE_END)}/",))


class _Parser(CallParser):
    """Whitespace may stand between tags, as in GLM-4.5's calls."""

    def _read_calls(self) -> Reader[None]:
        cursor, syntax = self._cursor, self._syntax
        while (yield from cursor.until((syntax.call_open,), self._emit_text)):
            cursor.mark()
            cursor.take(len(syntax.call_open))
            name = cursor.take(len((yield from cursor.look(_WORDS))[0])).strip()
            if self._is_name(name) and (yield from cursor.one_of((KEY, syntax.call_close)))[0]:
                yield from self._call(name)
            elif " " in name or not (yield from self._drop_if_cut()):
                yield from self._unreadable(surely_a_call=name in self._tools)

    def _call(self, name: str) -> Reader[None]:
        """Its closing marker may be missing before another call, and at the turn's end."""
        cursor, arguments, whole = self._cursor, self._open(name), True
        while whole and (yield from cursor.accept(KEY)):
            whole = yield from self._parameter(arguments)
        if whole and ((yield from cursor.accept(self._syntax.call_close)) or (yield from self._at_call())):
            self._close()
        elif not (yield from self._drop_if_cut()) and whole and (yield from cursor.tag()).cut:
            cursor.take_rest()
            self._close()
        else:
            yield from self._abandon()

    def _parameter(self, arguments: Arguments) -> Reader[bool]:
        """A value ends at a closing tag after which the call goes on, so it may quote that tag."""
        cursor, follows = self._cursor, (KEY, self._syntax.call_close, self._syntax.call_open)
        key = cursor.take(len((yield from cursor.look(_WORDS))[0])).strip()
        if not (key and (yield from cursor.accept(KEY_END)) and (yield from cursor.accept(VALUE))):
            return False
        arguments.begin(key)
        while (yield from cursor.until((VALUE_END,), arguments.text)):
            cursor.take(len(VALUE_END))
            if (yield from cursor.one_of(follows))[0] or (yield from cursor.tag()).cut:
                arguments.end()
                return True
            arguments.text(VALUE_END)
        return False


class Glm(CallForm):
    name = GLM_SYNTAX.call_form
    parser = _Parser

    def recognise(self, template: str, tokens: Container[str], default: Syntax) -> Syntax | None:
        return GLM_SYNTAX if KEY in template else None

    def write(self, function: dict[str, Any], syntax: Syntax) -> str:
        parts = [syntax.call_open, function["name"]]
        for key, value in function["arguments"].items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            parts += [KEY, key, KEY_END, VALUE, text, VALUE_END]
        return "".join([*parts, syntax.call_close])

    def grammar(self, rules: Rules, constraints: Constraints, syntax: Syntax) -> str:
        parameters, calls = ParameterRules(rules, _TAGS), []
        close = quoted(syntax.call_close)
        unshaped = f"({close} | {quoted(KEY)} {rules.text_through(escaped(syntax.call_close))})"
        for name, tool in constraints.tools.items():
            check_name(name)
            body = f"{parameters.members(name, tool)} {close}" if name in constraints.enforced else unshaped
            calls.append(f"{quoted(name)} {body}")
        return marked_calls(rules, syntax.call_open, rules.choice(calls), constraints)

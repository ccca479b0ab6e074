"""Qwen's calls, which fine-tuned models of other families write too. They come as tags or as JSON:

<tool_call>\\n<function=NAME>\\n<parameter=KEY>\\nVALUE\\n</parameter>\\n</function>\\n</tool_call>
<tool_call>\\n{"name": NAME, "arguments": {...}}\\n</tool_call>
"""

import json
from collections.abc import Container
from typing import Any

from ninfer_cli.text.forms.form import CallForm
from ninfer_cli.text.grammar.calls import CallRules
from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.rules import Rules, escaped
from ninfer_cli.text.grammar.schemas import declared_names, is_any_string, property_branches
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX, Syntax
from ninfer_cli.text.tools import json_calls
from ninfer_cli.text.tools.arguments import quoted
from ninfer_cli.text.tools.cursor import Reader, Tag
from ninfer_cli.text.tools.parser import CallParser
from ninfer_cli.text.tools.tag_values import ValueReader, read_enforced_value
from ninfer_cli.text.tools.tags import Level, closing, function_opening, parameter_opening

_BARE_OPEN = "<function="
_ENDS = (Level.FUNCTION, Level.CALL)


class _Parser(CallParser):
    """Calls that a grammar has shaped get no repair that could break their schemas."""

    def _read_calls(self) -> Reader[None]:
        openings = self._syntax.call_open, self._syntax.call_open[:-1] + "\n", _BARE_OPEN
        while found := (yield from self._cursor.until(openings, self._emit_text)):
            self._cursor.mark()
            yield from (self._bare_block() if found == _BARE_OPEN else self._block(found.rstrip()))

    def _block(self, opening: str) -> Reader[None]:
        cursor = self._cursor
        cursor.take(len(opening))
        tag = yield from cursor.tag()
        first = yield from cursor.peek(1, len(tag.gap))
        if (yield from self._function_name(tag)):
            yield from self._functions(self._calling.enforced)
        elif first in ("{", "["):
            yield from self._json()
        elif tag.cut and not cursor.finished:
            cursor.take_rest()
        elif "\n" in tag.gap and tag.text != self._syntax.call_open:
            yield from self._unreadable(surely_a_call=bool(tag.text))
        elif tag.text != self._syntax.call_open:
            self._emit_text(opening)

    def _bare_block(self) -> Reader[None]:
        """A function with no opening marker before it is a call if the call's end or the turn's end follows it."""
        cursor, parts = self._cursor, list[str]()
        if not (yield from self._function_name((yield from cursor.tag()))):
            self._emit_text(cursor.take(len(_BARE_OPEN)))
            return
        found = yield from cursor.until((self._syntax.call_close, self._syntax.call_open), parts.append)
        text = "".join(parts)
        if found == self._syntax.call_close or ((found or cursor.finished) and text.rstrip().endswith("</function>")):
            cursor.unread(text)
            yield from self._functions(enforced=())
        else:
            self._emit_text(text)

    def _function_name(self, tag: Tag) -> Reader[str | None]:
        """The tool that `tag` opens, unless what follows shows that the model only speaks of it."""
        if not (opening := function_opening(tag)) or not self._is_name(opening.name):
            return None
        following = yield from self._cursor.tag(tag.end)
        is_json = not following.text and (yield from self._cursor.peek(1, following.end)) == "{"
        names = declared_names(self._parameters(opening.name))
        ends = following.cut or closing(following, self._syntax) in _ENDS
        return opening.name if is_json or ends or parameter_opening(following, names) else None

    def _functions(self, enforced: Container[str]) -> Reader[None]:
        while name := (yield from self._function_name(tag := (yield from self._cursor.tag()))):
            self._cursor.take(tag.end)
            if not (yield from self._function(name, enforced=name in enforced)):
                yield from self._abandon()
                return
            self._close()
        yield from self._skip(Level.CALL)

    def _function(self, name: str, *, enforced: bool) -> Reader[bool]:
        """Read the parameters and the function's end. False if the output was cut off, or is beyond repair."""
        cursor, arguments = self._cursor, self._open(name)
        expected = declared_names(self._parameters(name))
        tag = yield from cursor.tag()
        if not tag.text and not tag.cut:
            cursor.take(tag.end)
            if not (yield from json_calls.members(cursor, arguments)):
                return False
        while opening := parameter_opening(tag := (yield from cursor.tag()), expected):
            cursor.take(tag.end)
            expected.discard(opening.name)
            arguments.begin(opening.name)
            if enforced:
                following = yield from read_enforced_value(cursor, arguments.text, expected)
                if following is None or (following and not self._accept_any_string(name, opening.name, following)):
                    return False
            elif (yield from ValueReader(cursor, arguments.text, opening, expected).read()):
                yield from self._skip(Level.PARAMETER)
            else:
                return False
            arguments.end()
        if tag.cut:
            cursor.take_rest()
            return cursor.finished
        yield from self._skip(Level.FUNCTION)
        next_call = tag.text == self._syntax.call_open or function_opening(tag) is not None
        return next_call or closing(tag, self._syntax) in _ENDS

    def _accept_any_string(self, name: str, *keys: str) -> bool:
        """Whether any string fits each of these parameters, so that a repair cannot break the tool's schema."""
        return all(any(map(is_any_string, property_branches(self._parameters(name), key))) for key in keys)

    def _json(self) -> Reader[None]:
        """Read objects that are calls, and arrays of them."""
        cursor = self._cursor
        while True:
            cursor.take(len((yield from cursor.tag()).gap))
            if (first := (yield from cursor.peek())) == ",":
                cursor.take(1)
            elif first not in ("{", "["):
                yield from self._skip(Level.CALL)
                return
            elif name := (yield from self._json_head()):
                if not (yield from self._json_call(name, json_calls.rest_of_call)):
                    return
            elif not (yield from self._whole_json()):
                return

    def _skip(self, level: Level) -> Reader[None]:
        tag = yield from self._cursor.tag()
        if closing(tag, self._syntax) == level:
            self._cursor.take(tag.end)
        elif tag.cut:
            self._cursor.take_rest()


class Qwen(CallForm):
    name = DEFAULT_SYNTAX.call_form
    parser = _Parser

    def recognise(self, template: str, tokens: Container[str], default: Syntax) -> Syntax | None:
        if DEFAULT_SYNTAX.call_open not in template and "<|im_start|>" not in template:
            return None
        return default if default.call_form == self.name else DEFAULT_SYNTAX

    def write(self, function: dict[str, Any], syntax: Syntax) -> str:
        return f"{syntax.call_open}\n{json.dumps(function, ensure_ascii=False)}\n{syntax.call_close}"

    def grammar(self, rules: Rules, constraints: Constraints, syntax: Syntax) -> str:
        calls, shaped = CallRules(rules, syntax, xml=constraints.xml), constraints.enforced
        call = rules.choice(calls.body(name, tool, shaped=name in shaped) for name, tool in constraints.tools.items())
        if constraints.allows_text:
            return f"({rules.text_through(escaped(syntax.call_open))} {call})* {rules.text()}"
        first, later = quoted(syntax.call_open), quoted("\n" + syntax.call_open)
        return f"{first} {call}" + ("" if constraints.one_call else f" ({later} {call})*")

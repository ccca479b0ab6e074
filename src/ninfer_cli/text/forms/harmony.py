"""Harmony, in which gpt-oss writes a turn as several messages. A header names each one's channel, and any tool:

<|channel|>analysis<|message|>REASONING<|end|>
<|start|>assistant<|channel|>final<|message|>ANSWER<|return|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
"""

import json
import re
from collections.abc import Callable, Container
from typing import Any

from ninfer_cli.text.forms.form import CallForm
from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.rules import SPACES, WHITESPACE, Rules, check_name, escaped
from ninfer_cli.text.output.syntax import ANSWER_GAP, Syntax
from ninfer_cli.text.tools import json_calls
from ninfer_cli.text.tools.cursor import Reader
from ninfer_cli.text.tools.parser import CallParser

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
NAMESPACE = "functions."
HARMONY_SYNTAX = Syntax(
    think_open=f"{CHANNEL}analysis{MESSAGE}",
    think_close=END,
    think_on_lines=False,
    answer_gap="",
    answer_open=f"{START}assistant{CHANNEL}final{MESSAGE}",
    efforts=("low", "medium", "high"),
    call_form="harmony",
    call_open=f"to={NAMESPACE}",
    call_close="",
    inner_markers=(START, CHANNEL, CONSTRAIN, MESSAGE),
    quotable=(START, CHANNEL, MESSAGE, END),
    turn_ends=("<|return|>", "<|call|>"),
)

_RECIPIENT = re.compile(r"to=(?!assistant(?![^\s<]))([^\s<]+)")
_NEXT_MESSAGE = f"{START}assistant"


class _Parser(CallParser):
    """The output may start with a header, or inside a message whose header the prompt has."""

    def _read(self) -> Reader[None]:
        cursor, openings = self._cursor, (START, CHANNEL, self._syntax.call_open)
        while (yield from cursor.peek()):
            if (yield from cursor.one_of(openings))[0]:
                yield from self._read_calls()
            else:
                yield from self._text()
        self._events += [] if self._after_call else filter(None, ["".join(self._spaces)])

    def _read_calls(self) -> Reader[None]:
        """Read one message with its header."""
        cursor, parts = self._cursor, list[str]()
        cursor.mark()
        self.in_header = True
        found = yield from cursor.until((MESSAGE, END), parts.append)
        cursor.take(len(found))
        self.in_header, header = False, "".join(parts)
        recipient = _RECIPIENT.search(header)
        if not found and not cursor.finished:
            return
        if recipient and self._tools:
            yield from self._call(recipient[1].removeprefix(NAMESPACE) if found == MESSAGE else "")
        elif recipient or found != MESSAGE:
            self._emit_text(cursor.since_mark().removesuffix(END))
        elif header.rpartition(CHANNEL)[2].startswith("analysis"):
            self.reasoning.append(ANSWER_GAP)
            yield from self._body(lambda text: self.reasoning.extend(filter(None, [text])))
        else:
            self._spaces = [ANSWER_GAP] * bool(self.text_end)
            yield from self._text()

    def _call(self, name: str) -> Reader[None]:
        cursor = self._cursor
        cursor.take((yield from cursor.one_of(()))[1])
        first = yield from cursor.peek()
        if first in ("{", '"') and self._is_name(name):
            streams = yield from json_calls.opens_members(cursor)
            yield from (self._json_call(name, json_calls.arguments_ended) if streams else self._whole_json(name))
            yield from cursor.accept(END)
        elif first or cursor.finished:  # Python, for one of OpenAI's built-in tools.
            yield from self._unreadable(surely_a_call=True)

    def _text(self) -> Reader[None]:
        """An answer under a schema or a grammar may spell anything, so it runs to the output's end."""
        if not (self._calling.or_json or (self._calling.constrained and not self._tools)):
            yield from self._body(self._emit_text)
            return
        while (yield from self._cursor.peek()):
            self._events.append(self._cursor.take_rest())

    def _body(self, sink: Callable[[str], object]) -> Reader[None]:
        if (yield from self._cursor.until((END, _NEXT_MESSAGE), sink)) == END:
            self.in_header = True
            self._cursor.take(len(END))
            yield from self._cursor.peek()
            self.in_header = False


class Harmony(CallForm):
    name = HARMONY_SYNTAX.call_form
    parser = _Parser

    def recognise(self, template: str, tokens: Container[str], default: Syntax) -> Syntax | None:
        return HARMONY_SYNTAX if CHANNEL in template and MESSAGE in template else None

    def write(self, function: dict[str, Any], syntax: Syntax) -> str:
        header = f"{_NEXT_MESSAGE} to={NAMESPACE}{function['name']}{CHANNEL}commentary json{MESSAGE}"
        return header + json.dumps(function["arguments"], ensure_ascii=False)

    def grammar(self, rules: Rules, constraints: Constraints, syntax: Syntax) -> str:
        """A call ends the turn. llguidance's lexer never backs up, so each header is one terminal."""
        calls = []
        for name in sorted(constraints.enforced):
            check_name(name, " ")
            header = rules.text_through(_any_header(name)) if constraints.allows_text else f"/{_usual_header(name)}/"
            calls.append(f"{header} /{WHITESPACE}/? {rules.arguments(name, constraints.tools[name])}")
        return rules.choice([*calls, rules.text()] if constraints.allows_text else calls)


def _usual_header(name: str) -> str:
    """The template puts the recipient before the channel, and the model most often after it."""
    to, channel = escaped(f" to={NAMESPACE}{name}"), escaped(f"{CHANNEL}commentary")
    kind = f"( json| ?{escaped(CONSTRAIN)}json)?"
    return f"{escaped(_NEXT_MESSAGE)}({to}{channel}|{channel}{to}){kind}{escaped(MESSAGE)}"


def _any_header(name: str) -> str:
    """Matches the end of every header that the parser takes for a call to `name`."""
    within = r"[^<]|<[^|]|<\|[^e]"
    return rf"to=({escaped(NAMESPACE)})?{escaped(name)}(([{SPACES}]|<[^|]|<\|[^e])({within})*)?{escaped(MESSAGE)}"

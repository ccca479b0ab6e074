"""Two tools, and a way to read a scripted turn both whole and a character at a time."""

import json

from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX
from ninfer_cli.text.output.turn import TurnParser
from ninfer_cli.text.tools.calls import Calling, Tool

PARAMETERS = {
    "type": "object",
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "b": {"type": "boolean"},
        "o": {"type": "object"},
        "list": {"items": {}},
        "maybe": {"type": ["string", "null"]},
        "either": {"anyOf": [{"type": "number"}, {"type": "string"}]},
        "one": {"oneOf": [{"type": "number"}, {"const": "all"}]},
        "enum": {"enum": ["1", 2, None]},
        "ref": {"$ref": "#/$defs/a~1b"},
        "wrapped": {"allOf": [{"$ref": "#/$defs/a~1b"}], "description": "as pydantic writes it"},
        "loop": {"$ref": "#/properties/loop"},
        "any": {},
        "paths": {"type": ["string", "array"]},
        "t": {"type": "string"},
    },
    "$defs": {"a/b": {"type": "array"}},
}
TOOLS = {"f": Tool(PARAMETERS), "g": Tool({"additionalProperties": {"type": "integer"}})}


def parser(*, syntax=DEFAULT_SYNTAX, in_reasoning=False, stop=(), tools=TOOLS, **calling):
    calling = Calling(tools, enforced=frozenset(tools if calling.get("constrained") else ()), **calling)
    return TurnParser(
        syntax, calling, in_reasoning=in_reasoning, may_open=True, stop=stop, reasoning_stop=(), raw=False
    )


def gather(pieces, *, finished=True, **options):
    """(reasoning, text, calls). A call is (name, arguments), or (name, None) if it was never done."""
    turn = parser(**options)
    parts = [part for piece in pieces for part in turn.feed(piece)] + turn.feed("", last=True, finished=finished)
    calls = []
    for part in parts:
        assert not (part.text and calls and not calls[-1][2]), "text inside a call"
        for delta in part.calls:
            if delta.name is not None:
                calls.append([delta.name, "", False])
            assert delta.index == len(calls) - 1
            assert not calls[-1][2]
            calls[-1][1:] = calls[-1][1] + delta.arguments, delta.done
    reasoning, text = "".join(part.reasoning for part in parts), "".join(part.text for part in parts)
    return reasoning, text, [(name, json.loads(arguments) if done else None) for name, arguments, done in calls]


def read(text, **options):
    whole = gather([text], **options)
    assert gather(text, **options) == whole
    return whole

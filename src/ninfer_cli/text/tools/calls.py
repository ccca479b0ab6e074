"""Tools as they are declared, and calls as they leave the parser."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

MALFORMED_CALL = "malformed_tool_call"
"""An unreadable call goes to this name, so that the agent's error makes the model try again."""


@dataclass(frozen=True)
class CallDelta:
    """A part of the call numbered `index`. Calls come one after another, counted from 0."""

    index: int
    name: str | None
    """The name is set in the first delta of a call, and only there."""
    arguments: str
    """A fragment of JSON. The fragments of a call that is `done` join to one object."""
    done: bool
    """True in the last delta of a call. A call that the output's end cut off is never done."""


@dataclass(frozen=True)
class Tool:
    parameters: dict[str, Any]
    """A JSON schema."""
    strict: bool = False


@dataclass(frozen=True)
class Calling:
    """Which calls a turn may make."""

    tools: Mapping[str, Tool] = field(default_factory=dict)
    parallel: bool = True
    constrained: bool = False
    """Whether a grammar constrains the output. It leaves the reasoning free, so calls there do not count."""
    enforced: frozenset[str] = frozenset()
    """The tools whose arguments the grammar constrains."""
    forbidden: frozenset[str] = frozenset()
    """The names whose calls are reported as malformed."""
    or_json: bool = False
    """Whether an answer that does not start with a call is a JSON document, whose strings may spell anything."""
    needs_marker: bool = False
    """Whether only its opening marker tells a call from such a document."""
    framed: bool = False
    """Whether the answer has a header, which the parser of calls takes off even if there are no tools."""


def tools_by_name(definitions: Iterable[dict[str, Any]]) -> dict[str, Tool]:
    tools = {}
    for definition in definitions:
        function = definition.get("function", definition)
        parameters = function.get("parameters", function.get("input_schema"))
        schema = parameters if isinstance(parameters, dict) else {}
        tools[function["name"]] = Tool(schema, strict=function.get("strict") is True)
    return tools

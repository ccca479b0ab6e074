"""Adapts tools, calls and results to templates that have rules for them."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any

from ninfer_cli.text.grammar.schemas import properties
from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.prompt.messages import Message
from ninfer_cli.text.prompt.tool_text import with_result_as_text
from ninfer_cli.text.tokens.plain_mark import PLAIN_MARK

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_KEYWORDS = ("description", "type", "properties", "required", "nullable")
_TEXT_MARK = rf"{PLAIN_MARK}3:(\d+){PLAIN_MARK}"


def wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    return tool if "function" in tool else {"type": "function", "function": tool}


def described(tool: dict[str, Any]) -> dict[str, Any]:
    """Give a wrapped tool the strings that gpt-oss's template adds to its text: a description, and some defaults."""

    def spelled(member: object) -> object:
        if not (isinstance(member, dict) and member.keys() & {"enum", "oneOf"}):
            return member
        default = member.get("default", "")
        return member if isinstance(default, str) else member | {"default": json.dumps(default, ensure_ascii=False)}

    function = tool["function"] | {"description": tool["function"].get("description") or ""}
    if isinstance(parameters := function.get("parameters"), dict) and properties(parameters):
        members = {key: spelled(member) for key, member in properties(parameters).items()}
        function["parameters"] = parameters | {"properties": members}
    return tool | {"function": function}


def with_marked_names(tool: dict[str, Any]) -> dict[str, Any]:
    """Mark a wrapped tool's parameters that are named like a schema's keywords, which Gemma 4's template omits."""

    def marked(schema: object) -> object:
        if not isinstance(schema, dict):
            return schema
        members = {key + PLAIN_MARK * (key in _KEYWORDS): marked(one) for key, one in properties(schema).items()}
        inner = {"properties": members, "items": marked(schema.get("items"))}
        return schema | {key: value for key, value in inner.items() if value}

    function = tool["function"]
    return tool | {"function": function | {"parameters": marked(function.get("parameters"))}}


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Give each call an id of nine letters and digits, and each result its call's.

    A new id depends only on the call's place in the history, so a longer history starts with the same tokens.
    """
    fresh = (hashlib.sha256(b"%d" % number).hexdigest()[:9] for number in count())

    def short(given: str | None) -> str:
        return given if given and _SHORT_ID.fullmatch(given) else next(fresh)

    renamed = []
    for message, results in _exchanges(messages):
        calls = message.get("tool_calls", [])
        ids = [short(call.get("id")) for call in calls]
        new_calls = [call | {"id": id} for call, id in zip(calls, ids, strict=True)]
        renamed.append(message | {"tool_calls": new_calls} if calls else message)
        for rank, result in zip(_ranks(calls, results), results, strict=True):
            renamed.append(result | {"tool_call_id": short(result.get("tool_call_id")) if rank is None else ids[rank]})
    return renamed


def with_single_calls(messages: list[Message]) -> list[Message]:
    """Give each call a message of its own, which its result follows."""
    single = []
    for message, results in _exchanges(messages):
        calls = message.get("tool_calls", [])
        turns = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls[1:]]
        turns.insert(0, [message | {"tool_calls": calls[:1]} if calls else message])
        for rank, result in zip(_ranks(calls, results), results, strict=True):
            turns[-1 if rank is None else rank].append(result)
        single += [one for turn in turns for one in turn]
    return single


def with_paired_results(messages: list[Message], syntax: Syntax) -> list[Message]:
    """Give each result the id of a call in the message before it. One for which no call is left becomes text."""
    paired = []
    for message, results in _exchanges(with_short_ids(messages)):
        ranks = list(zip(_ranks(message.get("tool_calls", []), results), results, strict=True))
        paired += [message, *(result for rank, result in ranks if rank is not None)]
        paired += [with_result_as_text(result, syntax) for rank, result in ranks if rank is None]
    return paired


def with_texts_apart(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """Take the text out of each message that has calls, and mark the first call's name with that text's number."""
    marked, texts = [], list[str]()
    for message in messages:
        if "tool_calls" in message and message["content"]:
            first, *others = message["tool_calls"]
            function = first["function"] | {
                "name": f"{PLAIN_MARK}3:{len(texts)}{PLAIN_MARK}{first['function']['name']}"
            }
            texts.append(message["content"].strip())
            message = message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
        marked.append(message)
    return marked, texts


def with_texts_before_calls(rendered: str, texts: list[str], syntax: Syntax) -> str:
    """Put the texts of `with_texts_apart` where the model wrote them."""
    opening = re.compile(rf"({re.escape(syntax.call_open)}[^<{PLAIN_MARK}]{{0,16}}){_TEXT_MARK}")
    return re.sub(_TEXT_MARK, "", opening.sub(lambda call: texts[int(call[2])] + call[1], rendered))


def _exchanges(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message that is no result, with the results that follow it. The first message must be none."""
    starts = [at for at, message in enumerate(messages) if message["role"] != "tool"]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        yield messages[start], messages[start + 1 : end]


def _ranks(calls: list[dict[str, Any]], results: list[Message]) -> list[int | None]:
    """Which call each result answers: one with its id, or else the first that has no result, or else none."""
    by_id: dict[str | None, deque[int]] = {}
    for rank, call in enumerate(calls):
        by_id.setdefault(call.get("id"), deque()).append(rank)
    matched = [same.popleft() if (same := by_id.get(result.get("tool_call_id"))) else None for result in results]
    unanswered = iter(sorted(set(range(len(calls))) - set(matched)))
    return [next(unanswered, None) if rank is None else rank for rank in matched]

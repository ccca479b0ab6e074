"""Builds a conversation from the instructions and items of a Responses request."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ninfer_cli.server.api.common.fields import Json, invalid
from ninfer_cli.server.api.common.transcript import PARAGRAPH, Transcript, definitions, unseal
from ninfer_cli.server.api.responses import items
from ninfer_cli.server.api.responses.request import ResponsesBody
from ninfer_cli.server.api.responses.store import ResponseStore
from ninfer_cli.server.api.responses.tools import INPUT, SEARCH, Toolbox, flat_name
from ninfer_cli.server.http.bodies import parse_body
from ninfer_cli.text.prompt.attachments import Kind, join_parts, left_out
from ninfer_cli.text.prompt.messages import Conversation
from ninfer_cli.text.tokens.tokenizer import Tokenizer

_MEDIA: dict[str, Kind] = {"input_image": "image", "input_video": "video"}


@dataclass(frozen=True)
class ParsedRequest:
    conversation: Conversation
    settings: dict[str, Any]
    toolbox: Toolbox
    items: list[Json]
    """All that the model is given: the previous response's input and output, then the new input."""


def read_request(body: ResponsesBody, store: ResponseStore, tokenizer: Tokenizer, vision: bool) -> ParsedRequest:
    earlier = [] if body.previous_response_id is None else store.history(body.previous_response_id)
    sent = store.resolve(body.input)
    new = _parsed(sent)
    if not (earlier or new):
        raise invalid("input", "must not be empty")
    if new and new[-1].type == "compaction_trigger":
        problem = "asks for compaction, which is not supported; ask the model for a summary"
        raise invalid(f"input[{len(new) - 1}]", problem)

    transcript, toolbox = Transcript(vision=vision), Toolbox(body.tools)
    if body.instructions:
        transcript.say("system", body.instructions)
    opening = True
    for index, item in enumerate(_parsed(earlier) + new, -len(earlier)):
        opening &= item.type == "additional_tools" or (
            isinstance(item, items.Message) and item.role in ("system", "developer")
        )
        # An agent would resend what is refused, so its model is told of the gap instead.
        optional = bool(body.tools) or not (0 <= index == len(new) - 1 and isinstance(item, items.Message))
        shown = partial(_with_media, transcript, f"input[{index}]" if index >= 0 else "the previous response", optional)
        _add(item, transcript, toolbox, shown, opening=opening)
    tool_settings = toolbox.choose(body.tool_choice)
    conversation = transcript.conversation(toolbox.listed.values(), toolbox.unlisted.values())
    return ParsedRequest(conversation, body.settings(conversation, tokenizer) | tool_settings, toolbox, earlier + sent)


def _parsed(sent: list[Json]) -> list[items.Item]:
    """Validate items as a body, so that stored ones are held to the same limits."""
    return parse_body(json.dumps({"input": sent}, ensure_ascii=False).encode(), items.Input).input


def _add(
    item: items.Item,
    transcript: Transcript,
    toolbox: Toolbox,
    shown: Callable[[list[items.ContentPart]], str],
    *,
    opening: bool,
) -> None:
    """`shown` is for parts that may be images or video. `opening` is whether only instructions have come so far."""
    parts: list[items.ContentPart] = []
    match item:
        case items.Message(role="assistant", content=parts):
            transcript.answer(_text(parts, ""))
        case items.Message(role="user", content=parts) | items.AgentMessage(content=parts):
            transcript.say("user", shown(parts))
        case items.Message(content=parts):
            transcript.say("system", _text(parts))
        case items.ReasoningItem():
            transcript.think(unseal(item.encrypted_content) or _text(item.content))
        case items.FunctionCall():
            transcript.call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
        case items.CustomCall():
            transcript.call(item.call_id, flat_name(item.namespace, item.name), {INPUT: item.input})
        case items.CallOutput(output=parts):
            transcript.result(item.call_id, shown(parts))
        case items.SearchCall(execution="client"):
            transcript.call(item.call_id, SEARCH, item.arguments)
        case items.LoadedTools(execution="client"):
            transcript.result(item.call_id, definitions(toolbox.load(item.tools, listed=False)))
        case items.LoadedTools():
            if (functions := toolbox.load(item.tools, listed=opening)) and not opening:
                transcript.say("system", definitions(functions))
        case items.Item(type="compaction"):
            transcript.say("user", left_out("compaction, a summary of earlier turns"))
    if any(part.prompt_cache_breakpoint is not None for part in parts):
        transcript.mark()


def _with_media(transcript: Transcript, where: str, optional: bool, parts: list[items.ContentPart]) -> str:
    texts = []
    for part in parts:
        if part.type in _MEDIA:
            texts.append(transcript.attach(_MEDIA[part.type], part.source, where, optional=optional))
        elif part.type in ("input_file", "input_audio"):
            texts.append(transcript.pass_over(part.type, where, optional=optional))
        else:
            texts.append(_text([part]))
    return join_parts(texts, PARAGRAPH)


def _text(parts: list[items.ContentPart], gap: str = PARAGRAPH) -> str:
    return gap.join(
        part.text if part.text is not None else part.refusal or part.encrypted_content or left_out(part.type)
        for part in parts
    )

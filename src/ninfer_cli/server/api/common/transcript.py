"""Histories that come as typed blocks (Messages) or items (Responses), gathered into chat messages."""

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ninfer_cli.server.http.errors import ApiError, vision_disabled
from ninfer_cli.text.prompt.attachments import Attachments, Kind, join_parts, left_out
from ninfer_cli.text.prompt.messages import Conversation, Message, parse_conversation

SEAL = "ninfer-reasoning.v1:"
PARAGRAPH = "\n\n"

Function = dict[str, Any]
"""A tool's `name`, `description` and `parameters`."""


def seal(reasoning: str) -> str:
    """Wrap reasoning for a client to send back without reading it. It is encoded, not encrypted."""
    return SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Undo `seal`. A foreign or damaged value gives "" and no error, since its client resends it on every turn."""
    try:
        return base64.b64decode(sealed[len(SEAL) :], validate=True).decode() if sealed.startswith(SEAL) else ""
    except ValueError:
        return ""


def function_of(name: str, description: str, parameters: dict[str, Any] | None, *, strict: bool = False) -> Function:
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description, "parameters": parameters}
    return function | {"strict": True} if strict else function


def definitions(functions: Iterable[Function]) -> str:
    """The text for tools loaded in mid-conversation. It is written there, so that the cached prefix stays."""
    lines = (f"<function>{json.dumps(function, ensure_ascii=False)}</function>\n" for function in functions)
    return f"<functions>\n{''.join(lines)}</functions>"


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_id: str = ""
    marked: bool = False

    def message(self) -> Message:
        if self.role != "assistant":
            identity = {"tool_call_id": self.call_id} if self.role == "tool" else {}
            return {"role": self.role, "content": join_parts(self.texts, PARAGRAPH), **identity}
        reasoning = PARAGRAPH.join(self.reasoning) or None
        content = "".join(self.texts)
        return {"role": self.role, "content": content, "reasoning_content": reasoning, "tool_calls": self.calls}


class Transcript:
    """The parts of one reply become one message again, which renders as the model wrote it."""

    def __init__(self, *, vision: bool) -> None:
        self._vision = vision
        self._turns: list[_Turn] = []
        self._attached = Attachments()

    def attach(self, kind: Kind, source: str | None, where: str, *, optional: bool) -> str:
        """The text that stands for an image or a video."""
        if self._vision and source is not None:
            return self._attached.mark(kind, source, where, optional=optional)
        if self._vision and not optional:
            raise ApiError(
                400, "invalid_media", f"the {kind} in {where} has no data or URL; files are not stored", where
            )
        if not optional:
            raise vision_disabled(where, f"content of the type {kind}")
        return left_out(kind)

    def pass_over(self, kind: str, where: str, *, optional: bool) -> str:
        """The text that stands for a document or a sound."""
        if optional:
            return left_out(kind)
        readable = "text, images and video" if self._vision else "text"
        message = f"{where} has content of the type {kind}, but this server reads only {readable}; remove it"
        raise ApiError(400, "invalid_media" if self._vision else "vision_disabled", message, where)

    def say(self, role: str, text: str, *, join: bool = False) -> None:
        """Add a system or user message. With `join`, extend the last one if that has the same role."""
        if not (join and self._turns and self._turns[-1].role == role):
            self._turns.append(_Turn(role))
        self._turns[-1].texts.append(text)

    def think(self, reasoning: str) -> None:
        if reasoning:
            if (last := self._reply()).texts or last.calls:
                self._turns.append(_Turn("assistant"))
            self._turns[-1].reasoning.append(reasoning)

    def answer(self, text: str) -> None:
        if text:
            self._reply().texts.append(text)

    def call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        self._reply().calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", [text], call_id=call_id))

    def mark(self) -> None:
        """Make the latest message a cache breakpoint."""
        if self._turns:
            self._turns[-1].marked = True

    def conversation(self, listed: Iterable[Function], unlisted: Iterable[Function]) -> Conversation:
        """The model may call `unlisted` tools too, but the template does not get them."""
        messages = [turn.message() for turn in self._turns]
        markers = [index for index, turn in enumerate(self._turns) if turn.marked]
        return parse_conversation(messages, _as_tools(listed), markers, _as_tools(unlisted), self._attached)

    def _reply(self) -> _Turn:
        if not self._turns or self._turns[-1].role != "assistant":
            self._turns.append(_Turn("assistant"))
        return self._turns[-1]


def _as_tools(functions: Iterable[Function]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": function} for function in functions]

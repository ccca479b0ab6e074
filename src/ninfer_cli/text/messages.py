"""Conversations: checking what users give, and putting it in the one shape that templates get."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import read_text
from ninfer_cli.text.attachments import Attachment, Attachments, Kind, has_mark
from ninfer_cli.text.strict_json import check_value, parse_json

MAX_FILE_BYTES = 64 << 20
MAX_CALLS = 16_384
MAX_ARGUMENT_MARKS = 400_000
"""Commas and opening brackets in all the arguments that come as strings. They bound how long parsing holds the GIL."""
MEDIA_TYPES: dict[str, Kind] = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
MEDIA_ROLES = ("user", "tool")
_EXTRA_KEYS = {
    "system": (),
    "developer": (),
    "user": (),
    "assistant": ("reasoning_content", "tool_calls"),
    "tool": ("tool_call_id",),
}

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """Each message's `content` is a string, and each call is `{"type", "function": {"name", "arguments": dict}}`."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    markers: tuple[int, ...] = ()
    """Indices of the messages that the client marked as cache points."""
    unlisted_tools: list[dict[str, Any]] = field(default_factory=list)
    """Tools that the messages themselves define. They may be called, but the template does not list them."""
    context: int | None = None
    """If given, a prompt that is far longer than so many tokens is refused before it is tokenised."""
    attachments: tuple[Attachment, ...] = ()
    """The images and videos that marks in the contents stand for."""

    @property
    def ends_in_assistant_text(self) -> bool:
        """Whether the last message is one that a model could continue."""
        return self.messages[-1]["role"] == "assistant" and "tool_calls" not in self.messages[-1]


def read_conversation(path: Path) -> Conversation:
    """A messages file: an array of messages, or an object with `messages` and perhaps `tools`."""
    document = parse_json(read_text(path, MAX_FILE_BYTES), str(path))
    try:
        if not isinstance(document, dict):
            return parse_conversation(document)
        _check_keys(document, ("messages", "tools"), "the top level")
        return parse_conversation(document.get("messages"), document.get("tools"))
    except NinferError as error:
        raise NinferError(f"{path}: {error}") from None


def from_prompt(prompt: str, tools: object = None) -> Conversation:
    """A prompt is one user message."""
    check_value(prompt, "the prompt")
    return parse_conversation([{"role": "user", "content": prompt}], tools)


def parse_conversation(
    messages: object,
    tools: object = None,
    markers: Iterable[int] = (),
    unlisted_tools: object = None,
    attachments: Iterable[Attachment] = (),
) -> Conversation:
    """Check messages and tools in OpenAI's shape. The arguments are left as they were.

    `attachments` are those whose marks the messages already hold.
    """
    check_value([messages, tools, unlisted_tools], "the conversation")
    if not isinstance(messages, list | tuple) or not messages:
        raise NinferError('messages must be a non-empty array such as [{"role": "user", "content": "Hello"}]')
    attached = Attachments(attachments)
    checked = [_message(message, f"messages[{index}]", attached) for index, message in enumerate(messages)]
    _parse_arguments([call["function"] for message in checked for call in message.get("tool_calls", ())])
    return Conversation(
        checked,
        [_tool(tool, f"tools[{index}]") for index, tool in enumerate(_array(tools, "tools"))],
        tuple(markers),
        [_tool(tool, f"tools[{index}]") for index, tool in enumerate(_array(unlisted_tools, "tools"))],
        attachments=tuple(attached),
    )


def attach_part(part: dict[str, Any], where: str, attached: Attachments) -> str:
    """The mark for a part of one of the `MEDIA_TYPES`, whose source stands under the name of its type."""
    source = part.get(part["type"])
    source = source.get("url") if isinstance(source, dict) else source
    if not isinstance(source, str):
        raise NinferError(f'{where}.{part["type"]} must be a string, or an object such as {{"url": "data:..."}}')
    return attached.mark(MEDIA_TYPES[part["type"]], source, where)


def _message(value: object, where: str, attached: Attachments) -> Message:
    given = _object(value, where)
    role = given.get("role")
    if not isinstance(role, str) or role not in _EXTRA_KEYS:
        raise NinferError(f"{where}.role must be one of {', '.join(_EXTRA_KEYS)}")
    _check_keys(given, ("role", "content", "name", *_EXTRA_KEYS[role]), where)
    calls = _array(given.get("tool_calls"), f"{where}.tool_calls")
    content = given.get("content")
    if content is None and ("content" in given or role in ("assistant", "tool")):
        content = ""
    message: Message = {"role": role, "content": _content(content, f"{where}.content", attached)}
    if attached and role not in MEDIA_ROLES and has_mark(message["content"]):
        raise NinferError(f"{where} has an image or a video, which only a user or tool message may have; move it")
    for key in ("name", "reasoning_content", "tool_call_id"):
        if given.get(key) is not None:
            message[key] = _string(given[key], f"{where}.{key}")
    if calls:
        message["tool_calls"] = [_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _content(value: object, where: str, attached: Attachments) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list | tuple):
        raise NinferError(f"{where} must be a string or an array of parts")
    return "".join(_part(part, f"{where}[{index}]", attached) for index, part in enumerate(value))


def _part(value: object, where: str, attached: Attachments) -> str:
    part = _object(value, where)
    kind = part.get("type")
    if isinstance(kind, str) and kind in MEDIA_TYPES:
        _check_keys(part, ("type", kind), where)
        return attach_part(part, where, attached)
    if kind != "text":
        raise NinferError(f"{where}.type must be one of text, {', '.join(MEDIA_TYPES)}")
    _check_keys(part, ("type", "text"), where)
    return _string(part.get("text"), f"{where}.text")


def _call(value: object, where: str) -> dict[str, Any]:
    call = function = _object(value, where)
    identity = {} if call.get("id") is None else {"id": _string(call["id"], f"{where}.id")}
    if "function" in call:
        where += ".function"
        function = _object(call["function"], where)
    name = _string(function.get("name"), f"{where}.name")
    arguments = function.get("arguments")
    if not isinstance(arguments, dict | str | None):
        raise NinferError(f"{where}.arguments must be an object, or JSON in a string")
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments or {}}}


def _parse_arguments(functions: list[dict[str, Any]]) -> None:
    """A string that is no JSON object is kept as one argument: clients resend a broken call on every turn."""
    if len(functions) > MAX_CALLS:
        raise NinferError(f"the messages hold more than {MAX_CALLS:,} tool calls; shorten the history")
    marks = 0
    for function in functions:
        if isinstance(text := function["arguments"], str):
            marks += sum(map(text.count, ",[{"))
            parsed = None
            if marks <= MAX_ARGUMENT_MARKS:
                with suppress(NinferError):
                    parsed = parse_json(text.strip() or "{}", "the arguments", last_key_wins=True)
            function["arguments"] = parsed if isinstance(parsed, dict) else {"arguments": text}


def _tool(value: object, where: str) -> dict[str, Any]:
    tool = _object(value, where)
    if "function" in tool:
        where += ".function"
    _string(_object(tool.get("function", tool), where).get("name"), f"{where}.name")
    return tool


def _check_keys(members: dict[str, Any], allowed: Collection[str], where: str) -> None:
    for key in members:
        if key not in allowed:
            raise NinferError(f"{where} has the unknown key {str(key)[:40]!r}; it may have {', '.join(allowed)}")


def _object(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise NinferError(f"{where} must be an object")
    return value


def _array(value: object, where: str) -> list[Any]:
    if not isinstance(value, list | tuple | None):
        raise NinferError(f"{where} must be an array")
    return list(value or ())


def _string(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise NinferError(f"{where} must be a string")
    return value

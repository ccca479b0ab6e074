"""Conversations: checking what users give, and putting it in the one shape that templates get."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import read_text
from ninfer_cli.base.json import check_value, parse_json, repaired
from ninfer_cli.text.prompt.attachments import Attachment
from ninfer_cli.text.prompt.message_reader import MessageError, MessageReader

SCHEMA_VERSION = 1
MAX_FILE_BYTES = 64 << 20
MAX_CALLS = 16_384
MAX_ARGUMENT_MARKS = 400_000
"""The most commas and opening brackets in all string arguments, which bounds how long parsing holds the GIL."""

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """Each message's `content` is a string, and each call is `{"type", "function": {"name", "arguments": dict}}`."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    markers: tuple[int, ...] = ()
    """Indices of the messages that the client marked as cache breakpoints."""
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


def read_messages(path: Path, limit: int = MAX_FILE_BYTES) -> dict[str, Any]:
    """Check a messages file, and return its `messages` and `tools` as they are written.

    The file is an array of messages, or an object with `messages` and perhaps `tools` and `schema_version`.
    """
    document = parse_json(read_text(path, limit), str(path), surrogates="replace")
    members = document if isinstance(document, dict) else {"messages": document}
    try:
        if (version := members.get("schema_version", SCHEMA_VERSION)) != SCHEMA_VERSION:
            raise NinferError(f"schema_version is {version!r:.40}, not 1; if a later release saved it, upgrade ninfer")
        MessageReader().check_keys(members, ("messages", "tools", "schema_version"), "the top level")
        parse_conversation(members.get("messages"), members.get("tools"))
    except NinferError as error:
        raise NinferError(f"{path}: {error}") from None
    return {"messages": members["messages"], "tools": members.get("tools")}


def from_prompt(prompt: str, tools: object = None) -> Conversation:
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
    messages = repaired(messages, "the conversation", lenient=True)
    if not isinstance(messages, list) or not messages:
        raise NinferError('messages must be a non-empty array such as [{"role": "user", "content": "Hello"}]')
    reader = MessageReader(attachments)
    checked = reader.read(messages)
    _parse_arguments([call["function"] for message in checked for call in message.get("tool_calls", ())])
    listed, unlisted = _tools(tools), _tools(unlisted_tools)
    return Conversation(checked, listed, tuple(markers), unlisted, attachments=tuple(reader.attached))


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
                    parsed = parse_json(text.strip() or "{}", "the arguments", last_key_wins=True, surrogates="replace")
            function["arguments"] = parsed if isinstance(parsed, dict) else {"arguments": text}


def _tools(given: object) -> list[dict[str, Any]]:
    tools = repaired(given, "the list of tools")
    if not isinstance(tools, list | None):
        raise MessageError("tools", "must be an array")
    for index, tool in enumerate(tools or ()):
        where, function = f"tools[{index}]", tool
        if isinstance(tool, dict) and "function" in tool:
            where, function = f"{where}.function", tool["function"]
        if not isinstance(function, dict):
            raise MessageError(where, "must be an object")
        if not isinstance(function.get("name"), str):
            raise MessageError(f"{where}.name", "must be a string")
    return tools or []

"""Adapts any history to templates that accept less, and removes the adaptations from what they render."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.prompt.attachments import Attachment, has_mark, split_marks
from ninfer_cli.text.prompt.messages import Message
from ninfer_cli.text.tokens.plain_mark import PLAIN_MARK
from ninfer_cli.text.tokens.tokenizer import Tokenizer

SYSTEM_ROLES = ("system", "developer")

# A late system message that the template would refuse travels as a user turn, between a result's markers and this
# mark. Qwen's templates take such a turn for a tool's result and not for a new question, so earlier turns stay.
_DISGUISE = PLAIN_MARK * 2
# Those templates also refuse a history with no question, and open no turn for a result that comes first.
_STAND_IN = f"{PLAIN_MARK}0{PLAIN_MARK}"
_STAND_IN_TURN = re.compile(rf"<\|im_start\|>user\n{_STAND_IN}<\|im_end\|>\n?|{_STAND_IN}")

CONTINUE_HERE = f"{PLAIN_MARK}1{PLAIN_MARK}"
"""This mark ends the content of a message that the model is to continue."""
NO_ANSWER = f"{PLAIN_MARK}2{PLAIN_MARK}"
"""This mark is the content of an answer that is there only for the template's count of turns."""


def arrange(messages: list[Message], tokenizer: Tokenizer, *, late_system: bool, needs_question: bool) -> list[Message]:
    """Leading instructions become one system message. Later ones stay where they stand, in disguise if need be."""
    leading = next((at for at, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES), len(messages))
    syntax, turns = tokenizer.syntax, []
    for original in _with_results_in_order(messages[leading:]):
        role = original["role"]
        # An assistant's tags are the model's own, and templates look for them.
        content = tokenizer.as_plain(original["content"], keep_tags=role == "assistant")
        message = {key: plain(value, tokenizer) for key, value in original.items() if key not in ("role", "content")}
        if role in SYSTEM_ROLES and late_system:
            role = "system"
        elif role in SYSTEM_ROLES:
            role, content = "user", _DISGUISE.join((syntax.result_open, content.strip(), syntax.result_close))
        turns.append({"role": role, "content": content, **message})
    lacks_question = needs_question and not any(_is_question(one, syntax) for one in turns)
    if lacks_question or (turns and turns[0]["role"] == "tool"):
        turns.insert(0, {"role": "user", "content": _STAND_IN})
    if leading:
        instructions = "\n\n".join(message["content"] for message in messages[:leading] if message["content"])
        turns.insert(0, {"role": "system", "content": tokenizer.as_plain(instructions)})
    return turns


def alternating(messages: list[Message]) -> list[Message]:
    """Make turns alternate: neighbours of one role become one message, and a user's comes first."""
    merged: list[Message] = []
    for message in messages:
        role, previous = message["role"], merged[-1]["role"] if merged else "system"
        if role == "assistant" and previous == "system":
            merged.append({"role": "user", "content": _STAND_IN})
        if role == previous and role in ("user", "assistant") and "tool_calls" not in merged[-1]:
            merged[-1] = message | {"content": f"{merged[-1]['content']}\n\n{message['content']}"}
        else:
            merged.append(message)
    return merged


def with_answers(messages: list[Message]) -> list[Message]:
    """Make questions alternate with answers in text, as Mistral's templates count them: without calls and results."""
    filled: list[Message] = []
    previous = "assistant"
    for message in messages:
        if (role := message["role"]) in ("user", "assistant") and "tool_calls" not in message:
            if role == previous == "user":
                filled.append({"role": "assistant", "content": NO_ANSWER})
            elif role == previous:
                filled.append({"role": "user", "content": _STAND_IN})
            previous = role
        filled.append(message)
    return filled


def with_question_first(messages: list[Message]) -> list[Message]:
    first = int(bool(messages) and messages[0]["role"] == "system")
    if first < len(messages) and messages[first]["role"] == "user":
        return messages
    return [*messages[:first], {"role": "user", "content": _STAND_IN}, *messages[first:]]


def with_system_in_question(messages: list[Message]) -> list[Message]:
    """Put the system message before the last question. Nemo's template does, but only while nothing follows that."""
    if not messages or messages[0]["role"] != "system" or messages[-1]["role"] == "user":
        return messages
    system, *turns = with_question_first(messages)
    last = max(at for at, message in enumerate(turns) if message["role"] == "user")
    turns[last] = turns[last] | {"content": f"{system['content']}\n\n{turns[last]['content']}"}
    return turns


def with_content(messages: list[Message]) -> list[Message]:
    """Give each empty answer a content that renders as nothing."""
    return [
        one | {"content": _STAND_IN} if one["role"] == "assistant" and not one["content"] else one for one in messages
    ]


def with_thinking_parts(messages: list[Message]) -> list[Message]:
    """Make each `reasoning_content` the first part of its message's content, as Ministral's template wants it."""

    def parted(message: Message) -> Message:
        rest = dict(message)
        thinking = {"type": "thinking", "thinking": rest.pop("reasoning_content")}
        return rest | {"content": [thinking, {"type": "text", "text": message["content"]}]}

    return [parted(message) if message.get("reasoning_content") else message for message in messages]


def with_thinking_field(message: Message) -> Message:
    """Give `reasoning_content` as `thinking`. Beside calls, gpt-oss's template takes that or a text, so they join."""
    if not (reasoning := message.get("reasoning_content")):
        return message
    if "tool_calls" not in message:
        return message | {"thinking": reasoning}
    return message | {"content": "", "thinking": "\n\n".join(filter(None, (reasoning, message["content"])))}


def open_reasoning(message: Message, syntax: Syntax) -> str | None:
    """The reasoning of an assistant's message that has not reached its answer, or None if it has."""
    content: str = message["content"].lstrip()
    if content.startswith(syntax.think_open) and syntax.think_close not in content:
        return content.removeprefix(syntax.think_open).lstrip("\n")
    return None if content else message.get("reasoning_content") or None


def with_reasoning_apart(message: Message, syntax: Syntax) -> Message:
    """Move inline reasoning to `reasoning_content`, for templates that read it.

    Without it, some of Qwen's drop all of an answer up to any mention of the closing tag. Others do not look for
    reasoning in the text, and put a second, empty block before it.
    """
    content = message["content"]
    if message["role"] != "assistant" or "reasoning_content" in message or syntax.think_close not in content:
        return message
    # A prompt that opens the reasoning leaves only its closing tag, on a line of its own, in an unparsed reply.
    close = re.search(rf"\n{re.escape(syntax.think_close)}(?=\n|\Z)", content)
    if content.lstrip().startswith(syntax.think_open):
        reasoning, _, content = content.lstrip().removeprefix(syntax.think_open).partition(syntax.think_close)
    elif close and syntax.think_open not in content[: close.start()]:
        reasoning, content = content[: close.start()], content[close.end() :]
    else:
        return message | {"reasoning_content": ""}
    return message | {"content": content.lstrip("\n"), "reasoning_content": reasoning.strip("\n")}


def with_parts(
    messages: list[Message], attachments: Sequence[Attachment], tokenizer: Tokenizer
) -> tuple[list[Message], tuple[Attachment, ...]]:
    """Each content that has marks becomes a list of parts. Templates see no source, so their order is given too."""
    ordered: list[Attachment] = []

    def part(piece: str | int) -> dict[str, str]:
        if isinstance(piece, str):
            return {"type": "text", "text": tokenizer.as_plain(piece)}  # It has a new end, which may begin a token.
        ordered.append(attachments[piece])
        return {"type": ordered[-1].kind, ordered[-1].kind: ""}

    parted = [
        one | {"content": list(map(part, split_marks(one["content"])))} if has_mark(one["content"]) else one
        for one in messages
    ]
    return parted, tuple(ordered)


def undisguise(rendered: str, syntax: Syntax) -> str:
    opening, closing = syntax.result_open + _DISGUISE, _DISGUISE + syntax.result_close
    if opening in rendered:
        rendered = rendered.replace(f"user\n{opening}", "system\n")
        rendered = rendered.replace(opening, "").replace(closing, "")
    return _STAND_IN_TURN.sub("", rendered) if _STAND_IN in rendered else rendered


def plain(value: Any, tokenizer: Tokenizer) -> Any:
    """A copy in which no string spells a control token."""
    if isinstance(value, str):
        return tokenizer.as_plain(value)
    if isinstance(value, dict):
        return {plain(key, tokenizer): plain(member, tokenizer) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain(member, tokenizer) for member in value]
    return value


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so the model pairs results with calls by their order."""
    ordered: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
        ranks = {call["id"]: rank for rank, call in enumerate(calls) if call.get("id")}
        ordered += sorted(run, key=lambda message: ranks.get(message.get("tool_call_id"), len(calls)))
    return ordered


def _is_question(message: Message, syntax: Syntax) -> bool:
    if message["role"] != "user":
        return False
    content = message["content"].strip()
    return not (content.startswith(syntax.result_open) and content.endswith(syntax.result_close))

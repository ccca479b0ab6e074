"""From a conversation to the prompt that the model continues."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import decode_text, read_text
from ninfer_cli.text.messages import Conversation, Message
from ninfer_cli.text.sandbox import MAX_SOURCE_BYTES, Program
from ninfer_cli.text.thinking import EFFORTS, THINK_OPEN
from ninfer_cli.text.tokenizer import PLAIN_MARK, Resources, Tokenizer

_SYSTEM_ROLES = ("system", "developer")
_PROBE = {"role": "user", "content": "Hello"}

# A late system message that the template would refuse travels as a user turn between these. Qwen's templates take
# such a turn for a tool's result and not for a new question, so they render the turns before it as they did.
_DISGUISE_OPEN = f"<tool_response>{PLAIN_MARK * 2}"
_DISGUISE_CLOSE = f"{PLAIN_MARK * 2}</tool_response>"

log = logging.getLogger("ninfer")


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: list[int]
    in_reasoning: bool
    """Whether the prompt has opened the reasoning, so that output starts inside it."""
    places: tuple[int, ...] = ()
    """Token counts at which later prompts are likely to branch off, in rising order."""


def read_template(path: Path) -> Program:
    """A user's own template."""
    return Program(read_text(path, MAX_SOURCE_BYTES), str(path))


class ChatTemplate:
    """Renders any history that clients send, also with templates that accept less."""

    def __init__(self, program: Program, tokenizer: Tokenizer) -> None:
        self._program = program
        self._tokenizer = tokenizer
        self._warned: set[str] = set()

    @classmethod
    def of_model(cls, resources: Resources, tokenizer: Tokenizer) -> Self:
        """The model's `chat_template.jinja`, or else the template in its `tokenizer_config.json`."""
        name = "the model's chat template"
        data = resources("chat_template.jinja")
        source = decode_text(data, name) if data else tokenizer.config.get("chat_template")
        if isinstance(source, list):
            defaults = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            source = next(defaults, {}).get("template")
        if not isinstance(source, str):
            raise NinferError("the model has no chat template; give one with --chat-template")
        return cls(Program(source, name), tokenizer)

    def render(self, conversation: Conversation, *, thinking: bool = True, effort: str | None = None) -> Prompt:
        """The prompt for the assistant's next turn. `effort` is one of `EFFORTS`."""
        variables: dict[str, Any] = {"enable_thinking": thinking}
        if thinking and effort is not None and self._reads("reasoning_effort") and self._efforts:
            variables["reasoning_effort"] = _nearest_effort(effort, self._efforts)
        if conversation.tools and self._reads("tools"):
            variables["tools"] = self._plain(conversation.tools)
        try:
            marked = self._run(self._arrange(conversation.messages), **variables)
        except NinferError as error:
            raise NinferError(str(error).replace(PLAIN_MARK, "")) from None
        marked = marked.replace(f"user\n{_DISGUISE_OPEN}", "system\n")
        marked = marked.replace(_DISGUISE_OPEN, "").replace(_DISGUISE_CLOSE, "")
        token_ids = self._tokenizer.encode(marked)
        if not token_ids:
            raise NinferError(f"{self._program.name} renders these messages as nothing; check the template")
        return Prompt(marked.replace(PLAIN_MARK, ""), token_ids, marked.rstrip().endswith(THINK_OPEN))

    def _run(self, messages: list[Message], **variables: Any) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **self._tokenizer.named_tokens}
        return self._program.render({**defaults, "messages": messages, **variables})

    def _reads(self, variable: str) -> bool:
        if variable not in self._program.variables and variable not in self._warned:
            self._warned.add(variable)
            log.warning("%s has no use for %s; going on without", self._program.name, variable)
        return variable in self._program.variables

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._run(messages, enable_thinking=True, **variables)
        except NinferError:
            return ""

    @cached_property
    def _efforts(self) -> list[str]:
        return [effort for effort in EFFORTS if self._probe([_PROBE], reasoning_effort=effort)]

    @cached_property
    def _takes_late_system(self) -> bool:
        reply, late = {"role": "assistant", "content": "Hi"}, {"role": "system", "content": PLAIN_MARK}
        return PLAIN_MARK in self._probe([_PROBE, reply, late, _PROBE])

    def _arrange(self, messages: list[Message]) -> list[Message]:
        """Leading instructions become one system message. Later ones stay where they stand."""
        leading = next(
            (at for at, message in enumerate(messages) if message["role"] not in _SYSTEM_ROLES), len(messages)
        )
        arranged = []
        if leading:
            instructions = "\n\n".join(message["content"] for message in messages[:leading] if message["content"])
            arranged.append({"role": "system", "content": self._plain(instructions)})
        for original in messages[leading:]:
            message = self._plain(original)
            if message["role"] == "assistant":  # Its tags are the model's own, and templates look for them.
                message["content"] = self._tokenizer.as_plain(original["content"], keep_tags=True)
            elif message["role"] in _SYSTEM_ROLES and self._takes_late_system:
                message["role"] = "system"
            elif message["role"] in _SYSTEM_ROLES:
                message = {"role": "user", "content": _DISGUISE_OPEN + message["content"].strip() + _DISGUISE_CLOSE}
            arranged.append(message)
        return arranged

    def _plain(self, value: Any) -> Any:
        """A copy in which no string spells a control token."""
        if isinstance(value, str):
            return self._tokenizer.as_plain(value)
        if isinstance(value, dict):
            return {self._plain(key): self._plain(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(member) for member in value]
        return value


def _nearest_effort(wanted: str, accepted: list[str]) -> str:
    """Of two that are equally near, the higher."""
    return min(reversed(accepted), key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(wanted)))

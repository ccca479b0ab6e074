"""From a conversation to the prompt that the model continues."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import decode_text
from ninfer_cli.base.picture import Placed
from ninfer_cli.text.attachments import Attachment
from ninfer_cli.text.excess import refuse_excess
from ninfer_cli.text.history import CONTINUE_HERE, arrange, plain, undisguise, with_parts, with_reasoning_apart
from ninfer_cli.text.messages import Conversation, Message
from ninfer_cli.text.places import Framing
from ninfer_cli.text.plain_mark import PLAIN_MARK
from ninfer_cli.text.sandbox import Program
from ninfer_cli.text.segments import SegmentCache
from ninfer_cli.text.template_file import template_in
from ninfer_cli.text.thinking import EFFORTS, THINK_OPEN
from ninfer_cli.text.tokenizer import Resources, Tokenizer

NO_MEDIA_ADVICE = "give --chat-template one that renders images and video as Qwen3.5's does"

_PROBE = {"role": "user", "content": "Hello"}
_REPLY = {"role": "assistant", "content": "Hi"}
_RESULT = {"role": "tool", "content": "Done"}

log = logging.getLogger("ninfer")


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: list[int]
    in_reasoning: bool
    """Whether the prompt has opened the reasoning, so that output starts inside it."""
    places: tuple[int, ...] = ()
    """Token counts at which later prompts are likely to branch off, in rising order."""
    pictures: tuple[Placed, ...] = ()
    attachments: tuple[Attachment, ...] = ()
    """Those that are still one placeholder each, in order. A runtime needs them turned into `pictures`."""


class ChatTemplate:
    """Renders any history that clients send, also with templates that accept less."""

    def __init__(self, program: Program, tokenizer: Tokenizer) -> None:
        self._program = program
        self._tokenizer = tokenizer
        self._segments = SegmentCache(tokenizer)
        self._warned: set[str] = set()

    @classmethod
    def of_model(cls, resources: Resources, tokenizer: Tokenizer) -> Self:
        """The model's `chat_template.jinja`, or else the template in its `tokenizer_config.json`."""
        name = "the model's chat template"
        data = resources("chat_template.jinja")
        source = decode_text(data, name) if data else template_in(tokenizer.config)
        if source is None:
            raise NinferError("the model has no chat template; give one with --chat-template")
        return cls(Program(source, name), tokenizer)

    @property
    def teaches_xml_calls(self) -> bool:
        """Whether calls are written with `<function=...>` tags, and not as JSON."""
        return "<function" in self._program.source

    def render(
        self,
        conversation: Conversation,
        *,
        thinking: bool = True,
        effort: str | None = None,
        continue_final: bool = False,
        extra: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """The prompt for the assistant's next turn. `effort` is one of `EFFORTS`; `extra` holds more variables."""
        continues = continue_final and conversation.ends_in_assistant_text
        variables: dict[str, Any] = plain(dict(extra or {}), self._tokenizer)
        variables.update(enable_thinking=thinking and not continues, add_generation_prompt=not continues, tools=None)
        if thinking and effort is not None and self._reads("reasoning_effort") and self._efforts:
            variables["reasoning_effort"] = _nearest_effort(effort, self._efforts)
        if conversation.tools and self._reads("tools"):
            variables["tools"] = plain(conversation.tools, self._tokenizer)
        reads_reasoning = "reasoning_content" in self._program.source
        messages = arrange(
            list(map(with_reasoning_apart, conversation.messages)) if reads_reasoning else conversation.messages,
            self._tokenizer,
            late_system=self._takes_late_system,
            needs_question=self._needs_question,
        )
        if continues:
            messages[-1]["content"] += CONTINUE_HERE
        parted, attachments = messages, conversation.attachments
        if attachments:
            parted, attachments = with_parts(messages, attachments, self._tokenizer)
        try:
            marked = undisguise(self._run(parted, variables))
        except NinferError as error:
            if attachments and self._probe(messages, **variables):
                raise NinferError(f"{self._program.name} takes only text here; {NO_MEDIA_ADVICE}") from None
            raise NinferError(str(error).replace(PLAIN_MARK, "")) from None
        if continues:
            marked = marked.rpartition(CONTINUE_HERE)[0]
        if conversation.context is not None:
            refuse_excess(marked, self._tokenizer, conversation.context)
        token_ids = self._segments.encode(marked)
        if not token_ids:
            raise NinferError(f"{self._program.name} renders these messages as nothing; check the template")
        roles = [message["role"] for message in conversation.messages] + ["assistant"] * (not continues)
        places = self._framing.places(token_ids, roles, conversation.markers)
        in_reasoning = marked.rstrip().endswith(THINK_OPEN)
        return Prompt(marked.replace(PLAIN_MARK, ""), token_ids, in_reasoning, places, attachments=attachments)

    def _run(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **self._tokenizer.named_tokens}
        return self._program.render({**defaults, **variables, "messages": messages})

    def _reads(self, variable: str) -> bool:
        if variable not in self._program.variables and variable not in self._warned:
            self._warned.add(variable)
            log.warning("%s has no use for %s; going on without", self._program.name, variable)
        return variable in self._program.variables

    def _probe(self, messages: list[Message], /, **variables: Any) -> str:
        try:
            return self._run(messages, {"enable_thinking": True, **variables})
        except NinferError:
            return ""

    @cached_property
    def _efforts(self) -> list[str]:
        return [effort for effort in EFFORTS if self._probe([_PROBE], reasoning_effort=effort)]

    @cached_property
    def _takes_late_system(self) -> bool:
        return PLAIN_MARK in self._probe([_PROBE, _REPLY, {"role": "system", "content": PLAIN_MARK}, _PROBE])

    @cached_property
    def _needs_question(self) -> bool:
        return not self._probe([{"role": "system", "content": "Hello"}])

    @cached_property
    def _framing(self) -> Framing:
        closed, opened = self._probe([_PROBE], add_generation_prompt=False), self._probe([_PROBE])
        opener = self._tokenizer.encode(opened.removeprefix(closed)) if closed and opened.startswith(closed) else []
        if not opener or opener[0] not in self._tokenizer.added_tokens:
            return Framing(None, len(opener), merges_results=False)
        spelling = self._tokenizer.decode(opener[:1])
        one, two = (self._probe([_PROBE, _REPLY, *[_RESULT] * results]).count(spelling) for results in (1, 2))
        return Framing(opener[0], len(opener), merges_results=one == two)


def _nearest_effort(wanted: str, accepted: list[str]) -> str:
    """Of two that are equally near, the higher."""
    return min(reversed(accepted), key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(wanted)))

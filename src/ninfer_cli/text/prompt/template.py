"""Loads chat templates, and renders a conversation as the prompt that the model continues."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import decode_text, read_text
from ninfer_cli.base.image import PlacedImage
from ninfer_cli.base.json import parse_json
from ninfer_cli.text.output.syntax import EFFORTS
from ninfer_cli.text.prompt.attachments import Attachment
from ninfer_cli.text.prompt.breakpoints import Framing
from ninfer_cli.text.prompt.call_history import (
    described,
    with_marked_names,
    with_paired_results,
    with_short_ids,
    with_single_calls,
    with_texts_apart,
    with_texts_before_calls,
    wrapped,
)
from ninfer_cli.text.prompt.history import (
    CONTINUE_HERE,
    NO_ANSWER,
    alternating,
    arrange,
    open_reasoning,
    plain,
    undisguise,
    with_answers,
    with_content,
    with_parts,
    with_question_first,
    with_reasoning_apart,
    with_system_in_question,
    with_thinking_field,
    with_thinking_parts,
)
from ninfer_cli.text.prompt.messages import Conversation, Message
from ninfer_cli.text.prompt.plain_types import PlainTypes
from ninfer_cli.text.prompt.sandbox import Program
from ninfer_cli.text.prompt.tool_text import with_calls_as_text, with_result_as_text, with_tools_as_text
from ninfer_cli.text.tokens.length_check import check_length_early
from ninfer_cli.text.tokens.plain_mark import PLAIN_MARK
from ninfer_cli.text.tokens.segments import SegmentCache
from ninfer_cli.text.tokens.tokenizer import Resources, Tokenizer, json_resource

NO_MEDIA_ADVICE = "give --chat-template one that renders images and video as Qwen3.5's does"

_FILE, _CONFIG, _NAME = "chat_template.jinja", "tokenizer_config.json", "the model's chat template"
_PROBE = {"role": "user", "content": "Hello"}
_REPLY = {"role": "assistant", "content": "Hi"}
_RESULT = {"role": "tool", "content": "Done"}
_MARKED_CALL = {"id": "a" * 9, "type": "function", "function": {"name": PLAIN_MARK, "arguments": {}}}
_CALL = _MARKED_CALL | {"function": {"name": "f", "arguments": {}}}
_LOOP: list[Message] = [_PROBE, _REPLY | {"tool_calls": [_CALL]}, _RESULT | {"tool_call_id": _CALL["id"]}]
_MARKED_SYSTEM = {"role": "system", "content": PLAIN_MARK}
_MARKED_FUNCTION = {"name": PLAIN_MARK, "description": "", "parameters": {"type": "object", "properties": {}}}
_MARKED_TOOL = wrapped(_MARKED_FUNCTION)
_MARKED_STRING = {"type": "string", "description": PLAIN_MARK}
_TAG_FORM = re.compile(r"<(?:function|invoke)(?:=|\s+name=)")

log = logging.getLogger("ninfer")
MAX_FILE_BYTES = 16 << 20
"""A `tokenizer_config.json` lists the added tokens too, so it can be far larger than its template."""


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: list[int]
    in_reasoning: bool
    """Whether the prompt has opened the reasoning, so that output starts inside it."""
    breakpoints: tuple[int, ...] = ()
    """Token counts at which later prompts are likely to branch off, in rising order."""
    images: tuple[PlacedImage, ...] = ()
    attachments: tuple[Attachment, ...] = ()
    """The attachments that are still one placeholder each, in order. `MediaReader.fill` expands them."""
    may_open: bool = False
    """Whether the output starts a turn, so that the model may open the reasoning itself."""


class ChatTemplate:
    """Renders any history that clients send, also with templates that accept less."""

    def __init__(self, program: Program, tokenizer: Tokenizer, tool_use: "ChatTemplate | None" = None) -> None:
        self._program = program
        self._tool_use = tool_use
        self._tokenizer = tokenizer
        self._syntax = tokenizer.syntax
        self._segments = SegmentCache(tokenizer)

    @classmethod
    def of_model(cls, resources: Resources, tokenizer: Tokenizer) -> Self:
        """The model's `chat_template.jinja`, or else the template in its `tokenizer_config.json`."""
        data = resources(_FILE)
        source = decode_text(data, _NAME) if data else template_in(tokenizer.config)
        if source is None:
            raise NinferError("the model has no chat template; give one with --chat-template")
        tool_use = None
        if other := tool_template(resources, source):
            try:
                tool_use = cls(Program(other, f"{_NAME} for tools"), tokenizer)
            except NinferError as error:
                log.warning("%s; going on with the default one", error)
        return cls(Program(source, _NAME), tokenizer, tool_use)

    def for_tools(self, tools: list[dict[str, Any]]) -> "ChatTemplate":
        """The template for a request with these tools: the model's `tool_use`, if it has one that can list them."""
        if not tools or (other := self._tool_use) is None or not other._shows_tools:
            return self
        variables: dict[str, Any] = {}
        return other if other._probe(other._with_tool_use([_PROBE], tools, variables), **variables) else self

    @property
    def teaches_xml_calls(self) -> bool:
        """Whether calls are written with `<function=...>` tags, and not as JSON."""
        return self._shows_tools and _TAG_FORM.search(self._program.source) is not None

    def render(
        self,
        conversation: Conversation,
        *,
        thinking: bool = True,
        effort: str | None = None,
        continue_final: bool = False,
        extra: Mapping[str, Any] | None = None,
        open_thinking: bool = False,
        may_call: bool = False,
        salt: str | None = None,
    ) -> Prompt:
        """The prompt for the assistant's next turn. `effort` is one of `EFFORTS`; `extra` holds more variables.

        With `open_thinking`, the prompt opens the reasoning that the template would leave the model to open.
        Where an answer has a header, the prompt turns thinking off, and has that header unless the model `may_call`.
        Only prompts of one `salt` share cached tokenisation.
        """
        history = conversation.messages
        continues = continue_final and conversation.ends_in_assistant_text
        begun = open_reasoning(history[-1], self._syntax) if continues else None
        if begun is not None:  # The turn is rendered as a new one, and what it has so far is added.
            history, continues, thinking = history[:-1], False, True
        variables: dict[str, Any] = plain(dict(extra or {}), self._tokenizer)
        variables.update(enable_thinking=thinking and not continues, add_generation_prompt=not continues)
        variables["tools"] = self._no_tools
        if thinking and effort is not None and self._efforts:
            variables["reasoning_effort"] = _nearest_effort(effort, self._efforts)
        reads_reasoning = "reasoning_content" in self._program.source or self._shows_thinking_parts
        reads_reasoning |= self._shows_thinking_field
        messages = arrange(
            [with_reasoning_apart(message, self._syntax) for message in history] if reads_reasoning else history,
            self._tokenizer,
            late_system=self._takes_late_system,
            needs_question=self._needs_question,
        )
        messages = self._with_tool_use(messages, plain(conversation.tools, self._tokenizer), variables)
        messages = self._in_turns(messages)
        texts: list[str] = []
        if any("tool_calls" in message for message in messages) and self._shows_text_after_results:
            messages, texts = with_texts_apart(messages)
        if continues:
            messages[-1]["content"] += CONTINUE_HERE
        parted, attachments = messages, conversation.attachments
        if attachments:
            parted, attachments = with_parts(messages, attachments, self._tokenizer)
        if self._shows_thinking_parts:
            parted = with_thinking_parts(parted)
        elif self._shows_thinking_field:
            parted = list(map(with_thinking_field, parted))
        try:
            marked = undisguise(self._run(parted, variables), self._syntax)
        except NinferError as error:
            if attachments and self._probe(messages, **variables):
                raise NinferError(f"{self._program.name} takes only text here; {NO_MEDIA_ADVICE}") from None
            raise NinferError(str(error).replace(PLAIN_MARK, "")) from None
        if texts:
            marked = with_texts_before_calls(marked, texts, self._syntax)
        if NO_ANSWER in marked:
            marked = marked.replace(self._missing_answer, "").replace(NO_ANSWER, "")
        if continues:
            marked = marked.rpartition(CONTINUE_HERE)[0]
        elif begun is not None or (open_thinking and thinking and self.model_opens_reasoning):
            marked = self._opened(marked)
        elif self._syntax.answer_open and not thinking:
            marked += self._syntax.opening + self._syntax.ending + self._syntax.answer_open * (not may_call)
        elif self._syntax.always_reasons and not thinking and not marked.rstrip().endswith(self._syntax.think_close):
            marked = self._opened(marked) + "\n" + self._syntax.ending
        in_reasoning = marked.rstrip().endswith(self._syntax.think_open)
        marked += self._tokenizer.as_plain(begun or "")
        if conversation.context is not None:
            check_length_early(marked, self._tokenizer, conversation.context)
        token_ids = self._segments.encode(marked, salt)
        if not token_ids:
            raise NinferError(f"{self._program.name} renders these messages as nothing; check the template")
        roles = [message["role"] for message in history] + ["assistant"] * (not continues)
        breakpoints = self._framing.breakpoints(token_ids, roles, conversation.markers)
        may_open = not (begun or (continues and history[-1]["content"].strip()))
        text = marked.replace(PLAIN_MARK, "")
        return Prompt(text, token_ids, in_reasoning, breakpoints, attachments=attachments, may_open=may_open)

    @cached_property
    def model_opens_reasoning(self) -> bool:
        """Whether the model opens the reasoning, which the template asks it for, or turns off with an empty block."""
        if self._syntax.answer_open:
            return True
        on, off = (self._probe([_PROBE], enable_thinking=thinking).rstrip() for thinking in (True, False))
        opening, closing = self._syntax.think_open, self._syntax.think_close
        reasons = self._syntax.always_reasons or off.endswith(closing) or (opening in on and closing in on)
        return reasons and not on.endswith((opening, closing))

    def _opened(self, prompt: str) -> str:
        return prompt if prompt.rstrip().endswith(self._syntax.think_open) else prompt + self._syntax.opening

    def _with_tool_use(
        self, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> list[Message]:
        """Give the template the tools, calls and results, each as text if it would not show them otherwise."""
        if tools and self._shows_tools:
            variables["tools"] = list(map(wrapped, tools)) if self._needs_wrapped_tools else tools
            if self._needs_plain_types:
                variables["tools"] = list(map(PlainTypes().tool, map(wrapped, tools)))
            if self._needs_descriptions or self._needs_plain_types:
                variables["tools"] = [described(wrapped(tool)) for tool in variables["tools"]]
            if self._needs_marked_names:
                variables["tools"] = [with_marked_names(wrapped(tool)) for tool in variables["tools"]]
            if self._lists_tools_in_first_message:
                messages = with_question_first(messages)
        elif tools:
            if not self._shows(_MARKED_SYSTEM, _PROBE):
                raise NinferError(
                    f"{self._program.name} shows neither tools nor a system message; "
                    "leave the tools out, or give --chat-template one that does"
                )
            messages = with_tools_as_text(messages, tools, self._syntax)
        if any("tool_calls" in message for message in messages) and not self._shows_calls:
            messages = [with_calls_as_text(message, self._syntax) for message in messages]
        if any(message["role"] == "tool" for message in messages) and not self._shows_results:
            messages = [with_result_as_text(message, self._syntax) for message in messages]
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = with_short_ids(messages) if self._needs_short_ids else messages
            messages = with_paired_results(messages, self._syntax) if self._needs_paired_results else messages
            messages = with_single_calls(messages) if self._needs_single_calls else messages
        return messages

    def _in_turns(self, messages: list[Message]) -> list[Message]:
        """Meet the template's rules for the order and the content of messages."""
        if self._needs_alternation:
            messages = alternating(messages)
            messages = with_answers(messages) if self._needs_answers else messages
        if self._shows_system_only_in_last_message:
            messages = with_system_in_question(messages)
        return with_content(messages) if self._needs_content else messages

    def _run(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"documents": None, "add_generation_prompt": True, **self._tokenizer.named_tokens}
        if "enable_thinking" not in self._program.variables:  # DeepSeek-V3.1's own template has this name for it.
            defaults["thinking"] = variables["enable_thinking"]
        return self._program.render({**defaults, **variables, "messages": messages})

    def _probe(self, messages: list[Message], /, **variables: Any) -> str:
        if "tools" not in variables:
            variables["tools"] = self._no_tools
        try:
            return self._run(messages, {"enable_thinking": True, **variables})
        except NinferError:
            return ""

    @cached_property
    def _no_tools(self) -> list[Any] | None:
        """None, as in transformers, unless the template is made for tools and needs a list."""
        return [] if not self._probe([_PROBE], tools=None) and self._probe([_PROBE], tools=[]) else None

    @cached_property
    def _efforts(self) -> list[str]:
        if "reasoning_effort" not in self._program.variables:
            log.warning("%s has no use for reasoning_effort; going on without", self._program.name)
            return []
        return [effort for effort in self._syntax.efforts if self._probe([_PROBE], reasoning_effort=effort)]

    def _shows(self, *messages: Message, **variables: Any) -> bool:
        return PLAIN_MARK in self._probe(list(messages), **variables)

    def _refuses(self, messages: list[Message], *, but: list[Message]) -> bool:
        """Whether the template refuses `messages`, although it takes the history `but`."""
        return not self._probe(messages) and bool(self._probe(but))

    @cached_property
    def _shows_tools(self) -> bool:
        return self._shows(_PROBE, tools=[_MARKED_TOOL])

    @cached_property
    def _shows_calls(self) -> bool:
        """Whether it shows every call. Those of DeepSeek-R1 that show any leave the opening marker off later ones."""
        one, two = (self._probe(_LOOP + _LOOP[1:] * more).count(self._syntax.call_open) for more in (0, 1))
        return self._shows(_PROBE, _REPLY | {"tool_calls": [_MARKED_CALL]}) and not one == two > 0

    @cached_property
    def _shows_results(self) -> bool:
        """Whether it shows a result, and the model knows that its turn comes next.

        R1's distills do not: their template opens no turn after a marker that their vocabulary lacks.
        """
        loop = [_PROBE, _LOOP[1] if self._shows_calls else _REPLY, _LOOP[2] | {"content": PLAIN_MARK}]
        shown, end = self._probe(loop), self._syntax.result_close
        is_foreign = end in shown and self._tokenizer.token_id(end) is None
        return PLAIN_MARK in shown and not (is_foreign and shown == self._probe(loop, add_generation_prompt=False))

    @cached_property
    def _needs_wrapped_tools(self) -> bool:
        return not self._shows(_PROBE, tools=[_MARKED_FUNCTION])

    @cached_property
    def _needs_short_ids(self) -> bool:
        return self._refuses([_PROBE, _REPLY | {"tool_calls": [_CALL | {"id": "call_1"}]}], but=_LOOP[:-1])

    @cached_property
    def _needs_single_calls(self) -> bool:
        return self._shows_calls and not self._shows(_PROBE, _REPLY | {"tool_calls": [_CALL, _MARKED_CALL]})

    @cached_property
    def _needs_descriptions(self) -> bool:
        function = {key: value for key, value in _MARKED_FUNCTION.items() if key != "description"}
        return not self._shows(_PROBE, tools=[wrapped(function)])

    @cached_property
    def _needs_marked_names(self) -> bool:
        return not self._shows_parameter("description", _MARKED_STRING) and self._shows_parameter("p", _MARKED_STRING)

    @cached_property
    def _needs_plain_types(self) -> bool:
        optional = {"anyOf": [_MARKED_STRING, {"type": "null"}]}
        return not self._shows_parameter("p", optional) and self._shows_parameter("p", _MARKED_STRING)

    def _shows_parameter(self, name: str, schema: dict[str, Any]) -> bool:
        parameters = {"type": "object", "properties": {name: schema}}
        return self._shows(_PROBE, tools=[wrapped(_MARKED_FUNCTION | {"name": "f", "parameters": parameters})])

    @cached_property
    def _needs_paired_results(self) -> bool:
        unasked = _LOOP[-1] | {"content": PLAIN_MARK}
        return self._shows_results and self._shows_calls and not self._shows(_PROBE, _REPLY, unasked)

    @cached_property
    def _shows_text_after_results(self) -> bool:
        """Gemma 4's template does, and then ends the turn that the model is to go on with."""
        shown = self._probe([_PROBE, _LOOP[1] | {"content": PLAIN_MARK}, _LOOP[2]])
        return self._syntax.call_open in shown and 0 <= shown.rfind(_RESULT["content"]) < shown.find(PLAIN_MARK)

    @cached_property
    def _needs_answers(self) -> bool:
        """Whether questions must alternate with answers in text, whatever calls and results stand between them."""
        return self._refuses([*_LOOP, _PROBE], but=[*_LOOP, _REPLY, _PROBE])

    @cached_property
    def _needs_content(self) -> bool:
        """Whether it refuses an empty answer, or takes one for a message of calls."""
        empty, full = ([_PROBE, _REPLY | {"content": content}, _PROBE] for content in ("", "Hi"))
        opening = self._syntax.call_open
        return self._refuses(empty, but=full) or self._probe(empty).count(opening) > self._probe(full).count(opening)

    @cached_property
    def _lists_tools_in_first_message(self) -> bool:
        """Whether the template takes the first message for a user's, whatever its role, and adds the tools to it."""
        calling = _REPLY | {"tool_calls": [_MARKED_CALL]}
        shown = self._probe([calling, _PROBE], tools=[_MARKED_TOOL | {"function": {"name": "f"}}])
        return self._shows_calls and bool(shown) and PLAIN_MARK not in shown

    @cached_property
    def _shows_system_only_in_last_message(self) -> bool:
        answered = self._probe([_MARKED_SYSTEM, _PROBE, _REPLY])
        return bool(answered) and PLAIN_MARK not in answered and self._shows(_MARKED_SYSTEM, _PROBE)

    @cached_property
    def _shows_thinking_parts(self) -> bool:
        [reply] = with_thinking_parts([_REPLY | {"reasoning_content": PLAIN_MARK}])
        return self._syntax.think_open + PLAIN_MARK in self._probe([_PROBE, reply])

    @cached_property
    def _shows_thinking_field(self) -> bool:
        calling = _LOOP[1] | {"content": "", "thinking": PLAIN_MARK}
        return "reasoning_content" not in self._program.source and self._shows(_PROBE, calling)

    @cached_property
    def _missing_answer(self) -> str:
        """What the template renders for the answer that `with_answers` adds."""
        asked = self._probe([_PROBE], add_generation_prompt=False)
        answered = self._probe([_PROBE, _REPLY | {"content": NO_ANSWER}], add_generation_prompt=False)
        return answered.removeprefix(asked) if answered.startswith(asked) and NO_ANSWER in answered else NO_ANSWER

    @cached_property
    def _takes_late_system(self) -> bool:
        """Whether it shows a later system message, and not in place of the first, as R1's distills' does."""
        first, later = (self._probe([_MARKED_SYSTEM, _PROBE, _REPLY, *late, _PROBE]) for late in ([], [_MARKED_SYSTEM]))
        return later.count(PLAIN_MARK) > first.count(PLAIN_MARK)

    @cached_property
    def _needs_alternation(self) -> bool:
        return not self._probe([_PROBE, _PROBE])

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
        if (question := self._question_token(spelling)) is not None:
            result_end = self._tokenizer.token_id(self._syntax.result_close)
            return Framing(opener[0], len(opener), False, question, result_end)
        one, two = (self._probe([_PROBE, _REPLY, *[_RESULT] * results]).count(spelling) for results in (1, 2))
        return Framing(opener[0], len(opener), merges_results=one == two)

    def _question_token(self, turn_start: str) -> int | None:
        """The token after a user's `turn_start`, if a call and its result do not add one turn each."""
        asked, looped = self._probe([_PROBE]), self._probe(_LOOP)
        before, _, _ = asked.rpartition(_PROBE["content"])
        regular = looped.count(turn_start) == asked.count(turn_start) + 2
        if regular or turn_start not in before or not (self._shows_calls and self._shows_results):
            return None
        return next(iter(self._tokenizer.encode(before[before.rindex(turn_start) :])[1:]), None)


def _nearest_effort(wanted: str, accepted: list[str]) -> str:
    """The accepted effort that is nearest to `wanted`. A tie goes to the higher."""
    return min(reversed(accepted), key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(wanted)))


def read_template(path: Path) -> Program:
    """Compile a Jinja file, or the template in a `chat_template.json` or a `tokenizer_config.json`."""
    text = read_text(path, MAX_FILE_BYTES)
    if path.suffix.lower() != ".json":
        return Program(text, str(path))
    config = parse_json(text, str(path), last_key_wins=True)
    source = template_in(config) if isinstance(config, dict) else None
    if source is None:
        raise NinferError(f'{path} has no default "chat_template"; give the model\'s chat_template.jinja instead')
    return Program(source, str(path))


def template_hint(resources: Resources) -> str:
    """The source of a model's template, or "", for choosing its syntax. What is wrong with it shows when it is used."""
    if data := resources(_FILE):
        return data.decode(errors="replace")
    return template_in(json_resource(resources, _CONFIG)) or ""


def template_in(config: Mapping[str, Any], name: str = "default") -> str | None:
    """Return the template of this name in a config's `chat_template`. One that has no name is the default."""
    stated = config.get("chat_template")
    entries = stated if isinstance(stated, list) else [{"name": "default", "template": stated}]
    source = next((one for one in entries if isinstance(one, dict) and one.get("name") == name), {}).get("template")
    return source if isinstance(source, str) else None


def tool_template(resources: Resources, default: str) -> str:
    """The source of a model's template `tool_use`, or "". It counts only if it is listed beside this `default`."""
    if b'"tool_use"' not in (resources(_CONFIG) or b""):  # The file can take long to parse.
        return ""
    config = json_resource(resources, _CONFIG)
    is_beside = (template_in(config) or "").split() == default.split()
    return (is_beside and template_in(config, "tool_use")) or ""

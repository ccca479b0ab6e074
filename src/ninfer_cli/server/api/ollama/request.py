"""The bodies of Ollama's chat and generate requests."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.request.settings import MAX_COUNT
from ninfer_cli.ops.batch import MAX_TOP_LOGPROBS
from ninfer_cli.server.api.chat.request import conversation_of
from ninfer_cli.server.api.chat.tools import choose_tools, function_tools
from ninfer_cli.server.api.common.conversation import MAX_EFFORT_CHARACTERS
from ninfer_cli.server.api.common.fields import (
    MAX_SALT_CHARACTERS,
    BodyFields,
    GenerationFields,
    Integer,
    Json,
    invalid,
)
from ninfer_cli.server.api.common.unsupported import unsupported
from ninfer_cli.server.api.completions.request import gap_request
from ninfer_cli.server.api.ollama.history import as_chat_messages
from ninfer_cli.server.api.ollama.keep_alive import parse_keep_alive
from ninfer_cli.server.http.bodies import Many
from ninfer_cli.server.served_model import ServedModel
from ninfer_cli.text.prompt.messages import Conversation
from ninfer_cli.text.tokens.length_check import check_ids
from ninfer_cli.text.tokens.tokenizer import Tokenizer

SAMPLING_OPTIONS = frozenset(
    {"num_predict", "stop", "seed", "temperature", "top_k", "top_p", "min_p", "typical_p", "tfs_z", "mirostat"}
    | {"presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n"}
)
"""Ollama's options that change the result. Its others say how to load a model, and it ignores unknown ones."""
_BARE_TEMPLATE = "{{.Prompt}}"
_SCHEMAS = {"": None, "json": {"type": "object"}}

KeepAlive = Annotated[float | None, BeforeValidator(parse_keep_alive)]


class Options(GenerationFields):
    """Each option has the limits of the field of that name on the other routes, or is refused as it is there."""

    num_predict: Integer = 0

    @model_validator(mode="before")
    @classmethod
    def _sampling_only(cls, given: object) -> Json:
        if not isinstance(given, dict):
            raise invalid("options", "must be an object")
        return {name: value for name, value in given.items() if name in SAMPLING_OPTIONS}

    @property
    def max_new(self) -> int | None:
        return min(self.num_predict, MAX_COUNT) if self.num_predict > 0 else None


class OllamaBody(BodyFields):
    stream: bool = True
    keep_alive: KeepAlive = None
    options: Options = Options.model_validate({})
    format: Literal["", "json"] | Json = ""
    think: bool | Annotated[str, Field(max_length=MAX_EFFORT_CHARACTERS)] | None = None
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    cache_salt: str | None = Field(None, min_length=1, max_length=MAX_SALT_CHARACTERS)

    def settings(self, tokenizer: Tokenizer) -> Json:
        """Keywords for `Settings`, without those for thinking."""
        return self.options.generation_settings(tokenizer) | {
            "json_schema": self.format if isinstance(self.format, dict) else _SCHEMAS[self.format],
            "top_logprobs": self.top_logprobs if self.logprobs else None,
            "cache_salt": self.cache_salt,
        }

    async def _chat(self, served: ServedModel, messages: list[Json], tools: list[Json]) -> Request:
        """As in Ollama, a last message from the assistant is continued."""

        def translate() -> tuple[Conversation, Json]:
            offered, tool_settings = choose_tools(function_tools(tools), "auto")
            conversation = conversation_of(as_chat_messages(messages), offered, vision=served.card.vision)
            return conversation, self.settings(served.tokenizer) | tool_settings

        conversation, settings = await served.work(translate)
        thinking: Json = {"reasoning_effort" if isinstance(self.think, str) else "thinking": self.think}
        return await served.prepare(conversation, **settings, **thinking, continue_final=True)


class OllamaChatBody(OllamaBody):
    messages: Many[Json] = Field([])
    tools: Many[Json] = Field([])

    async def prepare(self, served: ServedModel) -> Request | None:
        """None if the request only asks to load the model."""
        return await self._chat(served, self.messages, self.tools) if self.messages else None


class GenerateBody(OllamaBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: Many[str] = Field([])
    context: list[int] = Field([], fail_fast=True)
    """The token ids of an earlier exchange, as its response gave them."""

    @property
    def is_raw(self) -> bool:
        return self.raw or self.template.replace(" ", "") == _BARE_TEMPLATE

    @property
    def returns_context(self) -> bool:
        """Token ids cannot hold an image."""
        return not (self.is_raw or self.suffix or self.images)

    async def prepare(self, served: ServedModel) -> Request | None:
        """None if the request only asks to load the model."""
        if not (self.prompt or self.suffix or self.images):
            return None
        self._check_combination()
        if self.is_raw:
            return await served.prepare_raw([self.prompt], **self.settings(served.tokenizer))
        if self.suffix:
            return await gap_request(served, self.prompt, self.suffix, self.settings(served.tokenizer))
        messages: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        request = await self._chat(
            served, [*messages, {"role": "user", "content": self.prompt, "images": self.images}], []
        )
        return await served.work(_after, self.context, request) if self.context else request

    def _check_combination(self) -> None:
        if self.template and not self.is_raw:
            raise unsupported("template", "send the finished prompt with raw, or give the server --chat-template")
        excluded = {
            "raw": ("system", "suffix", "context", "images") if self.is_raw else (),
            "suffix": ("context", "images") if self.suffix else (),
            "context": ("images",) if self.context else (),
        }
        for name, others in excluded.items():
            for other in others:
                if getattr(self, other):
                    raise invalid(other, f"cannot be combined with {name}; leave one out")


def _after(context: list[int], request: Request) -> Request:
    """The request with earlier tokens before its prompt, which then has no BOS token of its own."""
    tokenizer, prompt = request.tokenizer, request.prompt
    check_ids("the context's token id", context, tokenizer.tokenizer_size)
    token_ids = context + prompt.token_ids[prompt.token_ids[0] == tokenizer.start_id :]
    breakpoints = tuple(position + len(token_ids) - len(prompt.token_ids) for position in prompt.breakpoints)
    return replace(request, prompt=replace(prompt, token_ids=token_ids, breakpoints=breakpoints))

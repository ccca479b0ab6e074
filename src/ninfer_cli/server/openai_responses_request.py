"""The body of a Responses request, the settings that it asks for, and what a response repeats of it."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ninfer_cli.ops.batch import MAX_TOP_LOGPROBS
from ninfer_cli.server.bodies import Many
from ninfer_cli.server.openai_fields import (
    Fields,
    ResponseFormat,
    SamplingFields,
    ThinkingFields,
    Whole,
    first,
    invalid,
)
from ninfer_cli.server.openai_responses_items import Tools
from ninfer_cli.server.openai_responses_tools import in_force
from ninfer_cli.server.openai_unsupported import unsupported

_UNSUPPORTED = {
    "background": "leave it out and wait for the response",
    "conversation": "use previous_response_id",
    "prompt": "send its text as instructions",
    "moderation": "leave it out",
}


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ReasoningConfig(Fields):
    effort: str | None = None
    context: str = "auto"


class TextConfig(Fields):
    format: ResponseFormat | None = None


class ResponsesBody(SamplingFields, ThinkingFields):
    model: str = ""
    input: Annotated[Many[dict[str, Any]], BeforeValidator(_as_items)] = Field(default_factory=list)
    """As sent, for the store. They are checked once their references have been looked up."""
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: Whole | None = Field(None, ge=0)
    top_logprobs: Whole = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    include: Many[str] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    tools: Tools = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True

    sent_tools: Any = Field([], validation_alias="tools")
    sent_text: Any = Field({"format": {"type": "text"}}, validation_alias="text")

    background: bool = False
    conversation: Any = None
    prompt: Any = None
    moderation: Any = None

    def check_supported(self) -> None:
        for name, advice in _UNSUPPORTED.items():
            if getattr(self, name):
                raise unsupported(name, advice)

    def settings(self) -> dict[str, Any]:
        """Keywords for `Gateway.prepare`, but for those about tools."""
        wanted = self.text.format
        if wanted and wanted.type == "json_schema" and wanted.schema_ is None:
            raise invalid("text.format.schema", 'is missing; give one, or use the type "json_object"')
        thinking = self.thinking_settings()
        if self.reasoning.context in ("all_turns", "current_turn"):
            thinking["template_variables"].setdefault("preserve_thinking", self.reasoning.context == "all_turns")
        logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return {
            **self.sampling_settings(self.max_output_tokens),
            **thinking,
            "reasoning_effort": first(self.reasoning.effort, thinking["reasoning_effort"]),
            "top_logprobs": self.top_logprobs if logprobs else None,
            "json_schema": wanted and wanted.constraint(),
            "parallel_tool_calls": self.parallel_tool_calls,
        }

    def echo(self) -> dict[str, Any]:
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": self.store,
            "background": False,
            "truncation": "disabled",
            "max_output_tokens": self.max_output_tokens,
            "top_logprobs": self.top_logprobs,
            "metadata": self.metadata,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": self.sent_text,
            "tools": in_force(self.sent_tools),
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }

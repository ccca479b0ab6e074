"""The body of a chat completion request."""

from typing import Any, Literal

from pydantic import Field

from ninfer_cli.engine.frontend import Request
from ninfer_cli.engine.settings import MAX_COUNT
from ninfer_cli.ops.batch import MAX_TOP_LOGPROBS
from ninfer_cli.server.bodies import Many
from ninfer_cli.server.gateway import Gateway
from ninfer_cli.server.openai_chat_messages import conversation_of
from ninfer_cli.server.openai_fields import Fields, GenerationFields, ThinkingFields, Whole, first, invalid
from ninfer_cli.server.openai_tools import choose_tools, function_tools
from ninfer_cli.server.openai_unsupported import unsupported
from ninfer_cli.text.messages import Conversation
from ninfer_cli.text.tokenizer import Tokenizer


class Reasoning(Fields):
    """OpenRouter's way to ask."""

    enabled: bool | None = None
    effort: str | None = Field(default=None, max_length=16)
    max_tokens: Whole | None = Field(default=None, ge=1, le=MAX_COUNT)


class Thinking(Fields):
    """Anthropic's and DeepSeek's."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    budget_tokens: Whole | None = Field(default=None, ge=1, le=MAX_COUNT)


class ChatBody(GenerationFields, ThinkingFields):
    messages: Many[dict[str, Any]] = Field(min_length=1)
    tools: Many[dict[str, Any]] = Field([])
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Whole = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    reasoning: Reasoning = Reasoning()
    thinking: Thinking | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True

    async def prepare(self, gateway: Gateway) -> Request:
        conversation, settings = await gateway.work(self.translate, gateway.tokenizer)
        return await gateway.prepare(conversation, **settings)

    def translate(self, tokenizer: Tokenizer) -> tuple[Conversation, dict[str, Any]]:
        if self.top_logprobs and self.logprobs is False:
            raise invalid("top_logprobs", "needs logprobs to be true")
        tools, tool_settings = choose_tools(function_tools(self.tools), self.tool_choice)
        return conversation_of(self.messages, tools), {
            **self.generation_settings(tokenizer),
            **self._thinking(),
            **tool_settings,
            "parallel_tool_calls": self.parallel_tool_calls,
            "top_logprobs": self.top_logprobs if self.logprobs or self.top_logprobs else None,
            "continue_final": self._continues(),
        }

    def _thinking(self) -> dict[str, Any]:
        settings, reasoning, thinking = self.thinking_settings(), self.reasoning, self.thinking
        enabled = None if thinking is None else thinking.type != "disabled"
        budget = None if thinking is None else thinking.budget_tokens
        return settings | {
            "thinking": first(settings["thinking"], reasoning.enabled, enabled),
            "reasoning_effort": first(settings["reasoning_effort"], reasoning.effort),
            "thinking_budget": first(settings["thinking_budget"], reasoning.max_tokens, budget),
        }

    def _continues(self) -> bool | None:
        last = self.messages[-1]
        continues = True if last.get("prefix") is True else self.continue_final_message
        if continues and last.get("role") != "assistant":
            raise invalid("continue_final_message", "needs a last message from the assistant")
        if not self.add_generation_prompt and not continues:
            raise unsupported("add_generation_prompt", "leave it true, or set continue_final_message")
        return continues

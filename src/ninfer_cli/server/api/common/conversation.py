"""The request fields that chat completions, Responses and Messages share. Each protocol takes the others' spellings."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from ninfer_cli.engine.request.settings import MAX_COUNT
from ninfer_cli.server.api.common.fields import (
    BodyFields,
    GenerationFields,
    Integer,
    ResponseFormat,
    SamplingFields,
    first,
    invalid,
)
from ninfer_cli.server.api.common.unsupported import BUDGET_NAMES, unsupported
from ninfer_cli.text.prompt.messages import Conversation
from ninfer_cli.text.tokens.tokenizer import Tokenizer

MAX_EFFORT_CHARACTERS = 16
_PRESERVES = {"all_turns": True, "current_turn": False}


class ReasoningConfig(BodyFields):
    """The `reasoning` object of Responses and of OpenRouter."""

    enabled: bool | None = None
    effort: str | None = Field(default=None, max_length=MAX_EFFORT_CHARACTERS)
    max_tokens: Integer | None = Field(default=None, ge=1, le=MAX_COUNT)
    context: str = "auto"


class ThinkingConfig(BodyFields):
    """The `thinking` object of Anthropic and of DeepSeek."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "enabled"
    budget_tokens: Integer | None = Field(default=None, ge=1, le=MAX_COUNT)
    display: str = ""


class TextConfig(BodyFields):
    format: ResponseFormat | None = None


class OutputConfig(TextConfig):
    effort: str | None = Field(default=None, max_length=MAX_EFFORT_CHARACTERS)


def _as_object(value: object) -> object:
    return ({} if value else None) if isinstance(value, bool) else value


class ConversationFields(GenerationFields):
    """These fields apply wherever a chat template makes the prompt."""

    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None
    reasoning_effort: str | None = Field(None, max_length=MAX_EFFORT_CHARACTERS)
    thinking_budget: Integer | None = Field(None, ge=-1, le=MAX_COUNT, validation_alias=AliasChoices(*BUDGET_NAMES))
    reasoning: ReasoningConfig = ReasoningConfig()
    thinking: ThinkingConfig | None = None
    post_thinking: Annotated[SamplingFields | None, BeforeValidator(_as_object)] = None
    """It is None although it was given if the request turns it off."""
    chat_template_kwargs: dict[str, Any] = Field({})
    text: TextConfig = TextConfig()
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None
    parallel_tool_calls: bool = True
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True

    def formats(self) -> dict[str, ResponseFormat | None]:
        return super().formats() | {
            "text.format": self.text.format,
            "output_config.format": self.output_config.format,
            "output_format": self.output_format,
        }

    def conversation_settings(
        self, conversation: Conversation, tokenizer: Tokenizer, *, continues: bool | None = None
    ) -> dict[str, Any]:
        """Give keywords for `Settings`. `continue_final_message` beats `continues`, which beats the server's flag."""
        if self.continue_final_message is not None:
            continues = self.continue_final_message
        if continues and conversation.messages[-1]["role"] != "assistant":
            raise invalid("continue_final_message", "needs a last message from the assistant")
        if not self.add_generation_prompt and not continues:
            raise unsupported("add_generation_prompt", "leave it true, or set continue_final_message")
        return {
            **self.generation_settings(tokenizer),
            **self._thinking_settings(),
            "post_thinking": self._post_thinking(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "continue_final": continues,
        }

    def _thinking_settings(self) -> dict[str, Any]:
        """A budget of 0 turns thinking off, and -1 means that none is given."""
        variables, reasoning, thinking = dict(self.chat_template_kwargs), self.reasoning, self.thinking
        enabled = self._agreed(variables, "enable_thinking", bool)
        enabled = first(enabled, reasoning.enabled, None if thinking is None else thinking.type != "disabled")
        effort = self._agreed(variables, "reasoning_effort", str)
        preserve = first(self._agreed(variables, "preserve_thinking", bool), _PRESERVES.get(reasoning.context))
        if preserve is not None:
            variables["preserve_thinking"] = preserve
        budget = None if self.thinking_budget in (0, -1) else self.thinking_budget
        return {
            "thinking": False if self.thinking_budget == 0 else enabled,
            "reasoning_effort": first(reasoning.effort, effort, self.output_config.effort),
            "thinking_budget": first(budget, reasoning.max_tokens, thinking and thinking.budget_tokens),
            "template_variables": variables,
        }

    def _post_thinking(self) -> dict[str, Any] | Literal[False] | None:
        if self.post_thinking is None:
            return False if "post_thinking" in self.model_fields_set else None
        return {name: value for name, value in self.post_thinking.sampling_settings().items() if value is not None}

    def _agreed(self, variables: dict[str, Any], name: str, kind: type) -> Any:
        """Pop a template variable that is also a field, and refuse two values that disagree."""
        outer, inner = getattr(self, name), variables.pop(name, None)
        if inner is not None and not isinstance(inner, kind):
            wanted = "true or false" if kind is bool else "a string"
            raise invalid(f"chat_template_kwargs.{name}", f"must be {wanted}")
        if None not in (outer, inner) and outer != inner:
            raise invalid(name, f"and chat_template_kwargs.{name} disagree; give only one")
        return first(outer, inner)

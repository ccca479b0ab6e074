"""The body of a Messages request, and the settings that it asks for."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from ninfer_cli.engine.settings import MAX_COUNT, MAX_STOPS
from ninfer_cli.server.anthropic_blocks import Blocks, Tool, Turn
from ninfer_cli.server.bodies import Many
from ninfer_cli.server.openai_fields import Fields, SamplingFields, Whole, invalid
from ninfer_cli.server.openai_unsupported import unsupported
from ninfer_cli.text.messages import Conversation

_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class ToolChoice(Fields):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Whole | None = Field(None, ge=1, le=MAX_COUNT)
    display: str = ""


class Format(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: Format | None = None


class ContextEdit(Fields):
    type: str
    keep: Any = None


class ContextManagement(Fields):
    edits: Many[ContextEdit] = Field(default_factory=list)


class MessagesBody(SamplingFields):
    model: str = ""
    messages: Many[Turn]
    system: Blocks = Field(default_factory=list)
    max_tokens: Whole | None = Field(None, ge=0)
    stream: bool = False
    stop_sequences: Many[str] = Field([], max_length=MAX_STOPS)
    tools: Many[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    context_management: ContextManagement = ContextManagement()
    thread: Any = None
    compaction: Any = None

    @property
    def hides_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def check_supported(self) -> None:
        if self.tool_choice.type == "tool" and not self.tool_choice.name:
            raise invalid("tool_choice.name", "is missing")
        for name in ("thread", "compaction"):
            if getattr(self, name) is not None:
                raise unsupported(name, "send the whole history")

    def settings(self, conversation: Conversation, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Keywords for `Gateway.prepare`. `defaults` are the server's."""
        choice = self.tool_choice
        wanted = self.output_config.format or self.output_format
        return self.sampling_settings(self.max_tokens, self.stop_sequences) | {
            "json_schema": wanted and wanted.json_schema,
            "parse_tools": bool(conversation.tools or conversation.unlisted_tools),
            "tool_choice": _CHOICES[choice.type],
            "tool_name": choice.name if choice.type == "tool" else None,
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "thinking": self._thinks(defaults),
            "thinking_budget": self.thinking and self.thinking.budget_tokens,
            "reasoning_effort": self.output_config.effort,
            "template_variables": {"preserve_thinking": True} if self._keeps_thinking() else {},
            "continue_final": conversation.ends_in_assistant_text and bool(conversation.messages[-1]["content"]),
        }

    def _thinks(self, defaults: Mapping[str, Any]) -> bool | None:
        """This protocol's clients expect no thinking unless they ask, but the server's flags may ask for them."""
        if self.thinking is not None:
            return self.thinking.type != "disabled"
        return None if defaults.get("reasoning_effort") or defaults.get("thinking_budget") else False

    def _keeps_thinking(self) -> bool:
        return any(
            edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})
            for edit in self.context_management.edits
        )

"""The body of a Messages request, and the settings that it asks for."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from ninfer_cli.server.api.anthropic.blocks import Blocks, MessageParams, ToolParam
from ninfer_cli.server.api.common.conversation import ConversationFields
from ninfer_cli.server.api.common.fields import BodyFields, Integer, invalid
from ninfer_cli.server.http.bodies import Many
from ninfer_cli.text.prompt.messages import Conversation
from ninfer_cli.text.tokens.tokenizer import Tokenizer

_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class ToolChoice(BodyFields):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ContextEdit(BodyFields):
    type: str
    keep: Any = None


class ContextManagement(BodyFields):
    edits: Many[ContextEdit] = Field(default_factory=list)


class MessagesBody(ConversationFields):
    messages: MessageParams
    system: Blocks = Field(default_factory=list)
    max_tokens: Integer | None = Field(None, ge=0)
    tools: Many[ToolParam] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    context_management: ContextManagement = ContextManagement()

    @property
    def hides_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def settings(self, conversation: Conversation, tokenizer: Tokenizer, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Keywords for `ServedModel.prepare`. `defaults` are the server's."""
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise invalid("tool_choice.name", "is missing")
        begun = conversation.ends_in_assistant_text and bool(conversation.messages[-1]["content"])
        settings = self.conversation_settings(conversation, tokenizer, continues=begun)
        if settings["thinking"] is None and not self._implies_thinking(settings, defaults):
            settings["thinking"] = False
        if self._keeps_thinking():
            settings["template_variables"].setdefault("preserve_thinking", True)
        return settings | {
            "parse_tools": bool(conversation.tools or conversation.unlisted_tools),
            "tool_choice": _CHOICES[choice.type],
            "tool_name": choice.name if choice.type == "tool" else None,
            "parallel_tool_calls": self.parallel_tool_calls and not choice.disable_parallel_tool_use,
        }

    def _implies_thinking(self, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
        """This protocol's clients expect no thinking unless they or the server's flags ask for it.

        `output_config.effort` does not ask for it, since Anthropic's clients also send that with thinking off.
        """
        effort = settings["reasoning_effort"] and not self.output_config.effort
        return any((effort, settings["thinking_budget"], *map(defaults.get, ("reasoning_effort", "thinking_budget"))))

    def _keeps_thinking(self) -> bool:
        return any(
            edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})
            for edit in self.context_management.edits
        )

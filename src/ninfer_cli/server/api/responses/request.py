"""The body of a Responses request, the settings that it asks for, and what a response repeats of it."""

from collections.abc import Container
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ninfer_cli.ops.batch import MAX_TOP_LOGPROBS
from ninfer_cli.server.api.common.conversation import ConversationFields
from ninfer_cli.server.api.common.fields import Integer
from ninfer_cli.server.api.responses.items import Tools
from ninfer_cli.server.api.responses.tools import in_force
from ninfer_cli.server.http.bodies import Many
from ninfer_cli.text.prompt.messages import Conversation
from ninfer_cli.text.tokens.tokenizer import Tokenizer


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesBody(ConversationFields):
    input: Annotated[Many[dict[str, Any]], BeforeValidator(_as_items)] = Field(default_factory=list)
    """The items as sent, for the store. They are validated once their references have been resolved."""
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    include: Many[str] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    tools: Tools = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"

    sent_tools: Any = Field([], validation_alias="tools")
    sent_text: Any = Field({"format": {"type": "text"}}, validation_alias="text")

    def settings(self, conversation: Conversation, tokenizer: Tokenizer) -> dict[str, Any]:
        """Keywords for `ServedModel.prepare`, but for those about tools."""
        logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        settings = self.conversation_settings(conversation, tokenizer)
        return settings | {"top_logprobs": self.top_logprobs if logprobs else None}

    def echo(self, enforced: Container[str]) -> dict[str, Any]:
        """`enforced` holds the definitions of the tools' grammars that are in force."""
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": self.store,
            "background": False,
            "truncation": "disabled",
            "max_output_tokens": self.max_new,
            "top_logprobs": self.top_logprobs,
            "metadata": self.metadata,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": self.sent_text,
            "tools": in_force(self.sent_tools, enforced),
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }

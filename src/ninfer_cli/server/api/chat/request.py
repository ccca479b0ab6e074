"""The body of a chat completion request."""

from typing import Any

from pydantic import Field

from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.ops.batch import MAX_TOP_LOGPROBS
from ninfer_cli.server.api.chat.messages import conversation_of
from ninfer_cli.server.api.chat.tools import choose_tools, function_tools
from ninfer_cli.server.api.common.conversation import ConversationFields
from ninfer_cli.server.api.common.fields import ChoiceFields, Integer, invalid
from ninfer_cli.server.http.bodies import Many
from ninfer_cli.server.served_model import ServedModel
from ninfer_cli.text.prompt.messages import Conversation
from ninfer_cli.text.tokens.tokenizer import Tokenizer


class ChatBody(ChoiceFields, ConversationFields):
    messages: Many[dict[str, Any]] = Field(min_length=1)
    tools: Many[dict[str, Any]] = Field([])
    tool_choice: str | dict[str, Any] = "auto"
    logprobs: bool | None = None
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    async def prepare(self, served: ServedModel) -> Request:
        conversation, settings = await served.work(self.translate, served.tokenizer, served.card.vision)
        return await served.prepare(conversation, **settings)

    def translate(self, tokenizer: Tokenizer, vision: bool) -> tuple[Conversation, dict[str, Any]]:
        if self.top_logprobs and self.logprobs is False:
            raise invalid("top_logprobs", "needs logprobs to be true")
        tools, tool_settings = choose_tools(function_tools(self.tools), self.tool_choice)
        conversation = conversation_of(self.messages, tools, vision=vision)
        continues = True if self.messages[-1].get("prefix") is True else None
        return conversation, {
            **self.conversation_settings(conversation, tokenizer, continues=continues),
            **tool_settings,
            "top_logprobs": self.top_logprobs if self.logprobs or self.top_logprobs else None,
        }

"""The body of a chat completion request."""

from collections.abc import Collection

from pydantic import Field

from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.request.settings import ReasoningFormat
from ninfer_cli.ops.batch import MAX_TOP_LOGPROBS
from ninfer_cli.server.api.chat.tools import choose_tools, function_tools
from ninfer_cli.server.api.common.conversation import ConversationFields
from ninfer_cli.server.api.common.fields import Integer, Json, invalid
from ninfer_cli.server.api.common.prompt_logprobs import PromptLogprobsFields
from ninfer_cli.server.http.bodies import Many
from ninfer_cli.server.http.errors import ApiError, vision_disabled
from ninfer_cli.server.served_model import ServedModel
from ninfer_cli.text.prompt.attachments import Kind, left_out
from ninfer_cli.text.prompt.message_reader import CACHE_KEYS, MessageReader
from ninfer_cli.text.prompt.messages import Conversation, parse_conversation
from ninfer_cli.text.tokens.tokenizer import Tokenizer

_OTHER_MEDIA_TYPES = ("input_audio", "audio_url", "file")


class ChatBody(PromptLogprobsFields, ConversationFields):
    messages: Many[Json] = Field(min_length=1)
    tools: Many[Json] = Field([])
    tool_choice: str | Json = "auto"
    reasoning_format: ReasoningFormat | None = None
    logprobs: bool | None = None
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    async def prepare(self, served: ServedModel) -> Request:
        conversation, settings = await served.work(self.translate, served.tokenizer, served.card.vision)
        return await served.prepare(conversation, **settings)

    def translate(self, tokenizer: Tokenizer, vision: bool) -> tuple[Conversation, Json]:
        if self.top_logprobs and self.logprobs is False:
            raise invalid("top_logprobs", "needs logprobs to be true")
        tools, tool_settings = choose_tools(function_tools(self.tools), self.tool_choice)
        conversation = conversation_of(self.messages, tools, vision=vision)
        continues = True if self.messages[-1].get("prefix") is True else None
        return conversation, {
            **self.conversation_settings(conversation, tokenizer, continues=continues),
            **tool_settings,
            "reasoning_format": self.reasoning_format,
            "top_logprobs": self.top_logprobs if self.logprobs or self.top_logprobs else None,
        }


def conversation_of(messages: list[Json], tools: list[Json], *, vision: bool = False) -> Conversation:
    reader = _ChatReader(vision=vision, tools=bool(tools))
    # An empty `reasoning_content` would hide a <think> block in the text.
    plain = reader.read([{key: value for key, value in one.items() if value or key == "content"} for one in messages])
    markers = [index for index, message in enumerate(messages) if _marked(message)]
    return parse_conversation(plain, tools, markers, attachments=reader.attached)


class _ChatReader(MessageReader):
    """In a request with tools, unreadable content becomes a note to the model: an agent would resend it."""

    def __init__(self, *, vision: bool, tools: bool) -> None:
        super().__init__()
        self._vision = vision
        self._tools = tools

    def attach(self, kind: Kind, source: str, where: str) -> str:
        optional = self.lenient or self._tools
        if self._vision:
            return self.attached.mark(kind, source, where, optional=optional)
        if optional:
            return left_out(kind)
        raise vision_disabled(where, "an image or a video")

    def pass_over(self, kind: str, where: str) -> str:
        if self.lenient or self._tools:
            return left_out(kind)
        if kind in _OTHER_MEDIA_TYPES:
            raise ApiError(400, "invalid_media", f"{where} has the type {kind}, which the model cannot read", where)
        return super().pass_over(kind, where)

    def check_keys(self, members: Json, allowed: Collection[str], where: str) -> None:
        """The server ignores unknown keys here, as it does in the rest of a request."""


def _marked(message: Json) -> bool:
    content = message.get("content")
    holders = [message, *content] if isinstance(content, list) else [message]
    return any(holder.get(key) for holder in holders if isinstance(holder, dict) for key in CACHE_KEYS)

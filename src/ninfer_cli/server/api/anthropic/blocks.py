"""The content blocks and tools of a Messages request."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from ninfer_cli.server.api.common.blocks import LENIENT, HistoryFields, by_type, text_as
from ninfer_cli.server.api.common.fields import BodyFields
from ninfer_cli.server.api.common.transcript import Function, function_of
from ninfer_cli.server.http.bodies import MAX_ITEMS, Many

_KINDS: dict[str, type[BodyFields]] = {}


class ContentBlock(HistoryFields):
    """The base of all blocks, and the model for a type that the server does not read."""

    type: str
    cache_control: dict[str, Any] | None = None


Blocks = Annotated[Many[Annotated[ContentBlock, by_type(_KINDS)]], text_as("text")]


class ToolParam(BodyFields):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False

    def function(self) -> Function:
        return function_of(self.name, self.description, self.input_schema, strict=self.strict)


class Text(ContentBlock):
    text: str


class Thinking(ContentBlock):
    thinking: str = ""
    signature: str = ""


class ToolUse(ContentBlock):
    id: str
    name: str
    input: dict[str, Any] | str = ""


class ToolResult(ContentBlock):
    tool_use_id: str
    content: Blocks = Field(default_factory=list)
    is_error: bool = False


class ToolReference(ContentBlock):
    tool_name: str


class ChangedTool(HistoryFields):
    name: str = ""
    definition: ToolParam | None = None


class ToolChange(ContentBlock):
    tool: ChangedTool = ChangedTool()


class MediaSource(HistoryFields):
    type: str
    data: str = ""
    url: str = ""
    content: Blocks = Field(default_factory=list)


class Media(ContentBlock):
    """An image, or in the same shape a video, which Anthropic does not have."""

    source: MediaSource = MediaSource(type="none")

    @property
    def uri(self) -> str | None:
        if self.source.type == "base64":
            return f"data:;base64,{self.source.data}"
        return self.source.url if self.source.type == "url" else None


class DocumentBlock(ContentBlock):
    source: MediaSource = MediaSource(type="none")
    title: str = ""
    context: str = ""


class SearchResult(ContentBlock):
    source: str = ""
    title: str = ""
    content: Blocks = Field(default_factory=list)


class Compaction(ContentBlock):
    content: str = ""


_KINDS.update(
    text=Text,
    thinking=Thinking,
    tool_use=ToolUse,
    tool_result=ToolResult,
    tool_reference=ToolReference,
    tool_addition=ToolChange,
    tool_removal=ToolChange,
    image=Media,
    video=Media,
    document=DocumentBlock,
    search_result=SearchResult,
    compaction=Compaction,
)


class MessageParam(HistoryFields):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default_factory=list)

    @property
    def has_results(self) -> bool:
        return any(isinstance(block, ToolResult) for block in self.content)


def _read_history(turns: object) -> object:
    """Read the earlier turns, and a last one with tool results, leniently. The field names any error that remains."""
    if not isinstance(turns, list) or len(turns) > MAX_ITEMS:
        return turns
    read = list(turns)
    with suppress(ValidationError):
        for index, given in enumerate(turns):
            turn = MessageParam.model_validate(given, context=LENIENT)
            if index < len(turns) - 1 or turn.has_results:
                read[index] = turn
    return read


MessageParams = Annotated[Many[MessageParam], BeforeValidator(_read_history)]

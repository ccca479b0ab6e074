"""The content blocks and tools of a Messages request."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from ninfer_cli.server.api.common.blocks import LENIENT, HistoryFields, by_type, text_as
from ninfer_cli.server.api.common.fields import Fields
from ninfer_cli.server.api.common.transcript import Function
from ninfer_cli.server.http.bodies import MAX_ITEMS, Many

_KINDS: dict[str, type[Fields]] = {}


class Block(HistoryFields):
    """By itself, a block of a type that is not read."""

    type: str
    cache_control: dict[str, Any] | None = None


Blocks = Annotated[Many[Annotated[Block, by_type(_KINDS)]], text_as("text")]


class Tool(Fields):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False

    def function(self) -> Function:
        parameters = self.input_schema or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return function | {"strict": True} if self.strict else function


class Text(Block):
    text: str


class Thinking(Block):
    thinking: str = ""
    signature: str = ""


class ToolUse(Block):
    id: str
    name: str
    input: dict[str, Any] | str = ""


class ToolResult(Block):
    tool_use_id: str
    content: Blocks = Field(default_factory=list)
    is_error: bool = False


class ToolReference(Block):
    tool_name: str


class ChangedTool(HistoryFields):
    name: str = ""
    definition: Tool | None = None


class ToolChange(Block):
    tool: ChangedTool = ChangedTool()


class Source(HistoryFields):
    type: str
    data: str = ""
    url: str = ""
    content: Blocks = Field(default_factory=list)


class Media(Block):
    """An image, or in the same shape a video, which Anthropic does not have."""

    source: Source = Source(type="none")

    @property
    def uri(self) -> str | None:
        if self.source.type == "base64":
            return f"data:;base64,{self.source.data}"
        return self.source.url if self.source.type == "url" else None


class Document(Block):
    source: Source = Source(type="none")
    title: str = ""
    context: str = ""


class SearchResult(Block):
    source: str = ""
    title: str = ""
    content: Blocks = Field(default_factory=list)


class Compaction(Block):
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
    document=Document,
    search_result=SearchResult,
    compaction=Compaction,
)


class Turn(HistoryFields):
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
            turn = Turn.model_validate(given, context=LENIENT)
            if index < len(turns) - 1 or turn.has_results:
                read[index] = turn
    return read


Turns = Annotated[Many[Turn], BeforeValidator(_read_history)]

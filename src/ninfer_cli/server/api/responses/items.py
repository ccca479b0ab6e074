"""The input items and tools of a Responses request."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from ninfer_cli.server.api.common.blocks import LENIENT, HistoryFields, by_type, text_as
from ninfer_cli.server.api.common.fields import BodyFields
from ninfer_cli.server.http.bodies import Many

MAX_NAME_CHARACTERS = 256


class ToolSpec(BodyFields):
    """The base of all tools, and the model for one that OpenAI hosts or that only its models know."""

    type: str


class Declared(ToolSpec):
    name: str = Field(min_length=1, max_length=MAX_NAME_CHARACTERS)
    description: str = ""
    defer_loading: bool = False


class FunctionTool(Declared):
    parameters: dict[str, Any] | None = None
    strict: bool = False


class InputFormat(BodyFields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Declared):
    format: InputFormat = InputFormat()


class ToolSearch(ToolSpec):
    execution: str = "server"
    description: str = ""
    parameters: dict[str, Any] | None = None


_MEMBERS: dict[str, type[BodyFields]] = {"function": FunctionTool, "custom": CustomTool}


class Namespace(Declared):
    tools: Many[Annotated[ToolSpec, by_type(_MEMBERS)]]


Tools = Many[Annotated[ToolSpec, by_type(_MEMBERS | {"namespace": Namespace, "tool_search": ToolSearch})]]


class MediaUrl(BodyFields):
    url: str


class ContentPart(HistoryFields):
    type: str
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    """Codex puts a plain task here when one of its agents writes to another."""
    image_url: str | MediaUrl | None = None
    video_url: str | MediaUrl | None = None
    """The source of an `input_video`, a type that OpenAI does not have."""
    prompt_cache_breakpoint: dict[str, Any] | None = None

    @property
    def source(self) -> str | None:
        given = self.image_url or self.video_url
        return given.url if isinstance(given, MediaUrl) else given


ContentParts = Annotated[Many[ContentPart], text_as("input_text")]


class Item(HistoryFields):
    """The base of all items, and the model for a type that is not read, such as the record of a hosted tool."""

    type: str = "message"


class Message(Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: ContentParts


class AgentMessage(Item):
    content: ContentParts = Field(default_factory=list)


class ReasoningItem(Item):
    content: ContentParts = Field(default_factory=list)
    encrypted_content: str = ""


class CallItem(Item):
    call_id: str = ""
    name: str
    namespace: str = ""


class FunctionCall(CallItem):
    arguments: str | dict[str, Any] = ""


class CustomCall(CallItem):
    input: str = ""


class CallOutput(Item):
    call_id: str = ""
    output: ContentParts = Field(default_factory=list)


class SearchCall(Item):
    call_id: str = ""
    execution: str = "server"
    arguments: str | dict[str, Any] = ""


class LoadedTools(Item):
    call_id: str = ""
    execution: str = "server"
    tools: Tools = Field(default_factory=list)


_ITEMS: dict[str, type[BodyFields]] = {
    "message": Message,
    "agent_message": AgentMessage,
    "reasoning": ReasoningItem,
    "function_call": FunctionCall,
    "function_call_output": CallOutput,
    "custom_tool_call": CustomCall,
    "custom_tool_call_output": CallOutput,
    "tool_search_call": SearchCall,
    "tool_search_output": LoadedTools,
    "additional_tools": LoadedTools,
}


_AnyItem = Annotated[Item, by_type(_ITEMS, untyped="message")]
_ITEM: TypeAdapter[Item] = TypeAdapter(_AnyItem)


def _read_history(sent: list[object]) -> list[object]:
    """Read every item leniently, except a final message. The field names any error that remains."""
    read = list(sent)
    with suppress(ValidationError):
        for index, given in enumerate(sent):
            item = _ITEM.validate_python(given, context=LENIENT)
            if index < len(sent) - 1 or not isinstance(item, Message):
                read[index] = item
    return read


class Input(BodyFields):
    input: Annotated[Many[_AnyItem], BeforeValidator(_read_history)]

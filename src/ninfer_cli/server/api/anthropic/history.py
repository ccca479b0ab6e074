"""Builds a conversation from the system prompt, messages and tools of a Messages request."""

from ninfer_cli.server.api.anthropic import blocks
from ninfer_cli.server.api.anthropic.request import MessagesBody
from ninfer_cli.server.api.common.fields import invalid
from ninfer_cli.server.api.common.transcript import PARAGRAPH, Function, Transcript, definitions, unseal
from ninfer_cli.text.prompt.attachments import Kind, has_mark, join_parts, left_out
from ninfer_cli.text.prompt.messages import Conversation

BILLING_HEADER = "x-anthropic-billing-header:"
"""The start of a line that Claude Code puts first, and changes from one request to the next."""
REMINDER = "<system-reminder>"
ERROR_MARK = "Error: "

_TRAINED_TOOLS = ("bash_", "browser_", "computer_", "memory_", "text_editor_")
"""Tool types that the client runs, but whose schemas only Anthropic's models know."""
_HOSTED_SEARCH = "tool_search_tool_"


def conversation_of(body: MessagesBody, *, vision: bool) -> Conversation:
    if not body.messages:
        raise invalid("messages", "must not be empty")
    reader = _Reader(body.tools, vision)
    reader.instructions(body.system)
    for index, turn in enumerate(body.messages):
        reader.where = f"messages[{index}]" if turn.role == "user" else None
        # An agent would resend what is refused, so its model is told of the gap instead.
        reader.lenient = bool(body.tools) or index < len(body.messages) - 1
        {"system": reader.instructions, "user": reader.user, "assistant": reader.assistant}[turn.role](turn.content)
    return reader.transcript.conversation(reader.listed.values(), reader.unlisted.values())


class _Reader:
    def __init__(self, tools: list[blocks.ToolParam], vision: bool) -> None:
        self.transcript = Transcript(vision=vision)
        self.where: str | None = None
        """The path of the message being read, if it may hold images and video."""
        self.lenient = True
        self.listed: dict[str, Function] = {}
        self.unlisted: dict[str, Function] = {}
        self._loaded: set[str] = set()
        """Unlisted tools whose definitions have been written. Each is written once, so a body cannot multiply."""
        loadable = not any(tool.type.startswith(_HOSTED_SEARCH) for tool in tools)
        for index, tool in enumerate(tools):
            where = f"tools[{index}]"
            if tool.type.startswith(_TRAINED_TOOLS):
                problem = f"has the type {tool.type[:40]}, which this model does not know; give an input_schema"
                raise invalid(where, problem)
            if tool.type == "custom":
                if not tool.name or tool.name in self.listed or tool.name in self.unlisted:
                    raise invalid(where, "needs a name that no other tool has")
                (self.unlisted if tool.defer_loading and loadable else self.listed)[tool.name] = tool.function()

    def instructions(self, content: list[blocks.ContentBlock]) -> None:
        join = False
        for block in content:
            text = self._text(block)
            if text.startswith(BILLING_HEADER):
                text = text.partition("\n")[2].lstrip("\r\n")
            if text:
                self.transcript.say("system", text, join=join)
                join = True
            self._mark(block)

    def user(self, content: list[blocks.ContentBlock]) -> None:
        in_tool_round = False
        for block in content or [blocks.Text(type="text", text="")]:
            if isinstance(block, blocks.ToolResult):
                text = self._texts(block.content, optional=True)
                unflagged = block.is_error and "error" not in text[:20].lower()
                self.transcript.result(block.tool_use_id, ERROR_MARK + text if unflagged else text)
                self._mark(*block.content)
                in_tool_round = True
            else:
                # As a user's turn, a reminder would be a new question, before which templates drop all reasoning.
                text = self._text(block, optional=self.lenient)
                reminder = in_tool_round and text.startswith(REMINDER) and not has_mark(text)
                self.transcript.say("system" if reminder else "user", text, join=True)
            self._mark(block)

    def assistant(self, content: list[blocks.ContentBlock]) -> None:
        """Redacted thinking and the records of hosted tools come from another server, and are passed over."""
        for block in content:
            match block:
                case blocks.Text():
                    self.transcript.answer(block.text)
                case blocks.Thinking():
                    self.transcript.think(unseal(block.signature) or block.thinking)
                case blocks.ToolUse():
                    self.transcript.call(block.id, block.name, block.input)
                case blocks.Compaction() if block.content:
                    self.transcript.say("user", block.content, join=True)
            self._mark(block)

    def _mark(self, *content: blocks.ContentBlock) -> None:
        if any(block.cache_control is not None for block in content):
            self.transcript.mark()

    def _texts(self, content: list[blocks.ContentBlock], *headings: str, optional: bool) -> str:
        texts = (self._text(block, optional=optional) for block in content)
        return join_parts(filter(None, (*headings, *texts)), PARAGRAPH)

    def _text(self, block: blocks.ContentBlock, *, optional: bool = True) -> str:
        match block:
            case blocks.Text():
                return block.text
            case blocks.Media() if self.where:
                kind: Kind = "image" if block.type == "image" else "video"
                return self.transcript.attach(kind, block.uri, self.where, optional=optional)
            case blocks.DocumentBlock(source=blocks.MediaSource(type="text" | "content") as source):
                return self._texts(source.content, block.title, block.context, source.data, optional=optional)
            case blocks.DocumentBlock() if self.where:
                return self.transcript.pass_over(block.type, self.where, optional=optional)
            case blocks.SearchResult():
                return self._texts(block.content, block.title, block.source, optional=optional)
            case blocks.ToolReference():
                return self._load(block.tool_name)
            case blocks.ToolChange(type="tool_removal"):
                return f"The tool {block.tool.name} is no longer available."
            case blocks.ToolChange(tool=blocks.ChangedTool(definition=blocks.ToolParam(type="custom") as tool)) if (
                tool.name
            ):
                if tool.name not in self.listed:
                    self.unlisted[tool.name] = tool.function()
                    self._loaded.discard(tool.name)
                return self._load(tool.name)
            case blocks.ToolChange():
                return self._load(block.tool.name) if block.tool.name else ""
        return left_out(block.type)

    def _load(self, name: str) -> str:
        if name in self.listed or name in self._loaded:
            return f"The tool {name} is available, as defined above."
        if name not in self.unlisted:
            return f"The tool {name} is not available."
        self._loaded.add(name)
        return definitions([self.unlisted[name]])

"""Tools, calls and results as message text, for chat templates that show none of them."""

import json
from collections.abc import Sequence
from typing import Any

from ninfer_cli.text.forms import form_of
from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.prompt.messages import Message


def with_tools_as_text(messages: list[Message], tools: Sequence[dict[str, Any]], syntax: Syntax) -> list[Message]:
    """The messages, with the tools and an example of a call added to the system message."""
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    example = form_of(syntax).write({"name": "tool_name", "arguments": {"parameter": "value"}}, syntax)
    text = f"You can call these tools:\n<tools>\n{listed}\n</tools>\n\nTo call a tool, answer in this form:\n{example}"
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}".lstrip()}, *messages[1:]]


def with_calls_as_text(message: Message, syntax: Syntax) -> Message:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": form_of(syntax).write_message(message["content"], functions, syntax)}


def with_result_as_text(message: Message, syntax: Syntax) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"{syntax.result_open}\n{message['content']}\n{syntax.result_close}"}

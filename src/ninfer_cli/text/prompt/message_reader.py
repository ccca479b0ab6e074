"""Reads chat messages in the dialects that clients write, and gives each the same shape."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.json import as_text
from ninfer_cli.text.prompt.attachments import Attachment, Attachments, Kind, left_out

_MEDIA_TYPES: dict[str, Kind] = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
_MEDIA_ROLES = ("user", "tool")
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
"""Each type of text part has its text under this key."""
_REASONING_TYPES = ("thinking", "reasoning")
_ROLE_KEYS = {
    "system": (),
    "developer": (),
    "user": (),
    "assistant": ("reasoning_content", "reasoning", "refusal", "tool_calls", "function_call"),
    "tool": ("tool_call_id",),
    "function": (),
}
CACHE_KEYS = ("cache_control", "prompt_cache_breakpoint")
_METADATA_KEYS = {"id", "status", "annotations", "citations", "logprobs", "audio", "parsed", *CACHE_KEYS}
_METADATA_KEYS |= {"reasoning_details", "thinking_blocks", "provider_specific_fields"}
"""Keys that client libraries leave on messages and parts, and that say nothing to the model."""


class MessageError(NinferError):
    """A member of a conversation cannot be read. `where` is its path."""

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(f"{where} {problem}")
        self.where = where


class MessageReader:
    """Only new messages are refused for what they hold: the last, unless it is a tool's result, and new instructions.

    Clients resend the others on every turn, so a refusal would end the conversation. There, a value of the wrong type
    is read as its JSON text, and a part of an unknown type becomes a line that says what was left out.
    """

    def __init__(self, attachments: Iterable[Attachment] = ()) -> None:
        self.attached = Attachments(attachments)
        self.lenient = False
        """Whether the current message is an earlier one or a tool's result, which is never refused."""

    def read(self, messages: Sequence[object]) -> list[dict[str, Any]]:
        answered = any(isinstance(one, dict) and one.get("role") == "assistant" for one in messages)
        return [
            self._message(one, f"messages[{index}]", last=index == len(messages) - 1, answered=answered)
            for index, one in enumerate(messages)
        ]

    def attach(self, kind: Kind, source: str, where: str) -> str:
        """Give the text that stands for an image or a video."""
        return self.attached.mark(kind, source, where)

    def pass_over(self, kind: str, where: str) -> str:
        """Give the text that stands for a part of any other type."""
        if not self.lenient:
            raise MessageError(f"{where}.type", f"must be one of text, {', '.join(_MEDIA_TYPES)}")
        return left_out(kind)

    def check_keys(self, members: dict[str, Any], allowed: Collection[str], where: str) -> None:
        """Refuse a key that may be misspelt, since its value would be lost."""
        for key, value in members.items():
            if value is not None and key not in allowed and key not in _METADATA_KEYS:
                raise MessageError(where, f"has the unknown key {str(key)[:40]!r}; it may have {', '.join(allowed)}")

    def _message(self, given: object, where: str, *, last: bool, answered: bool) -> dict[str, Any]:
        if not isinstance(given, dict):
            raise MessageError(where, "must be an object")
        role = given.get("role")
        if not isinstance(role, str) or role not in _ROLE_KEYS:
            raise MessageError(f"{where}.role", f"must be one of {', '.join(_ROLE_KEYS)}")
        keys = ("role", "content", "name", "images", *_ROLE_KEYS[role])
        self.check_keys(given, keys, where)
        role = "tool" if role == "function" else role
        new = last or (role in ("system", "developer") and not answered)
        self.lenient = role == "tool" or not new
        if "content" not in given and role != "assistant" and not self.lenient:
            raise MessageError(f"{where}.content", "must be a string or an array of parts")

        images = self._ollama_images(given.get("images"), f"{where}.images", role)
        text, thoughts = self._content(given.get("content"), f"{where}.content", role)
        message: dict[str, Any] = {"role": role, "content": images + text}
        for key in ("name", "reasoning_content", "tool_call_id"):
            if key in keys and given.get(key) is not None:
                message[key] = self._string(given[key], f"{where}.{key}")
        if role == "assistant":
            message["content"] = text or self._string(given.get("refusal") or "", f"{where}.refusal")
            if not message.get("reasoning_content") and (reasoning := given.get("reasoning") or thoughts):
                message["reasoning_content"] = self._string(reasoning, f"{where}.reasoning")
            legacy, where = given.get("function_call"), f"{where}.tool_calls"
            if calls := self._array(given.get("tool_calls"), where) or ([legacy] if legacy else []):
                message["tool_calls"] = [self._call(call, f"{where}[{index}]") for index, call in enumerate(calls)]
        return message

    def _content(self, content: object, where: str, role: str) -> tuple[str, str]:
        """Give the text and the reasoning."""
        if not isinstance(content, list):
            return "" if content is None else self._string(content, where, "a string or an array of parts"), ""
        texts: list[str] = []
        thoughts: list[str] = []
        for index, part in enumerate(content):
            at = f"{where}[{index}]"
            if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
                texts.append(self._string(part, at, "an object with a type"))
            elif key := _TEXT_KEYS.get(kind):
                self.check_keys(part, ("type", key), at)
                texts.append(self._string(part.get(key), f"{at}.{key}"))
            elif kind in _REASONING_TYPES:
                thoughts.append(self._string(part.get(kind) or part.get("text") or "", f"{at}.{kind}"))
            elif kind in _MEDIA_TYPES:
                self.check_keys(part, ("type", kind), at)
                texts.append(self._media(kind, part.get(kind), at, role))
            elif role != "assistant" or not self.lenient:  # In its own reply, the model would learn to write the line.
                texts.append(self.pass_over(kind, at))
        return "".join(texts), "".join(thoughts)

    def _media(self, kind: str, source: object, where: str, role: str) -> str:
        source = source.get("url") if isinstance(source, dict) else source
        if isinstance(source, str) and role in _MEDIA_ROLES:
            return self.attach(_MEDIA_TYPES[kind], source, where)
        if self.lenient:
            return "" if role == "assistant" else left_out(_MEDIA_TYPES[kind])
        if role in _MEDIA_ROLES:
            raise MessageError(f"{where}.{kind}", 'must be a string, or an object such as {"url": "data:..."}')
        raise MessageError(where, "is an image or a video, which only a user or tool message may have; move it")

    def _ollama_images(self, images: object, where: str, role: str) -> str:
        texts = (self._string(image, where, "an array of strings in base64") for image in self._array(images, where))
        uris = (text if text.startswith("data:") else f"data:;base64,{text}" for text in texts)
        return "".join(self._media("image", uri, where, role) for uri in uris)

    def _call(self, value: object, where: str) -> dict[str, Any]:
        """The arguments stay a string if they came as one."""
        call = function = self._members(value, where)
        identity = {} if call.get("id") is None else {"id": self._string(call["id"], f"{where}.id")}
        if isinstance(custom := call.get("custom"), dict):
            function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
        elif "function" in call:
            where += ".function"
            function = self._members(call["function"], where)
        name, arguments = self._string(function.get("name"), f"{where}.name"), function.get("arguments")
        if not isinstance(arguments, dict | None):
            arguments = self._string(arguments, f"{where}.arguments", "an object, or JSON in a string")
        return {**identity, "type": "function", "function": {"name": name, "arguments": arguments or {}}}

    def _members(self, call: object, where: str) -> dict[str, Any]:
        return call if isinstance(call, dict) else {"arguments": self._mistyped(call, where, "an object")}

    def _array(self, value: object, where: str) -> list[Any]:
        if isinstance(value, list | None):
            return value or []
        self._mistyped(value, where, "an array")
        return [value] if value else []

    def _string(self, value: object, where: str, wanted: str = "a string") -> str:
        return value if isinstance(value, str) else self._mistyped(value, where, wanted)

    def _mistyped(self, value: object, where: str, wanted: str) -> str:
        if not self.lenient:
            raise MessageError(where, f"must be {wanted}")
        return as_text(value)

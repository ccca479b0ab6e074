"""From the messages that chat clients send, and send back, to those that a conversation holds."""

from typing import Any

from ninfer_cli.server.errors import ApiError
from ninfer_cli.server.openai_fields import invalid
from ninfer_cli.text.attachments import Attachments
from ninfer_cli.text.messages import MEDIA_TYPES, Conversation, Message, attach_part, parse_conversation

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
"""Where each type of part has its text."""
_REASONING_TYPES = ("thinking", "reasoning")
_OTHER_MEDIA_TYPES = ("input_audio", "audio_url", "file")
_CACHE_KEYS = ("cache_control", "prompt_cache_breakpoint")


def conversation_of(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> Conversation:
    attached = Attachments()
    plain = [_message(message, f"messages[{index}]", attached) for index, message in enumerate(messages)]
    markers = [index for index, message in enumerate(messages) if _marked(message)]
    return parse_conversation(plain, tools, markers, attachments=attached)


def _message(given: dict[str, Any], where: str, attached: Attachments) -> Message:
    """Members that say nothing to the model, such as `annotations`, are dropped."""
    role = given.get("role")
    if role not in _ROLES:
        raise invalid(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
    content = given.get("content")
    if content is None and role not in ("assistant", "tool", "function"):
        raise invalid(f"{where}.content", "is missing")
    text, reasoning = _content(content, f"{where}.content", attached)
    if given.get("images"):
        text = _ollama_images(given["images"], f"{where}.images", attached) + text
    message: Message = {"role": "tool" if role == "function" else role, "content": text}
    if given.get("name"):
        message["name"] = given["name"]
    if role == "tool":
        message["tool_call_id"] = given.get("tool_call_id")
    elif role == "assistant":
        message["content"] = text or given.get("refusal") or ""
        message["reasoning_content"] = given.get("reasoning_content") or given.get("reasoning") or reasoning or None
        legacy = given.get("function_call")
        message["tool_calls"] = given.get("tool_calls") or ([legacy] if legacy else None)
    return message


def _content(content: object, where: str, attached: Attachments) -> tuple[str, str]:
    """The text and the reasoning."""
    if isinstance(content, str | None):
        return content or "", ""
    if not isinstance(content, list):
        raise invalid(where, "must be a string or an array of parts")
    texts: list[str] = []
    thoughts: list[str] = []
    for index, part in enumerate(content):
        at = f"{where}[{index}]"
        if isinstance(part, str):
            texts.append(part)
        elif not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
            raise invalid(at, "must be an object with a type")
        elif kind in _TEXT_KEYS:
            texts.append(_string(part.get(_TEXT_KEYS[kind]), f"{at}.{_TEXT_KEYS[kind]}"))
        elif kind in _REASONING_TYPES:
            thoughts.append(_string(part.get(kind) or part.get("text") or "", f"{at}.{kind}"))
        elif kind in MEDIA_TYPES:
            texts.append(attach_part(part, at, attached))
        elif kind in _OTHER_MEDIA_TYPES:
            raise ApiError(400, "invalid_media", f"{at} has the type {kind}, which the model cannot read", at)
        else:
            raise invalid(f"{at}.type", 'must be "text", "image_url" or "video_url"')
    return "".join(texts), "".join(thoughts)


def _ollama_images(images: object, where: str, attached: Attachments) -> str:
    if not isinstance(images, list) or not all(isinstance(image, str) for image in images):
        raise invalid(where, "must be an array of strings in base64")
    uris = (image if image.startswith("data:") else f"data:;base64,{image}" for image in images)
    return "".join(attached.mark("image", uri, where) for uri in uris)


def _marked(message: dict[str, Any]) -> bool:
    content = message.get("content")
    holders = [message, *content] if isinstance(content, list) else [message]
    return any(holder.get(key) for holder in holders if isinstance(holder, dict) for key in _CACHE_KEYS)


def _string(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise invalid(where, "must be a string")
    return value

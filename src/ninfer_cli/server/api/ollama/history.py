"""Puts Ollama's messages in the shape of chat completions."""

from collections import defaultdict, deque

from ninfer_cli.server.api.common.fields import Json


def as_chat_messages(messages: list[Json]) -> list[Json]:
    """Ollama's clients name a result's tool, and may drop a call's id. Each result gets the id of its call."""
    translated = []
    unanswered: defaultdict[str, deque[object]] = defaultdict(deque)
    for position, given in enumerate(messages):
        message = {"content": "", **given, "reasoning_content": given.get("thinking")}
        if isinstance(role := message.get("role"), str):
            message["role"] = role.lower()
        if isinstance(calls := message.get("tool_calls"), list):
            message["tool_calls"] = calls = [_with_id(call, f"call_{position}_{at}") for at, call in enumerate(calls)]
            unanswered.clear()
            for call in calls:
                if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
                    unanswered[str(function.get("name"))].append(call["id"])
        if message.get("role") == "tool" and isinstance(name := given.get("tool_name") or given.get("name"), str):
            own_call = unanswered[name].popleft() if unanswered[name] else None
            message |= {"name": name, "tool_call_id": given.get("tool_call_id") or own_call}
        translated.append(message)
    return translated


def _with_id(call: object, id: str) -> object:
    return call | {"id": call.get("id") or id} if isinstance(call, dict) else call

"""A reply as a Messages response, whole or as events."""

import json
import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Any

from ninfer_cli.server.api.common.transcript import seal
from ninfer_cli.server.http.sse import KEEP_ALIVE, frame
from ninfer_cli.server.response_stream import Answer, Outcome, ReplyDelta, ResponseStream

PING = KEEP_ALIVE + frame({"type": "ping"}, "ping")
OPEN_SIGNATURE = "ninfer"
"""The signature of thinking that is shown. Clients drop a block that has none."""

_STOP_REASONS = {
    "stop-string": "stop_sequence",
    "output-limit": "max_tokens",
    "context-capacity": "model_context_window_exceeded",
}


def whole_message(answer: Answer, model: str, *, hide_thinking: bool) -> dict[str, Any]:
    content: list[dict[str, Any]] = []
    if answer.reasoning:
        shown, signature = ("", seal(answer.reasoning)) if hide_thinking else (answer.reasoning, OPEN_SIGNATURE)
        content.append({"type": "thinking", "thinking": shown, "signature": signature})
    if answer.text:
        content.append({"type": "text", "text": answer.text})
    content += [_tool_use(call.name, json.loads(call.arguments) if call.done else {}) for call in answer.calls]
    return _message(model, content, _final_usage(answer.outcome)) | _ending(answer.outcome)


class MessageEvents:
    """One block is open at a time, and ends when another kind of output begins."""

    def __init__(self, model: str, *, hide_thinking: bool) -> None:
        self._model = model
        self._hide_thinking = hide_thinking
        self._hidden: list[str] = []
        self._index = -1
        self._open: str | None = None

    async def frames(self, stream: ResponseStream) -> AsyncIterator[str]:
        """The message starts when it leaves the queue, since only then are its cached tokens known."""
        started = False
        async for _, event in stream:
            if isinstance(event, ReplyDelta):
                yield "".join(self._piece(event))
            elif isinstance(event, Outcome):
                yield self._close()
                yield _event("message_delta", delta=_ending(event), usage=_final_usage(event))
                yield _event("message_stop")
            elif not started:
                started = True
                yield _event("message_start", message=_message(self._model, [], _usage(event.total, event.cached)))

    def _piece(self, piece: ReplyDelta) -> Iterator[str]:
        if piece.reasoning:
            if self._open != "thinking":
                yield self._begin({"type": "thinking", "thinking": "", "signature": ""})
            if self._hide_thinking:
                self._hidden.append(piece.reasoning)
            else:
                yield self._delta("thinking_delta", "thinking", piece.reasoning)
        if piece.text:
            if self._open != "text":
                yield self._begin({"type": "text", "text": ""})
            yield self._delta("text_delta", "text", piece.text)
        for call in piece.calls:
            if call.name is not None:
                yield self._begin(_tool_use(call.name, {}))
            if call.arguments:
                yield self._delta("input_json_delta", "partial_json", call.arguments)
            if call.done:
                yield self._close()

    def _begin(self, block: dict[str, Any]) -> str:
        closing = self._close()
        self._index += 1
        self._open = block["type"]
        return closing + _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind: str, key: str, text: str) -> str:
        return _event("content_block_delta", index=self._index, delta={"type": kind, key: text})

    def _close(self) -> str:
        kind, self._open = self._open, None
        stop = _event("content_block_stop", index=self._index) if kind else ""
        if kind != "thinking":
            return stop
        signature = seal("".join(self._hidden)) if self._hide_thinking else OPEN_SIGNATURE
        self._hidden.clear()
        return self._delta("signature_delta", "signature", signature) + stop


def _event(kind: str, **members: object) -> str:
    return frame({"type": kind, **members}, kind)


def _message(model: str, content: list[dict[str, Any]], usage: dict[str, Any]) -> dict[str, Any]:
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": None,
        "stop_sequence": None,
        "usage": usage,
    }


def _tool_use(name: str, arguments: object) -> dict[str, Any]:
    return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": name, "input": arguments}


def _ending(outcome: Outcome) -> dict[str, Any]:
    if outcome.made_calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    return {"stop_reason": _STOP_REASONS.get(outcome.finish_reason, "end_turn"), "stop_sequence": outcome.stop_string}


def _usage(prompt: int, cached: int, output: int = 0) -> dict[str, Any]:
    """Clients add the three input counts to learn how full the context is."""
    return {
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": output,
    }


def _final_usage(outcome: Outcome) -> dict[str, Any]:
    usage = _usage(outcome.prompt_tokens, outcome.cached_tokens, outcome.completion_tokens)
    return usage | {"output_tokens_details": {"thinking_tokens": outcome.reasoning_tokens}}

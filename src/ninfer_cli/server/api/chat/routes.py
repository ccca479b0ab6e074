"""OpenAI's chat completions."""

import secrets

from fastapi import APIRouter
from starlette.requests import Request as Http
from starlette.responses import Response

from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.server.api.chat.request import ChatBody
from ninfer_cli.server.api.common.choices import (
    Json,
    chunks,
    envelope,
    finish_reason,
    json_response,
    token_logprobs,
    totals,
)
from ninfer_cli.server.http.sse import EventStream
from ninfer_cli.server.response_stream import Answer, ReplyDelta
from ninfer_cli.server.served_model import ServedModel
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from ninfer_cli.text.tools.calls import CallDelta

router = APIRouter()


@router.post("/v1/chat/completions")
@router.post("/chat/completions")
async def chat_completions(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, ChatBody)
    request = await body.prepare(served)
    stream = served.start(http, request, body.n)
    if body.stream:
        head = envelope("chatcmpl", "chat.completion.chunk", served)
        deltas, padded = _Deltas(served.tokenizer), served.options.usage_chunk_choice
        return EventStream(stream, chunks(stream, body, head, deltas, usage_choice=padded))
    head = envelope("chatcmpl", "chat.completion", served)
    answers = await stream.collect()

    def completion() -> Json:
        choices = [_choice(index, answer, request) for index, answer in enumerate(answers)]
        return {**head, "choices": choices, **totals([answer.outcome for answer in answers], body.n)}

    return await json_response(served, completion)


def _choice(index: int, answer: Answer, request: Request) -> Json:
    message: Json = {"role": "assistant", "content": answer.text, "refusal": None}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.calls:
        message["content"] = answer.text or None
        message["tool_calls"] = [_call(call.name, call.arguments) for call in answer.calls]
    logprobs = None
    if request.settings.top_logprobs is not None:
        logprobs = {"content": token_logprobs(answer.logprobs, request.tokenizer), "refusal": None}
    return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason(answer.outcome)}


def _call(name: str, arguments: str) -> Json:
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


class _Deltas:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def opening(self, index: int) -> Json:
        return {"index": index, "delta": {"role": "assistant", "content": None}, "finish_reason": None}

    def middle(self, index: int, piece: ReplyDelta) -> Json | None:
        delta: Json = {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.text:
            delta["content"] = piece.text
        if piece.calls and (calls := _call_deltas(piece.calls)):
            delta["tool_calls"] = calls
        choice = {"index": index, "delta": delta, "finish_reason": None}
        if piece.logprobs:
            choice["logprobs"] = {"content": token_logprobs(piece.logprobs, self._tokenizer), "refusal": None}
        return choice if delta or piece.logprobs else None

    def blank(self, index: int) -> Json:
        return {"index": index, "delta": {}, "finish_reason": None}


def _call_deltas(deltas: tuple[CallDelta, ...]) -> list[Json]:
    """One entry for each call: some clients mishandle an index that comes twice in a chunk."""
    calls: dict[int, Json] = {}
    for delta in deltas:
        if delta.name is not None:
            calls[delta.index] = {"index": delta.index, **_call(delta.name, delta.arguments)}
        elif delta.arguments:
            call = calls.setdefault(delta.index, {"index": delta.index, "function": {"arguments": ""}})
            call["function"]["arguments"] += delta.arguments
    return list(calls.values())

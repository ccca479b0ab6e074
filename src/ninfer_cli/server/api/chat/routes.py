"""OpenAI's chat completions."""

import secrets
from collections import defaultdict
from functools import partial

from fastapi import APIRouter, Response
from starlette.requests import Request as Http
from starlette.responses import JSONResponse

from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.server.api.chat.reasoning import ReasoningPlacer
from ninfer_cli.server.api.chat.request import ChatBody
from ninfer_cli.server.api.common.choices import finish_reason, respond, token_logprobs
from ninfer_cli.server.api.common.fields import Json
from ninfer_cli.server.response_stream import Answer, ReplyDelta
from ninfer_cli.server.served_model import ServedModel
from ninfer_cli.text.tools.calls import CallDelta

router = APIRouter()


@router.post("/v1/chat/completions")
@router.post("/chat/completions")
async def chat_completions(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, ChatBody)
    [request] = body.scoring([await body.prepare(served)])
    stream = served.start(http, request, body.n)
    return await respond(served, stream, body, _ChatChoices(request), partial(body.scored_prompt, request))


@router.post("/v1/chat/completions/input_tokens")
@router.post("/chat/completions/input_tokens")
async def count_input_tokens(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, ChatBody)
    conversation, settings = await served.work(body.translate, served.tokenizer, served.card.vision)
    return JSONResponse(
        {"object": "response.input_tokens", "input_tokens": await served.count(conversation, **settings)}
    )


def _call(name: str, arguments: str) -> Json:
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


class _ChatChoices:
    id_prefix, chunk_object, whole_object = "chatcmpl", "chat.completion.chunk", "chat.completion"

    def __init__(self, request: Request) -> None:
        self._tokenizer = request.tokenizer
        self._scored = request.settings.top_logprobs is not None
        self._placers: dict[int, ReasoningPlacer] = defaultdict(partial(ReasoningPlacer, request))

    def opening(self, index: int) -> Json:
        return {"index": index, "delta": {"role": "assistant", "content": None}, "finish_reason": None}

    def middle(self, index: int, piece: ReplyDelta) -> Json | None:
        delta: Json = {}
        reasoning, text = self._placers[index].place(piece.reasoning, piece.text, calls=bool(piece.calls))
        if reasoning:
            delta["reasoning_content"] = reasoning
        if text:
            delta["content"] = text
        if piece.calls and (calls := _call_deltas(piece.calls)):
            delta["tool_calls"] = calls
        choice = {"index": index, "delta": delta, "finish_reason": None}
        if piece.logprobs:
            choice["logprobs"] = {"content": token_logprobs(piece.logprobs, self._tokenizer), "refusal": None}
        return choice if delta or piece.logprobs else None

    def blank(self, index: int) -> Json:
        return {"index": index, "delta": {}, "finish_reason": None}

    def finished(self, index: int, answer: Answer) -> Json:
        reasoning, text = self._placers[index].place(answer.reasoning, answer.text, calls=bool(answer.calls))
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if answer.calls:
            message["content"] = text or None
            message["tool_calls"] = [_call(call.name, call.arguments) for call in answer.calls]
        logprobs = None
        if self._scored:
            logprobs = {"content": token_logprobs(answer.logprobs, self._tokenizer), "refusal": None}
        reason = finish_reason(answer.outcome)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reason}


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

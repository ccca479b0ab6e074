"""Ollama's responses to chat and generate requests: one object, or a line of JSON for each piece."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence

from ninfer_cli.base.json import repaired
from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.request.reply import TokenLogprob
from ninfer_cli.server.api.common.choices import finish_reason, token_logprobs
from ninfer_cli.server.api.common.fields import Json
from ninfer_cli.server.api.ollama.descriptions import timestamp
from ninfer_cli.server.http.bodies import loads_with_odd_numbers
from ninfer_cli.server.http.sse import json_line
from ninfer_cli.server.response_stream import Answer, Outcome, ReplyDelta, ResponseStream

CHAT, GENERATE = "/api/chat", "/api/generate"


def piece(path: str, model: str, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
    """An unfinished response to `CHAT` or `GENERATE`."""
    extras = {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}
    said = (
        {"message": {"role": "assistant", "content": text, **extras}} if path == CHAT else {"response": text, **extras}
    )
    return {"model": model, "created_at": timestamp(), **said, "done": False}


def without_prompt(path: str, model: str, *, loaded: bool = True) -> Json:
    """The response to a request that only loads a model, or unloads it."""
    return piece(path, model) | {"done": True, "done_reason": "load" if loaded else "unload"}


class OllamaReply:
    """`began` is the request's arrival, by `time.perf_counter`."""

    def __init__(self, path: str, model: str, request: Request, began: float, *, with_context: bool) -> None:
        self._path = path
        self._model = model
        self._request = request
        self._began = began
        self._with_context = with_context

    def whole(self, answer: Answer) -> Json:
        calls = [_call(index, call.name, call.arguments) for index, call in enumerate(answer.calls) if call.done]
        said = self._piece(answer.text, answer.reasoning, calls, answer.logprobs)
        return said | self._ending(answer.outcome, answer.token_ids)

    async def lines(self, stream: ResponseStream) -> AsyncIterator[str]:
        """A call is sent once it is complete, as its arguments are an object. One that is cut short is never sent."""
        token_ids: list[int] = []
        name, arguments = "", list[str]()
        async for _, event in stream:
            if isinstance(event, Outcome):
                yield json_line(piece(self._path, self._model) | self._ending(event, token_ids))
            elif isinstance(event, ReplyDelta):
                token_ids += event.token_ids
                calls = []
                for delta in event.calls:
                    if delta.name is not None:
                        name, arguments = delta.name, []
                    arguments.append(delta.arguments)
                    if delta.done:
                        calls.append(_call(delta.index, name, "".join(arguments)))
                if event.text or event.reasoning or calls:
                    yield json_line(self._piece(event.text, event.reasoning, calls, event.logprobs))

    def _piece(self, text: str, thinking: str, calls: list[Json], logprobs: Sequence[TokenLogprob]) -> Json:
        scored = {"logprobs": token_logprobs(logprobs, self._request.tokenizer)} if logprobs else {}
        return piece(self._path, self._model, text, thinking, calls) | scored

    def _ending(self, outcome: Outcome, token_ids: list[int]) -> Json:
        context = {"context": self._request.prompt.token_ids + token_ids} if self._with_context else {}
        return {
            "done": True,
            "done_reason": "length" if finish_reason(outcome) == "length" else "stop",
            **context,
            "total_duration": _nanoseconds(time.perf_counter() - self._began),
            "load_duration": 0,
            "prompt_eval_count": outcome.prompt_tokens,
            "prompt_eval_cached_count": outcome.cached_tokens,
            "prompt_eval_duration": _nanoseconds(outcome.prompt_seconds),
            "eval_count": outcome.completion_tokens,
            "eval_duration": _nanoseconds(outcome.decode_seconds),
        }


def _call(index: int, name: str, arguments: str) -> Json:
    function = {"index": index, "name": name, "arguments": _arguments(arguments)}
    return {"id": f"call_{secrets.token_hex(12)}", "function": function}


def _arguments(text: str) -> object:
    """A number that no double holds becomes a string, so that the response stays JSON."""
    return repaired(loads_with_odd_numbers(text, "the call"), "the call", lenient=True)


def _nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(round(seconds * 1e9), 1)

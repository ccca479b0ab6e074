"""llama.cpp's own form of a raw completion."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field
from starlette.requests import Request as Http

from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.request.reply import TokenLogprob
from ninfer_cli.server.api.common.choices import json_response, prompt_progress, token_logprobs
from ninfer_cli.server.api.common.fields import Json
from ninfer_cli.server.api.common.sampling_params import sampling_params
from ninfer_cli.server.api.completions.request import Alternatives, RawFields
from ninfer_cli.server.http.bodies import Many
from ninfer_cli.server.http.sse import EventStream, frame
from ninfer_cli.server.response_stream import Answer, Event, Outcome, ReplyDelta, ResponseStream, collect
from ninfer_cli.server.served_model import ModelCard, ServedModel

MAX_RESPONSE_FIELDS = 64
_STOP_TYPES = {"stop-token": "eos", "stop-string": "word"}

Events = AsyncIterable[tuple[int, Event]]
Last = Callable[[int, Outcome, Request], Json]

router = APIRouter()


class LlamaCompletionBody(RawFields):
    n_probs: Alternatives = 0
    return_tokens: bool = False
    response_fields: Many[Annotated[str, Field(max_length=256)]] = Field([], max_length=MAX_RESPONSE_FIELDS)

    @property
    def alternatives(self) -> int | None:
        return self.n_probs or self.logprobs or None


@router.post("/completion")
@router.post("/completions")
async def completion(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, LlamaCompletionBody)
    requests = await body.prepare(served, top_logprobs=body.alternatives)
    stream = served.start(http, requests, body.n)
    return await respond(served, stream, stream, body)


async def respond(
    served: ServedModel, stream: ResponseStream, events: Events, body: LlamaCompletionBody, *, truncated: bool = False
) -> Response:
    """The response that holds `events`, which come from `stream`. `truncated` says that the prompt was cut."""
    last = partial(_last, model=served.card, truncated=truncated)
    if body.stream:
        return EventStream(stream, _frames(stream, events, body, last))
    answers = await collect(events)

    def results() -> Json | list[Json]:
        found = [
            _selected(_result(index, answer, job.request, body, last), body.response_fields)
            for index, (job, answer) in enumerate(zip(stream.jobs, answers, strict=True))
        ]
        return found if len(found) > 1 else found[0]

    return await json_response(served, results)


async def _frames(stream: ResponseStream, events: Events, body: LlamaCompletionBody, last: Last) -> AsyncIterator[str]:
    """A choice ends with the frame whose `stop` is true. There is no `[DONE]`."""
    counts = [0] * len(stream.jobs)
    async for index, event in events:
        request = stream.jobs[index].request
        if isinstance(event, Outcome):
            yield frame(_selected(last(index, event, request), body.response_fields))
            continue
        data: Json = {"index": index, "content": "", "tokens": [], "stop": False}
        if isinstance(event, ReplyDelta):
            counts[index] += len(event.token_ids)
            data |= {"content": event.text, "tokens": event.token_ids, **_probabilities(event.logprobs, request)}
            if body.timings_per_token:
                data["timings"] = stream.timings(index) | {"predicted_n": counts[index]}
        elif body.return_progress:
            data["prompt_progress"] = prompt_progress(event)
        else:
            continue
        yield frame(data | {"tokens_predicted": counts[index], "tokens_evaluated": len(request.prompt.token_ids)})


def _result(index: int, answer: Answer, request: Request, body: LlamaCompletionBody, last: Last) -> Json:
    return last(index, answer.outcome, request) | {
        "content": answer.text,
        "tokens": answer.token_ids if body.return_tokens else [],
        **_probabilities(answer.logprobs, request),
    }


def _last(index: int, outcome: Outcome, request: Request, *, model: ModelCard, truncated: bool) -> Json:
    return {
        "index": index,
        "content": "",
        "tokens": [],
        "stop": True,
        "stop_type": _STOP_TYPES.get(outcome.finish_reason, "limit"),
        "stopping_word": outcome.stop_string or "",
        "truncated": truncated or outcome.finish_reason == "context-capacity",
        "tokens_predicted": outcome.completion_tokens,
        "tokens_evaluated": outcome.prompt_tokens,
        "tokens_cached": outcome.cached_tokens,
        "model": model.id,
        "prompt": request.prompt.text,
        "generation_settings": _generation_settings(request, model),
        "timings": outcome.timings,
    }


def _generation_settings(request: Request, model: ModelCard) -> Json:
    """The settings in effect, after the server's flags and the preset."""
    sampling, settings = request.sampling, request.settings
    return {
        "n_ctx": model.context,
        "n_predict": -1 if settings.max_new is None else settings.max_new,
        "seed": sampling.seed,
        **sampling_params(sampling),
        "logit_bias": [{"token": token_id, "bias": bias} for token_id, bias in settings.logit_bias.items()],
        "stop": list(settings.stop),
        "ignore_eos": settings.ignore_eos,
        "n_probs": settings.top_logprobs or 0,
    }


def _probabilities(logprobs: Sequence[TokenLogprob], request: Request) -> Json:
    return {"completion_probabilities": token_logprobs(logprobs, request.tokenizer)} if logprobs else {}


def _selected(result: Json, paths: list[str]) -> Json:
    """Keep only the members that `paths` name, if any. A path such as `timings/cache_n` becomes a top-level key."""
    chosen = {}
    for path in paths:
        value: object = result
        for step in path.split("/"):
            value = value.get(step) if isinstance(value, dict) else None
        if value is not None:
            chosen[path] = value
    return chosen if paths else result

"""The response parts that chat and raw completions share."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

from starlette.responses import Response

from ninfer_cli import __version__
from ninfer_cli.engine.request.reply import TokenLogprob
from ninfer_cli.server.api.common.fields import ChoiceFields, Json
from ninfer_cli.server.http.sse import EventStream, frame
from ninfer_cli.server.response_stream import Answer, Outcome, PromptProgress, ReplyDelta, ResponseStream
from ninfer_cli.server.served_model import ServedModel
from ninfer_cli.text.tokens.tokenizer import Tokenizer

MIN_LOGPROB = -9999.0
"""The logprob for a probability of zero, since JSON has no infinity."""


class Choices(Protocol):
    """How a route writes a member of `choices`: `finished` in a whole response, and the others in a chunk."""

    id_prefix: str
    chunk_object: str
    whole_object: str

    def opening(self, index: int) -> Json | None: ...

    def middle(self, index: int, piece: ReplyDelta) -> Json | None:
        """Return None if the delta has nothing to show."""

    def blank(self, index: int) -> Json: ...

    def finished(self, index: int, answer: Answer) -> Json: ...


async def respond(
    served: ServedModel,
    stream: ResponseStream,
    body: ChoiceFields,
    choices: Choices,
    members: Callable[[Answer], Json] = lambda _: {},
) -> Response:
    """OpenAI's response to a chat or raw completion, streamed if the body asks for that.

    A whole response also has the `members` of its first answer.
    """
    head = {
        "id": f"{choices.id_prefix}-{secrets.token_hex(12)}",
        "object": choices.chunk_object if body.stream else choices.whole_object,
        "created": int(time.time()),
        "model": served.card.id,
        "system_fingerprint": f"ninfer-{__version__}-{served.card.format}-{served.card.kv_dtype}",
    }
    if body.stream:
        return EventStream(stream, _chunks(stream, body, head, choices, usage_choice=served.options.usage_chunk_choice))
    answers = await stream.collect()

    def completion() -> Json:
        finished = [choices.finished(index, answer) for index, answer in enumerate(answers)]
        totals = _totals([answer.outcome for answer in answers], body.n)
        return {**head, "choices": finished, **totals, **members(answers[0])}

    return await json_response(served, completion)


async def json_response(served: ServedModel, build: Callable[[], object]) -> Response:
    """A JSON response of any size. `iterencode` lets other threads run, where `dumps` would hold the GIL throughout."""
    encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
    content = await served.work(lambda: "".join(encoder.iterencode(build())).encode())
    return Response(content, media_type="application/json")


async def _chunks(
    stream: ResponseStream, body: ChoiceFields, head: Json, choices: Choices, *, usage_choice: bool
) -> AsyncIterator[str]:
    """OpenAI's SSE chunks, the last with `timings`. `usage_choice` is for clients that need a choice in each."""
    indices = range(len(stream.jobs))
    for index in indices:
        if opening := choices.opening(index):
            yield frame({**head, "choices": [opening]})
    timed = body.timings_per_token
    counts = [0 for _ in indices]
    outcomes = {}
    async for index, event in stream:
        if isinstance(event, ReplyDelta):
            choice = choices.middle(index, event)
            if timed:
                counts[index] += len(event.token_ids)
                timings = stream.timings(index) | {"predicted_n": counts[index]}
                yield frame({**head, "choices": [choice or choices.blank(index)], "timings": timings})
            elif choice:
                yield frame({**head, "choices": [choice]})
        elif isinstance(event, Outcome):
            outcomes[index] = event
            choice = choices.blank(index) | {"finish_reason": finish_reason(event)}
            yield frame({**head, "choices": [choice], "timings": event.timings})
        elif body.return_progress:
            yield frame({**head, "choices": [choices.blank(index)], "prompt_progress": prompt_progress(event)})
    if body.stream_options.include_usage:
        padding = [choices.blank(0)] if usage_choice else []
        yield frame({**head, "choices": padding, **_totals([outcomes[index] for index in indices], body.n)})
    yield "data: [DONE]\n\n"


def finish_reason(outcome: Outcome) -> str:
    if outcome.finish_reason in ("output-limit", "context-capacity"):
        return "length"
    return "tool_calls" if outcome.made_calls else "stop"


def _totals(outcomes: Sequence[Outcome], n: int) -> Json:
    """A prompt counts once, however many choices it has. The timings are the first choice's."""
    prompt = sum(outcome.prompt_tokens for outcome in outcomes[::n])
    completion = sum(outcome.completion_tokens for outcome in outcomes)
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(outcome.cached_tokens for outcome in outcomes[::n])},
        "completion_tokens_details": {"reasoning_tokens": sum(outcome.reasoning_tokens for outcome in outcomes)},
    }
    return {"usage": usage, "timings": outcomes[0].timings}


def prompt_progress(progress: PromptProgress) -> Json:
    milliseconds = round(1000 * progress.seconds)
    return {"total": progress.total, "cache": progress.cached, "processed": progress.processed, "time_ms": milliseconds}


def token_logprobs(logprobs: Sequence[TokenLogprob], tokenizer: Tokenizer) -> list[Json]:
    """Logprobs in the shape of chat completions, with llama.cpp's `id`."""

    def entry(token_id: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token_id)
        spelling = data.decode(errors="replace")
        return {"id": token_id, "token": spelling, "bytes": list(data), "logprob": max(logprob, MIN_LOGPROB)}

    return [
        entry(sampled.token_id, sampled.log_probability) | {"top_logprobs": [entry(*other) for other in sampled.best]}
        for sampled in logprobs
    ]

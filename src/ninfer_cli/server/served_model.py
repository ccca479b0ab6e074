"""The loaded model as routes use it. A route goes like this:

served = ServedModel.of(http)
body = await served.read(http, Body)
request = await served.prepare(await served.work(conversation_of, body), max_new=body.max_tokens)
stream = served.start(http, request)
if body.stream:
    return EventStream(stream, frames_of(stream))
return JSONResponse(reply_of(await stream.collect()))
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar, TypeVarTuple

from starlette.requests import Request as Http

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.summary import summarise
from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.frontend import Frontend, Request
from ninfer_cli.engine.request.settings import Settings, settings_for
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.engine.service.job import Job
from ninfer_cli.engine.service.worker import QueueTimeoutError, Service, ServiceStats, StepOutputs
from ninfer_cli.model import read_config
from ninfer_cli.server.http.bodies import Body, parse_body
from ninfer_cli.server.http.body_queue import TURNS, BodyQueue, end_turn
from ninfer_cli.server.http.context import RequestContext
from ninfer_cli.server.http.errors import ApiError, as_api_error, vision_disabled
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.response_stream import ResponseStream
from ninfer_cli.text.grammar.schemas import GrammarError
from ninfer_cli.text.prompt.messages import Conversation
from ninfer_cli.text.tokens.length_check import ContextOverflowError, FarTooLongError, check_length_early

WORKERS = 4
SMALL_BODY_BYTES = 8192
"""A body up to this size is parsed sooner than it could be handed to a thread."""
FALLBACKS = "fallbacks"
"""A keyword of `prepare` with a protocol's own defaults: settings for what neither the request nor a flag gives."""

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


@dataclass(frozen=True)
class Loaded:
    artifact: Artifact
    frontend: Frontend
    runtime: Runtime
    on_gpu: bool


@dataclass(frozen=True)
class ModelCard:
    id: str
    """The public name."""
    file: str
    created: int
    """When the model was loaded, in Unix time."""
    context: int
    """The context that is served, in tokens."""
    native_context: int
    slots: int
    kv_dtype: str
    drafter: str | None
    vocab_size: int
    hidden_size: int
    parameters: int
    bytes: int
    format: str
    """The weight format that holds most of the bytes."""
    vision: bool
    embeds: bool
    """Whether it is an embedding model, which writes no text."""

    @classmethod
    def of(cls, artifact: Artifact, runtime: Runtime, id: str | None) -> Self:
        summary = summarise(artifact)
        text = summary["components"]["text"]
        return cls(
            id=id or artifact.name,
            file=artifact.path.name,
            created=int(time.time()),
            context=runtime.max_context,
            native_context=runtime.native_context,
            slots=runtime.slots,
            kv_dtype=runtime.kv_dtype,
            drafter=runtime.drafter,
            vocab_size=runtime.vocab_size,
            hidden_size=read_config(artifact).hidden_size,
            parameters=text["values"],
            bytes=text["bytes"],
            format=summary["formats"][0]["format"],
            vision=runtime.vision is not None,
            embeds=artifact.pooling is not None,
        )


class ServedModel:
    """Only the event loop may use it. Routes are reached only when the model is ready and the key is right."""

    def __init__(self, loaded: Loaded, options: ServerOptions, loop: asyncio.AbstractEventLoop) -> None:
        self.card = ModelCard.of(loaded.artifact, loaded.runtime, options.model_id)
        self.tokenizer = loaded.frontend.tokenizer
        self.loaded = loaded
        self.options = options
        self.service = Service(
            loaded.runtime,
            self._publish,
            max_pending=options.max_pending_requests,
            pending_seconds=options.pending_timeout_ms / 1000,
        )
        self.body_queue = BodyQueue(options.max_request_mib)
        self._frontend = loaded.frontend
        self._loop = loop
        self._workers = ThreadPoolExecutor(WORKERS + TURNS, "prepare")
        """Large requests use at most `TURNS` of these threads."""
        self._media_workers = ThreadPoolExecutor(WORKERS, "media")
        """Media has its own threads, so that text does not wait behind a download or a video."""
        self._readers: dict[Job, tuple[ResponseStream, int]] = {}
        self._pending_stats: set[asyncio.Future[ServiceStats]] = set()
        self._closed: ApiError | None = None

    @staticmethod
    def of(http: Http) -> "ServedModel":
        served: ServedModel = http.app.state.readiness.require()
        return served

    @property
    def busy(self) -> bool:
        return bool(self._readers)

    async def read(self, http: Http, model: type[Body]) -> Body:
        """The body as a pydantic model. Its strings are Unicode text, and its numbers finite."""
        data = await self.body_queue.receive(http)
        if self._closed is not None:
            raise self._closed
        return parse_body(data, model) if len(data) <= SMALL_BODY_BYTES else await self.work(parse_body, data, model)

    async def work(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Call a function on a worker thread, as all work that grows with the body must be."""
        return await self._loop.run_in_executor(self._workers, function, *arguments)

    async def prepare(self, conversation: Conversation, **settings: Any) -> Request:
        """Render and tokenise, unless it is far too long. Keywords are fields of `Settings`; None takes the default.

        `thinking=False` drops an effort and a budget, and either of those turns thinking on if `thinking` is None.
        """
        complete = self._complete(settings)
        conversation = replace(conversation, context=self.card.context)
        if conversation.attachments and not self.card.vision:
            raise vision_disabled(conversation.attachments[0].where, "an image or a video")
        workers = self._workers
        if conversation.attachments:
            end_turn()
            workers = self._media_workers
        access = self.options.media
        return await self._loop.run_in_executor(workers, self._frontend.prepare, conversation, complete, access)

    async def count(self, conversation: Conversation, **settings: Any) -> int:
        """The length of what `prepare` makes, or an estimate if that is far too long."""
        try:
            return len((await self.prepare(conversation, **settings)).prompt.token_ids)
        except (FarTooLongError, ContextOverflowError) as error:
            return error.tokens

    async def prepare_raw(self, prompt: Sequence[str | int], **settings: Any) -> Request:
        """Like `prepare`, for texts and token ids with no template. One that does not fit is refused at once."""
        complete = self._complete({**settings, "thinking": False})
        return await self.work(self._prepare_raw, prompt, complete)

    def start(self, http: Http, requests: Request | Sequence[Request], n: int = 1) -> ResponseStream:
        """Queue `n` choices of each request, in that order. Overflow and overload raise here, before any stream."""
        requests = [requests] if isinstance(requests, Request) else requests
        if self._closed is not None:
            raise self._closed
        if not 0 < len(requests) * n <= self.service.capacity:
            raise ApiError(400, "invalid_request", f"ask for 1 to {self.service.capacity} choices in all", "n")
        for request in requests:
            request.check_fits(self.card.context)
        jobs = [Job(request.with_seed(request.sampling.seed + index)) for request in requests for index in range(n)]
        self.service.submit(jobs)
        stream = ResponseStream(jobs, http.receive, self._forget)
        self._readers.update({job: (stream, choice) for choice, job in enumerate(jobs)})
        context = RequestContext.of(http.scope)
        context.jobs += jobs
        context.preparation.close()
        return stream

    async def stats(self) -> ServiceStats:
        """The engine's statistics, once its present step is over."""
        answer = asyncio.wrap_future(self.service.stats())
        self._pending_stats.add(answer)
        answer.add_done_callback(self._pending_stats.discard)
        return await answer

    def close(self, error: ApiError) -> None:
        """End every open request with `error`. It does not wait for the engine, which may be hung."""
        self._closed = error
        self.service.stop()
        for stream, _ in list(self._readers.values()):
            stream.fail(error)
        for answer in self._pending_stats:
            if not answer.done():
                answer.set_exception(error)

    def _complete(self, settings: dict[str, Any]) -> Settings:
        """The request beats the flags, which beat the request's `FALLBACKS`."""
        flags = {name: value for name, value in self.options.defaults.items() if value is not None}
        asked = {name: value for name, value in settings.items() if name != FALLBACKS}
        return settings_for(asked, settings.get(FALLBACKS, {}) | flags)

    def _prepare_raw(self, prompt: Sequence[str | int], settings: Settings) -> Request:
        texts, context = [part for part in prompt if isinstance(part, str)], self.card.context
        check_length_early("".join(texts), self.tokenizer, context)
        if (ids := len(prompt) - len(texts)) > context:  # Preparing would spell them all out.
            raise ContextOverflowError(ids + sum(map(len, self.tokenizer.encode_many(texts))), context)
        request = self._frontend.prepare_raw(prompt, settings)
        request.check_fits(context)
        return request

    def _publish(self, outputs: StepOutputs) -> None:
        """The engine's thread calls this after each step."""
        if self._closed is None:
            self._loop.call_soon_threadsafe(self._distribute, outputs)

    def _distribute(self, outputs: StepOutputs) -> None:
        for job, event in outputs:
            if job in self._readers:
                stream, choice = self._readers[job]
                if isinstance(event, Exception):
                    stream.fail(_failure(event))
                else:
                    stream.put(choice, event)

    def _forget(self, stream: ResponseStream) -> None:
        for job in stream.jobs:
            del self._readers[job]
            if stream.error is not None:
                self.service.cancel(job)


def _failure(error: Exception) -> ApiError:
    """An error during generation is a 500, unless the queue or the request's grammar caused it."""
    if isinstance(error, NinferError) and not isinstance(error, QueueTimeoutError | GrammarError):
        return ApiError(500, "generation_failed", str(error))
    return as_api_error(error)

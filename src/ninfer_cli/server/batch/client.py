"""Posts requests to the server's application in this process, with the engine on a thread of its own."""

import asyncio
import json
import threading
from dataclasses import replace

from starlette.types import Message, Scope

from ninfer_cli.base.errors import NinferError
from ninfer_cli.server.app import make_app
from ninfer_cli.server.batch.requests import BatchRequest
from ninfer_cli.server.batch.results import Result
from ninfer_cli.server.http.context import RequestContext
from ninfer_cli.server.http.errors import ApiError, origin_of
from ninfer_cli.server.http.request_log import RequestLog
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.readiness import Readiness
from ninfer_cli.server.served_model import Loaded, ServedModel

NEVER_MS = 10**12


class TokenCounter(RequestLog):
    """Counts the tokens of requests, and logs nothing."""

    prompt_tokens = completion_tokens = 0

    def record(self, context: RequestContext) -> None:
        for outcome in (job.outcome() for job in context.jobs):
            self.prompt_tokens += outcome.prompt_tokens
            self.completion_tokens += outcome.completion_tokens


class Client:
    """Only `loop` may post, once `engine` has been started. No request times out in the queue."""

    def __init__(self, loaded: Loaded, options: ServerOptions, loop: asyncio.AbstractEventLoop) -> None:
        options = replace(options, webui=False, pending_timeout_ms=NEVER_MS)
        self.slots = loaded.runtime.slots
        self.counter = TokenCounter(None)
        self.engine = threading.Thread(target=self._run_engine, name="engine", daemon=True)
        self._loop = loop
        self._readiness = Readiness()
        self._readiness.serving = self._served = ServedModel(loaded, options, loop)
        self._app = make_app(options, self._readiness, self.counter)
        self._failure = "the batch has stopped"

    async def post(self, request: BatchRequest) -> Result:
        """If the engine has failed, which says nothing about this request, it raises."""
        data = request.unstreamed()
        unsent: list[Message] = [{"type": "http.request", "body": data}]
        parts: list[bytes] = []
        answered = asyncio.Event()

        async def receive() -> Message:
            if not unsent:
                await answered.wait()
            return unsent.pop() if unsent else {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            parts.append(message.get("body", b""))

        scope = _scope(request.url, len(data))
        try:
            await self._app(scope, receive, send)
        finally:
            answered.set()
        context, text = RequestContext.of(scope), b"".join(parts).decode(errors="replace")
        if context.error is not None and self._readiness.closed is not None and context.error.status >= 500:
            raise NinferError(self._failure)
        try:
            body = json.loads(text)
        except ValueError:
            body = text
        response = {"status_code": context.status, "request_id": context.id, "body": body}
        error = None if context.error is None else {"code": context.error.code, "message": context.error.message}
        return Result(request.custom_id, response, error)

    def close(self) -> None:
        """End the open requests, and have the engine stop after its present step."""
        self._readiness.close(ApiError(503, "server_shutting_down", self._failure))

    def _run_engine(self) -> None:
        try:
            self._served.service.run()
        except Exception as error:
            reason = error if isinstance(error, NinferError) else f"the engine failed: {origin_of(error)}"
            self._failure = f"{reason}; the same command resumes the batch"
            if self._readiness.closed is None:
                self._loop.call_soon_threadsafe(self.close)


def _scope(url: str, size: int) -> Scope:
    path, _, query = url.partition("?")
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % size)]
    return {"type": "http", "method": "POST", "path": path, "query_string": query.encode(), "headers": headers}

"""Streamed responses: server-sent events, and Ollama's lines of JSON."""

import asyncio
import json
import time
from collections.abc import AsyncIterable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ninfer_cli.server.http.context import RequestContext
from ninfer_cli.server.http.errors import ApiError, as_api_error
from ninfer_cli.server.response_stream import ResponseStream

KEEP_ALIVE = ": keep-alive\n\n"
SSE, NDJSON = "text/event-stream; charset=utf-8", "application/x-ndjson"
_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
_LINE_BREAKS = {ord(character): json.dumps(character)[1:-1] for character in "\x85\u2028\u2029"}
"""Escapes for the Unicode line breaks at which some clients split lines."""


def frame(data: object, event: str | None = None) -> str:
    """One event that holds `data` as JSON."""
    line = json_line(data)
    return f"data: {line}\n" if event is None else f"event: {event}\ndata: {line}\n"


def json_line(data: object) -> str:
    text = _encode(data)
    return f"{text if text.isascii() else text.translate(_LINE_BREAKS)}\n"


def error_frame(context: RequestContext, error: ApiError) -> str:
    """The frame that ends a stream on `error`, in every protocol but Responses."""
    if context.ollama:
        return json_line(error.ollama_body())
    if context.path == "/v1/messages":
        return frame(error.anthropic_body(context.id), "error")
    return frame(error.openai_body())


class EventStream(Response):
    """Sends `frames`, which a protocol makes while it iterates over `stream`.

    Frames go out together whenever the protocol has caught up with the stream. If it raises, the last frame is
    `on_error`'s. A timer sends `keep_alive` when nothing else has gone out for a while.
    """

    def __init__(
        self,
        stream: ResponseStream,
        frames: AsyncIterable[str],
        *,
        on_error: Callable[[RequestContext, ApiError], str] = error_frame,
        keep_alive: str = KEEP_ALIVE,
        media_type: str = SSE,
    ) -> None:
        super().__init__(headers={"content-type": media_type, **_HEADERS})
        del self.headers["content-length"]
        self._stream = stream
        self._frames = frames
        self._on_error = on_error
        self._keep_alive = keep_alive
        self._unsent: list[str] = []
        self._last_sent = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext.of(scope)
        self._send = send
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        self._stream.before_waiting = self._flush
        timer = asyncio.create_task(self._keep_open(context.keep_alive_seconds))
        try:
            async for text in self._frames:
                self._unsent.append(text)
        except Exception as error:
            context.error = as_api_error(error)
            self._unsent.append(self._on_error(context, context.error))
        finally:
            timer.cancel()
            self._stream.before_waiting = None
        await send({"type": "http.response.body", "body": "".join(self._unsent).encode()})

    async def _flush(self) -> None:
        text = "".join(self._unsent)
        self._unsent.clear()
        if text:
            await self._write(text)

    async def _write(self, text: str) -> None:
        self._last_sent = time.monotonic()
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": True})

    async def _keep_open(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(self._last_sent + seconds - time.monotonic())
            if time.monotonic() >= self._last_sent + seconds:
                await self._write(self._keep_alive)

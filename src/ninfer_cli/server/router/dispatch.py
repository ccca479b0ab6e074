"""Finds the model that a request names, and forwards the request to it."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from starlette.requests import Request as Http
from starlette.responses import JSONResponse
from starlette.types import Send

from ninfer_cli.server.api.common.fields import Json, invalid
from ninfer_cli.server.api.ollama.reply import without_prompt
from ninfer_cli.server.http.bodies import parse_document
from ninfer_cli.server.http.body_queue import TURNS, BodyQueue, end_turn
from ninfer_cli.server.http.context import RequestContext
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.http.request_log import RequestLog
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.proxy.relay import Relay
from ninfer_cli.server.proxy.upstream import UnreachableError, UpstreamClient
from ninfer_cli.server.readiness import still_loading
from ninfer_cli.server.response_stream import disconnected
from ninfer_cli.server.router.child import Child
from ninfer_cli.server.router.offer import Offer, id_named, not_found, not_named
from ninfer_cli.server.router.pool import Model, ModelPool, model_lost
from ninfer_cli.server.router.wish import Wish
from ninfer_cli.server.served_model import SMALL_BODY_BYTES, WORKERS

ATTEMPTS = 3
STATUS_SECONDS = 8
"""Prometheus gives up after 10 s, and one hung model should not cost it the others."""
DYING_SECONDS = 2
"""How long a child that takes no connection is given to be found dead, after which its model is loaded again."""
_TRUTH = {"1": True, "true": True, "0": False, "false": False}

Result = TypeVar("Result")


class ModelsRequestLog(RequestLog):
    """Records the requests that the router ended itself. The children send the lines of the others."""

    def __init__(self, path: Path | None) -> None:
        super().__init__(path)
        self._left_to_children: set[str] = set()

    def leave_to_child(self, context: RequestContext) -> None:
        self._left_to_children.add(context.id)

    def record(self, context: RequestContext) -> None:
        if context.id in self._left_to_children:
            self._left_to_children.remove(context.id)
        else:
            super().record(context)

    def record_for(self, model: str, line: str) -> None:
        self.write_line(json.dumps(json.loads(line) | {"model": model}) + "\n")


class Dispatcher:
    """Only the event loop may use it."""

    def __init__(
        self,
        pool: ModelPool,
        find_offers: Callable[[], list[Offer]],
        options: ServerOptions,
        key: str,
        request_log: ModelsRequestLog,
        *,
        autoload: bool,
        any_name: bool,
    ) -> None:
        self.pool = pool
        self.request_log = request_log
        self._client = UpstreamClient(key, model_lost)
        self._find_offers = find_offers
        self._key = key
        self._autoload = autoload
        self._any_name = any_name
        self._body_queue = BodyQueue(options.max_request_mib)
        self._workers = ThreadPoolExecutor(WORKERS + TURNS, "router")
        self._looking = asyncio.Lock()
        self._looked_at = 0.0
        self._last_used = ""

    @staticmethod
    def of(http: Http) -> "Dispatcher":
        dispatcher: Dispatcher = http.app.state.dispatcher
        return dispatcher

    async def work(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._workers, function, *arguments)

    async def models(self) -> list[Model]:
        """Look for model files again, and return all models. Callers that come during one look share the next."""
        asked_at = time.monotonic()
        async with self._looking:
            if self._looked_at <= asked_at:
                self._looked_at = time.monotonic()
                with suppress(OSError):  # A file went while it was looked at. The last list stands.
                    self.pool.offer(list(map(self._for_child, await self.work(self._find_offers))))
        return list(self.pool.models.values())

    async def named(self, name: str | None) -> Model:
        """The model of a request's `model`. With none, it is the model that was used last, or the only one."""
        if (model := self._find(name)) and model.status != "unloaded":
            return model
        await self.models()
        if model := self._find(name):
            return model
        raise not_found(name, self.pool.models) if name else not_named(self.pool.models)

    async def read(self, http: Http, pick: Callable[[Json], Result]) -> tuple[bytes, Result]:
        """Return the body, and what `pick` takes from its JSON. The body stays counted against its budget."""
        body = await self._body_queue.receive(http)
        if len(body) <= SMALL_BODY_BYTES:
            return body, pick(parse_document(body))
        picked = await self.work(lambda: pick(parse_document(body)))
        end_turn()
        return body, picked

    async def read_all(self, path: str) -> dict[Model, str]:
        """GET a path from every loaded model. One that goes meanwhile, or hangs, is left out."""

        async def read(child: Child) -> str | None:
            with suppress(TimeoutError):
                return await asyncio.wait_for(self._client.read(child, path), STATUS_SECONDS)
            return None

        children = {each: each.child for each in self.pool.models.values() if each.child and each.status == "loaded"}
        texts = await asyncio.gather(*map(read, children.values()))
        return {model: text for model, text in zip(children, texts, strict=True) if text}

    @asynccontextmanager
    async def _watching(self, http: Http) -> AsyncIterator[asyncio.Future[ApiError]]:
        """Yield a future that ends when the client hangs up. The body must have been read."""
        disconnect = asyncio.create_task(disconnected(http.receive))
        try:
            yield disconnect
        finally:
            disconnect.cancel()

    async def load(self, http: Http, model: Model, idle_seconds: float | None = None) -> None:
        async with self._watching(http) as disconnect, self.pool.using(model, disconnect, idle_seconds=idle_seconds):
            self._last_used = model.offer.id

    async def unload(self, http: Http, model: Model) -> None:
        async with self._watching(http) as disconnect:
            await self.pool.unload(model, disconnect)

    async def forward(self, http: Http, send: Send) -> None:
        await (self._use if http.method == "POST" else self._ask_after)(http, send)

    async def _ask_after(self, http: Http, send: Send) -> None:
        """A status route loads nothing and does not count as use, so polling keeps no model loaded."""
        name = http.query_params.get("model")
        if not (name or self._find(None)):
            raise ApiError(503, "model_not_loaded", "no model is loaded; a request that names one loads it", "model")
        model = await self.named(name)
        if self._autoloads(http, False):
            await self.load(http, model)
        if model.status == "loaded" and model.child:
            async with self._watching(http) as disconnect:
                with suppress(UnreachableError):
                    return await self._relay(http, send, model.child, b"", disconnect)
        if model.status == "loading":
            raise still_loading(*astuple(model.progress))
        raise _not_loaded(model, "a request for it, or POST /models/load, loads it")

    async def _use(self, http: Http, send: Send) -> None:
        """Forward a request once its model is loaded. If the model's process turns out to be dead, load it again."""
        path = http.scope["path"]
        body, wish = await self.read(http, partial(Wish.of, RequestContext.of(http.scope)))
        model = await self.named(wish.model or http.query_params.get("model"))
        if wish.is_empty:
            stays = wish.keep_alive != 0
            await (self.load(http, model, wish.keep_alive) if stays else self.unload(http, model))
            await JSONResponse(without_prompt(path, model.offer.id, loaded=stays))(http.scope, http.receive, send)
            return None
        if not self._autoloads(http, self._autoload) and (model.status not in ("loading", "loaded") or model.dismissed):
            raise _not_loaded(model, "POST /models/load loads it")
        async with self._watching(http) as disconnect:
            for _ in range(ATTEMPTS):
                async with self.pool.using(model, disconnect, idle_seconds=wish.keep_alive) as child:
                    self._last_used = model.offer.id
                    with suppress(UnreachableError):
                        return await self._relay(http, send, child, body, disconnect)
                await asyncio.wait([child.ended], timeout=DYING_SECONDS)
        raise model_lost()

    async def _relay(
        self, http: Http, send: Send, child: Child, body: bytes, disconnect: asyncio.Future[ApiError]
    ) -> None:
        relay, context = Relay(http.scope, body, send), RequestContext.of(http.scope)
        context.preparation.close()
        async with relay.answering():
            await child.run(relay.ask(self._client, child), disconnect)
        self.request_log.leave_to_child(context)

    def _for_child(self, offer: Offer) -> Offer:
        options = replace(offer.options, model_id=offer.id, api_key=self._key, cors=False, webui=False)
        return replace(offer, options=options)

    def _find(self, name: str | None) -> Model | None:
        models = self.pool.models
        if name and not self._any_name:
            return models.get(id_named(name, [model.offer for model in models.values()]) or "")
        if len(models) == 1:
            return next(iter(models.values()))
        return models.get(self._last_used) or next((model for model in models.values() if model.child), None)

    def _autoloads(self, http: Http, default: bool) -> bool:
        given = http.query_params.get("autoload")
        if given is not None and given.lower() not in _TRUTH:
            raise invalid("autoload", "must be 0, 1, false or true")
        return default if given is None else _TRUTH[given.lower()]


def _not_loaded(model: Model, advice: str) -> ApiError:
    return ApiError(503, "model_not_loaded", f"{model.offer.id} is not loaded; {advice}", "model")

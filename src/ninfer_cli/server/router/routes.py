"""The routes that a router of models answers itself: NInfer's `/models` routes, and those about all models."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict, dataclass

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from starlette.requests import Request as Http
from starlette.responses import JSONResponse, Response, StreamingResponse

import ninfer_cli
from ninfer_cli.server.api.common.fields import Json
from ninfer_cli.server.api.status import bare_model_object, model_list, model_object
from ninfer_cli.server.http.context import RequestContext
from ninfer_cli.server.http.sse import KEEP_ALIVE, frame
from ninfer_cli.server.proxy.metrics import merged_metrics
from ninfer_cli.server.router.dispatch import Dispatcher
from ninfer_cli.server.router.pool import Model
from ninfer_cli.server.router.wish import model_in

MAX_UNREAD_EVENTS = 1024
"""A reader of `/models/sse` that falls this far behind is disconnected."""

router = APIRouter()


class NeedsModelError(Exception):
    """A route raises it to have the request forwarded to its model."""


@router.get("/v1")
async def index(http: Http) -> Response:
    ids = [model.offer.id for model in await Dispatcher.of(http).models()]
    about = {"object": "ninfer.index", "version": ninfer_cli.__version__, "model": ids[0] if len(ids) == 1 else None}
    return JSONResponse(about | {"models": ids, "routes": http.app.state.routes})


@router.get("/v1/models")
@router.get("/models")
async def models(http: Http) -> Response:
    return JSONResponse(model_list([_described(model) for model in await Dispatcher.of(http).models()]))


@router.get("/v1/models/{id:path}")
async def model(http: Http, id: str) -> Response:
    return JSONResponse(_described(await Dispatcher.of(http).named(id)))


@router.post("/models/load")
async def load(http: Http) -> Response:
    await Dispatcher.of(http).load(http, await _in_body(http))
    return JSONResponse({"success": True})


@router.post("/models/unload")
async def unload(http: Http) -> Response:
    await Dispatcher.of(http).unload(http, await _in_body(http))
    return JSONResponse({"success": True})


@router.get("/models/sse")
async def events(http: Http) -> Response:
    await Dispatcher.of(http).models()
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(_events(http), media_type="text/event-stream", headers=headers)


@router.get("/metrics")
async def metrics(http: Http) -> Response:
    if "model" in http.query_params:
        raise NeedsModelError
    dispatcher = Dispatcher.of(http)
    await dispatcher.models()
    collector = _Collector(
        dispatcher, {model.offer.id: text for model, text in (await dispatcher.read_all("/metrics")).items()}
    )
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)


async def _in_body(http: Http) -> Model:
    dispatcher = Dispatcher.of(http)
    _, name = await dispatcher.read(http, model_in)
    return await dispatcher.named(name)


def _described(model: Model) -> Json:
    offer = model.offer
    if model.card:
        known = model_object(model.card)
    else:
        known = bare_model_object(offer.id, int(offer.modified))
        known |= {"modalities": {"vision": bool(offer.runtime.vision)}}
    status = {"value": model.status, **_details(model)}
    return known | {"status": status, "aliases": offer.aliases, "path": offer.path and offer.path.name}


def _details(model: Model) -> Json:
    if model.status == "loading":
        return {"progress": asdict(model.progress)}
    return {"failed": True, "error": model.failure} if model.failure else {}


async def _events(http: Http) -> AsyncIterator[str]:
    """Each model's status, and then every change."""
    pool, unread = Dispatcher.of(http).pool, asyncio.Queue[str]()

    def watch(model: Model) -> None:
        if unread.qsize() <= MAX_UNREAD_EVENTS:
            unread.put_nowait(_event(model))

    pool.watchers.append(watch)
    try:
        yield "".join(map(_event, pool.models.values())) or KEEP_ALIVE
        while not pool.closed and unread.qsize() <= MAX_UNREAD_EVENTS:
            try:
                yield await asyncio.wait_for(unread.get(), RequestContext.of(http.scope).keep_alive_seconds)
            except TimeoutError:
                yield KEEP_ALIVE
    finally:
        pool.watchers.remove(watch)


def _event(model: Model) -> str:
    return frame({"model": model.offer.id, "event": "model_status", "data": {"status": model.status} | _details(model)})


@dataclass(frozen=True)
class _Collector:
    dispatcher: Dispatcher
    texts: dict[str, str]

    def collect(self) -> Iterator[Metric]:
        pool = self.dispatcher.pool
        yield from merged_metrics("model", self.texts).values()
        loaded = GaugeMetricFamily("ninfer:model_loaded", "1 for a model that is loaded.", labels=["model"])
        waiting = GaugeMetricFamily("ninfer:model_waiting", "Requests that wait for it to load.", labels=["model"])
        for id, model in pool.models.items():
            loaded.add_metric([id], model.status == "loaded")
            waiting.add_metric([id], pool.waiting.count(model))
        yield from (loaded, waiting)
        refused = self.dispatcher.request_log.counts["requests_rejected"]
        yield CounterMetricFamily("ninfer:router_errors", "Requests that the router ended with an error.", refused)

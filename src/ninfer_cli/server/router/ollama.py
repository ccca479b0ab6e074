"""Ollama's routes that describe models, on a router. They load nothing and do not count as use."""

import json
import logging
import time
from functools import partial

from fastapi import APIRouter
from starlette.requests import Request as Http
from starlette.responses import JSONResponse, Response

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.server.api.common.fields import Json
from ninfer_cli.server.api.ollama.descriptions import show_body, tags_entry, timestamp
from ninfer_cli.server.api.ollama.keep_alive import FOREVER_SECONDS
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.proxy.upstream import tell
from ninfer_cli.server.router.dispatch import Dispatcher
from ninfer_cli.server.router.offer import Offer
from ninfer_cli.server.router.pool import Model
from ninfer_cli.server.router.redaction import without_folders
from ninfer_cli.server.router.wish import model_in

router = APIRouter()


@router.api_route("/api/tags", methods=["GET", "HEAD"])
async def tags(http: Http) -> Response:
    """A file that cannot be read is left out."""
    dispatcher = Dispatcher.of(http)
    entries = [
        await model.remembered("tags", partial(dispatcher.work, _tag, model.offer))
        for model in await dispatcher.models()
    ]
    return JSONResponse({"models": list(filter(None, entries))})


@router.get("/api/ps")
async def ps(http: Http) -> Response:
    dispatcher = Dispatcher.of(http)
    texts = await dispatcher.read_all("/api/ps")
    entries = [json.loads(text)["models"][0] | {"expires_at": _expiry(model)} for model, text in texts.items()]
    return JSONResponse({"models": entries})


@router.post("/api/show")
async def show(http: Http) -> Response:
    """A tokenizer is parsed in a child, since that holds the GIL for a second, and much memory afterwards."""
    dispatcher = Dispatcher.of(http)
    _, name = await dispatcher.read(http, lambda document: model_in(document) or model_in(document, "name"))
    model = await dispatcher.named(name)
    context = model.card.context if model.card else model.offer.runtime.max_context
    compute = partial(dispatcher.pool.call_in_child, partial(_shown, model.offer, context))
    try:
        return JSONResponse(await model.remembered(f"show {context}", compute))
    except NinferError as error:
        reason = without_folders(str(error), model.offer.path)
        raise ApiError(503, "model_load_failed", f"{model.offer.id} cannot be read: {reason}", "model") from None


def _tag(offer: Offer) -> Json | None:
    try:
        with offer.open() as artifact:
            return tags_entry(artifact, offer.id)
    except NinferError as error:
        tell(logging.WARNING, f"{offer.id} is left out of /api/tags: {error}")
        return None


def _shown(offer: Offer, context: int | None) -> Json:
    with offer.open() as artifact:
        frontend = Frontend.of(artifact, offer.template, offer.runtime)
        return show_body(artifact, frontend, offer.options.defaults, context, offer.runtime.vision is not None)


def _expiry(model: Model) -> str:
    idle = 0 if model.users else time.monotonic() - model.used_at
    return timestamp(time.time() + min(model.idle_seconds - idle, FOREVER_SECONDS))

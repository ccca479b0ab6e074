"""Ollama's routes, on a server of one model."""

from functools import partial

from fastapi import APIRouter, Response
from starlette.requests import Request as Http
from starlette.responses import JSONResponse

import ninfer_cli
from ninfer_cli.server.api.common.choices import json_response
from ninfer_cli.server.api.common.fields import BodyFields
from ninfer_cli.server.api.ollama.descriptions import API_VERSION, ps_entry, show_body, tags_entry
from ninfer_cli.server.api.ollama.reply import CHAT, GENERATE, OllamaReply, piece, without_prompt
from ninfer_cli.server.api.ollama.request import GenerateBody, OllamaChatBody
from ninfer_cli.server.http.context import RequestContext
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.http.sse import NDJSON, EventStream, json_line
from ninfer_cli.server.served_model import ServedModel

STORE_ROUTES = {
    "/api/pull": "download a model with `ninfer pull`",
    "/api/delete": "remove a model with `ninfer rm`",
    "/api/copy": "give a model another name with --model-id, or an alias in --models-preset",
    "/api/push": "publish a model's file on the Hugging Face Hub",
    **dict.fromkeys(("/api/create", "/api/blobs/{digest}"), "make a model with `ninfer convert`"),
}
"""The routes that manage Ollama's store, each with what to do instead."""

router = APIRouter()


@router.post(CHAT)
async def chat(http: Http) -> Response:
    served = ServedModel.of(http)
    return await _respond(http, served, await served.read(http, OllamaChatBody))


@router.post(GENERATE)
async def generate(http: Http) -> Response:
    served = ServedModel.of(http)
    return await _respond(http, served, await served.read(http, GenerateBody))


@router.api_route("/api/version", methods=["GET", "HEAD"])
async def version() -> Response:
    return JSONResponse({"version": API_VERSION, "ninfer": ninfer_cli.__version__})


@router.api_route("/api/tags", methods=["GET", "HEAD"])
async def tags(http: Http) -> Response:
    served = ServedModel.of(http)
    return await json_response(served, lambda: {"models": [tags_entry(served.loaded.artifact, served.card.id)]})


@router.get("/api/ps")
async def ps(http: Http) -> Response:
    served = ServedModel.of(http)
    loaded, card, plan = served.loaded, served.card, served.loaded.runtime.plan
    computing = plan.weights + plan.state + plan.scratch + plan.page * loaded.runtime.kv_pages
    gpu_bytes = computing if loaded.on_gpu else 0
    tag = await served.work(tags_entry, loaded.artifact, card.id)
    entry = ps_entry(tag, context=card.context, gpu_bytes=gpu_bytes, host_bytes=plan.host + computing - gpu_bytes)
    return JSONResponse({"models": [entry]})


@router.post("/api/show")
async def show(http: Http) -> Response:
    served = ServedModel.of(http)
    await served.read(http, BodyFields)
    loaded, card = served.loaded, served.card
    body = partial(show_body, loaded.artifact, loaded.frontend, served.options.defaults, card.context, card.vision)
    return await json_response(served, body)


def no_store(path: str) -> ApiError:
    """The error for one of `STORE_ROUTES`."""
    return ApiError(
        501, "not_implemented", f"this is ninfer, which does not manage Ollama's models; {STORE_ROUTES[path]}"
    )


async def _respond(http: Http, served: ServedModel, body: OllamaChatBody | GenerateBody) -> Response:
    context, model = RequestContext.of(http.scope), served.card.id
    request = await body.prepare(served)
    if request is None:
        return JSONResponse(without_prompt(context.path, model))
    with_context = isinstance(body, GenerateBody) and body.returns_context
    reply = OllamaReply(context.path, model, request, context.began, with_context=with_context)
    stream = served.start(http, request)
    if body.stream:  # Clients parse every line, so the keep-alive is a piece with no text.
        keep_alive = json_line(piece(context.path, model))
        return EventStream(stream, reply.lines(stream), keep_alive=keep_alive, media_type=NDJSON)
    [answer] = await stream.collect()
    return await json_response(served, partial(reply.whole, answer))

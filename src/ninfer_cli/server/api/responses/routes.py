"""OpenAI's Responses API."""

from collections.abc import AsyncIterator, Iterable, Mapping

from fastapi import APIRouter
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as Http
from starlette.responses import JSONResponse, Response

from ninfer_cli.server.api.common.choices import json_response
from ninfer_cli.server.api.common.fields import Json, invalid
from ninfer_cli.server.api.common.unsupported import unsupported
from ninfer_cli.server.api.responses.history import read_request
from ninfer_cli.server.api.responses.reply import ResponseWriter
from ninfer_cli.server.api.responses.request import ResponsesBody
from ninfer_cli.server.api.responses.store import ResponseStore
from ninfer_cli.server.http.sse import EventStream, frame
from ninfer_cli.server.response_stream import Outcome, ReplyDelta, ResponseStream
from ninfer_cli.server.served_model import ServedModel

DEFAULT_PAGE = 20
MAX_PAGE = 100

router = APIRouter()


@router.post("/v1/responses")
async def create_response(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, ResponsesBody)
    parsed = await served.work(read_request, body, _store(http), served.tokenizer, served.card.vision)
    request = await served.prepare(parsed.conversation, **parsed.settings)
    stream = served.start(http, request)
    sampling = request.sampling
    echo = body.echo(parsed.toolbox.enforced)
    echo |= {"model": served.card.id, "temperature": sampling.temperature, "top_p": sampling.top_p}
    sealed = "reasoning.encrypted_content" in body.include
    writer = ResponseWriter(echo, parsed.toolbox.targets, served.tokenizer, sealed=sealed)
    events = _events(served, _store(http), stream, writer, parsed.items if body.store else None)
    if body.stream:
        frames = (_frames(some) async for some in events)
        return EventStream(stream, frames, on_error=lambda _, error: _frames(writer.fail(error)))
    async for some in events:
        for _ in some:
            pass
    return await json_response(served, lambda: writer.response)


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, ResponsesBody)
    parsed = await served.work(read_request, body, _store(http), served.tokenizer, served.card.vision)
    tokens = await served.count(parsed.conversation, **parsed.settings)
    return JSONResponse({"object": "response.input_tokens", "input_tokens": tokens})


@router.post("/v1/responses/compact")
async def compact() -> Response:
    raise unsupported("compaction", "ask the model for a summary")


@router.post("/v1/responses/{id}/cancel")
async def cancel() -> Response:
    raise unsupported("background", "close the connection to cancel a response")


@router.get("/v1/responses/{id}")
async def get_response(http: Http, id: str) -> Response:
    if http.query_params.get("stream") == "true":
        raise invalid("stream", "is not supported here, since events are not stored")
    return Response(_store(http).response(id), media_type="application/json")


@router.delete("/v1/responses/{id}")
async def delete_response(http: Http, id: str) -> Response:
    _store(http).delete(id)
    return JSONResponse({"id": id, "object": "response.deleted", "deleted": True})


@router.get("/v1/responses/{id}/input_items")
async def list_input_items(http: Http, id: str) -> Response:
    return await run_in_threadpool(lambda: JSONResponse(_page(_store(http).inputs(id), http.query_params)))


def _store(http: Http) -> ResponseStore:
    store: ResponseStore = http.app.state.response_store
    return store


async def _events(
    served: ServedModel, store: ResponseStore, stream: ResponseStream, writer: ResponseWriter, inputs: list[Json] | None
) -> AsyncIterator[Iterable[Json]]:
    """With `inputs`, the response is stored before the client learns that it has ended."""
    yield writer.start()
    async for _, event in stream:
        if isinstance(event, ReplyDelta):
            yield writer.write(event)
        elif isinstance(event, Outcome):
            yield writer.finish(event)
    if inputs is not None:
        writer.response["store"] = await served.work(store.put, writer.response, inputs)
    yield [writer.last_event()]


def _frames(events: Iterable[Json]) -> str:
    return "".join([frame(event, event["type"]) for event in events])


def _page(inputs: list[Json], query: Mapping[str, str]) -> Json:
    limit, order = query.get("limit", str(DEFAULT_PAGE)), query.get("order", "desc")
    if limit not in map(str, range(1, MAX_PAGE + 1)):
        raise invalid("limit", f"must be a whole number from 1 to {MAX_PAGE}")
    if order not in ("asc", "desc"):
        raise invalid("order", 'must be "asc" or "desc"')
    ordered = inputs if order == "asc" else inputs[::-1]
    if "after" in query:
        ids = [item["id"] for item in ordered]
        if query["after"] not in ids:
            raise invalid("after", "names no input item of this response")
        ordered = ordered[ids.index(query["after"]) + 1 :]
    data = ordered[: int(limit)]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(ordered) > len(data)}

"""Anthropic's Messages API."""

from fastapi import APIRouter
from starlette.requests import Request as Http
from starlette.responses import JSONResponse, Response

from ninfer_cli.engine.frontend import Request
from ninfer_cli.server.anthropic_history import conversation_of
from ninfer_cli.server.anthropic_reply import PING, MessageEvents, whole_message
from ninfer_cli.server.anthropic_request import MessagesBody
from ninfer_cli.server.errors import ApiError
from ninfer_cli.server.gateway import Gateway, request_id
from ninfer_cli.server.sse import EventStream, frame

router = APIRouter()


@router.post("/v1/messages")
async def create_message(http: Http) -> Response:
    gateway = Gateway.of(http)
    body = await gateway.read(http, MessagesBody)
    exchange = gateway.start(http, await _prepare(gateway, body))
    model = body.model or gateway.model.id
    if not body.stream:
        (answer,) = await exchange.collect()
        return JSONResponse(whole_message(answer, model, hide_thinking=body.hides_thinking))

    def on_error(error: ApiError) -> str:
        return frame(error.anthropic_body(request_id(http)), "error")

    frames = MessageEvents(model, hide_thinking=body.hides_thinking).frames(exchange)
    return EventStream(exchange, frames, on_error=on_error, keep_alive=PING)


@router.post("/v1/messages/count_tokens")
async def count_tokens(http: Http) -> Response:
    gateway = Gateway.of(http)
    request = await _prepare(gateway, await gateway.read(http, MessagesBody))
    return JSONResponse({"input_tokens": len(request.prompt.token_ids)})


async def _prepare(gateway: Gateway, body: MessagesBody) -> Request:
    conversation = await gateway.work(conversation_of, body)
    return await gateway.prepare(conversation, **body.settings(conversation, gateway.options.defaults))

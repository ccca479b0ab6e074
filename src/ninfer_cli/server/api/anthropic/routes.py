"""Anthropic's Messages API."""

from typing import Any

from fastapi import APIRouter
from starlette.requests import Request as Http
from starlette.responses import JSONResponse, Response

from ninfer_cli.server.api.anthropic.history import conversation_of
from ninfer_cli.server.api.anthropic.reply import PING, MessageEvents, whole_message
from ninfer_cli.server.api.anthropic.request import MessagesBody
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.http.sse import EventStream, frame
from ninfer_cli.server.served_model import Gateway, request_id
from ninfer_cli.text.prompt.messages import Conversation

router = APIRouter()


@router.post("/v1/messages")
async def create_message(http: Http) -> Response:
    gateway = Gateway.of(http)
    body = await gateway.read(http, MessagesBody)
    conversation, settings = await gateway.work(_translate, body, gateway)
    exchange = gateway.start(http, await gateway.prepare(conversation, **settings))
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
    conversation, settings = await gateway.work(_translate, await gateway.read(http, MessagesBody), gateway)
    return JSONResponse({"input_tokens": await gateway.count(conversation, **settings)})


def _translate(body: MessagesBody, gateway: Gateway) -> tuple[Conversation, dict[str, Any]]:
    conversation = conversation_of(body, vision=gateway.model.vision)
    return conversation, body.settings(conversation, gateway.tokenizer, gateway.options.defaults)

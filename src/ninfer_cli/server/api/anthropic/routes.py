"""Anthropic's Messages API."""

from typing import Any

from fastapi import APIRouter
from starlette.requests import Request as Http
from starlette.responses import JSONResponse, Response

from ninfer_cli.server.api.anthropic.history import conversation_of
from ninfer_cli.server.api.anthropic.reply import PING, MessageEvents, whole_message
from ninfer_cli.server.api.anthropic.request import MessagesBody
from ninfer_cli.server.http.sse import EventStream
from ninfer_cli.server.served_model import ServedModel
from ninfer_cli.text.prompt.messages import Conversation

router = APIRouter()


@router.post("/v1/messages")
async def create_message(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, MessagesBody)
    conversation, settings = await served.work(_translate, body, served)
    stream = served.start(http, await served.prepare(conversation, **settings))
    model = body.model or served.card.id
    if not body.stream:
        (answer,) = await stream.collect()
        return JSONResponse(whole_message(answer, model, hide_thinking=body.hides_thinking))
    frames = MessageEvents(model, hide_thinking=body.hides_thinking).frames(stream)
    return EventStream(stream, frames, keep_alive=PING)


@router.post("/v1/messages/count_tokens")
async def count_tokens(http: Http) -> Response:
    served = ServedModel.of(http)
    conversation, settings = await served.work(_translate, await served.read(http, MessagesBody), served)
    return JSONResponse({"input_tokens": await served.count(conversation, **settings)})


def _translate(body: MessagesBody, served: ServedModel) -> tuple[Conversation, dict[str, Any]]:
    conversation = conversation_of(body, vision=served.card.vision)
    return conversation, body.settings(conversation, served.tokenizer, served.options.defaults)

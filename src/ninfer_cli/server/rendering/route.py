"""`POST /webui/render`. It stands in front of the API, so it needs no model and is not counted or logged."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from ninfer_cli.server.http.access import check_host, check_key, check_origin
from ninfer_cli.server.http.bodies import parse_body, receive_body
from ninfer_cli.server.http.errors import as_api_error
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.rendering.renderer import Renderer
from ninfer_cli.server.response_stream import client_gone

PATH = "/webui/render"
MAX_BODY_BYTES = 1 << 20
MAX_ITEMS = 128
MAX_FORMULA_CHARACTERS = 4_000
MAX_CODE_CHARACTERS = 50_000
MAX_LANGUAGE_CHARACTERS = 40

_RENDERER = Renderer()


class _Formula(BaseModel):
    model_config = ConfigDict(strict=True)
    kind: Literal["formula"]
    text: str = Field(max_length=MAX_FORMULA_CHARACTERS)
    display: bool = False


class _Code(BaseModel):
    model_config = ConfigDict(strict=True)
    kind: Literal["code"]
    text: str = Field(max_length=MAX_CODE_CHARACTERS)
    language: str = Field(max_length=MAX_LANGUAGE_CHARACTERS)


class _Body(BaseModel):
    items: list[Annotated[_Formula | _Code, Field(discriminator="kind")]] = Field(max_length=MAX_ITEMS, fail_fast=True)


async def render(http: Request, options: ServerOptions) -> Response:
    try:
        check_host(http.headers, options)
        if options.api_key is not None:
            check_key(http.headers, options.api_key)
        elif not options.cors:
            check_origin(http.headers)
        body = await run_in_threadpool(parse_body, await receive_body(http, MAX_BODY_BYTES), _Body)
        results = await _RENDERER.render([item.model_dump() for item in body.items])
    except Exception as problem:
        error = client_gone() if isinstance(problem, ClientDisconnect) else as_api_error(problem)
        return JSONResponse(error.openai_body(), error.status, error.headers)
    return Response(b'{"results":[%b]}' % b",".join(results), media_type="application/json")

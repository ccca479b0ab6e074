"""Builds the ASGI application from the routes of every API."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp

from ninfer_cli.server.api import metrics, status
from ninfer_cli.server.api import tokenize as llama_cpp
from ninfer_cli.server.api.anthropic import routes as anthropic_messages
from ninfer_cli.server.api.chat import routes as openai_chat
from ninfer_cli.server.api.completions import llama_cpp as llama_cpp_completion
from ninfer_cli.server.api.completions import openai as openai_completions
from ninfer_cli.server.api.responses import routes as openai_responses
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.http.middleware import RequestMiddleware, with_page
from ninfer_cli.server.http.request_log import RequestLog
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.readiness import Readiness

_MISSING = {
    "reranking": "/rerank /reranking /v1/rerank /v1/reranking",
    "embeddings": "/embedding /embeddings /v1/embeddings",
    "loading and unloading models": "/models/load /models/unload /models/sleep /models/sse",
    "suspending a model": "/v1/models/{id}/suspend /v1/models/{id}/resume /v1/models/{id}/residency",
    "saving and restoring slots": "/slots/{id}",
}
"""Routes that other servers have, by the feature that they need."""


def make_app(options: ServerOptions, readiness: Readiness, request_log: RequestLog) -> ASGIApp:
    protocols = openai_chat, openai_completions, openai_responses, anthropic_messages, llama_cpp_completion
    routers = [module.router for module in (*protocols, llama_cpp, status, metrics)]
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    for feature, paths in _MISSING.items():
        for path in paths.split():
            app.add_route(path, _refusal(feature), methods=["GET", "POST"])
    for router in routers:
        app.include_router(router)
    routes = [route for router in routers for route in router.routes if isinstance(route, APIRoute)]
    app.state.routes = sorted(f"{method} {route.path_format}" for route in routes for method in route.methods or ())
    app.state.readiness = readiness
    app.state.request_log = request_log
    app.add_middleware(RequestMiddleware, options, readiness, request_log)
    return with_page(app, options)


def _refusal(feature: str) -> Callable[[Request], Awaitable[Response]]:
    async def refuse(http: Request) -> Response:
        raise ApiError(501, "not_implemented", f"this route needs {feature}, which this version does not have")

    return refuse


async def _no_route(http: Request, problem: HTTPException) -> Response:
    route = f"{http.method} {http.scope['path'][:100]}"
    code = "method_not_allowed" if problem.status_code == 405 else "not_found"
    raise ApiError(problem.status_code, code, f"there is no route {route}; GET /v1 lists them", headers=problem.headers)

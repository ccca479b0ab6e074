"""Builds the ASGI application from the routes of every API."""

from collections.abc import Sequence
from functools import partial

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from ninfer_cli.server.api import embeddings, metrics, rerank, status, tokenize
from ninfer_cli.server.api.anthropic import routes as anthropic
from ninfer_cli.server.api.chat import routes as chat
from ninfer_cli.server.api.completions import infill, llama_cpp, openai
from ninfer_cli.server.api.ollama import routes as ollama
from ninfer_cli.server.api.responses import routes as responses
from ninfer_cli.server.api.responses.store import ResponseStore
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.http.middleware import RequestMiddleware
from ninfer_cli.server.http.request_log import RequestLog
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.readiness import Readiness

_APIS = (
    chat,
    openai,
    responses,
    anthropic,
    llama_cpp,
    infill,
    ollama,
    embeddings,
    rerank,
    tokenize,
    status,
    metrics,
)
_MISSING = {
    "suspending a model": "/models/sleep /v1/models/{id}/suspend /v1/models/{id}/resume /v1/models/{id}/residency",
    "saving and restoring slots": "/slots/{id}",
}
"""Routes that other servers have, by the feature that they need."""


def make_app(
    options: ServerOptions,
    readiness: Readiness,
    request_log: RequestLog,
    store: ResponseStore | None = None,
    ahead: Sequence[APIRouter] = (),
) -> FastAPI:
    """The routes of `ahead` take the place of any others with their paths."""
    routers = [module.router for module in _APIS]
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    for router in ahead:
        app.include_router(router)
    for path in ("/models/load", "/models/unload", "/models/sse"):
        app.add_route(path, _needs_router, methods=["GET", "POST"])
    for feature, paths in _MISSING.items():
        for path in paths.split():
            app.add_route(path, partial(_refuse, feature), methods=["GET", "POST"])
    for path in ollama.STORE_ROUTES:
        app.add_route(path, partial(_no_store, path), methods=["HEAD", "POST", "DELETE"])
    for router in routers:
        app.include_router(router)
    routes = [route for router in (*ahead, *routers) for route in router.routes if isinstance(route, APIRoute)]
    app.state.routes = sorted({f"{method} {route.path_format}" for route in routes for method in route.methods or ()})
    app.state.readiness = readiness
    app.state.request_log = request_log
    app.state.response_store = store or ResponseStore()
    app.add_middleware(RequestMiddleware, options, readiness, request_log)
    return app


async def _refuse(feature: str, http: Request) -> Response:
    raise ApiError(501, "not_implemented", f"this route needs {feature}, which this version does not have")


async def _no_store(path: str, http: Request) -> Response:
    raise ollama.no_store(path)


async def _needs_router(http: Request) -> Response:
    message = "this route needs a server that was started with no MODEL, or with --unload-idle-seconds"
    raise ApiError(501, "not_implemented", message)


async def _no_route(http: Request, problem: HTTPException) -> Response:
    route = f"{http.method} {http.scope['path'][:100]}"
    code = "method_not_allowed" if problem.status_code == 405 else "not_found"
    raise ApiError(problem.status_code, code, f"there is no route {route}; GET /v1 lists them", headers=problem.headers)

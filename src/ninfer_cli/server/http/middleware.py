"""The ASGI middleware around every route: access, common headers, errors and the log."""

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import ninfer_cli
from ninfer_cli.server.http.access import check_host, check_key, check_origin, preflight_headers
from ninfer_cli.server.http.context import SCOPE_KEY, RequestContext
from ninfer_cli.server.http.errors import ApiError, as_api_error
from ninfer_cli.server.http.request_log import RequestLog
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.readiness import Readiness
from ninfer_cli.server.response_stream import client_gone

HEALTH_PATHS = ("/health", "/v1/health")
_UNVERSIONED = ("/responses/", "/messages/")
_CORS_HEADERS = [(b"access-control-allow-origin", b"*"), (b"access-control-expose-headers", b"*")]


class RequestMiddleware:
    def __init__(self, app: ASGIApp, options: ServerOptions, readiness: Readiness, request_log: RequestLog) -> None:
        self._app = app
        self._options = options
        self._readiness = readiness
        self._request_log = request_log
        self._headers = [(b"x-ninfer-version", ninfer_cli.__version__.encode()), *(_CORS_HEADERS * options.cors)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = path = _plain_path(scope["path"])
        headers = Headers(scope=scope)
        anthropic = path.startswith("/v1/messages") or "anthropic-version" in headers
        scope[SCOPE_KEY] = context = RequestContext(scope["method"], path, anthropic, self._options.keep_alive_seconds)

        async def send_with_headers(message: Message) -> None:
            if context.status is None:
                context.preparation.close()
                context.status = message["status"]
                names = (b"x-request-id", b"request-id") if anthropic else (b"x-request-id",)
                ids = [(name, context.id.encode()) for name in names]
                message["headers"] = [*message.get("headers", ()), *self._headers, *ids]
            await send(message)

        try:
            await self._handler(scope, headers)(scope, receive, send_with_headers)
        except Exception as error:
            context.error = (
                (context.error or client_gone()) if isinstance(error, ClientDisconnect) else as_api_error(error)
            )
            if context.status is None:
                await _error_response(context, context.error)(scope, receive, send_with_headers)
        finally:
            context.preparation.close()
            self._request_log.record(context)
            context.jobs.clear()  # An idle connection keeps its last scope.
            if context.error is not None:  # Its frames hold the body and this context, in a cycle.
                context.error.__traceback__ = None

    def _handler(self, scope: Scope, headers: Headers) -> ASGIApp:
        options = self._options
        check_host(headers, options)
        if options.api_key is None and not options.cors:
            check_origin(headers)
        if scope["method"] == "OPTIONS":
            return Response(status_code=204, headers=preflight_headers(headers) if options.cors else None)
        if options.api_key is not None and scope["path"] not in HEALTH_PATHS:
            check_key(headers, options.api_key)
        self._readiness.require()
        return self._app


def _plain_path(path: str) -> str:
    """Remove the doubled slashes and doubled `/v1` that come of joining a base URL to a route. Add a missing one."""
    path = "/" + "/".join(filter(None, path.split("/")))
    if f"{path}/".startswith(_UNVERSIONED):
        return f"/v1{path}"
    return path.removeprefix("/v1") if f"{path}/".startswith("/v1/v1/") else path


def _error_response(context: RequestContext, error: ApiError) -> Response:
    status = error.anthropic_status if context.anthropic else error.status
    return JSONResponse(context.error_body(error), status, error.headers)

"""Serves a folder of static files in front of the API: our own page, or the user's."""

import mimetypes
import os
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import FileResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ninfer_cli.base.errors import NinferError
from ninfer_cli.server.http.access import accepts_host
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.rendering import route

OWN_PAGE = Path(__file__).parent / "web"
INDEX = "index.html"
HEADERS = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer"}
OWN_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; media-src blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
"""The page's content security policy: nothing inline, nothing from another host, no string parsed as HTML."""
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".mjs": "text/javascript"}
"""Browsers insist on these types, and the system's table may be wrong: on Windows, any program can change it."""


def with_web_page(app: ASGIApp, options: ServerOptions) -> ASGIApp:
    """Answers a GET or HEAD that names a file of the folder, and the page's own route. The rest is left to `app`.

    The page loads without a key, and while the model does. A foreign host is left to `app`, which refuses it.
    """
    if not options.webui:
        return app
    folder = options.webui_dir
    root = Path(os.path.realpath(folder or OWN_PAGE))
    if _find(root, "/") is None:
        raise NinferError(f"there is no {INDEX} in {folder or OWN_PAGE}; give --webui-dir a folder that has one")
    headers = HEADERS if folder else {**HEADERS, "Content-Security-Policy": OWN_POLICY}

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        reads = scope["method"] in ("GET", "HEAD") and accepts_host(Headers(scope=scope).get("host", ""), options)
        if reads and (file := await run_in_threadpool(_find, root, scope["path"])):
            media_type = MEDIA_TYPES.get(file.suffix) or mimetypes.guess_type(file)[0] or "application/octet-stream"
            await FileResponse(file, headers=headers, media_type=media_type)(scope, receive, send)
        elif (scope["method"], scope["path"]) == ("POST", route.PATH):
            response = await route.render(Request(scope, receive), options)
            await response(scope, receive, send)
        else:
            await app(scope, receive, send)

    return serve


def _find(root: Path, url_path: str) -> Path | None:
    """The file for a URL's path. Hidden files such as `.env`, and links out of the folder, are not served."""
    names = (url_path + INDEX if url_path.endswith("/") else url_path).split("/")
    if any(name.startswith(".") or "\\" in name for name in names):
        return None
    try:
        file = Path(os.path.realpath(root.joinpath(*names)))
        return file if file.is_relative_to(root) and file.is_file() and os.access(file, os.R_OK) else None
    except (OSError, ValueError):  # A name that is too long, or holds a NUL.
        return None

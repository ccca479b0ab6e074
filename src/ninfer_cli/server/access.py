"""Who may use the server: the API key, and which web pages."""

import hashlib
import hmac
import ipaddress
import os
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from ninfer_cli.server.errors import ApiError


def check_key(headers: Headers, key: str) -> None:
    """Either header will do. Digests are compared, so that the time shows nothing of the key, not even its length."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    wanted = hashlib.sha256(os.fsencode(key)).digest()
    matches = [hmac.compare_digest(hashlib.sha256(text.encode("latin-1")).digest(), wanted) for text in offered]
    if not any(matches):
        error = ApiError(401, "invalid_api_key", "give the server's API key, as a bearer token or in x-api-key")
        error.headers["www-authenticate"] = "Bearer"
        raise error


def check_origin(headers: Headers, local_address: str) -> None:
    """Any web page can make a browser POST here, and the browser then names that page in `Origin`.

    Only our own page passes. On loopback it must have a loopback name: another site could point its own at us.
    """
    origin = headers.get("origin")
    if origin is None:
        return
    try:
        page = urlsplit(origin.lower())
        ours = page.scheme in ("http", "https") and page.netloc == headers.get("host", "").lower()
        ours = ours and (is_loopback(page.hostname or "") or not is_loopback(local_address))
    except ValueError:
        ours = False
    if not ours:
        message = "requests from other web pages are refused; start the server with --cors or --api-key to allow them"
        raise ApiError(403, "origin_not_allowed", message)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def preflight_headers(headers: Headers) -> dict[str, str]:
    """Allows whatever was asked for."""
    return {
        "access-control-allow-methods": "GET, HEAD, POST, DELETE, OPTIONS",
        "access-control-allow-headers": headers.get("access-control-request-headers", "*"),
        "access-control-max-age": "600",
    }

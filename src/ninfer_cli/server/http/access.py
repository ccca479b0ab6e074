"""Who may use the server: the API key, host names and web pages."""

import hashlib
import hmac
import ipaddress
import os
import re
import socket
from contextlib import suppress
from functools import cache

from starlette.datastructures import Headers

from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.options import ServerOptions

_PRIVATE_DOMAINS = (".localhost", ".local", ".internal")
_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+(?:%[\w.-]+)?)\]|(?P<name>[\w.-]+))(?::\d*)?", re.ASCII)


def check_key(headers: Headers, key: str) -> None:
    """Take the key from either header. Comparing digests keeps the timing from showing even its length."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    wanted = hashlib.sha256(os.fsencode(key)).digest()
    matches = [hmac.compare_digest(hashlib.sha256(text.encode("latin-1")).digest(), wanted) for text in offered]
    if not any(matches):
        message = "give the server's API key, as a bearer token or in x-api-key"
        raise ApiError(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})


def check_host(headers: Headers, options: ServerOptions) -> None:
    """A web page whose own name has been pointed at this server (DNS rebinding) gives that name in `Host`."""
    host = headers.get("host", "")
    if not accepts_host(host, options):
        name = (host_name(host) or "NAME")[:255]
        message = f"the host {host[:100]!r} is not allowed; start the server with --allow-host {name} or --api-key"
        raise ApiError(403, "host_not_allowed", message)


def accepts_host(host: str, options: ServerOptions) -> bool:
    """A server with no key takes only the listed names, and those that a stranger's DNS cannot point here."""
    if options.api_key is not None or not host:  # Every browser sends one.
        return True
    name = host_name(host)
    if name is None:
        return False
    with suppress(ValueError):
        ipaddress.ip_address(name)
        return True
    machine = socket.gethostname().lower()
    return (
        "." not in host
        or f".{name}".endswith(_PRIVATE_DOMAINS)
        or name in (*options.allowed_hosts, options.host.lower(), machine)
        or (name.partition(".")[0] == machine.partition(".")[0] and name == _full_name())
    )


def host_name(host: str) -> str | None:
    """The name or address in a `Host` header, in lower case and without port or final dot. None if it is malformed."""
    found = _HOST.fullmatch(host.lower())
    return (found["ipv6"] or found["name"].removesuffix(".")) if found else None


@cache
def _full_name() -> str:
    """This machine's fully qualified name. It may take a DNS query, so it is looked up only when it could match."""
    return socket.getfqdn().lower()


def check_origin(headers: Headers) -> None:
    """Any web page can make a browser POST here, and the browser then names that page in `Origin`. Only ours passes."""
    origin, host = headers.get("origin"), headers.get("host", "").lower()
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        message = "requests from other web pages are refused; start the server with --cors or --api-key to allow them"
        raise ApiError(403, "origin_not_allowed", message)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def preflight_headers(headers: Headers) -> dict[str, str]:
    """The CORS preflight headers, which allow every header that the browser asks for."""
    return {
        "access-control-allow-methods": "GET, HEAD, POST, DELETE, OPTIONS",
        "access-control-allow-headers": headers.get("access-control-request-headers", "*"),
        "access-control-max-age": "600",
    }

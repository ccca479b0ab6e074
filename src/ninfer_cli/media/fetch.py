"""Fetches a URL within limits of time and size, from no address that its author may not reach."""

import asyncio
import socket
import ssl
import threading
from concurrent.futures import Future
from functools import cache
from ipaddress import ip_address

import httpx

from ninfer_cli.base.memory import MIB
from ninfer_cli.media import limits
from ninfer_cli.media.access import Access
from ninfer_cli.media.errors import MediaError, TooLargeError

_CONNECT_SECONDS = 10
_HEADERS = {"user-agent": "ninfer", "accept-encoding": "identity"}


def fetch(url: str, access: Access) -> bytes:
    """Fetch a URL on an event loop of its own, since only that can time out a server that sends a byte at a time."""
    answer: Future[bytes] = Future()

    async def work() -> None:
        try:
            answer.set_result(await _follow(url, access))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=lambda: asyncio.run(work()), name="fetch", daemon=True).start()
    return answer.result()


def resolve(host: str) -> list[str]:
    return list(dict.fromkeys(str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)))


async def _follow(source: str, access: Access) -> bytes:
    try:
        async with asyncio.timeout(limits.FETCH_SECONDS):
            url = httpx.URL(source)
            for _ in range(limits.MAX_REDIRECTS + 1):
                found = await _request(url, access)
                if isinstance(found, bytes):
                    return found
                url = url.join(found)
    except TimeoutError:
        raise MediaError(f"fetching it took more than {limits.FETCH_SECONDS:g} s; send a data URI") from None
    except (httpx.HTTPError, OSError) as error:
        # The error's text may quote whatever answered, which the author is not to see.
        raise MediaError(f"fetching it failed ({type(error).__name__}); check the URL, or send a data URI") from None
    except (httpx.InvalidURL, ValueError):
        raise MediaError("its URL, or one that it redirects to, is malformed; check it") from None
    raise MediaError(f"its URL redirects more than {limits.MAX_REDIRECTS} times; give the final one")


async def _request(url: httpx.URL, access: Access) -> bytes | str:
    """Return the body as bytes, or a redirect's location as text."""
    host = url.raw_host.decode()
    if url.scheme not in ("http", "https") or not host or not 0 <= (url.port or 0) < 1 << 16:
        raise ValueError
    *others, last = [host] if access.trusted else await _checked_addresses(host, access)
    for address in others:
        try:
            return await _get(url, address, access)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            continue
    return await _get(url, last, access)


async def _checked_addresses(host: str, access: Access) -> list[str]:
    try:
        addresses = [ip_address(host)]
    except ValueError:
        try:
            addresses = list(map(ip_address, await asyncio.to_thread(resolve, host)))
        except OSError:
            addresses = []
    # Unknown and private hosts get the same message, or it would tell which names a private network has.
    if not addresses or not all(map(access.reaches, addresses)):
        advice = "send a data URI, or list the address with --allow-media-network"
        raise MediaError(f"the host {host[:100]!r} is unknown or not public; {advice}")
    return list(map(str, addresses))


async def _get(url: httpx.URL, address: str, access: Access) -> bytes | str:
    """Request `url` from `address`, so that a second DNS look-up cannot lead elsewhere. TLS still checks the name."""
    timeout = httpx.Timeout(None, connect=_CONNECT_SECONDS)
    headers = _HEADERS | {"host": url.netloc.decode()}
    name = {} if access.trusted else {"sni_hostname": url.raw_host.decode()}
    async with (
        httpx.AsyncClient(verify=_tls(), trust_env=access.trusted, timeout=timeout) as client,
        client.stream("GET", url.copy_with(host=address), headers=headers, extensions=name) as response,
    ):
        if response.has_redirect_location:
            return response.headers["location"]
        if response.status_code != httpx.codes.OK:
            raise MediaError(f"its URL answered with the status {response.status_code}; check it")
        if response.headers.get("content-encoding", "").lower() not in ("", "identity"):
            raise MediaError("its URL answered with compressed data, though asked not to; send a data URI")
        _check_size(int(response.headers.get("content-length", 0)))
        body = bytearray()
        async for chunk in response.aiter_raw():
            body += chunk
            _check_size(len(body))
        return bytes(body)


def _check_size(size: int) -> None:
    if size > limits.FETCH_BYTES:
        raise TooLargeError(f"its URL gives more than {limits.FETCH_BYTES // MIB} MiB; link a smaller file")


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()

"""The load generator's HTTP client: streams chat answers, and records when each token arrived."""

import json
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any, TypeAlias

import httpx

from ninfer_cli.base.errors import NinferError
from ninfer_cli.evaluate.serving.trace import TokenTimes

Message: TypeAlias = dict[str, str]

CHAT = "/v1/chat/completions"
THINKING_PRESET = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "min_p": 0.0, "presence_penalty": 0.0}
COUNTED = {"stream": True, "ignore_eos": True, "timings_per_token": True}
"""A chunk may hold several tokens, or one with no text, so each is asked to carry the count."""
HOST = re.compile(r"[\w.:-]+")
TIMEOUT = httpx.Timeout(600, connect=10)
MAX_LINE_BYTES = 1 << 20
MAX_BODY_BYTES = 64 << 20


class ServerClient:
    """Raises `NinferError` for whatever the server does wrong."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = _base_url(url)
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise NinferError("--api-key must be printable ASCII")
        headers = {"Content-Type": "application/json"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key.strip()}"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        # A proxy named in the environment would be timed too.
        self._client = httpx.Client(headers=headers, timeout=TIMEOUT, limits=limits, trust_env=False)

    def close(self) -> None:
        self._client.close()

    def ask(self, path: str, key: str, kind: type, body: dict[str, Any] | None = None) -> Any:
        """Return one field of the response to a POST, or to a GET if there is no body."""
        with self.open(path, None if body is None else json.dumps(body).encode()) as response:
            value = json.loads(_read(response))[key]
            if not isinstance(value, kind):
                raise TypeError
            return value

    @contextmanager
    def open(self, path: str, body: bytes | None) -> Iterator[httpx.Response]:
        """Send a request. A parsing error in the caller's block is reported as the server's fault."""
        try:
            with self._client.stream("GET" if body is None else "POST", self.url + path, content=body) as response:
                if response.status_code != httpx.codes.OK:
                    raise self._refusal(path, response)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise NinferError(f"cannot connect to {self.url} ({error}); check --url, or start 'ninfer serve'") from None
        except httpx.HTTPError as error:
            raise NinferError(f"{self.url}{path} broke off: {one_line(error)}; see the server's log") from None
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise self.foreign(f"{path} gave an answer of another form") from None

    def foreign(self, sign: str) -> NinferError:
        return NinferError(f"{self.url} does not look like 'ninfer serve': {sign}; check --url")

    def _refusal(self, path: str, response: httpx.Response) -> NinferError:
        status = response.status_code
        if status == httpx.codes.UNAUTHORIZED:
            return NinferError(f"{self.url} wants its API key; give it with --api-key")
        if response.is_redirect or status in (httpx.codes.NOT_FOUND, httpx.codes.METHOD_NOT_ALLOWED):
            return self.foreign(f"{path} answered {status}")
        try:
            reason = json.loads(_read(response))["error"]["message"]
        except (ValueError, LookupError, TypeError):
            reason = response.reason_phrase
        return NinferError(f"{self.url}{path} answered {status}: {one_line(reason)}")


class StreamedAnswer:
    """One answer, read on a thread of its own, which costs less for each event than an event loop does."""

    def __init__(
        self,
        server: ServerClient,
        messages: Sequence[Message],
        max_tokens: int,
        seed: int,
        fields: dict[str, Any] | None = None,
    ) -> None:
        """`fields` are added to the request, and replace its own."""
        request = {"messages": messages, "max_tokens": max_tokens, "seed": seed, **THINKING_PRESET, **COUNTED}
        self._server, self._body = server, json.dumps(request | (fields or {})).encode()
        self._trace = TokenTimes()
        self._unwanted = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def wait(self, tokens: int | None = None) -> TokenTimes:
        """Wait until `tokens` have arrived or the answer has ended. The result keeps growing until it ends."""
        while self._thread.is_alive() and (tokens is None or self._trace.tokens < tokens):
            self._thread.join(None if tokens is None else 0.005)
        if self._error:
            raise self._error
        return self._trace

    def hang_up(self) -> None:
        """Disconnect at the next event."""
        self._unwanted = True

    def _run(self) -> None:
        try:
            self._trace.sent = perf_counter()
            with self._server.open(CHAT, self._body) as response:
                self._follow(response)
        except Exception as error:
            self._error = error

    def _follow(self, response: httpx.Response) -> None:
        trace = self._trace
        for data in event_data(response.iter_bytes()):
            now = perf_counter()
            if data == b"[DONE]":
                if not trace.tokens:
                    raise self._server.foreign("its chunks do not count tokens under timings_per_token")
                return
            event = json.loads(data)
            if "error" in event:
                raise NinferError(f"{self._server.url} ended an answer with: {one_line(event['error']['message'])}")
            if timings := event.get("timings"):
                trace.cached_tokens, trace.new_tokens = int(timings["cache_n"]), int(timings["prompt_n"])
                trace.add(now, int(timings["predicted_n"]))
            if self._unwanted:
                return
        raise NinferError(f"{self._server.url} closed a stream before its end; see the server's log")


def event_data(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The value of each `data:` line of a stream of server-sent events."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        if len(rest) > MAX_LINE_BYTES:
            raise ValueError("the line is too long")
        yield from (line[5:].strip() for line in lines if line.startswith(b"data:"))


def one_line(text: object) -> str:
    return "".join(character if character.isprintable() else " " for character in str(text)[:300])


def _read(response: httpx.Response) -> bytearray:
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise ValueError("the body is too long")
    return body


def _base_url(text: str) -> str:
    """Validate --url. An OpenAI client's base URL, which ends in /v1, is accepted too."""
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        url.host.encode("idna")
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not HOST.fullmatch(url.host) or not 0 < (url.port or 1) < 1 << 16:
        raise NinferError("--url takes an address such as http://127.0.0.1:8080")
    if url.userinfo or url.query or url.fragment:
        raise NinferError("--url takes no user name, query or fragment; give a key with --api-key")
    return str(url).rstrip("/").removesuffix("/v1")

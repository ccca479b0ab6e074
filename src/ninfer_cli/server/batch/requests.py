"""The input of a batch: a request in each line, in OpenAI's format."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.server.http.bodies import parse_document
from ninfer_cli.server.http.errors import ApiError

MAX_LINE_CHARACTERS = 128 << 20
MAX_NAME_CHARACTERS = 1024
"""The longest `custom_id` or `url`."""
DIGEST_BYTES = 12
EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [...]}}'


class BadLineError(NinferError):
    """A line that is no request. Its `custom_id` is None unless the line has a usable one."""

    def __init__(self, code: str, number: int, problem: str, custom_id: str | None = None) -> None:
        super().__init__(f"line {number} {problem}")
        self.code = code
        self.custom_id = custom_id


@dataclass(frozen=True)
class BatchRequest:
    custom_id: str
    url: str
    body: dict[str, Any]

    def unstreamed(self) -> bytes:
        """The body as JSON, asking for one whole response. Ollama's routes stream unless they are told not to."""
        streams = self.body.get("stream") is True or "/api/" in self.url
        return json.dumps(self.body | {"stream": False} if streams else self.body, ensure_ascii=False).encode()


@dataclass(frozen=True)
class Line:
    number: int
    data: bytes | None
    """None if it is too long to keep."""
    digest: bytes
    """It knows a line by its text, whatever the line ends and the white space around it."""

    def request(self) -> BatchRequest:
        document = self._document()
        custom_id, url, body = map(document.get, ("custom_id", "url", "body"))
        if not _is_name(custom_id):
            problem = f"needs a custom_id: a string of 1 to {MAX_NAME_CHARACTERS:,} characters, in quotes"
            raise BadLineError("invalid_custom_id", self.number, problem)
        assert isinstance(custom_id, str)
        if str(document.get("method", "POST")).upper() != "POST":
            raise BadLineError("invalid_method", self.number, 'needs the method "POST"', custom_id)
        if not (isinstance(url, str) and _is_name(url) and url.startswith("/")):
            raise BadLineError("invalid_url", self.number, 'needs a url such as "/v1/chat/completions"', custom_id)
        if not isinstance(body, dict):
            raise BadLineError("invalid_body", self.number, "needs a body that is a JSON object", custom_id)
        return BatchRequest(custom_id, url, body)

    def _document(self) -> dict[str, Any]:
        if self.data is None:
            raise BadLineError("line_too_long", self.number, f"is longer than {MAX_LINE_CHARACTERS:,} characters")
        try:
            return parse_document(self.data)
        except ApiError as error:
            problem = error.message.removeprefix("the request body ").replace("at line 1, column", "at column")
            advice = "; save the file as UTF-8" * problem.startswith("is not UTF-8")
            raise BadLineError("invalid_json_line", self.number, problem + advice) from None


def read_lines(path: Path) -> Iterator[Line]:
    """Yield the lines that are not blank. Bytes that are not UTF-8 spoil only their own line."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                whole = len(text) <= MAX_LINE_CHARACTERS or text.endswith("\n")
                data = text.encode(errors="surrogateescape")
                digest = hashlib.sha256(data.strip()).digest()[:DIGEST_BYTES]
                while text and not text.endswith("\n"):
                    text = file.readline(1 << 20)
                if data.strip() or not whole:
                    yield Line(number, data.rstrip() if whole else None, digest)
    except OSError as error:
        raise NinferError(f"cannot read {path}: {error.strerror}") from None


def _is_name(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_NAME_CHARACTERS

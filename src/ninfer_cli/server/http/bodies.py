"""Request bodies: JSON within stated limits, read into pydantic models."""

import math
import re
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, GetPydanticSchema, ValidationError
from starlette.requests import Request

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.json import OddNumber, loads, repaired
from ninfer_cli.server.http.errors import ApiError

MAX_VALUES = 500_000
MAX_CONTAINERS = 100_000
MAX_KEYS = 100_000
MAX_ITEMS = 16_384
"""The longest list of messages, blocks or tools."""
MAX_DIGITS = 400
"""The longest number that is converted. The largest double has 309 digits."""
_SLICE_BYTES = 1 << 16
_MAX_EXPLAINED_ERRORS = 2_000
_WHAT = "the request body"
_HISTORIES = ("messages", "input")
_JSON_TERMS = {
    r"a valid dictionary( or instance of \w+)?": "an object",
    "a valid list": "an array",
    " after validation": "",
}
_SHOULD_BE = "Input should be "

Item = TypeVar("Item")
Body = TypeVar("Body", bound=BaseModel)
_AT_MOST_MAX_ITEMS = GetPydanticSchema(lambda source, handler: {"max_length": MAX_ITEMS, **handler(source)})
Many = Annotated[list[Item], Field(fail_fast=True), _AT_MOST_MAX_ITEMS]
"""A list that stops validating at its first bad item. A plain one holds the GIL to describe them all.

It has at most `MAX_ITEMS` items, unless its field states another `max_length`.
"""


async def receive_body(http: Request, limit: int) -> bytes:
    if http.headers.get("content-encoding", "").lower() not in ("", "identity"):
        raise ApiError(415, "encoding_not_supported", f"{_WHAT} is compressed; send it with no content-encoding")
    declared = http.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise _too_large(limit)
    chunks, size = [], 0
    async for chunk in http.stream():
        size += len(chunk)
        if size > limit:
            raise _too_large(limit)
        chunks.append(chunk)
    return b"".join(chunks)


def parse_body(data: bytes, model: type[Body]) -> Body:
    document = parse_document(data)
    try:
        return model.model_validate(document)
    except ValidationError as error:
        raise _explained(error, document) from None


def parse_document(data: bytes) -> dict[str, Any]:
    """The parser holds the GIL, so its work is bounded first. The last of a repeated key wins.

    A history may hold whatever a model or a tool wrote, so there an odd number or too deep a value becomes text.
    """
    _check_counts(data)
    try:
        document = loads_with_odd_numbers(data, _WHAT)
        if not isinstance(document, dict):
            raise _invalid("must be a JSON object")
        return {
            repaired(key, _WHAT): repaired(value, _WHAT, 1, lenient=key in _HISTORIES)
            for key, value in document.items()
        }
    except NinferError as error:
        raise ApiError(400, "invalid_json", str(error)) from None


def loads_with_odd_numbers(data: str | bytes, what: str) -> Any:
    """Parse JSON, with an `OddNumber` for each number that is too long or not finite."""
    return loads(data, what, parse_int=_integer, parse_float=_real, parse_constant=OddNumber)


def _check_counts(data: bytes) -> None:
    """Count what stands outside strings, in slices that let other threads run."""
    commas = containers = keys = 0
    in_string, carried = 0, b""
    for start in range(0, len(data), _SLICE_BYTES):
        text = (carried + data[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        carried = b"\\" if text.endswith(b"\\") else b""
        parts = text.replace(b'\\"', b"").split(b'"')
        outside = b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
        commas += outside.count(b",")
        containers += outside.count(b"[") + outside.count(b"{")
        keys += outside.count(b":")
        if keys > MAX_KEYS:
            raise _invalid(f"has more than {MAX_KEYS:,} keys")
        if containers > MAX_CONTAINERS:
            raise _invalid(f"has more than {MAX_CONTAINERS:,} arrays and objects")
        if commas >= MAX_VALUES:
            raise _invalid(f"has more than {MAX_VALUES:,} values")


def _integer(text: str) -> int | OddNumber:
    return int(text) if len(text) <= MAX_DIGITS else OddNumber(text)


def _real(text: str) -> float | OddNumber:
    return value if len(text) <= MAX_DIGITS and math.isfinite(value := float(text)) else OddNumber(text)


def _invalid(problem: str) -> ApiError:
    return ApiError(400, "invalid_json", f"{_WHAT} {problem}")


def _too_large(limit: int) -> ApiError:
    message = f"{_WHAT} is larger than {limit >> 20} MiB; shorten it or raise --max-request-mib"
    return ApiError(413, "request_too_large", message)


def _explained(error: ValidationError, document: dict[str, Any]) -> ApiError:
    """A union fails in each of its branches, so this picks the branch that was meant.

    That branch got deepest into the document and takes the value's type. If none takes it, the message names them all.
    """
    if error.error_count() > _MAX_EXPLAINED_ERRORS:
        return ApiError(400, "invalid_request", f"{_WHAT} has {error.error_count():,} values of the wrong kind")
    problems = error.errors(include_url=False, include_context=False, include_input=False)
    paths = [_steps(problem["loc"], document, missing=problem["type"] == "missing") for problem in problems]
    steps = max(paths, key=len)
    branches = [problem for problem, path in zip(problems, paths, strict=True) if path == steps]
    meant = [problem for problem in branches if not problem["type"].endswith("_type")][:1] or branches
    message = " or ".join(dict.fromkeys(problem["msg"] for problem in meant)).replace(f" or {_SHOULD_BE}", " or ")
    for python_term, json_term in _JSON_TERMS.items():
        message = re.sub(python_term, json_term, message)
    message = message.removeprefix("Value error, ")[:300]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in steps).removeprefix(".")
    return ApiError(400, "invalid_request", f"{param}: {message}" if param else message, param or None)


def _steps(location: tuple[int | str, ...], value: Any, *, missing: bool) -> list[int | str]:
    """A location without the names that pydantic gives to a union's branches."""
    steps = []
    for step in location[:-1] if missing else location:
        if step in (value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()):
            steps.append(step)
            value = value[step]
    return [*steps, location[-1]] if missing else steps

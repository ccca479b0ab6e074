"""Errors as clients see them, in the shape of their protocol."""

import logging
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.service.worker import OverloadedError, QueueTimeoutError
from ninfer_cli.media.errors import BudgetError, MediaBusyError, MediaError, TooLargeError
from ninfer_cli.text.grammar.schemas import GrammarError
from ninfer_cli.text.prompt.message_reader import MessageError
from ninfer_cli.text.tokens.length_check import ContextOverflowError, FarTooLongError

OVERFLOW = "context_length_exceeded"
OVERLOADED = "server_overloaded"
QUEUE_TIMEOUT = "request_queue_timeout"

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_LLAMA_CPP_TYPES = {OVERFLOW: "exceed_context_size_error"}
"""llama.cpp's clients know these errors by their type, and OpenAI's by their code."""
_ANTHROPIC_STATUSES = {OVERLOADED: 529, QUEUE_TIMEOUT: 504}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    504: "timeout_error",
    529: "overloaded_error",
}

log = logging.getLogger("ninfer")


class ApiError(Exception):
    """An error response that any route may raise. A plain `NinferError` becomes a 400 with a generic code."""

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.anthropic_message = message
        self.headers = headers
        self.details: dict[str, Any] = {}
        """More members for the error object."""

    @property
    def anthropic_status(self) -> int:
        return _ANTHROPIC_STATUSES.get(self.code, self.status)

    def openai_body(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        kind = _LLAMA_CPP_TYPES.get(self.code, kind)
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error | self.details}

    def ollama_body(self) -> dict[str, Any]:
        return {"error": self.message, "code": self.code} | self.details

    def anthropic_body(self, request_id: str) -> dict[str, Any]:
        status = self.anthropic_status
        kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        error = {"type": kind, "message": self.anthropic_message}
        return {"type": "error", "error": error | self.details, "request_id": request_id}


def as_api_error(error: Exception) -> ApiError:
    """Map an exception to its response. Anything but a `NinferError` is the server's fault, and is logged."""
    match error:
        case ApiError():
            return error
        case ContextOverflowError():
            return _overflow(error.tokens, error.context)
        case FarTooLongError():
            return _overflow(error.tokens, error.context, note=" (the count is an estimate)")
        case GrammarError():
            return ApiError(400, "response_format_not_supported", str(error))
        case BudgetError():
            return ApiError(400, "media_budget_exceeded", str(error))
        case TooLargeError():
            return ApiError(400, "media_budget_exceeded", str(error), error.where)
        case MediaError():
            return ApiError(400, "invalid_media", str(error), error.where)
        case OverloadedError() | MediaBusyError():
            return ApiError(429, OVERLOADED, str(error), headers={"retry-after": "1"})
        case QueueTimeoutError():
            return ApiError(503, QUEUE_TIMEOUT, str(error))
        case MessageError():
            return ApiError(400, "invalid_request", str(error), error.where)
        case NinferError():
            return ApiError(400, "invalid_request", str(error))
    log.error("a request failed: %s", origin_of(error))
    return ApiError(500, "internal_error", "the server failed on this request; its log says where")


def vision_disabled(where: str, what: str) -> ApiError:
    message = f"{where} has {what}, but this server reads only text; remove it, or start the server with --vision"
    return ApiError(400, "vision_disabled", message, where)


def origin_of(error: BaseException) -> str:
    """An exception's type and source lines, without its message, which may quote a prompt."""
    frames = reversed(traceback.extract_tb(error.__traceback__)[-3:])
    return " from ".join([type(error).__name__, *(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)])


def _overflow(tokens: int, context: int, note: str = "") -> ApiError:
    """The context overflow error in OpenAI's and Anthropic's wording, on which agents compact their history."""
    message = (
        f"This model's maximum context length is {context} tokens. However, your messages resulted in {tokens} tokens"
        f"{note}, which leaves no room to answer. Please reduce the length of the messages."
    )
    error = ApiError(400, OVERFLOW, message, "messages")
    error.details = {"n_prompt_tokens": tokens, "n_ctx": context}
    error.anthropic_message = f"prompt is too long: {tokens} tokens > {min(context, tokens - 1)} maximum{note}"
    return error

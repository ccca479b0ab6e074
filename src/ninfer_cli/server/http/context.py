"""What is known of one HTTP request while it is served."""

import secrets
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from starlette.types import Scope

from ninfer_cli.engine.service.job import Job
from ninfer_cli.server.http.errors import ApiError

SCOPE_KEY = "ninfer.context"


@dataclass
class RequestContext:
    method: str
    path: str
    anthropic: bool
    """Whether the client expects errors in Anthropic's format."""
    keep_alive_seconds: float
    id: str = field(default_factory=lambda: f"req_{secrets.token_hex(12)}")
    began: float = field(default_factory=time.perf_counter)
    status: int | None = None
    """None until the response has begun."""
    error: ApiError | None = None
    jobs: list[Job] = field(default_factory=list)
    preparation: ExitStack = field(default_factory=ExitStack)
    """The request's share of the `BodyQueue`. It is closed when generation or the response begins, or at the end."""

    @property
    def ollama(self) -> bool:
        return self.path.startswith("/api/")

    def error_body(self, error: ApiError) -> dict[str, Any]:
        """The body of an error response, in the shape that the client expects."""
        if self.ollama:
            return error.ollama_body()
        return error.anthropic_body(self.id) if self.anthropic else error.openai_body()

    @staticmethod
    def of(scope: Scope) -> "RequestContext":
        context: RequestContext = scope[SCOPE_KEY]
        return context

"""What the router reads of a request's body. All else in it is for the model's server to check."""

from dataclasses import dataclass
from typing import Self

from ninfer_cli.server.api.common.fields import Json, invalid
from ninfer_cli.server.api.ollama.keep_alive import parse_keep_alive
from ninfer_cli.server.api.ollama.reply import CHAT, GENERATE
from ninfer_cli.server.http.context import RequestContext

_EMPTY: dict[str, Json] = {CHAT: {"messages": []}, GENERATE: {"prompt": "", "suffix": "", "images": []}}
"""Ollama's routes load or unload a model when these members are absent, null, or have these values."""


@dataclass(frozen=True)
class Wish:
    model: str | None
    keep_alive: float | None = None
    """How long the model stays loaded while idle, if the request says so."""
    is_empty: bool = False

    @classmethod
    def of(cls, context: RequestContext, document: Json) -> Self:
        if not context.ollama:
            return cls(model_in(document))
        blanks = _EMPTY.get(context.path)
        is_empty = blanks is not None and all(document.get(name) in (None, blank) for name, blank in blanks.items())
        return cls(model_in(document), parse_keep_alive(document.get("keep_alive")), is_empty)


def model_in(document: Json, member: str = "model") -> str | None:
    name = document.get(member)
    if name is None or isinstance(name, str):
        return name
    raise invalid(member, "must be a string")

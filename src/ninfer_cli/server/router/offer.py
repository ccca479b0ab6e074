"""The models that a router offers, and the names that requests may call them by."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.router.channel import ChildLoad

MAX_NAME_CHARACTERS = 512
MAX_NAMES_SHOWN = 50
_HUB_PREFIXES = ("hf.co/", "huggingface.co/")


@dataclass(frozen=True)
class Offer:
    """A model and how to run it. It can be pickled."""

    id: str
    path: Path | None
    """None for random weights."""
    modified: float
    """In Unix time."""
    options: ServerOptions
    runtime: RuntimeOptions
    template: Path | None
    open: Callable[[], Artifact]
    load: ChildLoad
    aliases: tuple[str, ...] = ()
    idle_seconds: float = 0
    """It is unloaded after this long without a request. 0 keeps it."""
    load_on_startup: bool = False


def id_named(name: str, offers: Sequence[Offer]) -> str | None:
    """Find the one model that a request's `model` stands for. A name is only ever compared, never opened or fetched.

    An exact id or alias wins. Next, case, `hf.co/` and Ollama's `:latest` are ignored. Last, so is an id's `:QUANT`.
    """
    if len(name) > MAX_NAME_CHARACTERS:
        return None
    plain = _plain(name)
    for found in (
        [offer for offer in offers if name == offer.id],
        [offer for offer in offers if name in offer.aliases],
        [offer for offer in offers if plain in map(_plain, (offer.id, *offer.aliases))],
        [offer for offer in offers if ":" in offer.id and plain == _plain(offer.id).rpartition(":")[0]],
    ):
        if found:
            return found[0].id if len(found) == 1 else None
    return None


def not_found(name: str, ids: Iterable[str]) -> ApiError:
    return ApiError(404, "model_not_found", f"there is no model {name[:100]!r}; {_known(ids)}", "model")


def not_named(ids: Iterable[str]) -> ApiError:
    return ApiError(400, "invalid_request", f"model: name the one to use; {_known(ids)}", "model")


def _known(ids: Iterable[str]) -> str:
    ids = sorted(ids)
    if not ids:
        return "this server has no model yet"
    more = f" and {len(ids) - MAX_NAMES_SHOWN} more, which GET /v1/models lists" if len(ids) > MAX_NAMES_SHOWN else ""
    return f"this server has {', '.join(ids[:MAX_NAMES_SHOWN])}{more}"


def _plain(name: str) -> str:
    name = name.casefold().removesuffix(":latest")
    return next((name.removeprefix(prefix) for prefix in _HUB_PREFIXES if name.startswith(prefix)), name)

"""Launch profiles: flags from `models.toml`, and the environment's overrides of them."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.config import ninfer_compat
from ninfer_cli.cli.config.command import LayeredCommand
from ninfer_cli.cli.config.file import ConfigEntry
from ninfer_cli.cli.terminal.console import log

OVERRIDES = {
    "NINFER_HOST": "host",
    "NINFER_PORT": "port",
    "NINFER_ALLOW_HOST": "allow-host",
    "NINFER_CHAT_TEMPLATE": "chat-template",
    "NINFER_CONTEXT": "max-context",
    "NINFER_CONCURRENCY": "max-concurrency",
    "NINFER_KV_CAPACITY": "kv-capacity",
    "NINFER_KV_DTYPE": "kv-dtype",
    "NINFER_PREFILL_CHUNK": "prefill-chunk",
    "NINFER_HOST_STATE_SLOTS": "host-state-slots",
    "NINFER_SPEC": "spec",
    "NINFER_DRAFT_TOKENS": "draft-tokens",
    "NINFER_VISION": "vision",
    "NINFER_VISION_RESIDENCY": "vision-residency",
    "NINFER_DEFAULT_GRAFT": "default-graft",
}
"""These variables are read only with a profile or in the container, as by NInfer's launcher."""
SWITCHES = ("spec", "vision")
"""The overrides of these flags come last, so that turning one off drops the overrides of its details."""
_ARGUMENTS = "ninfer.arguments"


@dataclass
class Rereading:
    """The object of a context in which `serve` only reads its flags, and leaves what they ask for in `result`."""

    sections: list[list[ConfigEntry]]
    result: Any = None


class ServeCommand(LayeredCommand):
    foreign = ninfer_compat.SERVER_FLAGS

    def sections(self, ctx: Any) -> list[list[ConfigEntry]]:
        return ctx.obj.sections if isinstance(ctx.obj, Rereading) else []

    def presets(self, given: Mapping[str, str]) -> list[list[ConfigEntry]]:
        if "profile" not in given:
            return []
        model = given.get("synthetic") or given.get("model") or os.environ.get("NINFER_MODEL", "")
        return [_profile(model, given["profile"]), *overrides()]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta.setdefault(_ARGUMENTS, tuple(args))
        rest = super().parse_args(ctx, args)
        if ctx.params["profile"]:
            ninfer_compat.note_ignored_variables()
        return rest


def reread(ctx: Any) -> Callable[[list[list[ConfigEntry]]], Any]:
    """Return a function that reads this command line again, over sections of a preset. No notice is given twice."""
    given: set[str] = set()

    def read(sections: list[list[ConfigEntry]], quiet: bool = False) -> Any:
        def is_new(record: logging.LogRecord) -> bool:
            before = record.getMessage() in given
            given.add(record.getMessage())
            return not (before or quiet)

        command, rereading = ctx.command, Rereading(sections)
        log.addFilter(is_new)
        try:
            with command.make_context(ctx.info_name, list(ctx.meta[_ARGUMENTS]), ctx.parent, obj=rereading) as again:
                again.invoke(command.callback, **again.params)
        finally:
            log.removeFilter(is_new)
        return rereading.result

    read([], quiet=True)
    return read


def overrides() -> list[list[ConfigEntry]]:
    """Return the layers that the environment gives."""
    entries = [ConfigEntry(flag, os.environ[name], name) for name, flag in OVERRIDES.items() if os.environ.get(name)]
    # Kubernetes sets NINFER_PORT to such a URL for a service named ninfer.
    entries = [entry for entry in entries if not entry.value.startswith("tcp://")]
    return [[entry for entry in entries if (entry.key in SWITCHES) == last] for last in (False, True)]


def chosen_model(model: str | None, profile: str | None) -> str | None:
    """NINFER_MODEL replaces a missing model. With a profile it also replaces a name, which then picks the profile."""
    from ninfer_cli.artifact.hub.catalogue import catalogue

    if model is None or (profile is not None and model in catalogue()):
        return os.environ.get("NINFER_MODEL") or model
    return model


def profiles_of(model: str) -> Mapping[str, Mapping[str, str | int]]:
    """Return the profiles of a name in the catalogue, or of a path to that entry's file."""
    from ninfer_cli.artifact.hub.catalogue import Published, catalogue

    for name, entry in catalogue().items():
        if isinstance(entry, Published) and (model == name or Path(model).name == entry.file):
            return entry.profiles
    return {}


def _profile(model: str, name: str) -> list[ConfigEntry]:
    from ninfer_cli.artifact.hub.catalogue import catalogue

    profiles = profiles_of(model)
    if not profiles:
        known = ", ".join(filter(profiles_of, catalogue()))
        raise NinferError(f"--profile is for {known}; name that, and any other file in NINFER_MODEL")
    if name not in profiles:
        raise NinferError(f"there is no profile {name!r}; choose one of {', '.join(profiles)}")
    return [ConfigEntry(flag, str(value), f"the profile {name}") for flag, value in profiles[name].items()]

"""Launch profiles: flags from `models.toml`, and the environment's overrides of them."""

import os
from collections.abc import Mapping
from pathlib import Path

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli import foreign_flags
from ninfer_cli.cli.config_file import Entry
from ninfer_cli.cli.layered_command import LayeredCommand

OVERRIDES = {
    "NINFER_HOST": "host",
    "NINFER_PORT": "port",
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
    "NINFER_GRAFTS": "graft",
    "NINFER_DEFAULT_GRAFT": "default-graft",
}
"""Read only with a profile: Kubernetes, for one, sets NINFER_PORT to a URL for a service of that name."""


class ServeCommand(LayeredCommand):
    foreign = foreign_flags.SERVER_FLAGS

    def presets(self, given: Mapping[str, str]) -> list[list[Entry]]:
        if "profile" not in given:
            return []
        model = given.get("synthetic") or given.get("model") or os.environ.get("NINFER_MODEL", "")
        overrides = [Entry(flag, os.environ[name], name) for name, flag in OVERRIDES.items() if os.environ.get(name)]
        return [_profile(model, given["profile"]), overrides]


def chosen_model(model: str | None, profile: str | None) -> str | None:
    """NINFER_MODEL stands in for a missing model, and is the file of a name that only chooses the profile."""
    from ninfer_cli.artifact.catalogue import catalogue

    if model is None or (profile is not None and model in catalogue()):
        return os.environ.get("NINFER_MODEL") or model
    return model


def _profile(model: str, name: str) -> list[Entry]:
    """`model` is a name in the catalogue, or a path to that entry's file."""
    from ninfer_cli.artifact.catalogue import Published, catalogue

    entries = {known: entry for known, entry in catalogue().items() if isinstance(entry, Published) and entry.profiles}
    entry = entries.get(model) or next((each for each in entries.values() if each.file == Path(model).name), None)
    if entry is None:
        raise NinferError(f"--profile is for {', '.join(entries)}; name that, and any other file in NINFER_MODEL")
    if name not in entry.profiles:
        raise NinferError(f"there is no profile {name!r}; choose one of {', '.join(entry.profiles)}")
    return [Entry(flag, str(value), f"the profile {name}") for flag, value in entry.profiles[name].items()]

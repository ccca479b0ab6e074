"""Finds the tuned configs for a card: in the user's file first, then in those that ship in the package."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import MalformedError
from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.profile.entry import TunedConfigs, hardware_class, is_for, is_ours, read_entry
from ninfer_cli.gpu.profile.file import SCHEMA_VERSION, profile_path, read_document

SHIPPED_FOLDER = Path(__file__).parent / "shipped"
"""Each `.json` file in it is what `ninfer calibrate --print` wrote on one card."""
SHIPPED = "the built-in table"
ADVICE = "'ninfer calibrate' measures the card again"
STALE_ADVICE = "one start with --device-profile calibrate measures it again"

_log = logging.getLogger("ninfer")


@dataclass(frozen=True)
class ProfileLayer:
    source: str
    """Where the configs come from, for messages."""
    configs: Mapping[str, TunedConfigs]


@dataclass(frozen=True)
class Profile:
    hardware_class: str
    path: Path
    """The user's file, which may not exist."""
    layers: tuple[ProfileLayer, ...]
    """An earlier layer takes precedence over a later one."""

    def describe(self) -> str:
        """One line that says which profile applies."""
        sources = ", then ".join(f"{len(layer.configs)} operations from {layer.source}" for layer in self.layers)
        return f"{self.hardware_class}: {sources or f'none yet; a first start calibrates decoding into {self.path}'}"

    def configs(self, digests: Mapping[str, str]) -> dict[str, TunedConfigs]:
        """Return the configs for these keys, skipping those tuned among other candidates than `digests`."""
        found: dict[str, TunedConfigs] = {}
        for layer in self.layers:
            present = {key: layer.configs[key] for key in digests if key in layer.configs}
            stale = [key for key, tuned in present.items() if tuned.digest != digests[key] and key not in found]
            if stale:
                more = f" and {len(stale) - 1} more" if len(stale) > 1 else ""
                level = logging.DEBUG if layer.source == SHIPPED else logging.WARNING
                _log.log(level, "skipping the stale route %s%s in %s; %s", stale[0], more, layer.source, STALE_ADVICE)
            for key, tuned in present.items():
                if tuned.digest == digests[key]:
                    found[key] = found[key].over(tuned) if key in found else tuned
        return found

    def latest(self) -> dict[str, TunedConfigs]:
        """Return each key's configs from the first layer that has it, stale or not."""
        return {key: tuned for layer in reversed(self.layers) for key, tuned in layer.configs.items()}


def read_profile(card: Card, named: Path | None = None) -> Profile:
    """Read a card's profile. `named` is `--device-profile-path`. A fault in a file is only a warning."""
    path = profile_path(named)
    files = [(str(path), path), *((SHIPPED, shipped) for shipped in sorted(SHIPPED_FOLDER.glob("*.json")))]
    layers = (ProfileLayer(source, _configs_in(file, card)) for source, file in files)
    return Profile(hardware_class(card), path, tuple(layer for layer in layers if layer.configs))


def _configs_in(path: Path, card: Card) -> dict[str, TunedConfigs]:
    try:
        document = read_document(path)
        if document["schema_version"] < SCHEMA_VERSION:
            raise NinferError(f"{path} has an older schema; {ADVICE}")
        entries = [entry for entry in document["devices"] if is_for(entry, card)]
        if ours := [entry for entry in entries if is_ours(entry, card)]:
            return read_entry(ours[0])
        if entries:
            raise MalformedError("another program wrote it, for its own route catalog")
    except MalformedError as error:
        _log.warning("skipping this card's entry in %s: %s; %s", path, error, ADVICE)
    except NinferError as error:
        _log.warning("skipping a device profile: %s", error)
    return {}

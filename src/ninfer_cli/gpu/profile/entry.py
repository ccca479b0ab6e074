"""A profile file's entry: the kernel configs that autotuning chose for one kind of card."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ninfer_cli.base.errors import NoGpuError
from ninfer_cli.base.validate import MalformedError, as_id, as_list, as_mapping, as_size, quoted
from ninfer_cli.gpu.compile.nvrtc import compiler_version
from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.driver import installed_cuda_version
from ninfer_cli.gpu.tiers import TIERS, nearest_tier

ORIGIN = "ninfer-cli"
"""This marks our entries. The C++ NInfer's have the same schema, but name its own kernels."""
DIGEST_LENGTH = 16


@dataclass(frozen=True)
class TunedConfigs:
    """The configs that autotuning chose for one operation."""

    digest: str
    """The digest of the buckets and candidates that autotuning chose among."""
    rows: tuple[tuple[int, str], ...]
    """The (max tokens, candidate) pairs in rising order, with "" for the default. Larger buckets are not tuned yet."""

    @property
    def max_tokens(self) -> int:
        return self.rows[-1][0]

    def over(self, other: "TunedConfigs | None") -> "TunedConfigs":
        """Extend these choices with the other's for larger buckets, if both had the same candidates."""
        if other is None or other.digest != self.digest:
            return self
        return TunedConfigs(self.digest, self.rows + tuple(row for row in other.rows if row[0] > self.max_tokens))


def digest_of(value: object) -> str:
    """Hash nested lists and tuples of strings and integers."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:DIGEST_LENGTH]


def hardware_class(card: Card) -> str:
    """Name a card's class, like `nvidia-geforce-rtx-3090-sm86`. A forced tier or disabled PDL adds a suffix."""
    words = [*re.findall("[a-z0-9]+", card.name.lower()), f"sm{card.capability}"]
    if card.tier != nearest_tier(card.capability):
        words.append(f"tier{card.tier}")
    if TIERS[card.tier].pdl and not card.pdl:
        words.append("nopdl")
    return "-".join(words)


def is_for(entry: object, card: Card) -> bool:
    """Whether an item of a file's `devices` is about this card, whoever wrote it."""
    return (
        isinstance(entry, dict)
        and entry.get("hardware_class") == hardware_class(card)
        and entry.get("multiprocessors") == card.sm_count
    )


def is_ours(entry: object, card: Card) -> bool:
    return is_for(entry, card) and as_mapping(entry, "an entry").get("origin") == ORIGIN


def make_entry(card: Card, configs: Mapping[str, TunedConfigs], stamp: Mapping[str, object]) -> dict[str, Any]:
    """Build a card's entry. `stamp` says which software measured it, and when."""
    digests = {key: configs[key].digest for key in sorted(configs)}
    return {
        "hardware_class": hardware_class(card),
        "multiprocessors": card.sm_count,
        "origin": ORIGIN,
        "calibration": {"route_catalog": _catalog(digests), **stamp, "candidates": digests},
        "routes": {key: [list(row) for row in configs[key].rows] for key in digests},
    }


def read_entry(entry: Mapping[str, Any]) -> dict[str, TunedConfigs]:
    """Return the configs in one of our entries, by operation key. Raises `MalformedError`."""
    calibration = as_mapping(entry.get("calibration"), "its calibration")
    listed = as_mapping(calibration.get("candidates"), "its calibration.candidates")
    digests = {key: as_id(digest, f"the digest of {quoted(key)}") for key, digest in listed.items()}
    if calibration.get("route_catalog") != _catalog(digests):
        raise MalformedError("it was made for another route catalog")
    configs = as_mapping(entry.get("routes"), "its routes")
    if unknown := sorted(configs.keys() - digests.keys()):
        raise MalformedError(f"{quoted(unknown[0])} is not in its route catalog")
    return {key: TunedConfigs(digests[key], _rows(rows, f"the route {quoted(key)}")) for key, rows in configs.items()}


def _catalog(digests: Mapping[str, str]) -> str:
    """Hash an entry's keys and their candidates. Keys depend on a model's shapes, so there is no fixed catalog."""
    return digest_of(sorted(digests.items()))


def _rows(value: object, what: str) -> tuple[tuple[int, str], ...]:
    rows: list[tuple[int, str]] = []
    for row in as_list(value, what):
        if not isinstance(row, list) or len(row) != 2 or not isinstance(row[1], str):
            raise MalformedError(f"{what} must hold [max tokens, config] pairs, not {quoted(row)}")
        rows.append((as_size(row[0], f"a token count of {what}", least=rows[-1][0] + 1 if rows else 1), row[1]))
    return tuple(rows)


def stamp(build: str) -> dict[str, object]:
    """Record the build, the date and CUDA's versions (13010 for 13.1, 0 if unknown). Only people read this."""
    return {
        "ninfer_build": build,
        "cuda_driver": installed_cuda_version(),
        "cuda_runtime": _toolkit_version(),
        "date": datetime.now(UTC).date().isoformat(),
    }


def _toolkit_version() -> int:
    try:
        major, minor, *_ = compiler_version().split(".")
        return 1000 * int(major) + 10 * int(minor)
    except (NoGpuError, ValueError):
        return 0

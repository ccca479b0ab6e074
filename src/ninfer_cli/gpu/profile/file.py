"""The profile file, in NInfer's schema. It may hold other cards' entries and other programs', which are kept."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import cache_folder, read_text, replacing
from ninfer_cli.base.json import parse_json
from ninfer_cli.base.validate import MalformedError, as_list, as_mapping, as_size
from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.profile.entry import TunedConfigs, is_ours, make_entry, read_entry

SCHEMA = "ninfer.device-route-profiles"
SCHEMA_VERSION = 2
DEFAULT_NAME = "ninfer-cli-device-profiles.json"
"""The C++ NInfer's `device-profiles.json` is in the same folder."""
PATH_VARIABLE = "NINFER_DEVICE_PROFILES"
MAX_BYTES = 16 << 20
LOCK_SECONDS = 30
_SPREAD_ROW = re.compile(r'\[\n +(\d+),\n +(".*")\n +\]')


class NewerSchemaError(NinferError):
    """The file is a later version's, and must be left alone."""


def profile_path(named: Path | None = None) -> Path:
    """The file that a flag names, else the one that the environment names, else our own."""
    return named or Path(os.path.expanduser(os.environ.get(PATH_VARIABLE) or cache_folder() / DEFAULT_NAME))


def new_document(entries: Sequence[Mapping[str, Any]] = ()) -> dict[str, Any]:
    return {"schema": SCHEMA, "schema_version": SCHEMA_VERSION, "devices": list(entries)}


def as_text(document: Mapping[str, Any]) -> str:
    """Format a document as indented JSON, with each [max tokens, candidate] pair on one line."""
    return _SPREAD_ROW.sub(r"[\1, \2]", json.dumps(document, indent=2)) + "\n"


def read_document(path: Path) -> dict[str, Any]:
    """Read a file of this schema version or an older one. An absent or blank file has no entries."""
    if not os.path.exists(path):
        return new_document()
    if not os.path.isfile(path):
        raise NinferError(f"{path} is not a file")
    text = read_text(path, MAX_BYTES)
    if not text.strip():
        return new_document()
    try:
        document = as_mapping(parse_json(text, "the document", finite=True, surrogates="keep"), "the document")
        if document.get("schema") != SCHEMA:
            raise MalformedError(f"its schema is not {SCHEMA}")
        version = as_size(document.get("schema_version"), "schema_version", least=0)
        if version > SCHEMA_VERSION:
            raise NewerSchemaError(f"{path} has schema version {version}, and this ninfer knows {SCHEMA_VERSION}")
        as_list(document.setdefault("devices", []), "devices", may_be_empty=True)
    except MalformedError as error:
        raise NinferError(f"{path} is not a device profile file: {error}") from None
    return document


def check_writable(path: Path) -> None:
    """Refuse now what `save_configs` would refuse after the work."""
    with _locked(path):
        pass


def save_configs(path: Path, card: Card, configs: Mapping[str, TunedConfigs], stamp: Mapping[str, object]) -> None:
    """Merge these configs into our entry for the card."""
    with _locked(path) as target:
        document = _document_to_update(path)
        others = [entry for entry in document["devices"] if not is_ours(entry, card)]
        ours = next((entry for entry in document["devices"] if is_ours(entry, card)), None)
        kept: dict[str, TunedConfigs] = {}
        if ours is not None and document["schema_version"] == SCHEMA_VERSION:
            with suppress(MalformedError):
                kept = read_entry(ours)
        merged = kept | {key: tuned.over(kept.get(key)) for key, tuned in configs.items()}
        document |= new_document([*others, make_entry(card, merged, stamp)])
        with replacing(target) as file:
            file.write(as_text(document).encode())


@contextmanager
def _locked(path: Path) -> Iterator[Path]:
    """Lock the file against other processes, and yield its real path, so that a link to it is not replaced."""
    from filelock import FileLock, Timeout

    _document_to_update(path)  # so that no lock is left beside a file that is refused
    target = Path(os.path.realpath(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock", timeout=LOCK_SECONDS):
            yield target
    except Timeout as error:
        raise NinferError(f"cannot write {path}: another process holds {error.lock_file}") from None
    except OSError as error:
        raise NinferError(f"cannot write {path}: {error.strerror or error}; name another file") from None


def _document_to_update(path: Path) -> dict[str, Any]:
    """Refuses a file that writing would destroy. Only our own cache file is given up when it is broken."""
    try:
        return read_document(path)
    except NinferError as error:
        if isinstance(error, NewerSchemaError) or path != cache_folder() / DEFAULT_NAME:
            raise NinferError(f"{error}; it is left as it is, so name another file") from None
        return new_document()

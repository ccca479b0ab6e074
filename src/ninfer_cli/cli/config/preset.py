"""The syntax of `--models-preset` files: the lines of a config file, in a section for each model."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import read_text
from ninfer_cli.cli.config.file import MAX_FILE_BYTES, ConfigEntry, lines_of, parse_entry
from ninfer_cli.cli.config.merge import truth_of

EVERY_MODEL = "*"
MAX_NAME_CHARACTERS = 200
SOURCE_KEYS = ("model", "artifact", "synthetic")
ROUTER_KEYS = (
    *("host", "port", "api-key", "allow-host", "cors", "webui", "webui-dir", "request-log-jsonl", "log-level"),
    *("models-dir", "models-preset", "models-max", "models-autoload", "replicas", "ray-address"),
)
"""The flags that hold for the whole server."""
_HEADER = re.compile(r"\[([^\[\]]*)\]\s*([#;].*)?")


@dataclass
class Section:
    origin: str
    entries: list[ConfigEntry] = field(default_factory=list)
    """Its flags."""
    aliases: list[str] = field(default_factory=list)
    load_on_startup: bool | None = None

    @property
    def source(self) -> ConfigEntry | None:
        """The line that says which model it is, if there is one."""
        return next((entry for entry in self.entries if entry.key in SOURCE_KEYS), None)


def read_preset(path: Path) -> dict[str, Section]:
    return parse_preset(read_text(path, MAX_FILE_BYTES), str(path))


def parse_preset(text: str, name: str) -> dict[str, Section]:
    """Return the sections by id. `EVERY_MODEL` is always among them."""
    sections: dict[str, Section] = {}
    taken: dict[str, str] = {}

    def claim(given: str, origin: str) -> str:
        given = given.strip()
        if not (0 < len(given) <= MAX_NAME_CHARACTERS and given.isprintable()):
            raise NinferError(f"{origin}: a model's name needs 1 to {MAX_NAME_CHARACTERS} printable characters")
        if given.casefold() in taken:
            raise NinferError(f"{origin}: the name {given} is taken by {taken[given.casefold()]}; keep only one")
        taken[given.casefold()] = origin.rpartition(", ")[2]
        return given

    id = None
    for line, origin in lines_of(text, name):
        if line.startswith("["):
            if not (header := _HEADER.fullmatch(line)):
                raise NinferError(f"{origin}: a section begins with a line of its own, such as [my-model] or [*]")
            id = claim(header[1], origin)
            sections[id] = Section(origin)
            continue
        entry = parse_entry(line, origin)
        if entry.key == "version":
            continue
        _check_place(entry, id)
        section = sections[id or EVERY_MODEL]
        if entry.key == "alias":
            section.aliases += [claim(alias, origin) for alias in entry.value.split(",") if alias.strip()]
        elif entry.key == "load-on-startup":
            section.load_on_startup = truth_of(entry)
        else:
            section.entries.append(entry)
    return {EVERY_MODEL: Section(name)} | sections


def _check_place(entry: ConfigEntry, id: str | None) -> None:
    key, origin = entry.key, entry.origin
    if key.removeprefix("no-") in ROUTER_KEYS:
        raise NinferError(f"{origin}: {key} holds for the whole server; give it on the command line or in --config")
    if key == "model-id":
        raise NinferError(f"{origin}: a model's id is its section's name; give further names as 'alias = a, b'")
    if id is None:
        raise NinferError(f"{origin}: {key} stands before any section; put it under [*] or a model's [name]")
    if id == EVERY_MODEL and key in (*SOURCE_KEYS, "alias"):
        raise NinferError(f"{origin}: {key} belongs in the section of one model, not under [*]")

"""Reads the documents to score: one file, or those that a manifest in NInfer's format lists as "streams"."""

import hashlib
import logging
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import decode_text, read_bytes, read_text
from ninfer_cli.base.json import parse_json
from ninfer_cli.base.validate import as_list, as_mapping
from ninfer_cli.text.tokens.tokenizer import MAX_TEXT_CHARACTERS

MAX_MANIFEST_BYTES = 1 << 22
MAX_TEXT_BYTES = MAX_TEXT_CHARACTERS
MAX_NAME_CHARACTERS = 1024
CUSTOM = "custom"
STDIN = Path("-")
PIPED = "the piped text"

log = logging.getLogger("ninfer")


@dataclass(frozen=True)
class ManifestEntry:
    id: str
    domain: str
    path: Path
    sha256: str | None = None


@dataclass(frozen=True)
class Document:
    id: str
    domain: str
    path: Path
    text: str

    @property
    def name(self) -> str:
        return PIPED if self.path == STDIN else str(self.path)


@dataclass(frozen=True)
class Corpus:
    id: str
    mode: str
    source: Path
    documents: list[Document]


def read_custom(path: Path) -> Corpus:
    name = "".join(character if character.isprintable() else "?" for character in path.name)
    return Corpus(f"{CUSTOM}-{name}", CUSTOM, absolute(path), [_read_document(ManifestEntry(name, CUSTOM, path))])


def piped_corpus(data: bytes) -> Corpus:
    return Corpus(f"{CUSTOM}-stdin", CUSTOM, STDIN, [Document("stdin", CUSTOM, STDIN, _text(data, PIPED))])


def read_corpus(manifest: Path, quick: bool) -> Corpus:
    """Only the files of the chosen mode are read."""
    mode = "quick" if quick else "full"
    corpus_id, entries = parse_manifest(read_text(manifest, MAX_MANIFEST_BYTES), manifest, mode)
    return Corpus(corpus_id, mode, absolute(manifest), [_read_document(entry) for entry in entries])


def absolute(path: Path) -> Path:
    """Make a path absolute without resolving links."""
    return Path(os.path.abspath(path))


def parse_manifest(text: str, manifest: Path, mode: str) -> tuple[str, list[ManifestEntry]]:
    """Return the corpus's id, and the documents of one mode in that mode's order."""
    what = f"the manifest {manifest}"
    root = as_mapping(parse_json(text, what), what)
    corpus_id = _name(root.get("corpus_id"), f"{what}: corpus_id")
    listed = [
        _entry(value, manifest.parent, f"{what}: streams[{index}]")
        for index, value in enumerate(as_list(root.get("streams"), f"{what}: streams"))
    ]
    _check_unique([entry.id for entry in listed], f"{what}: streams")
    entries = {entry.id: entry for entry in listed}

    modes, where = as_mapping(root.get("modes"), f"{what}: modes"), f"{what}: modes.{mode}"
    chosen = [_name(value, f"{where}[{index}]") for index, value in enumerate(as_list(modes.get(mode), where))]
    _check_unique(chosen, where)
    for id in chosen:
        if id not in entries:
            raise NinferError(f"{where} names {id[:60]!r}, which is the id of no stream")
    return corpus_id, [entries[id] for id in chosen]


def _entry(value: object, folder: Path, where: str) -> ManifestEntry:
    fields = as_mapping(value, where)
    id, domain, spelling = (_name(fields.get(key), f"{where}.{key}") for key in ("id", "domain", "path"))
    path = PureWindowsPath(spelling)  # It takes either separator, and knows every kind of root.
    if path.anchor or ".." in path.parts:
        raise NinferError(f"{where}.path must be relative to the manifest and without '..', not {spelling[:200]!r}")
    digest = fields.get("sha256")
    return ManifestEntry(id, domain, folder.joinpath(*path.parts), digest.lower() if isinstance(digest, str) else None)


def _name(value: object, where: str) -> str:
    if not (isinstance(value, str) and value.strip() and value.isprintable() and len(value) <= MAX_NAME_CHARACTERS):
        raise NinferError(f"{where} must be a string of 1 to {MAX_NAME_CHARACTERS:,} printable characters")
    return value


def _check_unique(ids: list[str], where: str) -> None:
    [(id, count)] = Counter(ids).most_common(1)
    if count > 1:
        raise NinferError(f"{where} has the id {id[:60]!r} {count} times; keep one")


def _read_document(entry: ManifestEntry) -> Document:
    data = read_bytes(entry.path, MAX_TEXT_BYTES, "split it into several files")
    return Document(entry.id, entry.domain, absolute(entry.path), _text(data, str(entry.path), entry.sha256))


def _text(data: bytes, what: str, sha256: str | None = None) -> str:
    """Data that matches its digest is scored byte for byte. Any other has its encoding and line ends normalised."""
    text = decode_text(data, what)
    if "\0" in text:
        raise NinferError(f"{what} is not text, as it holds NUL bytes; save it as UTF-8")
    if not text:
        raise NinferError(f"{what} is empty; give a text of at least two tokens")
    if text.encode() != data:
        verbatim = data.decode(errors="ignore")
        if hashlib.sha256(data).hexdigest() == sha256 and verbatim.encode() == data:
            text = verbatim
        else:
            log.info("%s is scored as UTF-8 with LF line ends and no byte order mark, unlike in NInfer", what)
    return text

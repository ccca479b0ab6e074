"""Parses the names of models in a Hub repository or a folder."""

import os
import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from ninfer_cli.base.files import user_path

REPOSITORY_ID = re.compile(r"(?!.*(--|\.\.|\.git$))\w[\w.-]{0,95}/\w([\w.-]{0,94}\w)?", re.ASCII)
MAIN = "main"
MODEL_SUFFIXES = (".gguf", ".ninfer")
_HOST = re.compile(r"(https?://)?(www\.)?(hf\.co|huggingface\.co)/", re.IGNORECASE)
_AFTER_REPOSITORY = re.compile(r"(?:blob|resolve|tree)/(refs/pr/\d+|[^/]+)(?:/(.+))?")
_CHECKPOINT_FILE = re.compile(r"[^/]*\.(safetensors|json)")


@dataclass(frozen=True)
class ModelName:
    source: str
    """A repository's id, or a folder's absolute path."""
    revision: str | None = MAIN
    """None for a folder."""
    tag: str | None = None
    """A quant, a recipe or a file's path. None leaves the choice to ninfer."""

    def __str__(self) -> str:
        at = "" if self.revision in (None, MAIN) else f"/tree/{quote(self.revision or '', safe='')}"
        return f"{'hf.co/' if at else ''}{self.source}{at}{f':{self.tag}' if self.tag else ''}"

    def has_source_of(self, other: "ModelName") -> bool:
        """Whether both are in one folder, or at one revision of a repository. The Hub ignores an id's case."""
        if self.revision != other.revision:
            return False
        return self.source == other.source if self.revision is None else self.source.lower() == other.source.lower()


def hub_name(text: str) -> ModelName | None:
    """Parse `owner/repo[:TAG]`, the same after `hf.co/`, or a URL on the Hub. Other text gives None."""
    if not text.isprintable():
        return None
    host = _HOST.match(text)
    path, tag = _split_tag(re.split("[?#]", text[host.end() :])[0] if host else text)
    pieces = (path.rstrip("/") if host else path).split("/", 2)
    repository, revision = "/".join(pieces[:2]), MAIN
    if not REPOSITORY_ID.fullmatch(repository):
        return None
    if not host and (len(pieces) > 2 or (tag is None and path.lower().endswith(MODEL_SUFFIXES))):
        return None  # It is the path of an absent file.
    if len(pieces) > 2:
        if not (rest := _AFTER_REPOSITORY.fullmatch(pieces[2])):
            return None
        revision, file = unquote(rest[1]), unquote(rest[2] or "")
        if not (revision + file).isprintable() or ".." in revision or revision.startswith(("/", ".")):
            return None
        if file and not _CHECKPOINT_FILE.fullmatch(file):
            tag = tag or file
    return ModelName(repository, revision, tag)


def folder_name(text: str) -> ModelName:
    """Parse `FOLDER[:TAG]`. The folder need not exist."""
    path, tag = (text, None) if os.path.isdir(user_path(text)) else _split_tag(text)
    return ModelName(os.path.realpath(user_path(path)), None, tag)


def _split_tag(text: str) -> tuple[str, str | None]:
    """Ollama's tag `latest` means the same as none."""
    path, _, tag = text.rpartition(":")
    return (path, None if tag in ("", "latest") else tag) if path else (text, None)

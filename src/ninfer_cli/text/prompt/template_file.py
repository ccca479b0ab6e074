"""Reads a chat template from the files that it is published in."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import read_text
from ninfer_cli.text.prompt.sandbox import Program
from ninfer_cli.text.strict_json import parse_json

MAX_FILE_BYTES = 16 << 20
"""A `tokenizer_config.json` lists the added tokens too, so it can be far larger than its template."""


def read_template(path: Path) -> Program:
    """Compile a Jinja file, or the template in a `chat_template.json` or a `tokenizer_config.json`."""
    text = read_text(path, MAX_FILE_BYTES)
    if path.suffix.lower() != ".json":
        return Program(text, str(path))
    config = parse_json(text, str(path), last_key_wins=True)
    source = template_in(config) if isinstance(config, dict) else None
    if source is None:
        raise NinferError(f'{path} has no default "chat_template"; give the model\'s chat_template.jinja instead')
    return Program(source, str(path))


def template_in(config: Mapping[str, Any]) -> str | None:
    """Return a config's `chat_template`. Of a list of named templates, that is the one named "default"."""
    source = config.get("chat_template")
    if isinstance(source, list):
        defaults = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
        source = next(defaults, {}).get("template")
    return source if isinstance(source, str) else None

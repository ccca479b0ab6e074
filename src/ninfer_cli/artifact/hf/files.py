"""A checkpoint's files, and the tokenizer, template and stop tokens that an artifact takes from them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ninfer_cli.artifact.ninfer.framing import MAX_RESOURCE_BYTES
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import read_text
from ninfer_cli.base.json import parse_json
from ninfer_cli.base.validate import MalformedError, as_mapping, as_size

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
GENERATION_CONFIG = "generation_config.json"
MODULES = "modules.json"
"""sentence-transformers lists in it what an embedding model does after its layers."""


@dataclass(frozen=True)
class Files:
    label: str
    """The folder or repository, for messages."""
    name: str
    find: Callable[[str], Path | None]
    """Gives the local path of a file, or None if the checkpoint has no such file."""
    commit: str | None = None


def read_document(files: Files, name: str) -> tuple[str, dict[str, Any]] | None:
    """Give the text of a JSON file and the object in it, or None if there is no such file."""
    path = files.find(name)
    if path is None:
        return None
    text = read_text(path, MAX_RESOURCE_BYTES)
    try:
        return text, as_mapping(parse_json(text, "its content", last_key_wins=True, surrogates="keep"), "its content")
    except MalformedError as error:
        raise NinferError(f"{name} of {files.label} is broken: {error}") from None


def text_resources(files: Files, settings: Mapping[str, Any]) -> dict[str, bytes]:
    """Gather the text resources by role. The template is left out if there is none."""
    tokenizer = read_document(files, TOKENIZER)
    if tokenizer is None:
        raise NinferError(f"{files.label} has no {TOKENIZER}; save its tokenizer with transformers' save_pretrained")
    tokenizer_text, tokenizer_config = _tokenizer_config(files) or ("{}", {})
    generation_text, generation = _generation_config(files, settings["vocab_size"])
    if generation.get("eos_token_id") is None:
        generation["eos_token_id"] = _stop_tokens(settings, tokenizer[1], tokenizer_config)
        generation_text = json.dumps(generation)
    texts = {
        TOKENIZER: tokenizer[0],
        TOKENIZER_CONFIG: tokenizer_text,
        TEMPLATE: _template(files, tokenizer_config),
        GENERATION_CONFIG: generation_text,
    }
    return {role: text.encode(errors="replace") for role, text in texts.items() if text}


def adapter_resources(files: Files, vocab_size: int) -> dict[str, bytes]:
    """Gather the tokenizer and the template that a trainer saved beside an adapter, and its generation config."""
    documents = {TOKENIZER: read_document(files, TOKENIZER), TOKENIZER_CONFIG: _tokenizer_config(files)}
    texts = {name: found[0] for name, found in documents.items() if found}
    _, tokenizer_config = documents[TOKENIZER_CONFIG] or ("", {})
    if template := _template(files, tokenizer_config):
        texts[TEMPLATE] = template
    generation_text, generation = _generation_config(files, vocab_size)
    if generation.get("eos_token_id") is not None:
        texts[GENERATION_CONFIG] = generation_text
    return {role: text.encode(errors="replace") for role, text in texts.items()}


def named_templates(default: str, tool_use: str) -> dict[str, Any]:
    """The member of `tokenizer_config.json` in which an artifact keeps a second template, for requests with tools."""
    return {"chat_template": [{"name": "default", "template": default}, {"name": "tool_use", "template": tool_use}]}


def _tokenizer_config(files: Files) -> tuple[str, dict[str, Any]] | None:
    """Read the file, with the template for tools added if that has a file of its own."""
    found = read_document(files, TOKENIZER_CONFIG)
    if found and (default := _template(files, found[1])) and (path := files.find(TOOL_TEMPLATE)):
        config = found[1] | named_templates(default, read_text(path, MAX_RESOURCE_BYTES))
        return json.dumps(config), config
    return found


def _generation_config(files: Files, vocab_size: int) -> tuple[str, dict[str, Any]]:
    """Refuse stop tokens now that would stop every start, when the file can no longer be edited."""
    text, generation = read_document(files, GENERATION_CONFIG) or ("{}", {})
    stated = generation.get("eos_token_id")
    try:
        for id in [] if stated is None else stated if isinstance(stated, list) else [stated]:
            as_size(id, "eos_token_id", 0, vocab_size - 1)
    except MalformedError as error:
        raise NinferError(f"{GENERATION_CONFIG} of {files.label} is broken: {error}") from None
    return text, generation


def _template(files: Files, tokenizer_config: Mapping[str, Any]) -> str | None:
    if path := files.find(TEMPLATE):
        return read_text(path, MAX_RESOURCE_BYTES)
    template = tokenizer_config.get("chat_template")
    for item in template if isinstance(template, list) else [{"name": "default", "template": template}]:
        match item:
            case {"name": "default", "template": str(text)}:
                return text
    return None


def _stop_tokens(settings: Mapping[str, Any], tokenizer: Mapping[str, Any], config: Mapping[str, Any]) -> list[int]:
    """List the model's EOS ids and the tokenizer's. In a chat model, often only the second ends a turn."""
    stated = settings.get("eos_token_id")
    ids = list(stated) if isinstance(stated, list) else [stated]
    eos = config.get("eos_token")
    text = eos.get("content") if isinstance(eos, dict) else eos
    if isinstance(added := tokenizer.get("added_tokens"), list):
        ids += [token.get("id") for token in added if isinstance(token, dict) and token.get("content") == text]
    return list(dict.fromkeys(id for id in ids if type(id) is int))

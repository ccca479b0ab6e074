"""A model as `/api/tags`, `/api/ps` and `/api/show` describe it. It need not be loaded."""

import hashlib
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.summary import summarise
from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.frontend import Frontend, Request
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.model import family_of, read_config
from ninfer_cli.server.api.common.fields import Json
from ninfer_cli.server.api.common.sampling_params import default_params
from ninfer_cli.server.api.ollama.keep_alive import FOREVER_SECONDS
from ninfer_cli.text.prompt.messages import from_prompt
from ninfer_cli.text.tokens.infill import fills_in

API_VERSION = "0.12.11"
"""The release of Ollama whose request fields are implemented. Apps compare this number before they use a feature."""
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}


def timestamp(seconds: float | None = None) -> str:
    """A Unix time, or the present, in RFC 3339."""
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def tags_entry(artifact: Artifact, name: str) -> Json:
    """The digest changes when the file does. It is no hash of the weights, which would take minutes."""
    summary, config = summarise(artifact), read_config(artifact)
    size, modified = sum(tensor.bytes for tensor in artifact.directory.tensors.values()), 0.0
    with suppress(OSError):  # A synthetic model has no file.
        modified = artifact.path.stat().st_mtime
    family = _architecture(artifact)
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(modified),
        "size": size,
        "digest": hashlib.sha256(ascii((artifact.path.name, size, modified)).encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": summary["container"],
            "family": family,
            "families": [family],
            "parameter_size": _rounded(summary["components"]["text"]["values"]),
            "quantization_level": summary["formats"][0]["format"].removeprefix("gguf_").upper(),
            "context_length": config.native_context,
            "embedding_length": config.hidden_size,
        },
    }


def ps_entry(
    tag: Json, *, context: int, expires_in: float = math.inf, gpu_bytes: int | None = None, host_bytes: int = 0
) -> Json:
    """The entry of a loaded model, given its `tags_entry`. By default it has just its weights, all on the GPU."""
    gpu_bytes = tag["size"] if gpu_bytes is None else gpu_bytes
    return {key: value for key, value in tag.items() if key != "modified_at"} | {
        "size": gpu_bytes + host_bytes,
        "size_vram": gpu_bytes,
        "context_length": context,
        "expires_at": timestamp(time.time() + min(expires_in, FOREVER_SECONDS)),
    }


def show_body(
    artifact: Artifact,
    frontend: Frontend,
    defaults: Mapping[str, Any],
    context: int | None = None,
    vision: bool = False,
) -> Json:
    """`defaults`, `context` and `vision` are as the model is served."""
    tag, config, family = tags_entry(artifact, ""), read_config(artifact), _architecture(artifact)
    chat = _probe(frontend, tools=[])
    able = {
        "completion": True,
        "tools": _probe(frontend, tools=[_TOOL]),
        "thinking": chat and (chat.prompt.in_reasoning or frontend.template.model_opens_reasoning),
        "insert": fills_in(frontend.tokenizer),
        "vision": vision,
    }
    sampling = {} if artifact.pooling else default_params(frontend, defaults)
    parameters = sampling | ({"num_ctx": context} if context else {})
    return {
        "modified_at": tag["modified_at"],
        "details": tag["details"],
        "capabilities": ["embedding"] if artifact.pooling else [name for name, has in able.items() if has],
        "template": frontend.template_source,
        "parameters": "\n".join(f"{name:<30} {value}" for name, value in parameters.items()),
        "model_info": {
            "general.architecture": family,
            "general.parameter_count": summarise(artifact)["components"]["text"]["values"],
            f"{family}.context_length": context or config.native_context,
            f"{family}.embedding_length": config.hidden_size,
            f"{family}.block_count": config.layers,
            f"{family}.vocab_size": config.vocab_size,
        },
    }


def _probe(frontend: Frontend, tools: list[Json]) -> Request | None:
    try:
        return frontend.prepare(from_prompt("Hello", tools), Settings())
    except NinferError:
        return None


def _architecture(artifact: Artifact) -> str:
    """GGUF's name for the architecture, if it has one."""
    schema, [own] = family_of(artifact).schema, artifact.config()["architectures"]
    return next((name for name, other in schema.gguf_architectures.items() if other == own), schema.model_types[own])


def _rounded(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.2f}M"

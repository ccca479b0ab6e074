"""How a model samples, in the words of llama.cpp and Ollama, for the routes that report it."""

from collections.abc import Mapping
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.request.settings import settings_for
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.server.api.common.fields import Json
from ninfer_cli.text.prompt.messages import from_prompt

_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repeat_last_n")


def sampling_params(sampling: Sampling) -> Json:
    return {name: getattr(sampling, name) for name in _SAME_NAMES} | {"repeat_penalty": sampling.repetition_penalty}


def default_params(frontend: Frontend, defaults: Mapping[str, Any]) -> Json:
    """What a chat that sets nothing gets from the flags and the preset. The model must be one that writes text."""
    settings = settings_for({}, defaults)
    try:  # The preset depends on whether the template opens the reasoning.
        return sampling_params(frontend.prepare(from_prompt("Hello"), settings).sampling)
    except NinferError:
        return sampling_params(frontend.prepare_raw([0], settings).sampling)

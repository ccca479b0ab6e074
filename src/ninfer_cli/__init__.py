"""LLM inference for quantised Qwen3.5-family models. The names in `__all__` are public; every submodule is private."""

import importlib
from typing import TYPE_CHECKING, Any

from ninfer_cli.base.errors import NinferError

if TYPE_CHECKING:
    from ninfer_cli.engine.engine import Engine
    from ninfer_cli.engine.request.generation import Chunk, Generation

__all__ = ["Chunk", "Engine", "Generation", "NinferError", "__version__"]
__version__ = "0.1.0"

_LAZY = {"Chunk": "engine.request.generation", "Engine": "engine.engine", "Generation": "engine.request.generation"}
"""Imported on first use, so that the command line starts without NumPy."""


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

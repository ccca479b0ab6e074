"""LLM inference for quantised Qwen3.5-family models. The names in `__all__` are public; every submodule is private."""

import importlib
from typing import TYPE_CHECKING, Any

from ninfer_cli.base.errors import NinferError

if TYPE_CHECKING:
    from ninfer_cli.engine.engine import Engine
    from ninfer_cli.engine.request.generation import BatchError, Chunk, Generation, ToolCall
    from ninfer_cli.engine.request.reply import TokenLogprob

__all__ = ["BatchError", "Chunk", "Engine", "Generation", "NinferError", "TokenLogprob", "ToolCall", "__version__"]
__version__ = "0.1.0"

_LAZY = {
    "Engine": "engine.engine",
    "TokenLogprob": "engine.request.reply",
    **dict.fromkeys(("BatchError", "Chunk", "Generation", "ToolCall"), "engine.request.generation"),
}
"""Imported on first use, so that the command line starts without NumPy."""


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

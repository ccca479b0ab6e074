"""Gets the model that a command names, and asks a terminal before a large download."""

import sys
from pathlib import Path

from ninfer_cli.artifact.hub.resolve import resolve, size_text
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.load.budget import needs_of
from ninfer_cli.engine.options import RuntimeOptions


def model_file(model: str, options: RuntimeOptions, progress: Progress) -> Path:
    return resolve(model, progress, needs_of(options), _ask if can_ask() else None)


def can_ask() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()


def _ask(name: str, size: int) -> bool:
    print(f"ninfer: download {size_text(size)} for {name}? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")

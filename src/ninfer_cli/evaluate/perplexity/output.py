"""Where a perplexity run's report goes."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from ninfer_cli.base.errors import NinferError
from ninfer_cli.evaluate.perplexity.corpus import absolute
from ninfer_cli.evaluate.perplexity.report import KV_NAMES, signature
from ninfer_cli.evaluate.perplexity.run import Task

DEFAULT_ROOT = Path("profiles", "perplexity")
MAX_PART_CHARACTERS = 128


def check_unused(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and next(folder.iterdir(), None) is None):
        raise NinferError(f"{folder} exists and is not an empty folder; give --output a new or an empty one")


@contextmanager
def report_path(task: Task, chosen: Path | None) -> Iterator[Path]:
    """Make the report's folder before the work, so that a bad one fails early. A failed run removes it."""
    wanted = chosen or _default_parent(task)
    made = [folder for folder in (wanted, *wanted.parents) if not os.path.lexists(folder)]
    try:
        folder = _make(wanted, timed=chosen is None)
        if folder != wanted:
            made.insert(0, folder)
        if not os.access(folder, os.W_OK):
            raise NinferError(f"cannot write in {folder}; give another --output")
        yield absolute(folder) / "report.json"
    except BaseException:
        for folder in made:
            with suppress(OSError):  # Another run may have put something there.
                folder.rmdir()
        raise


def _make(folder: Path, *, timed: bool) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return _make_timed(folder) if timed else folder
    except OSError as error:
        raise NinferError(f"cannot make the folder {error.filename}: {error.strerror}; give another --output") from None


def _default_parent(task: Task) -> Path:
    model, corpus = task.model, task.corpus
    parts = model.artifact.name, signature(model.artifact), KV_NAMES[model.kv_dtype], corpus.id, corpus.mode
    return DEFAULT_ROOT.joinpath(*map(_safe, parts))


def _make_timed(parent: Path) -> Path:
    time, numbers = datetime.now(UTC).strftime("%Y%m%d-%H%M%S"), count(2)
    folder = parent / time
    while True:
        with suppress(FileExistsError):  # Another run began in the same second.
            folder.mkdir()
            return folder
        folder = parent / f"{time}-{next(numbers)}"


def _safe(name: str) -> str:
    """Turn a model's or a corpus's name into one safe path component."""
    part = re.sub(rb"[^A-Za-z0-9_.-]", b"-", name.encode(errors="replace"))[:MAX_PART_CHARACTERS].decode()
    return part if part.strip(".") else "unknown"

"""Keeps the host's folders out of the messages that clients get."""

import os
import re
from pathlib import Path

_FOLDERS = re.compile(r"(?<![\w/:.~-])/(?:[^/\s'\"`]+/)+")


def without_folders(text: str, model: Path | None) -> str:
    """Cut each absolute path to its last name. The folders of the model's own path are known, so may hold spaces."""
    for folder in model.parents[:-1] if model else ():
        text = text.replace(f"{folder}{os.sep}", "/.../")
    return _FOLDERS.sub("", text).encode(errors="replace").decode()

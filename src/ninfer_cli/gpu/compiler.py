"""Compiles a kernel to a cubin with NVRTC, which needs no GPU."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)"', re.MULTILINE)


class SourceTree:
    """Digests of sources with all that they include. Each file is read once, so a tree is a snapshot."""

    def __init__(self, include_path: Sequence[Path]) -> None:
        self._include_path = tuple(str(folder) for folder in include_path)
        self._files: dict[str, tuple[bytes, list[str]]] = {}
        self._found: dict[tuple[str, tuple[str, ...]], str | None] = {}

    def digest(self, source: str) -> str:
        """It depends on what the files hold, and not on where they are installed."""
        digest = hashlib.sha256(source.encode())
        paths = self._includes(source.encode(), self._include_path)
        for path in paths:  # grows as it is walked
            file_digest, includes = self._read(path)
            digest.update(file_digest)
            paths.extend(include for include in includes if include not in paths)
        return digest.hexdigest()

    def _read(self, path: str) -> tuple[bytes, list[str]]:
        if path not in self._files:
            text = Path(path).read_bytes()
            folders = (os.path.dirname(path), *self._include_path)
            self._files[path] = hashlib.sha256(text).digest(), self._includes(text, folders)
        return self._files[path]

    def _includes(self, text: bytes, folders: tuple[str, ...]) -> list[str]:
        """Those under a false `#if` count too. Those that do not exist are left to the compiler."""
        paths = (self._find(os.fsdecode(name), folders) for name in _INCLUDE.findall(text))
        return [path for path in paths if path is not None]

    def _find(self, name: str, folders: tuple[str, ...]) -> str | None:
        if (name, folders) not in self._found:
            candidates = (os.path.normpath(os.path.join(folder, name)) for folder in folders)
            self._found[name, folders] = next(filter(os.path.isfile, candidates), None)
        return self._found[name, folders]

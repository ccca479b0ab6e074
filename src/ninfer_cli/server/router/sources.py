"""Finds the model files that a router serves, and gives each its id."""

import os
from pathlib import Path

from ninfer_cli.artifact.gguf.files import model_name
from ninfer_cli.artifact.hub.inventory import holdings
from ninfer_cli.artifact.hub.quants import Quant, SourceFile, quants_of


def held_files() -> dict[str, Path]:
    """The whole models of `ninfer list`. One that was converted from a folder has that folder's name, not its path."""
    files: dict[str, Path] = {}
    names: dict[str, str] = {}
    for holding in holdings():
        if holding.complete:
            names.setdefault(holding.name, holding.path)  # The newest version comes first.
    for name, path in sorted(names.items()):
        parts = Path(name).parts[1:] if os.path.isabs(name) else (name,)
        tails = ("/".join(parts[-count:]) for count in range(1, len(parts) + 1))
        if id := next((tail for tail in tails if tail not in files), None):
            files[id.encode(errors="replace").decode()] = Path(path).absolute()
    return files


def folder_files(folder: Path) -> dict[str, Path]:
    """A file's id is its stem. A subfolder's model has the subfolder's name, followed by `:QUANT` if it has several."""
    files: dict[str, Path] = {}
    for name in sorted(quant.files[0].name for quant in _quants_in(folder)):
        stem = name.removesuffix(".ninfer") if name.endswith(".ninfer") else model_name(Path(name))
        files[name if stem in files else stem] = folder / name
    for subfolder in sorted(folder.glob("[!.]*")):
        quants = _quants_in(subfolder) if subfolder.name.isprintable() else []
        for quant in quants:
            alone = len(quants) == 1 and subfolder.name not in files
            files[subfolder.name if alone else f"{subfolder.name}:{quant.tags[0]}"] = subfolder / quant.files[0].name
    return files


def _quants_in(folder: Path) -> list[Quant]:
    try:
        names = [name for name in os.listdir(folder) if not name.startswith(".") and os.path.isfile(folder / name)]
    except OSError:
        return []
    return quants_of(SourceFile(name, "", 0, None) for name in names)

"""`ninfer download`."""

from typing import Annotated

import typer

from ninfer_cli.cli.terminal.console import progress_bars
from ninfer_cli.cli.termination import unwinding_on_termination


def command(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="The model's name. Without one, the names are listed.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it is there already.")] = False,
) -> None:
    """Fetch a model into NINFER_MODEL_DIR or the cache, check it, and print its path. Run again to resume."""
    from ninfer_cli.artifact.hub.catalogue import Published, catalogue, fetch, model_folder

    if name is not None:
        with unwinding_on_termination(), progress_bars() as progress:
            path = fetch(name, progress, force=force)
        print(path)
        return
    entries = catalogue()
    width = max(map(len, entries))
    for known, entry in entries.items():
        size = f"{entry.bytes / 1e9:.1f} GB" if isinstance(entry, Published) else f"converted to {entry.recipe}"
        path = model_folder() / entry.file
        print(f"{known:{width}}  {entry.repository} ({size}){f', at {path}' if path.is_file() else ''}")

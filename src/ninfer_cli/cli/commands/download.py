"""`ninfer download`."""

from typing import Annotated

import typer

from ninfer_cli.cli.terminal.console import progress_bars
from ninfer_cli.cli.termination import unwinding_on_termination

EXAMPLES = """
ninfer download smollm2-360m
ninfer pull bartowski/SmolLM2-360M-Instruct-GGUF:Q4_K_M
"""


def command(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="NAME", help="OWNER/NAME[:QUANT], a Hub URL, or a short name. Without one, those are listed."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the files that are there already.")] = False,
) -> None:
    """Fetch or update a model in NINFER_MODEL_DIR or the cache, check it, and print its path. Alias: pull.

    Run it again to resume.
    """
    if name is None:
        _print_catalogue()
        return
    from ninfer_cli.artifact.hub.resolve import pull
    from ninfer_cli.engine.load.budget import needs_of
    from ninfer_cli.engine.options import RuntimeOptions

    with unwinding_on_termination(), progress_bars() as progress:
        path = pull(name, progress, needs_of(RuntimeOptions()).measure, force=force)
    print(path)


def _print_catalogue() -> None:
    from ninfer_cli.artifact.hub.catalogue import Published, listed_models

    models = listed_models()
    width = max(len(model.name) for model in models)
    for model in models:
        entry = model.entry
        size = f"{entry.bytes / 1e9:.1f} GB" if isinstance(entry, Published) else f"converted to {entry.recipe}"
        print(f"{model.name:{width}}  {entry.repository} ({size}){f', at {model.path}' if model.is_here() else ''}")

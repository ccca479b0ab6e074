"""`ninfer rm`."""

from typing import Annotated

import typer

from ninfer_cli.cli.terminal.console import progress_bars

EXAMPLES = "ninfer rm smollm2-135m"


def command(
    names: Annotated[list[str], typer.Argument(metavar="NAME", help="One or more of the names in `ninfer list`.")],
) -> None:
    """Remove models that ninfer fetched or converted. Your own files and the Hugging Face cache are never touched."""
    from ninfer_cli.artifact.hub.inventory import holding, to_remove
    from ninfer_cli.artifact.hub.resolve import size_text

    with progress_bars() as progress:  # One bad name removes nothing.
        models = {model.path: model for name in names for model in to_remove(name, progress)}
    for model in models.values():
        freed = holding(model).freed_bytes
        model.remove()
        print(f"removed {model.name}, which frees {size_text(freed)}")

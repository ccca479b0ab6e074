"""`ninfer convert`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.console import progress_bars
from ninfer_cli.cli.termination import unwinding_on_termination


def command(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A checkpoint's folder, or a repository OWNER/NAME.")],
    out: Annotated[Path, typer.Argument(metavar="OUT.ninfer", help="The file to write.")],
    recipe: Annotated[
        Literal["bf16", "q8", "q4", "groupwise-int"],
        typer.Option("--recipe", help="The weights' formats. groupwise-int is NInfer's mix of 4, 5 and 8 bits."),
    ] = "q8",
    revision: Annotated[
        str | None,
        typer.Option("--revision", metavar="REF", help="A repository's branch, tag or commit; main by default."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The model's name; that of SOURCE by default.")
    ] = None,
    dflash: Annotated[
        str | None,
        typer.Option("--dflash", metavar="PATH", help="Attach this DFlash or DFlash2 drafter: a folder or repository."),
    ] = None,
    max_file_bytes: Annotated[
        int | None,
        typer.Option("--max-file-bytes", metavar="N", min=1 << 20, help="Split the output into files of this size."),
    ] = None,
) -> None:
    """Make a .ninfer file from a dense Qwen3.5 or Llama checkpoint in Hugging Face's layout, and print its path."""
    from ninfer_cli.artifact.catalogue import staging_folder
    from ninfer_cli.artifact.convert import convert
    from ninfer_cli.artifact.recipes import RECIPES
    from ninfer_cli.artifact.sources import checkpoint_files

    if out.suffix != ".ninfer":
        raise NinferError(f"the output {out} must end in .ninfer; the order is `ninfer convert SOURCE OUT.ninfer`")
    if dflash == source:
        raise NinferError("SOURCE is the model, and --dflash takes its drafter, which is another checkpoint")
    with (
        unwinding_on_termination(),
        progress_bars() as progress,
        checkpoint_files(source, revision, staging_folder(), progress) as files,
        checkpoint_files(dflash, None, staging_folder(), progress) if dflash is not None else nullcontext() as drafter,
    ):
        convert(files, out, RECIPES[recipe], progress, name=name, file_limit=max_file_bytes, dflash=drafter)
    print(out)

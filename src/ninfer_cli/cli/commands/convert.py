"""`ninfer convert`."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import user_path
from ninfer_cli.cli.flags.common import option
from ninfer_cli.cli.terminal.console import progress_bars
from ninfer_cli.cli.termination import unwinding_on_termination

EXAMPLES = """
ninfer convert HuggingFaceTB/SmolLM2-360M-Instruct smol.ninfer --recipe q4
ninfer convert model.gguf
"""


def command(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A checkpoint's folder, a repository OWNER/NAME, or a GGUF file.")
    ],
    out: Annotated[
        Path | None,
        typer.Argument(metavar="OUT.ninfer", help="The file to write; for a GGUF file, one beside it by default."),
    ] = None,
    recipe: Annotated[
        Literal["bf16", "q8", "q4", "groupwise-int"] | None,
        option(
            "--recipe", None, "The weights' formats; q8 by default. groupwise-int is NInfer's mix of 4, 5 and 8 bits."
        ),
    ] = None,
    revision: Annotated[
        str | None, option("--revision", "REF", "A repository's branch, tag or commit; main by default.")
    ] = None,
    name: Annotated[
        str | None, option("--name", "NAME", "The model's name; that of ADAPTER or SOURCE by default.")
    ] = None,
    dflash: Annotated[
        str | None, option("--dflash", "PATH", "Attach this DFlash or DFlash2 drafter: a folder or repository.")
    ] = None,
    lora: Annotated[
        str | None, option("--lora", "ADAPTER", "Merge this PEFT adapter before quantising: a folder or repository.")
    ] = None,
    max_file_bytes: Annotated[
        int | None, option("--max-file-bytes", "N", "Split the output into files of this size.", min=1 << 20)
    ] = None,
) -> None:
    """Make a .ninfer file from a checkpoint in Hugging Face's layout or from GGUF, and print its path."""
    from ninfer_cli.artifact.convert.recipes import RECIPES
    from ninfer_cli.artifact.convert.run import convert
    from ninfer_cli.artifact.gguf.files import is_gguf
    from ninfer_cli.artifact.hf.lora.config import ADAPTER_CONFIG
    from ninfer_cli.artifact.hub.catalogue import staging_folder
    from ninfer_cli.artifact.hub.sources import checkpoint_files

    if out is not None and out.suffix != ".ninfer":
        raise NinferError(f"the output {out} must end in .ninfer; the order is `ninfer convert SOURCE OUT.ninfer`")
    if is_gguf(user_path(source)):
        for flag, value in ("--recipe", recipe), ("--revision", revision), ("--dflash", dflash), ("--lora", lora):
            if value is not None:
                raise NinferError(f"a GGUF file is copied with its weights as they are; leave out {flag}")
        print(_copy_gguf(user_path(source), out, name, max_file_bytes))
        return
    if source.lower().endswith(".gguf") and not os.path.isdir(user_path(source)):
        raise NinferError(f"there is no file {source}; give the path of a GGUF file on this machine")
    if out is None:
        raise NinferError("name the file to write: `ninfer convert SOURCE OUT.ninfer`")
    if _is_same(dflash, source):
        raise NinferError("SOURCE is the model, and --dflash takes its drafter, which is another checkpoint")
    if _is_same(lora, source) and not os.path.isdir(user_path(source)):
        raise NinferError("--lora takes the adapter, and SOURCE is the model that it was trained on")
    with (
        unwinding_on_termination(),
        progress_bars() as progress,
        checkpoint_files(source, revision, staging_folder(), progress) as files,
        checkpoint_files(dflash, None, staging_folder(), progress) if dflash is not None else nullcontext() as drafter,
        checkpoint_files(lora, None, staging_folder(), progress, ADAPTER_CONFIG)
        if lora is not None
        else nullcontext() as adapter,
    ):
        chosen = RECIPES[recipe or "q8"]
        convert(files, out, chosen, progress, name=name, file_limit=max_file_bytes, dflash=drafter, lora=adapter)
    print(out)


def _is_same(added: str | None, source: str) -> bool:
    from ninfer_cli.artifact.hub.names import hub_name

    one, other = (name.source if (name := hub_name(text or "")) else text for text in (added, source))
    return one == other


def _copy_gguf(source: Path, out: Path | None, name: str | None, file_limit: int | None) -> Path:
    from ninfer_cli.artifact.artifact import Artifact
    from ninfer_cli.artifact.gguf.files import model_name
    from ninfer_cli.artifact.writer import write_artifact

    if out is None:
        out = source.with_name(f"{model_name(source)}.ninfer")
        if os.path.exists(out):
            raise NinferError(f"{out} exists; to replace it, name it: `ninfer convert SOURCE OUT.ninfer`")
    with unwinding_on_termination(), progress_bars() as progress, Artifact.open(source) as artifact:
        directory = replace(artifact.directory, metadata={"name": name or artifact.name})
        write_artifact(Artifact(source, directory, artifact.store), out, progress, file_limit)
    return out

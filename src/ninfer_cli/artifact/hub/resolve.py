"""Turns whatever is given as MODEL into a file on this machine."""

import logging
import os
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.hf.lora.config import ADAPTER_CONFIG
from ninfer_cli.artifact.hub.catalogue import ListedModel, Published, listed_models
from ninfer_cli.artifact.hub.choice import Measure, choose
from ninfer_cli.artifact.hub.folder import model_folder
from ninfer_cli.artifact.hub.kept import KeptModel, kept_models
from ninfer_cli.artifact.hub.names import MAIN, ModelName, folder_name, hub_name
from ninfer_cli.artifact.hub.quants import SIDECARS, Quant, SourceFile, offered, quants_of, recipes_of, tagged
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import user_path
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.base.validate import quoted

LARGE_BYTES = 10**9
"""A larger download needs the user's word."""
_OLLAMA_NAME = re.compile(r"[\w.-]+:[\w.-]+")

Model = ListedModel | KeptModel
Consent = Callable[[str, int], bool]
"""Asks whether to download so many bytes for the model of that name."""

log = logging.getLogger("ninfer")


@dataclass(frozen=True)
class Needs:
    """What a start asks of its model, which decides the quant and the files."""

    sidecars: tuple[str, ...] = ()
    measure: Measure | None = None
    optional_sidecars: tuple[str, ...] = ()
    """These are fetched with the model, but never for one that is here already."""
    check: Callable[[Artifact], None] | None = None
    """Raises if the start would refuse the model whose header it is given."""


NO_NEEDS = Needs()


def resolve(
    model: str | os.PathLike[str], progress: Progress = silent, needs: Needs = NO_NEEDS, consent: Consent | None = None
) -> Path:
    """Return the model's file. One that is not here yet is fetched or converted, a large one only with consent."""
    found = find(model, needs)
    if isinstance(found, Path):
        return found
    if found.is_here(needs.sidecars):
        return found.path
    sidecars = needs.sidecars + (() if found.is_here() else needs.optional_sidecars)
    size = found.download_bytes(sidecars)
    asks = size > LARGE_BYTES or (size and isinstance(found, ListedModel) and isinstance(found.entry, Published))
    if isinstance(found, KeptModel) and not found.is_here() and (asks or needs.check):
        with open_header(found) as header:  # Nobody fetches or converts what would be refused.
            if needs.check:
                needs.check(header)
    if asks and not (consent and consent(str(found.name), size)):
        what = "lacks a sidecar" if found.is_here() else "is not"
        command = f"ninfer download {shlex.quote(str(found.name))}"
        raise NinferError(f"{found.name} {what} in {model_folder()}; fetch its {size_text(size)} with `{command}`")
    return found.fetch(sidecars, progress)


def pull(model: str, progress: Progress = silent, measure: Measure | None = None, *, force: bool = False) -> Path:
    """Fetch a model's newest version with its sidecars. What is here already is checked, or with `force` replaced."""
    found = find(model, Needs(measure=measure), newest=True)
    if isinstance(found, Path):
        raise NinferError(f"{found} is a file on this machine, so there is nothing to fetch")
    was_here = found.is_here()
    path = found.fetch(SIDECARS, progress, force=force)
    if was_here and not force and not found.is_intact(progress):
        command = f"ninfer download {shlex.quote(str(found.name))} --force"
        raise NinferError(f"{path} is damaged or another model; replace it with `{command}`")
    return path


def find(model: str | os.PathLike[str], needs: Needs = NO_NEEDS, *, newest: bool = False) -> Path | Model:
    """Say what MODEL stands for: a file of the user's, or a model in the model folder. No weights are fetched.

    The Hub is asked only about a model that is not here, or for the `newest` version.
    """
    text = os.fspath(model)
    if os.path.isfile(given := user_path(text)):
        return given
    listed = listed_models()
    if found := next((each for each in listed if each.is_named(text)), None):
        return found
    if text and "\0" not in text:
        folder, name = folder_name(text), hub_name(text) if isinstance(model, str) else None
        if os.path.isdir(folder.source):
            return _in_folder(folder, needs)
        if kept := _kept(folder, needs):  # The checkpoint has been deleted since it was converted.
            return kept
        if name:
            return next((each for each in listed if each.is_named(name)), None) or _on_the_hub(name, needs, newest)
    if _OLLAMA_NAME.fullmatch(text):
        raise NinferError(
            f"there is no model {quoted(text)}; for one of Ollama's, give the path that follows FROM in "
            f"`ollama show --modelfile {text}`, or a Hugging Face repository as OWNER/NAME:QUANT"
        )
    raise NinferError(
        f"there is no model {text!r}: give a .ninfer or .gguf file, a folder, a Hugging Face repository as "
        f"OWNER/NAME, or one of {', '.join(each.name for each in listed)}"
    )


def open_header(model: Path | Model, mmproj: Path | None = None) -> Artifact:
    """Open a model if it is here, and otherwise its preview."""
    if isinstance(model, Path):
        return Artifact.open(model, mmproj)
    if model.is_here():
        return Artifact.open(model.path, mmproj)
    from ninfer_cli.artifact.hub.preview import preview  # Late: HTTP clients are slow to import.

    return preview(model)


def size_text(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 10**9 else f"{size / 1e6:.0f} MB"


def _on_the_hub(name: ModelName, needs: Needs, newest: bool) -> KeptModel:
    if kept := _kept(name, needs):
        if not newest:
            return kept
        name = replace(name, tag=name.tag or kept.name.tag)
    files = _listing(name, may_be_stale=not newest or not kept)
    quants = offered(files, name.tag)
    if not quants:
        _refuse_adapter(name, files)
        raise NinferError(
            f"{replace(name, tag=None)} has no GGUF or .ninfer model with all its parts, and no checkpoint with a "
            "config.json and safetensors files; choose another repository"
        )
    if name.tag is None:
        places = [KeptModel.of(name, quant) for quant in quants]
        held = [each.quant for each in places if not each.quant.recipe and not each.download_bytes(())]
        if begun := held or [each.quant for each in places if os.path.isdir(each.folder)]:
            return KeptModel.of(name, _pick(name, begun, needs, lambda quant: KeptModel.of(name, quant), here=True))
    return KeptModel.of(name, _pick(name, quants, needs, lambda quant: KeptModel.of(name, quant)))


def _listing(name: ModelName, may_be_stale: bool) -> list[SourceFile]:
    """List a repository's files. If the Hub cannot be asked, a model in the Hugging Face cache will do."""
    from ninfer_cli.artifact.hub.download import Repository
    from ninfer_cli.artifact.hub.hf_cache import snapshot_files

    try:
        with closing(Repository(name.source)) as repository:
            return repository.files(name.revision or MAIN)
    except NinferError as error:
        files = snapshot_files(name.source, name.revision or MAIN) if may_be_stale else []
        if not any(name.tag is None or quant.has_tag(name.tag) for quant in offered(files, name.tag)):
            raise
        log.info("using only the Hugging Face cache: %s", str(error).partition(";")[0])
        return files


def _kept(name: ModelName, needs: Needs) -> KeptModel | None:
    """Find a whole model of this name in the model folder."""
    here = [each for each in kept_models(name) if each.is_here() and (not name.tag or each.quant.has_tag(name.tag))]
    if not here or name.tag:
        return min(here, key=lambda each: not each.quant.is_shown_as(name.tag or ""), default=None)
    by_tag = {each.quant.tags[0]: each for each in sorted(here, key=lambda each: each.quant.bytes)}
    quants = [each.quant for each in by_tag.values()]
    return by_tag[_pick(name, quants, needs, lambda quant: by_tag[quant.tags[0]], here=True).tags[0]]


def _in_folder(name: ModelName, needs: Needs) -> Path | KeptModel:
    """A checkpoint is converted, again if it has changed. Model files, here or one folder down, run in place."""
    folder, files = Path(name.source), []
    for path in filter(os.path.isfile, [*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*")]):
        status = path.stat()
        files.append(SourceFile(path.relative_to(folder).as_posix(), "", status.st_size, None, str(status.st_mtime_ns)))
    recipes, quants = recipes_of(files), quants_of(files)
    if recipes and not any(name.tag and quant.has_tag(name.tag) for quant in quants):
        before = [] if name.tag else [each.quant.recipe for each in kept_models(name)]
        converted = [quant for quant in recipes if quant.recipe in before]
        recipe = _pick(name, converted or recipes, needs, lambda quant: KeptModel.of(name, quant), bool(converted))
        return KeptModel.of(name, recipe)
    if not quants:
        if kept := _kept(name, needs):
            return kept
        _refuse_adapter(name, files)
        raise NinferError(
            f"{folder} is a folder with no model: it has no .gguf or .ninfer file, nor a config.json and safetensors"
        )
    if name.tag is None and len({quant.model_words for quant in quants}) > 1:
        tags = ", ".join(quant.files[0].name for quant in quants[:3])
        raise NinferError(f"{folder} is a folder with several models, such as {tags}; name one's file")
    return folder / _pick(name, quants, needs, lambda quant: folder / quant.files[0].name).files[0].name


def _refuse_adapter(name: ModelName, files: Sequence[SourceFile]) -> None:
    if any(file.name == ADAPTER_CONFIG for file in files):
        source = str(replace(name, tag=None))
        command = f"ninfer convert BASE OUT.ninfer --lora {shlex.quote(source)}"
        raise NinferError(f"{source} is a LoRA adapter; merge it with `{command}`")


def _pick(
    name: ModelName, quants: Sequence[Quant], needs: Needs, place: Callable[[Quant], Path | Model], here: bool = False
) -> Quant:
    """Take the quant that the tag names, or else choose one and say so."""
    if name.tag:
        return tagged(quants, name)
    quant, reason = choose(quants, lambda quant: open_header(place(quant)), needs.measure, needs.sidecars)
    if here:
        reason = "which is on this machine" if len(quants) == 1 else f"{reason}, of those on this machine"
    log.info("using %s, %s", replace(name, tag=quant.tags[0]), reason)
    return quant

"""Gets a model's files from a folder, from the Hugging Face cache, or on demand from the Hub."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from ninfer_cli.artifact.hf.files import CONFIG, Files
from ninfer_cli.artifact.hub.folder import checkpoint_folder, exclusive, partial_path
from ninfer_cli.artifact.hub.names import MAIN, REPOSITORY_ID, hub_name
from ninfer_cli.artifact.hub.quants import SourceFile
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import user_path
from ninfer_cli.base.progress import Progress

log = logging.getLogger("ninfer")


@contextmanager
def checkpoint_files(
    source: str, revision: str | None, staging: Path, progress: Progress, config_name: str = CONFIG
) -> Iterator[Files]:
    """The files of a folder, or else of the repository `source`, which must have the file `config_name`.

    Fetched files lie under `staging` until the block ends without an error, so a second attempt need not fetch them.
    """
    folder = user_path(source)
    if os.path.isdir(folder):
        if revision is not None:
            raise NinferError(f"{source} is a folder, which has no revisions; leave out --revision")
        yield Files(source, folder.resolve().name, partial(_in_folder, folder))
    elif os.path.exists(folder):
        raise NinferError(f"{source} is a file; name the folder that holds {config_name} and the safetensors files")
    else:
        name = hub_name(source)
        if name is None or name.tag:
            raise NinferError(f"{source} is neither a folder nor a Hugging Face repository of the form OWNER/NAME")
        with repository_files(name.source, revision or name.revision or MAIN, staging, progress, config_name) as files:
            yield files


@contextmanager
def repository_files(
    id: str, revision: str, staging: Path, progress: Progress, config_name: str = CONFIG
) -> Iterator[Files]:
    """The files of a repository at a branch, tag or commit.

    Intact ones in the Hugging Face cache are used there. If the Hub cannot be asked, that cache is all there is.
    """
    from ninfer_cli.artifact.hub import hf_cache
    from ninfer_cli.artifact.hub.download import Repository

    if not REPOSITORY_ID.fullmatch(id):
        raise NinferError(f"{id} is not a Hugging Face repository of the form OWNER/NAME")
    title = id.partition("/")[2]
    with ExitStack() as stack:
        try:
            repository = stack.enter_context(closing(Repository(id)))
            config, held = repository.describe(config_name, revision), None
        except NinferError as error:
            held = hf_cache.snapshot(id, revision)
            if held is None or not any(held.glob("*.safetensors")):
                raise
            log.debug("using only the Hugging Face cache: %s", error)
        if held:
            yield Files(
                id, title, cache(partial(_checked, id, hf_cache.snapshot_files(id, revision), progress)), held.name
            )
            return
        if config is None:
            raise NinferError(
                f"{id} is neither a folder nor a repository with {config_name} at the revision {revision}"
            )
        # A branch may move while we fetch, so every file comes from the commit that it named first.
        commit = config.commit
        folder = checkpoint_folder(staging, id, commit)

        @cache
        def find(name: str) -> Path | None:
            if not os.path.isfile(folder / name):
                if (remote := repository.describe(name, commit)) is None:
                    return None
                if cached := hf_cache.intact_file(id, remote, progress):
                    return cached
                repository.download(remote, folder / name, progress)
            return folder / name

        with exclusive(folder):
            yield Files(id, title, find, commit)
            shutil.rmtree(folder, ignore_errors=True)


def bring(id: str, file: SourceFile, path: Path, progress: Progress) -> None:
    """Make `path` a link to a repository's file in the Hugging Face cache, or else download the file there."""
    from ninfer_cli.artifact.hub.download import Repository
    from ninfer_cli.artifact.hub.hf_cache import intact_file

    # The cache may itself link to `path`. And some file systems have no links.
    if (cached := intact_file(id, file, progress)) and cached.resolve() != path.parent.resolve() / path.name:
        with suppress(OSError):
            link = partial_path(path, "0" * 12)
            link.unlink(missing_ok=True)
            link.symlink_to(cached)
            link.replace(path)
            log.info("using %s from the Hugging Face cache", file.name)
            return
    log.info("fetching %s from %s into %s", file.name, id, path.parent)
    with closing(Repository(id)) as repository:
        repository.download(file, path, progress)


def _in_folder(folder: Path, name: str) -> Path | None:
    return folder / name if os.path.isfile(folder / name) else None


def _checked(id: str, held: list[SourceFile], progress: Progress, name: str) -> Path | None:
    """Find a file in the Hugging Face cache, when there is no other source for it."""
    from ninfer_cli.artifact.hub.hf_cache import intact_file

    if (file := next((file for file in held if file.name == name), None)) is None:
        return None
    if (path := intact_file(id, file, progress)) is None:
        raise NinferError(f"{name} of {id} is damaged in the Hugging Face cache; run again when the Hub can be reached")
    return path

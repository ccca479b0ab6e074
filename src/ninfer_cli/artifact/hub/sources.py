"""Finds a checkpoint's files in a folder, or fetches them from the Hub on demand."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from ninfer_cli.artifact.hf.files import CONFIG, Files
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import user_path
from ninfer_cli.base.progress import Progress

REPOSITORY_ID = re.compile(r"(?!.*(--|\.\.|\.git$))\w[\w.-]{0,95}/\w([\w.-]{0,94}\w)?", re.ASCII)


@contextmanager
def checkpoint_files(source: str, revision: str | None, staging: Path, progress: Progress) -> Iterator[Files]:
    """The files of a folder, or else of the repository `source`.

    Fetched files lie under `staging` until the block ends without an error, so a second attempt need not fetch them.
    """
    folder = user_path(source)
    if os.path.isdir(folder):
        if revision is not None:
            raise NinferError(f"{source} is a folder, which has no revisions; leave out --revision")
        yield Files(
            source, folder.resolve().name, lambda name: folder / name if os.path.isfile(folder / name) else None
        )
    elif os.path.exists(folder):
        raise NinferError(f"{source} is a file; name the folder that holds {CONFIG} and the safetensors files")
    else:
        with repository_files(source, revision or "main", staging, progress) as files:
            yield files


@contextmanager
def repository_files(id: str, revision: str, staging: Path, progress: Progress) -> Iterator[Files]:
    """The files of a repository at a branch, tag or commit. Intact ones in the Hugging Face cache are used there."""
    from huggingface_hub import try_to_load_from_cache

    from ninfer_cli.artifact.hub.download import Repository, exclusive, file_sha256

    if not REPOSITORY_ID.fullmatch(id):
        raise NinferError(f"{id} is neither a folder nor a Hugging Face repository of the form OWNER/NAME")
    with closing(Repository(id)) as repository:
        config = repository.describe(CONFIG, revision)
        if config is None:
            raise NinferError(f"{id} is neither a folder nor a repository with a {CONFIG} at the revision {revision}")
        # A branch may move while we fetch, so every file comes from the commit that it named first.
        commit = config.commit
        folder = staging / f"{id.replace('/', '--')}--{commit}"

        @cache
        def find(name: str) -> Path | None:
            if not os.path.isfile(folder / name):
                if (remote := repository.describe(name, commit)) is None:
                    return None
                cached = try_to_load_from_cache(id, name, revision=commit)
                if isinstance(cached, str) and remote.sha256 in (None, file_sha256(Path(cached), progress)):
                    return Path(cached)
                repository.download(remote, folder / name, progress)
            return folder / name

        with exclusive(folder):
            yield Files(id, id.partition("/")[2], find, commit)
            shutil.rmtree(folder, ignore_errors=True)

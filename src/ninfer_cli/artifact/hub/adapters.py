"""Finds a LoRA adapter's files in a folder, or fetches them from the Hub on demand."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from shutil import rmtree

from ninfer_cli.artifact.hf.files import Files
from ninfer_cli.artifact.hf.lora.config import ADAPTER_CONFIG
from ninfer_cli.artifact.hub.sources import REPOSITORY_ID, checkpoint_files
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import user_path
from ninfer_cli.base.progress import Progress


@contextmanager
def adapter_files(source: str, staging: Path, progress: Progress) -> Iterator[Files]:
    """The files of a folder, or else of the repository `source` at `main`. Fetched ones are deleted after success."""
    from ninfer_cli.artifact.hub.download import Repository, exclusive

    if os.path.isdir(user_path(source)):
        with checkpoint_files(source, None, staging, progress) as files:
            yield files
        return
    if os.path.exists(user_path(source)):
        raise NinferError(f"{source} is a file; --lora takes the folder that holds {ADAPTER_CONFIG}")
    if not REPOSITORY_ID.fullmatch(source):
        raise NinferError(f"{source} is neither a folder nor a Hugging Face repository of the form OWNER/NAME")
    with closing(Repository(source)) as repository:
        if (config := repository.describe(ADAPTER_CONFIG, "main")) is None:
            raise NinferError(f"{source} is neither a folder nor a repository with an {ADAPTER_CONFIG}")
        folder = staging / f"{source.replace('/', '--')}--{config.commit}--adapter"

        @cache
        def find(name: str) -> Path | None:
            if not os.path.isfile(folder / name):
                if (remote := repository.describe(name, config.commit)) is None:
                    return None
                repository.download(remote, folder / name, progress)
            return folder / name

        with exclusive(folder):
            yield Files(source, source.partition("/")[2], find, config.commit)
            rmtree(folder, ignore_errors=True)

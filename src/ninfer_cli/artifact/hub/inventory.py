"""What the model folder holds, and removing from it."""

import os
from dataclasses import dataclass
from pathlib import Path

from ninfer_cli.artifact.hub.catalogue import ListedModel, listed_models
from ninfer_cli.artifact.hub.kept import KeptModel, kept_models
from ninfer_cli.artifact.hub.names import folder_name, hub_name
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import user_path
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.base.validate import quoted

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class Holding:
    """A model in the model folder. The field names are JSON keys."""

    name: str
    repository: str | None
    path: str
    bytes: int
    """The size of its files, with those that it links to."""
    freed_bytes: int
    """What removing it would free."""
    modified: int
    """In seconds since 1970."""
    complete: bool
    removable: bool


def holdings() -> list[Holding]:
    """Describe each model of which anything is here, the newest first."""
    return sorted(map(holding, _models()), key=lambda each: (-each.modified, each.name))


def holding(model: ListedModel | KeptModel) -> Holding:
    own = model.own_files() + [model.path] * (isinstance(model, ListedModel) and model.lacks_only_receipt())
    statuses = [path.stat() for path in {model.path, *own} if os.path.isfile(path)]
    return Holding(
        name=str(model.name),
        repository=model.repository,
        path=str(model.path),
        bytes=sum(status.st_size for status in statuses),
        freed_bytes=sum(path.stat().st_size for path in own if not path.is_symlink()),
        modified=int(max((path.lstat().st_mtime for path in {model.path, *own} if os.path.lexists(path)), default=0)),
        complete=model.is_here(),
        removable=bool(own) or isinstance(model, KeptModel),
    )


def to_remove(text: str, progress: Progress = silent) -> list[ListedModel | KeptModel]:
    """Find the one model that a name stands for, in all its versions. Refuses what ninfer did not fetch or make."""
    models = [model for model in _models() if _is_named(model, text)]
    tag = (hub_name(text) or folder_name(text)).tag if models else None
    models = [each for each in models if isinstance(each, KeptModel) and each.quant.is_shown_as(tag or "")] or models
    if len(names := sorted({str(model.name) for model in models})) > 1:
        raise NinferError(f"{text} stands for several models; name one of {', '.join(names)}")
    if models and isinstance(models[0], ListedModel):
        models[0].adopt(progress)
    if models and (isinstance(models[0], KeptModel) or models[0].own_files()):
        return models
    if models or os.path.exists(user_path(text)):
        path = models[0].path if models else user_path(text)
        raise NinferError(f"ninfer has no record of fetching or making {path}, so it stays; delete it yourself")
    raise NinferError(f"there is no model {quoted(text)} to remove; `ninfer list` shows the names")


def _models() -> list[ListedModel | KeptModel]:
    return [*(model for model in listed_models() if model.is_here() or model.own_files()), *kept_models()]


def _is_named(model: ListedModel | KeptModel, text: str) -> bool:
    if not text or "\0" in text:
        return False
    if Path(os.path.abspath(user_path(text))) == Path(os.path.abspath(model.path)):
        return True
    names = list(filter(None, (hub_name(text), folder_name(text))))
    if isinstance(model, ListedModel):
        return model.is_named(text) or any(map(model.is_named, names))
    return any(model.name.has_source_of(name) and (not name.tag or model.quant.has_tag(name.tag)) for name in names)

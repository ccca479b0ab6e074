"""Sorts the files of a repository or a folder into quants: the forms in which it offers its model."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from ninfer_cli.artifact.gguf.files import model_name
from ninfer_cli.artifact.hf.files import CONFIG
from ninfer_cli.artifact.hub.names import ModelName
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import quoted

MMPROJ, MTP = "mmproj", "mtp"
SIDECARS = (MMPROJ, MTP)
"""The kinds of GGUF file that add to a model when they lie beside it: a vision tower, and a drafter."""
RECIPE_BITS = {"bf16": 16, "q8": 8.5, "groupwise-int": 4.9, "q4": 4.25}
"""About how many bits a weight each recipe gives, over a whole model."""
MAX_TAGS_SHOWN = 40

_LABEL = re.compile(
    r"(?<![a-z0-9])(UD-)?((?:P?T|I)?Q(\d)(?:_[a-z0-9]{1,3})*|(?:BF|FP?|MXFP|NVFP)(\d\d?)(?:_MOE)?)(?![a-z0-9])", re.I
)
_PART = re.compile(r".*-(\d{5})-of-(\d{5})\.gguf")
_CONTINUATION = re.compile(r"(.*\.ninfer)\.part-[\w-]+")
_POOLING_CONFIG = re.compile(r"\d+_Pooling/config\.json")
_DRAFTER_PREFIXES = ("mtp-", "dflash-", "dspark-", "eagle3-")


@dataclass(frozen=True)
class SourceFile:
    """A file of a repository or a folder."""

    name: str
    """Its path there."""
    commit: str
    size: int
    sha256: str | None
    """The Hub gives no digest for small files."""
    etag: str = ""
    """Changes whenever the content does. For a repository, it names the file's blob in the Hugging Face cache."""

    @property
    def base_name(self) -> str:
        return self.name.rpartition("/")[2]


@dataclass(frozen=True)
class Quant:
    """A model file with all its parts, or a checkpoint with the recipe that would convert it."""

    tags: tuple[str, ...]
    """What may follow the colon to name it and no other. The first is the one that is shown."""
    files: tuple[SourceFile, ...]
    """The first part comes first."""
    sidecars: dict[str, SourceFile] = field(default_factory=dict)
    recipe: str | None = None

    @property
    def bytes(self) -> int:
        """The model's size. For a recipe it is an estimate, which takes the checkpoint to have 16 bits a weight."""
        size = sum(file.size for file in self.files)
        return size if self.recipe is None else round(size * RECIPE_BITS[self.recipe] / 16)

    @property
    def bits(self) -> int | None:
        """The bits that its name states, such as 4 for IQ4_XS."""
        return int(RECIPE_BITS[self.recipe]) if self.recipe else _bits(self.files[0].name)

    @property
    def model_words(self) -> frozenset[str]:
        """The words of its file's name that do not name the quant, and so are the same for all quants of a model."""
        return frozenset(_words(self.files[0]))

    def sidecar_name(self, kind: str) -> str:
        """The name that a sidecar has beside the model. A drafter gets the model's, which marks it as that model's."""
        return f"mtp-{_stem(self.files[0])}.gguf" if kind == MTP else self.sidecars[kind].base_name

    def has_tag(self, tag: str) -> bool:
        return tag.lower() in map(str.lower, self.tags)

    def is_shown_as(self, tag: str) -> bool:
        """Its other tags are those that it had when it was listed, and another quant may have taken one since."""
        return tag.lower() == self.tags[0].lower()

    def supersedes(self, earlier: "Quant") -> bool:
        """Whether it is a later version of the same model from the same source."""
        return earlier.is_shown_as(self.tags[0]) or (not self.recipe and self.files[0].name == earlier.files[0].name)


def offered(files: Sequence[SourceFile], tag: str | None) -> list[Quant]:
    """List a repository's model files, or its checkpoint's recipes if it has none or the tag names only a recipe."""
    quants, recipes = quants_of(files), recipes_of(files)
    named = [group for group in (quants, recipes) if any(quant.has_tag(tag or "") for quant in group)]
    return named[0] if named else quants or recipes


def quants_of(files: Iterable[SourceFile]) -> list[Quant]:
    """List the GGUF and .ninfer models that have all their parts, smallest first. Sidecars are no models."""
    usable = sorted((file for file in files if file.name.isprintable()), key=lambda file: file.name)
    groups: dict[str, list[SourceFile]] = {}
    for file in usable:
        if continuation := _CONTINUATION.fullmatch(file.name):
            groups.get(continuation[1], []).append(file)
        elif file.name.endswith(".ninfer"):
            groups[file.name] = [file]
        elif _is_gguf_model(file):
            groups.setdefault(f"{PurePosixPath(file.name).parent}/{_stem(file)}.gguf", []).append(file)
    models = [(parts, group) for group in groups.values() if (parts := _whole(group))]
    spellings = [_spellings(group) for _, group in models]
    quants = [
        Quant(tags, parts, _sidecars(parts[0], usable))
        for (parts, _), tags in zip(models, _unambiguous(spellings), strict=True)
        if tags
    ]
    return sorted(quants, key=lambda quant: quant.bytes)


def recipes_of(files: Iterable[SourceFile]) -> list[Quant]:
    """List what the checkpoint at the top can be converted to, smallest first, or nothing if there is none."""
    own = tuple(
        file
        for file in sorted(files, key=lambda file: file.name)
        if ("/" not in file.name or _POOLING_CONFIG.fullmatch(file.name))
        and file.name.endswith((".safetensors", ".json", ".jinja"))
        and not file.name.startswith(("consolidated", "adapter_"))  # Mistral's second copy of the weights, and PEFT's.
    )
    if not any(file.name == CONFIG for file in own) or not any(file.name.endswith(".safetensors") for file in own):
        return []
    return [Quant((recipe,), own, recipe=recipe) for recipe in reversed(RECIPE_BITS)]


def tagged(quants: Sequence[Quant], name: ModelName) -> Quant:
    """Return the quant that a name's tag stands for."""
    for quant in quants:
        if quant.has_tag(name.tag or ""):
            return quant
    source = replace(name, tag=None)
    if _sidecar_kind((name.tag or "").rpartition("/")[2]):
        raise NinferError(f"{name} only adds to a model; name {source}, with --vision or --spec mtp")
    tags = [quant.tags[0] for quant in quants[:MAX_TAGS_SHOWN]] + ["..."] * (len(quants) > MAX_TAGS_SHOWN)
    what = "is a checkpoint, and there is no recipe" if quants[0].recipe else "has no one quant named"
    raise NinferError(f"{source} {what} {quoted(name.tag)}; choose one of {', '.join(tags)}")


def _stem(file: SourceFile) -> str:
    return model_name(PurePosixPath(file.name))


def _label(path: str) -> re.Match[str] | None:
    """The last thing in a path that looks like a quant's name."""
    return next(reversed(list(_LABEL.finditer(path))), None)


def _bits(path: str) -> int | None:
    return int(label[3] or label[4]) if (label := _label(path)) else None


def _sidecar_kind(name: str) -> str | None:
    return MMPROJ if MMPROJ in name.lower() else MTP if name.lower().startswith("mtp-") else None


def _is_gguf_model(file: SourceFile) -> bool:
    name = file.base_name.lower()
    is_imatrix = "imatrix" in name and not _label(name)
    return file.name.endswith(".gguf") and not (MMPROJ in name or name.startswith(_DRAFTER_PREFIXES) or is_imatrix)


def _whole(group: Sequence[SourceFile]) -> tuple[SourceFile, ...]:
    """Pick the files of one model, or none if a part is missing. Some repositories hold it both whole and split."""
    numbered = {file: part for file in group if (part := _PART.fullmatch(file.name))}
    if len(numbered) < len(group):
        return tuple(file for file in group if file not in numbered)
    for count, found in Counter(int(part[2]) for part in numbered.values()).items():
        if found == count:
            return tuple(file for file, part in numbered.items() if int(part[2]) == count)
    return ()


def _spellings(group: Sequence[SourceFile]) -> list[list[str]]:
    """List the ways to name a model, in ranks from the most usual."""
    path, label = PurePosixPath(group[0].name), _label(group[0].name)
    return [
        [label[0].upper()] if label else [],
        [label[2].upper()] if label else [],
        [_stem(group[0])],
        [file.name for file in group],
        [path.name, *([str(path.parent)] if path.parent.name else [])],
    ]


def _unambiguous(spellings: Sequence[list[list[str]]]) -> list[tuple[str, ...]]:
    """Give each spelling to the model that has it at the first rank, and to none if several do."""
    tags: list[dict[str, str]] = [{} for _ in spellings]
    taken: set[str] = set()
    for rank in zip(*spellings, strict=True):
        counts = Counter(word.lower() for words in rank for word in words)
        for own, words in zip(tags, rank, strict=True):
            own |= {word.lower(): word for word in words if counts[word.lower()] == 1 and word.lower() not in taken}
        taken |= counts.keys()
    return [tuple(own.values()) for own in tags]


def _sidecars(model: SourceFile, files: Sequence[SourceFile]) -> dict[str, SourceFile]:
    """Pick of each kind the file that belongs best to a model: the nearest, the most alike in name, then by bits."""
    if not model.name.endswith(".gguf"):
        return {}
    folders, words = [str(folder) for folder in PurePosixPath(model.name).parents], _words(model)
    label, found = _label(model.name), {}

    def distance(file: SourceFile) -> tuple[int, int, bool, int]:
        folder, own = str(PurePosixPath(file.name).parent), _label(file.base_name)
        # The GPU keeps a tower in bf16, and a drafter should cost about what the model does.
        name, bits = ("BF16", 16) if kind == MMPROJ else (label[2].upper() if label else "", _bits(model.name) or 8)
        return (
            folders.index(folder) if folder in folders else len(folders),
            -len(words & _words(file)),
            own is None or own[2].upper() != name,
            abs((_bits(file.base_name) or 16) - bits),
        )

    for kind in SIDECARS:
        near = [
            file
            for file in files
            if file.name.endswith(".gguf") and _sidecar_kind(file.base_name) == kind and not _PART.fullmatch(file.name)
            if (folder := str(PurePosixPath(file.name).parent)) in folders or folder.lower() == kind
        ]
        if near:
            found[kind] = min(near, key=distance)
    return found


def _words(file: SourceFile) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", _LABEL.sub("", _stem(file)).lower()))

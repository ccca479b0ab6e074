"""Merges an adapter's tensors into a checkpoint's, a few rows at a time."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from ninfer_cli.artifact.families.weights import Source
from ninfer_cli.artifact.hf.files import Files, read_document
from ninfer_cli.artifact.hf.lora.config import ADAPTER_CONFIG, LoraConfig
from ninfer_cli.artifact.hf.tensors import (
    EMBEDDING,
    HEAD,
    TYPES,
    Checkpoint,
    open_tensors,
    other_component,
    source_name,
)
from ninfer_cli.artifact.quant.formats import Bytes, Floats
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import MAX_DIMENSION, MalformedError, UnsupportedError, quoted

WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
A, B = "lora_A.weight", "lora_B.weight"
EMBEDDING_A, EMBEDDING_B = "lora_embedding_A", "lora_embedding_B"
"""An embedding's factors, whose product is the transpose of its update."""
MAGNITUDE = "lora_magnitude_vector"
"""DoRA's norm for each merged row."""
COPY = "copy"
"""A whole tensor that replaces the checkpoint's, as `modules_to_save` makes."""
BASE = "base_layer"
"""The same, saved from a module that also has factors. Unlike a copy, it stays tied to what it was tied to."""
FACTOR = re.compile(rf"(.+)\.({'|'.join(map(re.escape, (A, B, EMBEDDING_A, EMBEDDING_B, MAGNITUDE)))})")


@dataclass
class _Change:
    """What an adapter holds for one tensor of the model."""

    module: str
    tensors: dict[str, str] = field(default_factory=dict)
    """The names of the adapter's tensors, by their roles."""


class Adapter:
    def __init__(self, files: Files) -> None:
        self.label = files.label
        self._config = _read_config(files)
        if (path := files.find(WEIGHTS)) is None:
            raise NinferError(f"{self.label} has no {WEIGHTS}; the adapter's weights must be there, as safetensors")
        self._file = open_tensors(path)
        self._changes: dict[str, _Change] = {}
        for name in self._file.keys():  # noqa: SIM118  The file is no mapping.
            target, role = _parse(name.removeprefix(PEFT_PREFIX))
            change = self._changes.setdefault(source_name(target), _Change(target.rpartition(".")[0]))
            if (first := change.tensors.setdefault(role, name)) != name:
                self._refuse(f"it has both {quoted(first)} and {quoted(name)}")
        if not self._changes:
            self._refuse(f"its {WEIGHTS} holds no tensors")

    def close(self) -> None:
        """Unmap the file."""
        self._file = None

    def changes(self, name: str) -> bool:
        return name in self._changes

    def replacement(self, name: str, tied: bool) -> str | None:
        """Name the tensor that replaces the model's tensor `name`. `tied` says that its embedding is its head."""
        own = self._tensors(name)
        partner = self._tensors(HEAD if name == EMBEDDING else EMBEDDING) if tied and name in (EMBEDDING, HEAD) else {}
        return own.get(COPY) or own.get(BASE) or partner.get(BASE)

    def vocabulary_size(self, original: int, tied: bool) -> int:
        """Give the rows of the embedding and the head. An adapter that added tokens holds both of them whole."""
        names = (self.replacement(name, tied) for name in (EMBEDDING, HEAD))
        embedding, head = ((self._shape(name) or (0,))[0] if name else original for name in names)
        if embedding != head or not 0 < head <= MAX_DIMENSION:
            self._refuse(f"it would leave the embedding with {embedding:,} rows and the output head with {head:,}")
        return embedding

    def require_fit(self, sources: Iterable[Source], *, text_only: bool = False) -> None:
        """Refuse an adapter with a tensor that fits none of these. `text_only` passes over other components."""
        shapes = {source.name: source.shape for source in sources}
        for name, change in self._changes.items():
            if name in shapes:
                self._require_shapes(change, shapes[name])
            elif not (text_only and other_component(name)):
                self._refuse(f"its tensor {quoted(min(change.tensors.values()))} matches nothing in the model")

    def read(self, name: str, index: slice | tuple[slice, slice] = slice(None)) -> Floats:
        values = np.asarray(self._file.get_slice(name)[index], np.float32)
        if not np.isfinite(values).all():
            raise NinferError(f"{name} of {self.label} holds a NaN or an infinity; the adapter is damaged")
        return values

    def updated(self, name: str, rows: slice, values: Floats) -> Floats:
        """Add the low-rank update to `values`, which are these rows of the model's tensor `name`."""
        tensors = self._tensors(name)
        if A in tensors:
            left, right = self.read(tensors[B], rows), self.read(tensors[A])
        elif EMBEDDING_A in tensors:
            left, right = self.read(tensors[EMBEDDING_A], (slice(None), rows)).T, self.read(tensors[EMBEDDING_B]).T
        else:
            return values
        rank, scale = self._config.module(self._changes[name].module)
        with np.errstate(all="ignore"):  # The encoder refuses what is not finite.
            merged: Floats = np.ascontiguousarray(left).reshape(-1, rank) @ np.ascontiguousarray(right).reshape(
                rank, -1
            )
            merged *= np.float32(scale)
            merged += values.reshape(merged.shape)
            if MAGNITUDE in tensors:
                norms = np.linalg.norm(merged, axis=1)
                merged *= (self.read(tensors[MAGNITUDE], rows) / np.where(norms == 0, 1, norms))[:, None]
        return merged.reshape(values.shape)

    def _require_shapes(self, change: _Change, shape: tuple[int, ...]) -> None:
        rank, rows, rest = self._config.module(change.module).rank, shape[0], shape[1:]
        factors: dict[str, tuple[int, ...]] = {}
        if change.tensors.keys() & {EMBEDDING_A, EMBEDDING_B}:
            factors = {EMBEDDING_A: (rank, rows), EMBEDDING_B: (*rest, rank)}
        elif change.tensors.keys() - {COPY, BASE}:
            factors = {A: (rank, *rest), B: (rows, rank, *[1] * (len(rest) - 1))}  # A convolution has more dimensions.
        if factors and self._config.dora:
            if A not in factors or len(shape) != 2:
                self._refuse(f"DoRA (use_dora) is supported only on linear layers, and {quoted(change.module)} is none")
            factors[MAGNITUDE] = (rows,)
        wanted = {COPY: shape, BASE: shape} | (factors if rest else {})
        for role, name in change.tensors.items():
            if role not in wanted:
                self._refuse(f"its tensor {quoted(name)} matches nothing in the model or in {ADAPTER_CONFIG}")
            if (type := self._file.get_slice(name).get_dtype()) not in TYPES:
                self._refuse(f"its tensor {name} is {type}, not bf16, fp16 or fp32")
            if self._shape(name) != wanted[role]:
                self._refuse(
                    f"its tensor {name} has the shape {quoted(list(self._shape(name)))}, but the model and "
                    f"{ADAPTER_CONFIG} ask for {list(wanted[role])}; is this the model that it was trained on?"
                )
        if absent := sorted(factors.keys() - change.tensors.keys()):
            self._refuse(f"it lacks the tensor {change.module}.{absent[0]}")

    def _tensors(self, name: str) -> dict[str, str]:
        return self._changes[name].tensors if name in self._changes else {}

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._file.get_slice(name).get_shape())

    def _refuse(self, reason: str) -> NoReturn:
        raise NinferError(f"cannot merge {self.label}: {reason}")


@dataclass(frozen=True)
class Merged:
    """A checkpoint as it would be with an adapter merged into it. The adapter has passed `require_fit`."""

    checkpoint: Checkpoint
    adapter: Adapter
    tied: bool
    """Whether the checkpoint's embedding is also its head. The merged ones may differ."""

    def full_name(self, source: Source) -> str:
        name = self.checkpoint.full_name(self._stored(source))
        return f"{name}, merged with {self.adapter.label}," if self.adapter.changes(source.name) else name

    def rows(self, source: Source, rows: range) -> Floats:
        wanted = slice(rows.start, rows.stop)
        if replacement := self.adapter.replacement(source.name, self.tied):
            values = self.adapter.read(replacement, wanted)
        else:
            values = self.checkpoint.rows(self._stored(source), rows)
        return self.adapter.updated(source.name, wanted, values)

    def blocks(self, source: Source, rows: range) -> Bytes:
        if self.adapter.changes(source.name):
            raise NinferError(f"cannot merge {self.adapter.label}: it changes {source.name}, which is kept in MXFP4")
        return self.checkpoint.blocks(source, rows)

    def _stored(self, source: Source) -> Source:
        return Source(EMBEDDING, source.shape) if self.tied and source.name == HEAD else source


def _parse(name: str) -> tuple[str, str]:
    """Give the model's tensor that an adapter's tensor changes, and the role that it has in that."""
    if factor := FACTOR.fullmatch(name):
        return f"{factor[1]}.weight", factor[2]
    return name.replace(f".{BASE}.", "."), BASE if f".{BASE}." in name else COPY


def _read_config(files: Files) -> LoraConfig:
    document = read_document(files, ADAPTER_CONFIG)
    if document is None:
        raise NinferError(f"{files.label} has no {ADAPTER_CONFIG}; --lora takes an adapter as PEFT saves it")
    try:
        return LoraConfig(document[1])
    except MalformedError as error:
        raise NinferError(f"{ADAPTER_CONFIG} of {files.label} is broken: {error}") from None
    except UnsupportedError as error:
        raise NinferError(
            f"cannot merge {files.label}: it uses {error}; merge it with PEFT's merge_and_unload and convert the result"
        ) from None

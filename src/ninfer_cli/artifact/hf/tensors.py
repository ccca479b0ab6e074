"""The tensors of a Hugging Face checkpoint, read a few rows at a time."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  Teaches NumPy the bfloat16 that safetensors asks it for.
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ninfer_cli.artifact.families.weights import Source
from ninfer_cli.artifact.hf.files import Files, read_document
from ninfer_cli.artifact.quant.formats import MXFP4, Bytes, Floats
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import MalformedError, as_file_name, as_mapping, quoted

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
WRAPPERS = re.compile(r"(model\.)?(language_model\.)*")
"""The modules around a model's own, which depend on the class that saved it. transformers 5.5.0 to 5.5.3 put the vision
tower inside `language_model.` too, and some of them repeat that three times for the text model."""
OTHER_COMPONENTS = {
    "mtp": "mtp",
    **dict.fromkeys(("visual", "vision_tower", "embed_vision"), "vision"),
    **dict.fromkeys(("audio_tower", "embed_audio"), "audio"),
}
"""The components beside the text model, by their modules."""
DERIVED = ".rotary_emb.inv_freq"
"""Old checkpoints store these, though they follow from the config."""
TYPES = ("BF16", "F16", "F32")
EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<id>\d+)\.(?P<role>gate|up|down)_proj\.weight")
EXPERT_BIAS = re.compile(r"(?P<experts>.*\.experts)\.(?P<role>gate|up)_proj_bias")
CODES, SCALES = "_blocks", "_scales"
"""The endings of the two tensors that hold experts in MXFP4."""


class _Location(NamedTuple):
    """The tensor that holds a source."""

    name: str
    shape: tuple[int, ...]
    expert: int | None = None
    """The expert's index, where one tensor stacks all experts."""
    first_row: int = 0
    row_step: int = 1
    columns: slice | None = None
    transposed: bool = False
    scales: str | None = None
    """The tensor of its scales, if it is in MXFP4."""


def source_name(name: str) -> str:
    """Turn a tensor's full name into the one that a `Source` has."""
    return WRAPPERS.sub("", name, count=1)


def other_component(name: str) -> str | None:
    """Name the component that a tensor belongs to, or give None for the text model."""
    return OTHER_COMPONENTS.get(source_name(name).partition(".")[0])


class Checkpoint:
    """Safetensors files, one or many. A shard is opened, and if need be fetched, by `require`."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._shards: dict[str, Any] = {}
        self._shard_of = self._read_index()
        self._full_names = {source_name(name): name for name in self._shard_of}

    def close(self) -> None:
        """Unmap the files."""
        self._shards.clear()

    def has(self, source: Source) -> bool:
        return self.full_name(source) in self._shard_of

    def full_name(self, source: Source) -> str:
        return self._locate(source).name

    def _locate(self, source: Source) -> _Location:
        if source.interleaved and (location := self._locate_interleaved(source)):
            return location
        if source.stack and (match := EXPERT.fullmatch(source.name)):
            role, (rows, columns) = match["role"], source.shape
            fused, height = ("down_proj", rows) if role == "down" else ("gate_up_proj", 2 * rows)
            if stack := self._full_names.get(f"{match['experts']}.{fused}"):
                return _Location(stack, (source.stack, height, columns), int(match["id"]), rows if role == "up" else 0)
        return _Location(self._full_name(source.name), source.shape)

    def _locate_interleaved(self, source: Source) -> _Location | None:
        rows, columns = source.shape
        if match := EXPERT_BIAS.fullmatch(source.name):
            own = slice(int(match["role"] == "up"), None, 2)
            return _Location(self._full_name(f"{match['experts']}.gate_up_proj_bias"), (rows, 2 * columns), columns=own)
        if not (match := EXPERT.fullmatch(source.name)):
            return None
        fused, step = ("down_proj", 1) if match["role"] == "down" else ("gate_up_proj", 2)
        stack, place = f"{match['experts']}.{fused}", (int(match["id"]), int(match["role"] == "up"), step)
        if codes := self._full_names.get(stack + CODES):
            shape = source.stack, step * rows, columns // MXFP4.group, MXFP4.group // 2
            return _Location(codes, shape, *place, scales=self._full_name(stack + SCALES))
        return _Location(self._full_name(stack), (source.stack, columns, step * rows), *place, transposed=True)

    def _full_name(self, name: str) -> str:
        return self._full_names.get(name) or self._expected_name(name)

    def _expected_name(self, name: str) -> str:
        """Give the full name that an absent tensor would have."""
        if name == HEAD or other_component(name):
            return name
        return self._full_names.get(EMBEDDING, EMBEDDING).removesuffix(EMBEDDING) + name

    def others(self, sources: Iterable[Source], mtp_layer: int | None = None) -> list[str]:
        """List the components that have tensors besides these. Refuses a tensor that belongs to none.

        `mtp_layer` is the number of a layer that is an MTP block.
        """
        components = set()
        used = {name for location in map(self._locate, sources) for name in (location.name, location.scales)}
        for name in sorted(self._shard_of.keys() - used):
            if component := other_component(name):
                components.add(component)
            elif mtp_layer is not None and source_name(name).startswith(f"layers.{mtp_layer}."):
                components.add("mtp")
            elif not name.endswith(DERIVED):
                what = "biases are not supported" if name.endswith(".bias") else "its config has no place for it"
                raise NinferError(f"cannot convert {self._files.label}: it has the tensor {quoted(name)}, and {what}")
        return sorted(components)

    def require(self, source: Source) -> None:
        """Refuse a tensor that is absent, or has the wrong shape or type."""
        location = self._locate(source)
        self._require(location.name, location.shape, ("U8",) if location.scales else TYPES)
        if location.scales:
            self._require(location.scales, location.shape[:-1], ("U8",))

    def _require(self, name: str, wanted: tuple[int, ...], types: tuple[str, ...]) -> None:
        label = self._files.label
        if name not in self._shard_of:
            raise NinferError(f"{label} lacks the tensor {name}, which its config asks for")
        try:
            tensor = self._shard(self._shard_of[name]).get_slice(name)
        except SafetensorError:
            raise NinferError(f"{self._shard_of[name]} of {label} lacks the tensor {name}; fetch it again") from None
        if tensor.get_dtype() not in types:
            raise NinferError(f"{name} of {label} is {tensor.get_dtype()}; convert from bf16, fp16 or fp32 weights")
        if tuple(shape := tensor.get_shape()) != wanted:
            raise NinferError(
                f"{name} of {label} has the shape {quoted(shape)}, but its config asks for {list(wanted)}"
            )

    def rows(self, source: Source, rows: range) -> Floats:
        """Read consecutive rows of a tensor that passed `require`."""
        location = self._locate(source)
        if location.scales:
            return MXFP4.decode([self.blocks(source, rows)], source.shape[1])
        values = self._read(location.name, location, rows)
        return np.ascontiguousarray(values[:, location.columns] if location.columns else values, np.float32)

    def blocks(self, source: Source, rows: range) -> Bytes:
        """Read rows that are in MXFP4 as ggml's blocks: a scale, and then value i beside value i + 16 in each byte."""
        location = self._locate(source)
        if not location.scales:
            raise NinferError(f"{location.name} of {self._files.label} is not in MXFP4, although its config says so")
        pairs, scales = (self._read(name, location, rows) for name in (location.name, location.scales))
        low, high = np.split(np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*scales.shape, -1), 2, axis=-1)
        return np.concatenate([scales[..., None], low | high << 4], axis=-1).reshape(len(rows), -1)

    def _read(self, name: str, location: _Location, rows: range) -> NDArray[Any]:
        tensor, first, step = self._shards[self._shard_of[name]].get_slice(name), location.first_row, location.row_step
        wanted = slice(first + step * rows.start, first + step * (rows.stop - 1) + 1)
        if location.transposed:
            return np.asarray(tensor[location.expert, :, wanted]).T[::step]
        return np.asarray(tensor[wanted] if location.expert is None else tensor[location.expert, wanted])[::step]

    def _read_index(self) -> dict[str, str]:
        """A save leaves the single file or the index of the one before it. transformers takes the single file."""
        if index := read_document(self._files, INDEX):
            try:
                listed = as_mapping(index[1].get("weight_map"), "weight_map")
                shards = {name: as_file_name(shard, f"the file of {quoted(name)}") for name, shard in listed.items()}
            except MalformedError as error:
                raise NinferError(f"{INDEX} of {self._files.label} is broken: {error}") from None
            if SINGLE_FILE in shards.values() or not self._files.find(SINGLE_FILE):
                return shards
            if self._files.commit is None and all(map(self._files.find, set(shards.values()))):
                raise NinferError(
                    f"{self._files.label} has two sets of weights, {SINGLE_FILE} and the shards in {INDEX}; "
                    "move the older set away"
                )
        return dict.fromkeys(self._shard(SINGLE_FILE).keys(), SINGLE_FILE)

    def _shard(self, name: str) -> Any:
        if name not in self._shards:
            path = self._files.find(name)
            if path is None:
                raise NinferError(f"{self._files.label} has no {name}; the weights must be there, as safetensors")
            self._shards[name] = open_tensors(path)
        return self._shards[name]


def open_tensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise NinferError(
            f"{path} is cut short or not a safetensors file ({quoted(str(error))}); fetch it again"
        ) from None

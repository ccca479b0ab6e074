"""Binds a model's weights to the tensors of a GGUF file.

llama.cpp's converter interleaves the two halves of a Llama head's query and key rows. For Qwen3.5 it adds 1 to the
norms, keeps `-exp(A_log)`, and deals the value heads out: the first of every key head, then the second of each.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.families.weights import EMBEDDING, HEAD, LLAMA, Kind, WeightSpec
from ninfer_cli.artifact.gguf.files import FETCH_AGAIN, GgufTensor
from ninfer_cli.artifact.gguf.names import FUSED, tensor_name
from ninfer_cli.artifact.gguf.views import Computed, Gathered, InPlace, View, values_of
from ninfer_cli.artifact.ninfer.directory import Binding, TensorRecord, Use, ValueRange
from ninfer_cli.artifact.quant.formats import FP32, INT32, Floats, Format
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import MalformedError

INPUT_COLUMNS = "input_columns"
_COMPUTED = (Kind.NORM_OFFSET, Kind.NORM_FACTOR, Kind.A_LOG, Kind.DT_BIAS, Kind.CONVOLUTION)


class Binder:
    """The stored tensors, bindings and uses of these weights. Raises `MalformedError`."""

    def __init__(
        self, config: Mapping[str, Any], tensors: Mapping[str, GgufTensor], model: Iterable[WeightSpec]
    ) -> None:
        self.records: dict[str, TensorRecord] = {}
        self.views: dict[str, View] = {}
        self.bindings: dict[str, Binding] = {}
        self.uses: list[Use] = []
        self.unused = dict(tensors)
        self._config, self._tensors = config, tensors
        named = [(weight, tensor_name(weight.name, config["num_hidden_layers"])) for weight in model]
        self._rows = {name: weight.source.shape[0] for weight, name in named}
        for weight, name in named:
            auxiliaries: dict[str, Binding] = {}
            if weight.name == HEAD and config["tie_word_embeddings"]:
                self.bindings[HEAD] = self.bindings[EMBEDDING]
            elif weight.source.stack:
                self.bindings[weight.name] = self._expert(weight, name)
            elif weight.kind in _COMPUTED:
                self.bindings[weight.name] = self._small(weight, name)
            else:
                view = self._matrix(weight, tensor := self._find(name, weight.source.shape), auxiliaries)
                self.bindings[weight.name] = self._store(weight.name, weight.shape, tensor.format, view)
            if weight.input:
                self.uses.append(Use(weight.name, weight.input, "A16Only", auxiliaries))

    def _store(self, id: str, shape: tuple[int, ...], format: Format, view: View) -> str:
        self.records[id] = TensorRecord(shape, format.name, format.layout, format.size(shape))
        self.views[id] = view
        return id

    def _find(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        """The file's tensor, or its rows within one that joins several."""
        if name in self._tensors:
            tensor = self._tensors[name]
            if _squeezed(tensor.shape) != _squeezed(shape) or (tensor.shape[-1] == 1) != (shape[-1] == 1):
                raise MalformedError(
                    f"{name} has the shape {list(tensor.shape)}, but the metadata asks for {list(shape)}"
                )
            self.unused.pop(name, None)
            return tensor
        block, _, own = name.removesuffix(".weight").rpartition(".")
        for fused, members in FUSED.items():
            if own in members and f"{block}.{fused}.weight" in self._tensors:
                rows = [self._rows[f"{block}.{member}.weight"] for member in members]
                whole = self._find(f"{block}.{fused}.weight", (sum(rows), *shape[1:]))
                return _rows_of(whole, sum(rows[: members.index(own)]), shape[0])
        raise MalformedError(f"it lacks the tensor {name}")

    def _expert(self, weight: WeightSpec, name: str) -> Binding:
        """A run of a bank, which may hold each expert's gate and then its up."""
        _, expert, role = weight.name.rsplit("/", 2)
        joined = name.replace(f"ffn_{role}_exps", "ffn_gate_up_exps")
        share = 2 if role != "down" and joined in self._tensors else 1
        stacked, (rows, columns) = joined if share == 2 else name, weight.shape
        if stacked not in self.records:
            tensor = self._find(stacked, (weight.source.stack, share * rows, columns))
            self._store(stacked, (weight.source.stack * share * rows, columns), tensor.format, InPlace(tensor))
        place = share * int(expert) + (share == 2 and role == "up")
        return (ValueRange(stacked, place * rows * columns, (place + 1) * rows * columns),)

    def _matrix(self, weight: WeightSpec, tensor: GgufTensor, auxiliaries: dict[str, Binding]) -> View:
        role, config = "/".join(weight.name.split("/")[-2:]), self._config
        if role in ("attention/query", "attention/key") and config["architectures"] == [LLAMA]:
            size = config["head_dim"]
            return Gathered(tensor, tensor.row_bytes, _transposed(size // 2, 2), size)
        if role in ("attention/query", "attention/gate"):
            return Gathered(tensor, config["head_dim"] * tensor.row_bytes, np.array([role == "attention/gate"], int), 2)
        if role.startswith("gdn/") and weight.source.rows:
            tensor = _rows_of(tensor, weight.source.rows[0].start, weight.shape[0])
        if not role.startswith("gdn/") or role in ("gdn/query", "gdn/key"):
            return InPlace(tensor)
        heads, size = self._value_heads(), config["linear_value_head_dim"]
        if np.array_equal(heads, np.arange(len(heads))):
            return InPlace(tensor)
        if role != "gdn/output":
            return Gathered(tensor, tensor.bytes // len(heads), heads, len(heads))
        if tensor.format.holds((1, size)):
            return Gathered(tensor, tensor.row_bytes // len(heads), heads, len(heads))
        # A block spans heads, so the columns stay as they are and the input is put in their order.
        columns = Computed(lambda: _by_value(np.argsort(heads), size).astype("<i4"))
        auxiliaries[INPUT_COLUMNS] = self._store(INPUT_COLUMNS, weight.shape[1:], INT32, columns)
        return InPlace(tensor)

    def _small(self, weight: WeightSpec, name: str) -> str:
        tensor = self._find(name, weight.source.shape)
        view = Computed(lambda: self._restored(weight, tensor).astype("<f4"))
        return self._store(weight.name, weight.shape, FP32, view)

    def _restored(self, weight: WeightSpec, tensor: GgufTensor) -> Floats:
        values = values_of(tensor).reshape(-1)
        match weight.kind:
            case Kind.NORM_OFFSET:
                return values - 1
            case Kind.DT_BIAS:
                return values[self._value_heads()]
            case Kind.A_LOG:
                if not np.all(values <= 0):
                    raise NinferError(f"{tensor.file.path} is corrupt: {tensor.name} is not negative; {FETCH_AGAIN}")
                return np.log(np.maximum(-values[self._value_heads()], np.finfo(np.float32).tiny))
            case Kind.CONVOLUTION:
                channels = values.reshape(weight.shape[::-1])
                order = _by_value(self._value_heads(), self._config["linear_value_head_dim"])
                first = len(channels) - len(order)
                return np.concatenate([channels[:first], channels[first + order]]).T
        return values

    def _value_heads(self) -> NDArray[np.int64]:
        """Where the file has each of the checkpoint's."""
        keys = self._config["linear_num_key_heads"]
        return _transposed(self._config["linear_num_value_heads"] // keys, keys)


def _transposed(rows: int, columns: int) -> NDArray[np.int64]:
    """The places of a matrix's items, column by column."""
    return np.arange(rows * columns, dtype=np.int64).reshape(rows, columns).T.ravel()


def _by_value(heads: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    return (heads[:, None] * size + np.arange(size)).ravel()


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _rows_of(tensor: GgufTensor, first: int, count: int) -> GgufTensor:
    return replace(tensor, shape=(count, tensor.shape[-1]), offset=tensor.offset + first * tensor.row_bytes)

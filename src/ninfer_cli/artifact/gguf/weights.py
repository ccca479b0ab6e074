"""Binds a model's weights to the tensors of a GGUF file, undoing what llama.cpp's converter did to them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.families import schema_of
from ninfer_cli.artifact.families.drafters import MTP_GGUF_NAMES
from ninfer_cli.artifact.families.schema import expanded
from ninfer_cli.artifact.families.weights import EMBEDDING, HEAD, Config, Kind, WeightSpec
from ninfer_cli.artifact.gguf.files import FETCH_AGAIN
from ninfer_cli.artifact.gguf.tensors import GgufTensor
from ninfer_cli.artifact.ninfer.directory import Binding, TensorRecord, Use, ValueRange
from ninfer_cli.artifact.quant.formats import FP32, INT32, Floats, Format
from ninfer_cli.artifact.quant.transforms import Permutation
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import MalformedError

_MODEL_NAMES = {"token_embedding": "token_embd", "final_norm": "output_norm", "output_head": "output"}
_COMPUTED = (Kind.NORM_OFFSET, Kind.NORM_FACTOR, Kind.A_LOG, Kind.DT_BIAS, Kind.CONVOLUTION, Kind.BIAS)


@dataclass(frozen=True)
class Gathered:
    """The file's bytes in another order: from every `period` units, it takes those that `order` names."""

    tensor: GgufTensor
    unit: int
    """The bytes of a unit, which is some rows or some whole quantisation blocks of a row."""
    order: NDArray[np.int64]
    period: int

    def read_into(self, offset: int, out: memoryview) -> None:
        first, skip = divmod(offset, self.unit)
        periods, indices = np.divmod(np.arange(first, -(-(offset + len(out)) // self.unit)), len(self.order))
        sources = periods * self.period + self.order[indices]
        lowest = int(sources.min())
        units = np.empty((int(sources.max()) + 1 - lowest, self.unit), np.uint8)
        self.tensor.read_into(lowest * self.unit, units.reshape(-1).data)
        np.frombuffer(out, np.uint8)[:] = units.take(sources - lowest, axis=0).reshape(-1)[skip : skip + len(out)]


@dataclass(frozen=True)
class Computed:
    """A small tensor of 32-bit words, computed whole at every read."""

    make: Callable[[], NDArray[Any]]

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = self.make().tobytes()[offset : offset + len(out)]


View = GgufTensor | Gathered | Computed
"""The source of a stored tensor's bytes."""


class Binder:
    """Works out the stored tensors, bindings and uses of a model's weights. Raises `MalformedError`."""

    def __init__(self, config: Config, tensors: Mapping[str, GgufTensor], model: Iterable[WeightSpec]) -> None:
        self.records: dict[str, TensorRecord] = {}
        self.views: dict[str, View] = {}
        self.bindings: dict[str, Binding] = {}
        self.uses: list[Use] = []
        self.unused = dict(tensors)
        self._config, self._schema, self._tensors = config, schema_of(config), tensors
        named = [(weight, self._tensor_name(weight.name)) for weight in model]
        self._rows = {name: weight.source.shape[0] for weight, name in named}
        for weight, name in named:
            auxiliaries: dict[str, Binding] = {}
            if weight.name == HEAD and config["tie_word_embeddings"]:
                self.bindings[HEAD] = self.bindings[EMBEDDING]
            elif weight.source.stack:
                self.bindings[weight.name] = self._expert(weight, name)
            elif weight.kind in _COMPUTED:
                view: View = Computed(partial(self._restored, weight, self._find(name, weight.source.shape)))
                self.bindings[weight.name] = self._store(weight.name, weight.shape, FP32, view)
            else:
                view = self._matrix(weight, tensor := self._find(name, weight.source.shape), auxiliaries)
                self.bindings[weight.name] = self._store(weight.name, weight.shape, tensor.format, view)
            if weight.input:
                self.uses.append(Use(weight.name, weight.input, "A16Only", auxiliaries))

    def _tensor_name(self, binding: str) -> str:
        """Give llama.cpp's name for a binding's tensor. The MTP block is numbered after the text model's layers."""
        (component, _, rest), mtp = binding.partition("/"), f"blk.{self._config['num_hidden_layers']}"
        if not rest.startswith("layers/"):
            return (_MODEL_NAMES[rest] if component == "text" else f"{mtp}.nextn.{MTP_GGUF_NAMES[rest]}") + ".weight"
        _, layer, role = rest.split("/", 2)
        block = f"blk.{layer}" if component == "text" else mtp
        if role.startswith("moe/experts/"):
            return f"{block}.ffn_{role.rpartition('/')[2]}_exps.weight"
        return f"{block}.{self._schema.gguf_names[role]}"

    def _store(self, id: str, shape: tuple[int, ...], format: Format, view: View) -> str:
        self.records[id] = TensorRecord(shape, format.name, format.layout, format.size(shape))
        self.views[id] = view
        return id

    def _find(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        """Find a tensor, or its rows within a fused one."""
        if name in self._tensors:
            tensor = self._tensors[name]
            if _squeezed(tensor.shape) != _squeezed(shape) or (tensor.shape[-1] == 1) != (shape[-1] == 1):
                raise MalformedError(
                    f"{name} has the shape {list(tensor.shape)}, but the metadata asks for {list(shape)}"
                )
            self.unused.pop(name, None)
            return tensor
        block, _, own = name.removesuffix(".weight").rpartition(".")
        for fused, members in self._schema.gguf_fused.items():
            if own in members and f"{block}.{fused}.weight" in self._tensors:
                rows = [self._rows[f"{block}.{member}.weight"] for member in members]
                whole = self._find(f"{block}.{fused}.weight", (sum(rows), *shape[1:]))
                return _rows_of(whole, sum(rows[: members.index(own)]), shape[0])
        raise MalformedError(f"it lacks the tensor {name}")

    def _expert(self, weight: WeightSpec, name: str) -> Binding:
        """Bind a slice of the tensor that stacks all experts, which may hold each one's gate and then its up."""
        _, expert, role = weight.name.rsplit("/", 2)
        joined = name.replace(f"ffn_{role}_exps", "ffn_gate_up_exps")
        share = 2 if role != "down" and joined in self._tensors else 1
        stacked, (rows, columns) = joined if share == 2 else name, weight.shape
        if stacked not in self.records:
            tensor = self._find(stacked, (weight.source.stack, share * rows, columns))
            self._store(stacked, (weight.source.stack * share * rows, columns), tensor.format, tensor)
        index = share * int(expert) + (share == 2 and role == "up")
        return (ValueRange(stacked, index * rows * columns, (index + 1) * rows * columns),)

    def _matrix(self, weight: WeightSpec, tensor: GgufTensor, auxiliaries: dict[str, Binding]) -> View:
        if runs := weight.source.rows:
            tensor = _rows_of(tensor, runs[0].start, runs[-1].stop - runs[0].start)
            if len(runs) > 1:
                rows, stride = len(runs[0]), runs[1].start - runs[0].start
                return Gathered(tensor, rows * tensor.row_bytes, np.zeros(1, np.int64), stride // rows)
        reorder = self._schema.gguf_order("/".join(weight.name.split("/")[-2:]), self._config)
        if reorder is None or np.all(np.diff(reorder.order) == 1):
            return tensor
        order, size = reorder.order, reorder.size
        if not reorder.columns:
            return Gathered(tensor, size * tensor.row_bytes, order, len(order))
        if tensor.format.holds((1, size)):
            return Gathered(tensor, tensor.format.size((1, size)), order, len(order))
        # A quantisation block spans heads, so the columns stay as they are and the input is permuted to match.
        columns = Computed(lambda: expanded(np.argsort(order), size).astype("<i4"))
        auxiliaries[Permutation.role] = self._store(Permutation.role, weight.shape[1:], INT32, columns)
        return tensor

    def _restored(self, weight: WeightSpec, tensor: GgufTensor) -> Floats:
        values = tensor.values()
        try:
            return self._schema.gguf_values(weight, values, self._config).astype("<f4")
        except ValueError as error:
            raise NinferError(f"{tensor.file.path} is corrupt: {tensor.name} {error}; {FETCH_AGAIN}") from None


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _rows_of(tensor: GgufTensor, first: int, count: int) -> GgufTensor:
    return replace(tensor, shape=(count, tensor.shape[-1]), offset=tensor.offset + first * tensor.row_bytes)

"""Binds a model's weights to the tensors of a GGUF file, undoing what llama.cpp's converter did to them."""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np

from ninfer_cli.artifact.families import schema_of
from ninfer_cli.artifact.families.drafters import MTP, MTP_GGUF_NAMES, drafter_architecture, drafter_weights
from ninfer_cli.artifact.families.schema import expanded
from ninfer_cli.artifact.families.weights import EMBEDDING, HEAD, Config, Kind, WeightSpec
from ninfer_cli.artifact.gguf.binding import Bound
from ninfer_cli.artifact.gguf.tensors import GgufTensor
from ninfer_cli.artifact.gguf.views import Computed, Gathered, Scaled, View
from ninfer_cli.artifact.ninfer.directory import Binding, Component, Use, ValueRange
from ninfer_cli.artifact.quant.formats import FP32, INT32, SCALED, Floats
from ninfer_cli.artifact.quant.transforms import Permutation
from ninfer_cli.base.validate import UnsupportedError, quoted

_MODEL_NAMES = {"token_embedding": "token_embd", "final_norm": "output_norm", "output_head": "output"}
_COMPUTED = (Kind.NORM_OFFSET, Kind.NORM_FACTOR, Kind.A_LOG, Kind.DT_BIAS, Kind.CONVOLUTION, Kind.BIAS)


class Binder(Bound):
    """Binds weights of the text model `config`, or of its drafter. Raises `MalformedError` or `UnsupportedError`."""

    def __init__(
        self, component: Component, config: Config, tensors: Mapping[str, GgufTensor], model: Iterable[WeightSpec]
    ) -> None:
        super().__init__(component, tensors)
        self._config, self._schema = config, schema_of(config)
        named = [(weight, self._tensor_name(weight.name)) for weight in model]
        self._rows = {name: weight.source.shape[0] for weight, name in named}
        for weight, name in named:
            auxiliaries: dict[str, Binding] = {}
            if weight.name == HEAD and config["tie_word_embeddings"]:
                self.bindings[HEAD] = self.bindings[EMBEDDING]
            elif weight.source.stack:
                self.bindings[weight.name] = self._expert(weight, name)
            elif weight.heads:
                tensor = self._find(name, (weight.heads, weight.shape[0] // weight.heads, weight.shape[1]))
                self.bindings[weight.name] = self._store_matrix(weight.name, weight.shape, tensor, tensor)
            elif weight.kind in _COMPUTED:
                view: View = Computed(partial(self._restored, weight, self._find(name, weight.source.shape)))
                self.bindings[weight.name] = self._store(weight.name, weight.shape, FP32, view)
            else:
                view = self._matrix(weight, tensor := self._find(name, weight.source.shape), auxiliaries)
                self.bindings[weight.name] = self._store_matrix(weight.name, weight.shape, tensor, view)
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

    def _find(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        """Find a tensor, or its rows within a fused one."""
        if name not in self._tensors:
            block, _, own = name.removesuffix(".weight").rpartition(".")
            for fused, members in self._schema.gguf_fused.items():
                if own in members and f"{block}.{fused}.weight" in self._tensors:
                    rows = [self._rows[f"{block}.{member}.weight"] for member in members]
                    whole = self._find(f"{block}.{fused}.weight", (sum(rows), *shape[1:]))
                    return whole.rows(sum(rows[: members.index(own)]), shape[0])
        return self._take(name, shape)

    def _store_matrix(self, id: str, shape: tuple[int, ...], tensor: GgufTensor, view: View, experts: int = 1) -> str:
        """Store a view of a tensor's rows, with the scale that the file may have for the tensor or for each expert."""
        name = tensor.name.removesuffix(".weight") + ".scale"
        if name not in self._tensors or name in self._rows:  # Gemma 4 has weights of its own under such names.
            return self._store(id, shape, tensor.format, view)
        if tensor.format not in SCALED:
            raise UnsupportedError(f"a scale for a matrix in {tensor.format.short_name.upper()} ({quoted(name)})")
        scaled = Scaled(view, tensor.row_bytes, self._take(name, (experts,)), shape[0] // experts)
        return self._store(id, shape, SCALED[tensor.format], scaled)

    def _expert(self, weight: WeightSpec, name: str) -> Binding:
        """Bind a slice of the tensor that stacks all experts, which may hold each one's gate and then its up."""
        _, expert, role = weight.name.rsplit("/", 2)
        apart = name.replace(f"ffn_{role}_exps", f"mlp.experts.{expert}.{role}_proj")
        if apart in self._tensors:  # Ollama left the experts of the MTP block unstacked.
            return self._store_matrix(weight.name, weight.shape, tensor := self._take(apart, weight.shape), tensor)
        joined = name.replace(f"ffn_{role}_exps", "ffn_gate_up_exps")
        share = 2 if role != "down" and joined in self._tensors else 1
        stacked, (rows, columns) = joined if share == 2 else name, weight.shape
        if stacked not in self.records:
            experts = weight.source.stack
            tensor = self._find(stacked, (experts, share * rows, columns))
            self._store_matrix(stacked, (experts * share * rows, columns), tensor, tensor, experts)
        index = share * int(expert) + (share == 2 and role == "up")
        return (ValueRange(stacked, index * rows * columns, (index + 1) * rows * columns),)

    def _matrix(self, weight: WeightSpec, tensor: GgufTensor, auxiliaries: dict[str, Binding]) -> View:
        if runs := weight.source.rows:
            tensor = tensor.rows(runs[0].start, runs[-1].stop - runs[0].start)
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
            raise tensor.corrupt(str(error)) from None


class MtpBinder(Binder):
    """Binds the MTP block, which is numbered after the layers of the text model `text`."""

    def __init__(self, text: Config, tensors: Mapping[str, GgufTensor]) -> None:
        component = Component({"architectures": [drafter_architecture(MTP, text)]}, target="text")
        super().__init__(component, text, tensors, drafter_weights(MTP, {}, text))
        self.uses.append(Use(HEAD, f"{MTP}/final_hidden", "A16Only"))

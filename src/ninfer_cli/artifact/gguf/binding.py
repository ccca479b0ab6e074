"""What binding any component's weights to the tensors of a GGUF file takes."""

from collections.abc import Mapping

from ninfer_cli.artifact.gguf.tensors import GgufTensor
from ninfer_cli.artifact.gguf.views import View
from ninfer_cli.artifact.ninfer.directory import Binding, Component, TensorRecord, Use
from ninfer_cli.artifact.quant.formats import Format
from ninfer_cli.base.validate import MalformedError


class Bound:
    """A component's share of an artifact's directory, and where its bytes come from."""

    def __init__(self, component: Component, tensors: Mapping[str, GgufTensor]) -> None:
        self.component = component
        self.records: dict[str, TensorRecord] = {}
        self.views: dict[str, View] = {}
        self.resources: dict[str, bytes] = {}
        self.bindings: dict[str, Binding] = {}
        self.uses: list[Use] = []
        self.unused = dict(tensors)
        self._tensors = tensors

    def _store(self, id: str, shape: tuple[int, ...], format: Format, view: View) -> str:
        self.records[id] = TensorRecord(shape, format.name, format.layout, format.size(shape))
        self.views[id] = view
        return id

    def _take(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        """Find a tensor, check its shape, and count it as used. Raises `MalformedError`."""
        tensor = required(self._tensors, name)
        if _squeezed(tensor.shape) != _squeezed(shape) or (tensor.shape[-1] == 1) != (shape[-1] == 1):
            raise MalformedError(
                f"{tensor.name} has the shape {list(tensor.shape)}, but the metadata asks for {list(shape)}"
            )
        self.unused.pop(name, None)
        return tensor


def required(tensors: Mapping[str, GgufTensor], name: str) -> GgufTensor:
    if name not in tensors:
        raise MalformedError(f"it lacks the tensor {name}")
    return tensors[name]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]

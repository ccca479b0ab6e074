"""A CUDA backend whose operations are watched, so that the reference can repeat each on the very same inputs.

Layers of the same shapes and formats run the same kernels, so only the first of each kind is watched.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.evaluate.bench.roofline import short_names
from ninfer_cli.evaluate.breakdown.roofline import CUBLAS
from ninfer_cli.evaluate.doctor.errors import GEMM_TOLERANCE, MIXER_TOLERANCE, GemmSample, lazily, mixer_error
from ninfer_cli.evaluate.doctor.tower import TwinTowers
from ninfer_cli.gpu.device import Argument, Device, Gemm, Grid, Kernel, Pointer
from ninfer_cli.ops.backend import MemoryPlan, Model, Residency, Tower
from ninfer_cli.ops.batch import Batch
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.gemm.epilogues import AnyMatrix, FinishedMatrix, Norm
from ninfer_cli.ops.cuda.gemm.launch import Hidden
from ninfer_cli.ops.cuda.runtime.inputs import Inputs
from ninfer_cli.ops.cuda.runtime.workspace import Rows
from ninfer_cli.ops.cuda.weights.layout import Matrix
from ninfer_cli.ops.protocol import NO_EPILOGUE, Attention, DeltaNet, Epilogue, Floats, Layer, Moe, Role
from ninfer_cli.ops.reference import ReferenceBackend
from ninfer_cli.ops.reference.functions import finished, rms_norm
from ninfer_cli.ops.reference.latent import LatentLayer
from ninfer_cli.ops.reference.ops import Inputs as ReferenceInputs
from ninfer_cli.ops.vision import TowerWeights
from ninfer_cli.ops.yarn import stretched

KEPT_TOKENS = 24
"""How many tokens of each GEMM are checked: the first, the last, and others spread evenly between."""
RESIDUAL_ROUNDING = np.float32(2.0**-21)
"""The relative rounding error of the fp32 residual stream, which may dwarf what is added to it."""

Result = TypeVar("Result")


@dataclass
class Check:
    """One operation of one layer, over all passes."""

    name: str
    tolerance: float
    parameters: Sequence[Parameter] = ()
    gated: bool = False
    moe: Moe | None = None
    epilogue: Epilogue = NO_EPILOGUE
    widths: list[int] = field(default_factory=list)
    kernels: list[list[Kernel | str]] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    """`widths`, `kernels` and `errors` have an item for each pass."""
    samples: list[GemmSample] = field(default_factory=list)
    """The inputs and outputs of a GEMM or an MoE layer, from which its errors are computed after the passes."""


class _Recorder:
    """A device that lists what it is asked to run."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.launched: list[Kernel | str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def launch(self, kernel: Kernel, grid: Grid, arguments: Sequence[Argument], pdl: bool = True) -> None:
        self.launched.append(kernel)
        self._device.launch(kernel, grid, arguments, pdl)

    def gemm(self, gemm: Gemm) -> None:
        self.launched.append(CUBLAS)
        self._device.gemm(gemm)


class WatchedBackend:
    """Stands in for `backend`. While `watching`, passes must be single spans of known tokens, in slot 0."""

    _head: AnyMatrix
    _last_hidden: Hidden

    def __init__(self, backend: CudaBackend, pages: int) -> None:
        self.watching = False
        self.checks: dict[Hashable, Check] = {}
        self.towers: TwinTowers | None = None
        self._backend, self._ops = backend, backend.ops
        self._pages = pages
        self._recorder = _Recorder(backend.ops.workspace.device)
        backend.ops.workspace.device = cast(Device, self._recorder)
        self._reference = ReferenceBackend(backend.ops.workspace.config)
        self._parameters: dict[int, Sequence[Parameter]] = {}
        self._factors: dict[int, Floats] = {}
        self._twins: dict[int, Layer] = {}
        self._moe_layers: dict[int, Check] = {}
        self._first_of_kind: dict[Hashable, object] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    @property
    def ops(self) -> "WatchedBackend":
        return self

    def matrix(self, *parameters: Parameter, role: Role = Role.OTHER) -> Matrix:
        matrix = self._ops.matrix(*parameters, role=role)
        self._parameters[id(matrix)] = parameters
        return matrix

    def gated_matrix(self, gate: Parameter, up: Parameter, role: Role = Role.OTHER) -> Matrix:
        matrix = self._ops.gated_matrix(gate, up, role)
        self._parameters[id(matrix)] = (gate, up)
        return matrix

    def with_epilogue(self, matrix: Matrix, epilogue: Epilogue) -> FinishedMatrix:
        another = self._ops.with_epilogue(matrix, epilogue)
        self._parameters[id(another)] = self._parameters[id(matrix)]
        return another

    def norm(self, factor: Floats, eps: float) -> Norm:
        norm = self._ops.norm(factor, eps)
        self._factors[id(norm)] = factor
        return norm

    def attention_layer(self, attention: Attention) -> Layer:
        layer = self._ops.attention_layer(attention)
        if self._is_first(
            layer, "attention", attention.heads, attention.kv_heads, attention.head_size, attention.window
        ):
            config = self._ops.workspace.config
            twin = self._twins[id(layer)] = (
                LatentLayer(stretched(attention, config.yarn), config.numerics.kv_dtype, lazily)
                if attention.latent
                else self._reference.attention_layer(attention)
            )
            twin.allocate(self._pages if twin.paged else 1)
        return layer

    def delta_layer(self, delta: DeltaNet) -> Layer:
        layer = self._ops.delta_layer(delta)
        if self._is_first(layer, "delta", delta.key_heads, delta.value_heads, delta.convolution.shape, delta.tiled):
            self._twins[id(layer)] = self._reference.delta_layer(delta)
            self._twins[id(layer)].allocate(1)
        return layer

    def moe_layer(self, moe: Moe) -> Layer:
        layer = self._ops.moe_layer(moe)
        parameters = (*moe.experts[0], *(moe.shared or ()))
        if self._is_first(layer, "moe", *(part.tensor.format for each in parameters for part in each.parts)):
            name = f"{moe.router.name.removeprefix('text/').rpartition('/')[0]} ({_formats(parameters)})"
            self._moe_layers[id(layer)] = Check(name, GEMM_TOLERANCE, moe=moe, epilogue=moe.epilogue)
        return layer

    def plan(self, model: Model) -> MemoryPlan:
        self._head = model.head
        return self._backend.plan(model)

    def tower(self, weights: TowerWeights, max_tokens: int, residency: Residency = Residency.DEVICE) -> Tower:
        self.towers = TwinTowers(self._backend, weights, max_tokens)
        return self.towers.on_gpu

    def is_abridged(self, batch: Inputs) -> bool:
        return self._ops.is_abridged(batch)

    def embed(self, batch: Inputs, table: AnyMatrix, norm: Norm) -> Hidden:
        if not self.watching:
            return self._ops.embed(batch, table, norm)
        (parameter,), (span,) = self._parameters[id(table)], batch.host_spans
        check = self.checks.setdefault("embed", Check("embedding", GEMM_TOLERANCE))
        hidden = self.run(check, len(span.tokens), lambda: self._ops.embed(batch, table, norm))
        expected = np.concatenate([parameter.decode_rows(span.tokens[row], 1) for row in _kept(len(span.tokens))])
        check.errors.append(mixer_error(self._residual(hidden), finished(_epilogue(table), expected)))
        return hidden

    def linear(self, hidden: Hidden, matrix: AnyMatrix) -> Sequence[Rows]:
        return self._from_residual("linear", hidden, matrix, lambda: self._ops.linear(hidden, matrix))

    def swiglu(self, hidden: Hidden, matrix: AnyMatrix) -> Rows:
        return self._from_residual("swiglu", hidden, matrix, lambda: [self._ops.swiglu(hidden, matrix)])[0]

    def add_linear(self, hidden: Hidden, rows: Rows, matrix: AnyMatrix, norm: Norm) -> Hidden:
        add = partial(self._ops.add_linear, hidden, rows, matrix, norm)
        return self._add(self._matrix_check("add", matrix), hidden, lambda: self._rows(rows)[_kept(rows.tokens)], add)

    def add_moe(self, hidden: Hidden, layer: Layer, norm: Norm) -> Hidden:
        watched = self.watching and id(layer) in self._moe_layers
        check = self.checks.setdefault(id(layer), self._moe_layers[id(layer)]) if watched else None
        return self._add(check, hidden, partial(self._normed, hidden), partial(self._ops.add_moe, hidden, layer, norm))

    def attend(self, batch: Inputs, layer: Layer, query: Rows, key: Rows, value: Rows, gate: Rows | None) -> Rows:
        return self._mix("attention", self._ops.attend, self._reference.attend, batch, layer, query, key, value, gate)

    def delta(self, batch: Inputs, layer: Layer, *inputs: Rows) -> Rows:
        return self._mix("DeltaNet", self._ops.delta, self._reference.delta, batch, layer, *inputs)

    def logits(self, batch: Batch) -> Floats:
        self._recorder.launched = []
        logits = self._backend.logits(batch)
        if check := self._matrix_check("logits", self._head):
            launched = self._recorder.launched
            check.widths.append(len(logits))
            last = 1 + isinstance(self._head, FinishedMatrix)
            check.kernels.append(launched[-last - (launched[-last] == CUBLAS) :])
            check.samples.append(GemmSample(self._normed(self._last_hidden), logits[_kept(len(logits))]))
        return logits

    def run(self, check: Check, width: int, operation: Callable[[], Result]) -> Result:
        """Run an operation as a pass of `check`, to which the caller then adds an error or a sample."""
        self._recorder.launched = []
        result = operation()
        check.widths.append(width)
        check.kernels.append(list(dict.fromkeys(self._recorder.launched)))
        return result

    def _is_first(self, declared: object, *kind: Hashable) -> bool:
        return self._first_of_kind.setdefault(kind, declared) is declared

    def _matrix_check(self, operation: str, matrix: AnyMatrix) -> Check | None:
        if not (self.watching and self._is_first(matrix, operation, matrix.shape)):
            return None
        parameters = self._parameters[id(matrix)]
        check = Check(
            _label(parameters), GEMM_TOLERANCE, parameters, gated=operation == "swiglu", epilogue=_epilogue(matrix)
        )
        return self.checks.setdefault((operation, matrix.shape), check)

    def _add(
        self, check: Check | None, hidden: Hidden, read_inputs: Callable[[], Floats], add: Callable[[], Hidden]
    ) -> Hidden:
        if check is None:
            self._last_hidden = add()
        else:
            before, inputs = self._residual(hidden), read_inputs()
            self._last_hidden = self.run(check, hidden.normed.tokens, add)
            added = self._residual(self._last_hidden) / np.float32(check.epilogue.residual_scale) - before
            check.samples.append(GemmSample(inputs, added, np.abs(before) * RESIDUAL_ROUNDING, before))
        return self._last_hidden

    def _from_residual(
        self, operation: str, hidden: Hidden, matrix: AnyMatrix, multiply: Callable[[], Sequence[Rows]]
    ) -> Sequence[Rows]:
        """The reference starts from the residual stream, so the norm on the way is checked too."""
        check = self._matrix_check(operation, matrix)
        if check is None:
            return multiply()
        tokens, inputs = hidden.normed.tokens, self._normed(hidden)
        outputs = self.run(check, tokens, multiply)
        check.samples.append(GemmSample(inputs, np.hstack([self._rows(rows)[_kept(tokens)] for rows in outputs])))
        return outputs

    def _mix(
        self,
        name: str,
        on_gpu: Callable[..., Rows],
        on_host: Callable[..., Floats],
        batch: Inputs,
        layer: Layer,
        *inputs: Rows | None,
    ) -> Rows:
        """The reference's layer sees every token that the GPU's does, so their caches and states stay alike."""
        if not (self.watching and id(layer) in self._twins):
            return on_gpu(batch, layer, *inputs)
        check = self.checks.setdefault(id(layer), Check(name, MIXER_TOLERANCE))
        twin, spans = self._twins[id(layer)], ReferenceInputs(batch.host_spans)
        expected = on_host(spans, twin, *(rows and self._rows(rows) for rows in inputs))
        output = self.run(check, len(expected), lambda: on_gpu(batch, layer, *inputs))
        check.errors.append(mixer_error(self._rows(output), expected))
        return output

    def _residual(self, hidden: Hidden) -> Floats:
        """Download the checked tokens of the residual stream."""
        tokens, width = hidden.normed.tokens, hidden.normed.width
        return self._read(hidden.residual, tokens, width, width, np.dtype(np.float32))[_kept(tokens)]

    def _normed(self, hidden: Hidden) -> Floats:
        return rms_norm(self._residual(hidden), self._factors[id(hidden.norm)], hidden.norm.eps)

    def _rows(self, rows: Rows) -> Floats:
        return self._read(rows.pointer, rows.tokens, rows.width, rows.stride, np.dtype(ml_dtypes.bfloat16))

    def _read(self, pointer: Pointer, tokens: int, width: int, stride: int, dtype: np.dtype[Any]) -> Floats:
        device = self._ops.device
        data = np.empty(tokens * stride * dtype.itemsize, np.uint8)
        device.download(data[: len(data) - (stride - width) * dtype.itemsize], pointer)
        device.mark()()
        return data.view(dtype).reshape(tokens, stride)[:, :width].astype(np.float32)


def _epilogue(matrix: AnyMatrix) -> Epilogue:
    return matrix.finisher.epilogue if isinstance(matrix, FinishedMatrix) else NO_EPILOGUE


def _kept(tokens: int) -> NDArray[np.intp]:
    return np.linspace(0, tokens - 1, min(tokens, KEPT_TOKENS)).round().astype(np.intp)


def _label(parameters: Sequence[Parameter]) -> str:
    """Return a label like `layers/0/mlp/gate+up (q4)`."""
    first, *others = (parameter.name for parameter in parameters)
    names = "+".join([first.removeprefix("text/"), *(name.rpartition("/")[2] for name in others)])
    return f"{names} ({_formats(parameters)})"


def _formats(parameters: Sequence[Parameter]) -> str:
    return short_names(part.tensor.format for parameter in parameters for part in parameter.parts)

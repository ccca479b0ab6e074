"""The `Ops` protocol in fp32. Rows are plain [tokens, width] arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.ops.batch import Batch, Span
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.protocol import NO_EPILOGUE, Attention, DeltaNet, Epilogue, Floats, Moe, Role
from ninfer_cli.ops.reference.attention import AttentionLayer
from ninfer_cli.ops.reference.delta import DeltaLayer
from ninfer_cli.ops.reference.functions import FLOAT_BYTES, activated, finished, rms_norm, sigmoid, span_rows
from ninfer_cli.ops.reference.latent import LatentLayer
from ninfer_cli.ops.reference.moe import MoeLayer
from ninfer_cli.ops.reference.sampling import Sampler
from ninfer_cli.ops.yarn import stretched


class Weight:
    """A parameter, and once the backend has started its decoded values."""

    values: Floats

    def __init__(self, parameter: Parameter) -> None:
        self.parameter = parameter
        self.size = math.prod(parameter.shape) * FLOAT_BYTES


class Matrix(tuple[Weight, ...]):
    epilogue = NO_EPILOGUE

    def product(self, rows: Floats) -> Floats:
        """Multiply by the only weight, and apply the epilogue."""
        return finished(self.epilogue, rows @ self[0].values.T)


@dataclass(frozen=True)
class Norm:
    factor: Floats
    eps: float

    def __call__(self, rows: Floats) -> Floats:
        return rms_norm(rows, self.factor, self.eps)


@dataclass(frozen=True)
class Hidden:
    residual: Floats
    normed: Floats

    @classmethod
    def of(cls, residual: Floats, norm: Norm) -> "Hidden":
        return cls(residual, norm(residual))

    def plus(self, branch: Floats, epilogue: Epilogue, norm: Norm) -> "Hidden":
        return Hidden.of((self.residual + finished(epilogue, branch)) * np.float32(epilogue.residual_scale), norm)


class SampledSpan(NamedTuple):
    span: Span
    position: int
    """The position of the span's last sampled token."""
    row: int
    """The row in the pass of the span's last accepted token."""


class Inputs(NamedTuple):
    """The reference's `ForwardBatch`."""

    spans: Batch
    verifies: bool = False
    sampled: Sequence[SampledSpan] = ()
    """The spans of the model's pass that sampled, which a drafter continues."""


class ReferenceOps:
    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        self._weights: dict[Parameter, Weight] = {}
        self._widest = 0
        self._delta_layers: list[DeltaLayer] = []
        self.attention_layers: list[AttentionLayer] = []
        self.samplers: dict[int, Sampler] = {}
        self.features: dict[int, Floats] = {}

    def matrix(self, *parameters: Parameter, role: Role = Role.OTHER) -> Matrix:
        self._widest = max(self._widest, sum(parameter.shape[0] for parameter in parameters))
        return Matrix(self._weights.setdefault(each, Weight(each)) for each in parameters)

    def gated_matrix(self, gate: Parameter, up: Parameter, role: Role = Role.OTHER) -> Matrix:
        return self.matrix(gate, up)

    def with_epilogue(self, matrix: Matrix, epilogue: Epilogue) -> Matrix:
        another = Matrix(matrix)
        another.epilogue = epilogue
        return another

    def norm(self, factor: Floats, eps: float) -> Norm:
        return Norm(factor, eps)

    def attention_layer(self, attention: Attention) -> AttentionLayer:
        attention = stretched(attention, self._config.yarn)
        kv_dtype = self._config.numerics.kv_dtype
        layer = (
            LatentLayer(attention, kv_dtype, self.matrix) if attention.latent else AttentionLayer(attention, kv_dtype)
        )
        self.attention_layers.append(layer)
        return layer

    def delta_layer(self, delta: DeltaNet) -> DeltaLayer:
        self._delta_layers.append(DeltaLayer(delta, self._config.numerics.gdn_state_fp16))
        return self._delta_layers[-1]

    def moe_layer(self, moe: Moe) -> MoeLayer:
        return MoeLayer(moe, self.matrix)

    def is_abridged(self, batch: Batch) -> bool:
        return False

    def embed(self, batch: Inputs, table: Matrix, norm: Norm) -> Hidden:
        ids = [id for span in batch.spans for id in self.token_ids(span.slot, span.tokens)]
        residual = finished(table.epilogue, table[0].values[ids])
        for span, at in span_rows(batch.spans):
            for first, rows in span.embedded:
                residual[at][first : first + len(rows)] = rows
        return Hidden.of(residual, norm)

    def linear(self, hidden: Hidden, matrix: Matrix) -> Sequence[Floats]:
        return [finished(matrix.epilogue, hidden.normed @ weight.values.T) for weight in matrix]

    def swiglu(self, hidden: Hidden, matrix: Matrix) -> Floats:
        gate, up = (hidden.normed @ weight.values.T for weight in matrix)
        return finished(matrix.epilogue, activated(matrix.epilogue.activation, gate, up))

    def add_linear(self, hidden: Hidden, rows: Floats, matrix: Matrix, norm: Norm) -> Hidden:
        return hidden.plus(rows @ matrix[0].values.T, matrix.epilogue, norm)

    def add_moe(self, hidden: Hidden, layer: MoeLayer, norm: Norm) -> Hidden:
        return hidden.plus(layer(hidden.normed, hidden.residual), layer.moe.epilogue, norm)

    def attend(
        self, batch: Inputs, layer: AttentionLayer, query: Floats, key: Floats, value: Floats, gate: Floats | None
    ) -> Floats:
        attended = np.concatenate(
            [layer.attend(span, query[at], key[at], value[at]) for span, at in span_rows(batch.spans)]
        )
        return attended if gate is None else attended * sigmoid(gate)

    def delta(
        self,
        batch: Inputs,
        layer: DeltaLayer,
        query: Floats,
        key: Floats,
        value: Floats,
        z: Floats,
        a: Floats,
        b: Floats,
    ) -> Floats:
        channels = np.concatenate([query, key, value], axis=1)
        run = layer.verify if batch.verifies else layer.advance
        return np.concatenate([run(span, channels[at], z[at], a[at], b[at]) for span, at in span_rows(batch.spans)])

    def keep_features(self, hidden: Hidden, index: int, count: int) -> None:
        self.features[index] = hidden.residual

    def hidden_logits(self, hidden: Hidden, head: Matrix) -> Floats:
        return head.product(hidden.normed)

    def token_ids(self, slot: int, tokens: Sequence[int]) -> list[int]:
        """Replace `LAST_SAMPLED` and `drafted` tokens with the ids that they stand for."""
        return [token if token >= 0 else self.samplers[slot].held(token) for token in tokens]

"""The interface between models and backends.

A backend lives through three stages: a model declares its weights and layers, `plan` and `start` give them memory,
and passes run. Each operation is the size of one fused kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.base.errors import NinferError

Floats: TypeAlias = NDArray[np.float32]

# Each backend has its own types for these. A model only hands them on.
Matrix: TypeAlias = Any
Norm: TypeAlias = Any
Layer: TypeAlias = Any
ForwardBatch: TypeAlias = Any
"""The inputs of one pass: its tokens, their positions, and the pages and slots of their sequences."""
Rows: TypeAlias = Any
"""[tokens, width] activations. They last until the next call of the operation that made them."""
Hidden: TypeAlias = Any
"""The residual stream, together with its normalised form for the next projection."""


class Role(Enum):
    """What a matrix is for, as far as that can decide the precision of its GEMMs."""

    DENSE_MLP = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Attention:
    """Softmax attention with rotary positions."""

    heads: int
    kv_heads: int
    head_size: int
    rotated: int
    """The leading values of a head that turn; value i pairs with value i + rotated / 2."""
    frequencies: Floats
    """[rotated / 2]: radians per position."""
    axes: NDArray[np.int32]
    """[rotated / 2]: which of a token's three positions turns each pair."""
    query_norm: Floats | None
    """[head_size]: the factor after each head's RMS norm, any +1 included. None for no norm."""
    key_norm: Floats | None
    eps: float
    causal: bool = True
    """Otherwise a token also sees the rest of its span."""
    window: int | None = None
    """A token sees only keys that are fewer places away. The cache is then part of the slot's state, and not paged."""
    amplitude: float = 1.0
    """Multiplies the rotated values."""


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet, from its convolution to its gated norm."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution: Floats
    """[taps, channels], the channels being query, key and value."""
    a_log: Floats
    dt_bias: Floats
    norm: Floats
    eps: float


class Expert(NamedTuple):
    """`down (silu(gate h) * (up h))`."""

    gate: Parameter
    up: Parameter
    down: Parameter


@dataclass(frozen=True)
class Moe:
    """Each token goes through its `top` best experts, weighted by a softmax of their scores, and the shared one.

    Of equal scores the lower id is the better. A score that is NaN gives a result that is NaN.
    """

    router: Parameter
    """[experts, hidden]."""
    experts: Sequence[Expert]
    top: int
    shared: Expert
    shared_score: Parameter
    """[1, hidden]: the shared expert's weight is the sigmoid of this."""

    def __post_init__(self) -> None:
        for parameter in chain((self.router, self.shared_score), self.shared, *self.experts):
            if parameter.transform is not None:
                raise NinferError(
                    f"{parameter.name} has {parameter.transform.role}, which is not supported in a mixture of experts; "
                    "use another build of this model"
                )


class Ops(Protocol):
    """What a model is written against."""

    def matrix(self, *parameters: Parameter, role: Role = Role.OTHER) -> Matrix:
        """Declare matrices that multiply the same input. Declaring the same stored values twice keeps one copy."""

    def gated_matrix(self, gate: Parameter, up: Parameter, role: Role = Role.OTHER) -> Matrix:
        """Declare the pair that `swiglu` takes."""

    def norm(self, factor: Floats, eps: float) -> Norm:
        """Declare `factor * rms(x)`."""

    def attention_layer(self, attention: Attention) -> Layer:
        """Declare a layer with KV pages of its own."""

    def delta_layer(self, delta: DeltaNet) -> Layer:
        """Declare a layer with a recurrent state for each slot."""

    def moe_layer(self, moe: Moe) -> Layer:
        """Declare a mixture of experts."""

    def embed(self, batch: ForwardBatch, table: Matrix, norm: Norm) -> Hidden:
        """Start the residual stream. Every pass begins with this."""

    def linear(self, hidden: Hidden, matrix: Matrix) -> Sequence[Rows]:
        """The normalised stream times each of the matrix's parameters."""

    def swiglu(self, hidden: Hidden, matrix: Matrix) -> Rows:
        """`silu(gate h) * (up h)` of the normalised stream."""

    def add_linear(self, hidden: Hidden, rows: Rows, matrix: Matrix, norm: Norm) -> Hidden:
        """Add `matrix rows` to the stream, and normalise the sum for whatever reads it next. Uses up `hidden`."""

    def add_moe(self, hidden: Hidden, layer: Layer, norm: Norm) -> Hidden:
        """As `add_linear`, for the mixture's output on the normalised stream."""

    def attend(self, batch: ForwardBatch, layer: Layer, query: Rows, key: Rows, value: Rows, gate: Rows | None) -> Rows:
        """Normalise and rotate, append to the KV cache, attend, and multiply by `sigmoid(gate)`."""

    def delta(
        self, batch: ForwardBatch, layer: Layer, query: Rows, key: Rows, value: Rows, z: Rows, a: Rows, b: Rows
    ) -> Rows:
        """Advance each sequence's state over its tokens."""

    def keep_features(self, hidden: Hidden, index: int, count: int) -> None:
        """Keep the residual stream as the part `index` of `count` in each token's features."""

"""The operations that models are written against. Each has the size of one fused kernel.

A model first declares its weights and layers. The backend then gives them memory, and passes run. A backend that lacks
an operation, or a field of one, must refuse it when it is declared.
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
"""Activations of [tokens, width]. They last until the next call of the operation that made them."""
Hidden: TypeAlias = Any
"""The residual stream, together with its normalised form, which the next GEMM reads."""


class Role(Enum):
    """What a matrix is for, where that decides the precision of its GEMMs."""

    DENSE_MLP = auto()
    OTHER = auto()


class Activation(Enum):
    """How a gated MLP joins its gate and its up."""

    SILU = auto()
    """`silu(gate) * up`."""
    GELU = auto()
    """`gelu(gate) * up`, with the tanh approximation."""
    CLAMPED_SWIGLU = auto()
    """`gate * sigmoid(1.702 gate) * (up + 1)`, once the gate is cut off at 7, and the up at -7 and 7."""


class RmsNorm(NamedTuple):
    """`factor * rms(x)`, as a part of a larger operation."""

    factor: Floats
    eps: float


@dataclass(frozen=True)
class Epilogue:
    """What an operation does with the product of its matrix, in this order."""

    activation: Activation = Activation.SILU
    """Only `swiglu` has one."""
    bias: Floats | None = None
    norm: RmsNorm | None = None
    scale: float = 1.0
    soft_cap: float | None = None
    """x becomes `soft_cap * tanh(x / soft_cap)`."""
    residual_scale: float = 1.0
    """A factor on the residual stream, after the product has been added to it."""


NO_EPILOGUE = Epilogue()


@dataclass(frozen=True)
class Latent:
    """Latent attention. The cache has one key head, a latent and then `rotated` values, and the latent is the value.

    A query head is `plain` values and then `rotated` ones. Of those, RoPE pairs each even one with the next.
    """

    norm: RmsNorm
    """The norm of the latent."""
    key_up: Parameter
    """[heads * latent, plain]: each head's matrix turns its query's plain values into a latent."""
    value_up: Parameter
    """[heads * output size, latent]: each head's matrix turns the latent that it attended to into its output."""
    query_norm: RmsNorm | None = None
    query_up: Parameter | None = None
    """With these two, `attend` takes a compressed query, which it normalises and multiplies by this."""


@dataclass(frozen=True)
class Attention:
    """Softmax attention with rotary positions."""

    heads: int
    kv_heads: int
    head_size: int
    rotated: int
    """How many leading values of a head RoPE rotates. Value i pairs with value i + rotated / 2."""
    frequencies: Floats
    """[rotated / 2]: radians per position."""
    axes: NDArray[np.int32]
    """[rotated / 2]: which of a token's three M-RoPE positions rotates each pair."""
    query_norm: Floats | None
    """[head_size]: the factor after each head's RMS norm, any +1 included. None for no norm."""
    key_norm: Floats | None
    eps: float
    causal: bool = True
    """If false, a token also sees the later tokens of its span."""
    window: int | None = None
    """The sliding window in tokens. With one, the KV cache is a part of the slot's state, and is not paged."""
    amplitude: float = 1.0
    """A factor on the rotated values, which YaRN sets."""
    biases: Floats | None = None
    """[heads + 2 * kv_heads, head_size]: added to the queries, keys and values before all else. None for no biases."""
    score_scale: float | None = None
    """The factor on the product of a query and a key. None for 1 / sqrt(head_size)."""
    value_norm: Floats | None = None
    sinks: Floats | None = None
    """[heads]: one more score in each head's softmax, which has no value."""
    latent: Latent | None = None
    """With this, `attend` ignores the values that it is given."""

    @property
    def score_factor(self) -> float:
        """`score_scale`, or its default."""
        return self.head_size**-0.5 if self.score_scale is None else self.score_scale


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
    tiled: bool = False
    """Whether the output is in llama.cpp's order: the first value head of every key head, then the second of each."""


class Expert(NamedTuple):
    """A gated MLP: `down activation(gate h, up h)`."""

    gate: Parameter
    up: Parameter
    down: Parameter


@dataclass(frozen=True)
class Routing:
    """How the router's logits choose and weigh experts. By default the weights are a softmax over the best logits."""

    logit_bias: Floats | None = None
    """[experts]: added to the logits."""
    sigmoid: bool = False
    """Whether an expert's score is the sigmoid of its logit, and not its share of a softmax."""
    selection_bias: Floats | None = None
    """[experts]: added to the scores that choose experts, but not to those that weigh them."""
    groups: tuple[int, int] | None = None
    """The experts form so many equal groups, and only so many are chosen from: those whose best two sum highest."""
    normalises: bool = True
    """Whether the chosen scores are divided by their sum."""
    scales: Floats | None = None
    """[experts]: a factor on each expert's final weight."""


SOFTMAX_ROUTING = Routing()


class ExpertBiases(NamedTuple):
    """Each is [experts, the rows of that matrix]."""

    gate: Floats
    up: Floats
    down: Floats


class MoeNorms(NamedTuple):
    """The norms of an MoE whose routed experts are a branch of their own, beside the shared one."""

    router: RmsNorm
    experts: RmsNorm
    """The router and the routed experts read the residual stream through these. The shared one reads it as usual."""
    routed_output: RmsNorm
    shared_output: RmsNorm


@dataclass(frozen=True)
class Moe:
    """Each token goes through its `top_k` best experts, weighted as `routing` says, and any shared one.

    Of equal scores the lower id is the better. A score that is NaN gives a result that is NaN.
    """

    router: Parameter
    """[experts, hidden]."""
    experts: Sequence[Expert]
    top_k: int
    shared: Expert | None = None
    shared_score: Parameter | None = None
    """[1, hidden]: the shared expert's weight is the sigmoid of this. Without it, the weight is 1."""
    activation: Activation = Activation.SILU
    routing: Routing = SOFTMAX_ROUTING
    expert_biases: ExpertBiases | None = None
    norms: MoeNorms | None = None
    epilogue: Epilogue = NO_EPILOGUE
    """It applies to the sum of all experts."""

    @property
    def routers(self) -> tuple[Parameter, ...]:
        return (self.router,) if self.shared_score is None else (self.router, self.shared_score)

    def __post_init__(self) -> None:
        for parameter in chain(self.routers, self.shared or (), *self.experts):
            if parameter.transform is not None:
                raise NinferError(
                    f"{parameter.name} has {parameter.transform.role}, which is not supported in a mixture of experts; "
                    "use another build of this model"
                )


class Ops(Protocol):
    def matrix(self, *parameters: Parameter, role: Role = Role.OTHER) -> Matrix:
        """Declare matrices that multiply the same input. Declaring the same stored values twice keeps one copy."""

    def gated_matrix(self, gate: Parameter, up: Parameter, role: Role = Role.OTHER) -> Matrix:
        """Declare the pair that `swiglu` takes."""

    def with_epilogue(self, matrix: Matrix, epilogue: Epilogue) -> Matrix:
        """Declare another use of a matrix's weights. Whatever operation takes the result also applies `epilogue`."""

    def norm(self, factor: Floats, eps: float) -> Norm:
        """Declare `factor * rms(x)`."""

    def attention_layer(self, attention: Attention) -> Layer:
        """Declare a layer with a KV cache of its own."""

    def delta_layer(self, delta: DeltaNet) -> Layer:
        """Declare a layer with a recurrent state for each slot."""

    def moe_layer(self, moe: Moe) -> Layer: ...

    def is_abridged(self, batch: ForwardBatch) -> bool:
        """Whether the pass is only being planned, and may leave out layers that repeat earlier ones."""

    def embed(self, batch: ForwardBatch, table: Matrix, norm: Norm) -> Hidden:
        """Start the residual stream. Every pass begins with this."""

    def linear(self, hidden: Hidden, matrix: Matrix) -> Sequence[Rows]:
        """Multiply the normalised residual stream by each of the matrix's parameters."""

    def swiglu(self, hidden: Hidden, matrix: Matrix) -> Rows:
        """Return `activation(gate h, up h)`, where h is the normalised residual stream."""

    def add_linear(self, hidden: Hidden, rows: Rows, matrix: Matrix, norm: Norm) -> Hidden:
        """Add `matrix rows` to the residual stream, and normalise the sum. `hidden` cannot be used again."""

    def add_moe(self, hidden: Hidden, layer: Layer, norm: Norm) -> Hidden:
        """Do as `add_linear`, with the MoE layer's output for the normalised residual stream."""

    def attend(self, batch: ForwardBatch, layer: Layer, query: Rows, key: Rows, value: Rows, gate: Rows | None) -> Rows:
        """Normalise and rotate, append to the KV cache, attend, and multiply by `sigmoid(gate)`."""

    def delta(
        self, batch: ForwardBatch, layer: Layer, query: Rows, key: Rows, value: Rows, z: Rows, a: Rows, b: Rows
    ) -> Rows:
        """Advance each sequence's DeltaNet state over its tokens."""

    def keep_features(self, hidden: Hidden, index: int, count: int) -> None:
        """Keep the residual stream for a drafter, as part `index` of `count` of each token's features."""

"""Describes a weight: its binding name and shape, and where a checkpoint keeps it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

Config = Mapping[str, Any]
"""A component's config as an artifact stores it."""

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"

EMBEDDING = "text/token_embedding"
HEAD = "text/output_head"
MXFP4_EXPERTS = "mxfp4_experts"
"""The config key that says that a checkpoint's experts are in MXFP4, in which a conversion keeps them."""


class Kind(Enum):
    """A weight's role, which decides its stored format and its values in a synthetic model."""

    VOCABULARY = auto()
    PROJECTION = auto()
    HEAD_GATE = auto()
    """Gated DeltaNet's projections to one value a head. They control the decay and are never quantised."""
    ROUTER = auto()
    """An MoE router, or a shared expert's gate. It is never quantised."""
    NORM_OFFSET = auto()
    """An RMSNorm weight that is applied as 1 + w."""
    NORM_FACTOR = auto()
    CONVOLUTION = auto()
    A_LOG = auto()
    DT_BIAS = auto()
    PLAIN_PROJECTION = auto()
    """DFlash2's projections for its convolutions and its selector. They are never quantised."""
    BASE_KERNEL = auto()
    CODEBOOK = auto()
    PROPOSAL = auto()
    TOKEN_IDS = auto()
    BIAS = auto()
    POSITIONS = auto()
    """A vision tower's position embedding."""


@dataclass(frozen=True)
class Source:
    """Where a Hugging Face checkpoint keeps a weight."""

    name: str
    """The tensor's name, without the language model's prefix."""
    shape: tuple[int, ...]
    rows: tuple[range, ...] | None = None
    """The evenly spaced runs of rows to take from a fused tensor. None takes all."""
    stack: int = 0
    """The number of experts, if this is one's matrix. It may then be a slice of a tensor that stacks them all."""
    interleaved: bool = False
    """Whether the experts are stored as gpt-oss's: gate and up rows alternate, in MXFP4 or else transposed."""


@dataclass(frozen=True)
class WeightSpec:
    name: str
    shape: tuple[int, ...]
    kind: Kind
    source: Source
    input: str | None = None
    """The activation that a matrix multiplies."""
    same_as: str | None = None
    """The binding whose stored values it shares."""
    heads: int = 0
    """If it has a matrix for each head, their number. Each is one run of `source.rows`, and GGUF stacks them."""
    transposed: bool = False
    """Whether each head's matrix is the transpose of its run."""

    @property
    def component(self) -> str:
        return self.name.partition("/")[0]


def under(prefix: str, source_prefix: str, members: Iterable[WeightSpec]) -> list[WeightSpec]:
    """Prefix the weights' names in the artifact and in the checkpoint."""
    return [
        WeightSpec(
            prefix + weight.name,
            weight.shape,
            weight.kind,
            Source(
                source_prefix + weight.source.name,
                weight.source.shape,
                weight.source.rows,
                weight.source.stack,
                weight.source.interleaved,
            ),
            input=weight.input and prefix + weight.input,
            same_as=weight.same_as and prefix + weight.same_as,
            heads=weight.heads,
            transposed=weight.transposed,
        )
        for weight in members
    ]


def whole(name: str, source: str, kind: Kind, shape: tuple[int, ...], input: str | None = None) -> WeightSpec:
    return WeightSpec(name, shape, kind, Source(source, shape), input)


def projection(name: str, module: str, rows: int, columns: int, input: str = "mixer_input") -> WeightSpec:
    return whole(name, f"{module}.weight", Kind.PROJECTION, (rows, columns), input)


def mlp(config: Config, input: str, activated: str) -> Iterator[WeightSpec]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    yield projection("mlp/gate", "mlp.gate_proj", inner, hidden, input)
    yield projection("mlp/up", "mlp.up_proj", inner, hidden, input)
    yield projection("mlp/down", "mlp.down_proj", hidden, inner, activated)


def expert(name: str, module: str, hidden: int, inner: int, stack: int = 0) -> Iterator[WeightSpec]:
    for role in ("gate", "up", "down"):
        shape, input = ((hidden, inner), f"{name}/product") if role == "down" else ((inner, hidden), "ffn_input")
        source = Source(f"{module}.{role}_proj.weight", shape, stack=stack)
        yield WeightSpec(f"{name}/{role}", shape, Kind.PROJECTION, source, input)


def router(config: Config, module: str = "mlp.gate") -> WeightSpec:
    shape = config["num_experts"], config["hidden_size"]
    return whole("moe/router", f"{module}.weight", Kind.ROUTER, shape, "ffn_input")


def routed_experts(config: Config, module: str = "mlp.experts") -> Iterator[WeightSpec]:
    hidden, inner, count = config["hidden_size"], config["moe_intermediate_size"], config["num_experts"]
    for id in range(count):
        yield from expert(f"moe/experts/{id}", f"{module}.{id}", hidden, inner, count)

"""The weights of a vision tower, and what it computes.

A tower runs between two passes, on one image. Its result goes to the host, and comes back in a `Span`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.ops.protocol import Floats


class Linear(NamedTuple):
    """`weights x + bias`. Several weights are stacked."""

    weights: tuple[Parameter, ...]
    bias: Floats


class LayerNorm(NamedTuple):
    factor: Floats
    bias: Floats


class Mlp(NamedTuple):
    """`down gelu(up norm(x))`."""

    norm: LayerNorm
    up: Linear
    down: Linear


class VisionBlock(NamedTuple):
    """Adds `output attention(inputs norm(x))` to the residual, and then its MLP, whose GELU is the tanh form."""

    norm: LayerNorm
    inputs: Linear
    """The stacked matrices of queries, keys and values."""
    output: Linear
    mlp: Mlp


@dataclass(frozen=True)
class TowerWeights:
    """Each patch starts as `embedding pixels`, plus `positions` interpolated bilinearly to the image's grid.

    In a block every patch sees all the others. Value i of a head is rotated with value i + head_size / 2: the first
    half of those pairs by the patch's row, and the second by its column. The merger norms each patch, takes a token's
    patches side by side, and has the exact GELU.
    """

    width: int
    heads: int
    merge: int
    """The side of a token, in patches."""
    eps: float
    frequencies: Floats
    """[head_size / 4]: radians per row or column."""
    embedding: Linear
    positions: Floats
    """[side, side, width]: learnt position embeddings, whose corners lie on the image's corner patches."""
    blocks: tuple[VisionBlock, ...]
    merger: Mlp

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def linears(self) -> list[Linear]:
        inner = [each for block in self.blocks for each in (block.inputs, block.output, block.mlp.up, block.mlp.down)]
        return [self.embedding, *inner, self.merger.up, self.merger.down]

"""The pre-norm decoder that every architecture is: each layer has a mixer, and a SwiGLU or a mixture of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.model.config import POSITION_AXES, AttentionConfig, DecoderConfig, MoeConfig
from ninfer_cli.ops.protocol import Attention, Expert, Floats, ForwardBatch, Hidden, Matrix, Moe, Norm, Ops, Role, Rows


@dataclass(frozen=True)
class Weights:
    """The parameters whose names share a prefix."""

    artifact: Artifact
    prefix: str

    def under(self, name: str) -> "Weights":
        return Weights(self.artifact, f"{self.prefix}/{name}")

    def matrix(self, name: str, rows: int, columns: int) -> Parameter:
        return self.artifact.parameter(f"{self.prefix}/{name}", (rows, columns))

    def swiglu(self, name: str, hidden: int, inner: int) -> Expert:
        gate, up = self.matrix(f"{name}/gate", inner, hidden), self.matrix(f"{name}/up", inner, hidden)
        return Expert(gate, up, self.matrix(f"{name}/down", hidden, inner))

    def values(self, name: str, *shape: int) -> Floats:
        """A small parameter, decoded."""
        return np.asarray(self.artifact.parameter(f"{self.prefix}/{name}", shape).decode(), np.float32)


class Mixer(Protocol):
    """The half of a layer that looks at other tokens."""

    output: Matrix

    def mix(self, batch: ForwardBatch, hidden: Hidden) -> Rows:
        """The input of `output`."""


class DenseMlp:
    def __init__(self, ops: Ops, weights: Weights, hidden: int, inner: int) -> None:
        gate, up, down = weights.swiglu("mlp", hidden, inner)
        self._ops = ops
        self.gate_up = ops.gated_matrix(gate, up, Role.DENSE_MLP)
        self.down = ops.matrix(down, role=Role.DENSE_MLP)

    def add(self, hidden: Hidden, norm: Norm) -> Hidden:
        return self._ops.add_linear(hidden, self._ops.swiglu(hidden, self.gate_up), self.down, norm)


class MoeMlp:
    def __init__(self, ops: Ops, weights: Weights, hidden: int, config: MoeConfig) -> None:
        self._ops = ops
        self._layer = ops.moe_layer(
            Moe(
                router=weights.matrix("moe/router", config.experts, hidden),
                experts=[
                    weights.swiglu(f"moe/experts/{id}", hidden, config.expert_size) for id in range(config.experts)
                ],
                top=config.top,
                shared=weights.swiglu("moe/shared", hidden, config.shared_size),
                shared_score=weights.matrix("moe/shared_score", 1, hidden),
            )
        )

    def add(self, hidden: Hidden, norm: Norm) -> Hidden:
        return self._ops.add_moe(hidden, self._layer, norm)


class DecoderLayer:
    """One layer's declared weights."""

    def __init__(
        self, ops: Ops, weights: Weights, config: DecoderConfig, input_norm: Norm, mixer: Mixer, mlp_norm: Norm
    ) -> None:
        hidden, mlp = config.hidden_size, config.mlp
        self._ops = ops
        self.input_norm = input_norm
        self.mixer = mixer
        self.mlp_norm = mlp_norm
        self.mlp = DenseMlp(ops, weights, hidden, mlp) if isinstance(mlp, int) else MoeMlp(ops, weights, hidden, mlp)

    def forward(self, batch: ForwardBatch, hidden: Hidden, next_norm: Norm) -> Hidden:
        """Each norm is fused into the operation before it, so a layer ends by applying the next layer's."""
        hidden = self._ops.add_linear(hidden, self.mixer.mix(batch, hidden), self.mixer.output, self.mlp_norm)
        return self.mlp.add(hidden, next_norm)


class Architecture(NamedTuple):
    """How a model declares its parts."""

    norm: Callable[[Weights, str], Norm]
    block: Callable[[Weights, int], DecoderLayer]


class Decoder:
    """A language model's layers on one backend or stage: `count` of them, after those of the `earlier` stage."""

    def __init__(
        self,
        ops: Ops,
        weights: Weights,
        config: DecoderConfig,
        parts: Architecture,
        earlier: "Decoder | None",
        count: int | None,
    ) -> None:
        """Without a count it has the rest of them, and the head."""
        first = earlier.layers.stop if earlier else 0
        self.layers: range = range(first, config.layers if count is None else first + count)
        self.earlier = earlier
        self.vocab_size = config.vocab_size
        self.native_context = config.native_context
        self._ops, self._weights, self._hidden_size = ops, weights, config.hidden_size
        self._blocks = [parts.block(weights.under(f"layers/{index}"), index) for index in self.layers]
        last_norm = parts.norm(weights, "final_norm" if count is None else f"layers/{self.layers.stop}/input_norm")
        self.input_norm = self._blocks[0].input_norm
        self._next_norms = [*(block.input_norm for block in self._blocks[1:]), last_norm]
        self._taps: list[list[tuple[int, int]]] = [[] for _ in self._blocks]
        self.feature_width = 0
        self._first_table = None if earlier else self.embedding
        self.head: Matrix = self._table("output_head") if count is None else None

    @cached_property
    def embedding(self) -> Matrix:
        """A later stage declares a copy only if its drafter asks for one."""
        return self._table("token_embedding")

    def tap(self, layer: int, index: int, count: int) -> None:
        """Have every pass keep the stream after this layer, as `Ops.keep_features` does."""
        self.feature_width = count * self._hidden_size
        if self.earlier and layer < self.layers.start:
            self.earlier.tap(layer, index, count)
        else:
            self._taps[layer - self.layers.start].append((index, count))

    def forward(self, batch: ForwardBatch, hidden: Hidden | None = None) -> Hidden:
        if hidden is None:
            hidden = self._ops.embed(batch, self._first_table, self.input_norm)
        for block, next_norm, taps in zip(self._blocks, self._next_norms, self._taps, strict=True):
            hidden = block.forward(batch, hidden, next_norm)
            for index, count in taps:
                self._ops.keep_features(hidden, index, count)
        return hidden

    def _table(self, name: str) -> Matrix:
        return self._ops.matrix(self._weights.matrix(name, self.vocab_size, self._hidden_size))


def rotary_attention(
    config: AttentionConfig, eps: float, query_norm: Floats | None = None, key_norm: Floats | None = None
) -> Attention:
    """Attention whose pairs take turns on the position axes; time gets those past another axis's section."""
    pairs = np.arange(config.rotated // 2)
    turn = pairs % POSITION_AXES
    axes = np.where(pairs < POSITION_AXES * np.array(config.sections)[turn], turn, 0)
    return Attention(
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_size=config.head_size,
        rotated=config.rotated,
        frequencies=(config.theta ** (-2 * pairs / config.rotated)).astype(np.float32),
        axes=axes.astype(np.int32),
        query_norm=query_norm,
        key_norm=key_norm,
        eps=eps,
    )

"""The pre-norm decoder that every family builds on. Each layer has a token mixer, and a SwiGLU MLP or an MoE."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families.schema import FamilySchema
from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.base.validate import Fields
from ninfer_cli.model.config import POSITION_AXES, AttentionConfig, DecoderConfig, MoeConfig
from ninfer_cli.model.presets import GENERAL_PRESETS, Presets
from ninfer_cli.model.repeats import distinct_layers, storage
from ninfer_cli.ops.protocol import (
    NO_EPILOGUE,
    Attention,
    Epilogue,
    Expert,
    Floats,
    ForwardBatch,
    Hidden,
    Layer,
    Matrix,
    Moe,
    Norm,
    Ops,
    Role,
    Rows,
)
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX, Syntax


@dataclass(frozen=True)
class Weights:
    """The parameters whose names share a prefix."""

    artifact: Artifact
    prefix: str
    storages: list[object] = field(default_factory=list)
    """How each matrix that has been asked for is stored, here or `under` this."""

    def under(self, name: str) -> "Weights":
        return Weights(self.artifact, f"{self.prefix}/{name}", self.storages)

    def matrix(self, name: str, rows: int, columns: int) -> Parameter:
        parameter = self.artifact.parameter(f"{self.prefix}/{name}", (rows, columns))
        self.storages.append(storage(parameter))
        return parameter

    def swiglu(self, name: str, hidden: int, inner: int) -> Expert:
        gate, up = self.matrix(f"{name}/gate", inner, hidden), self.matrix(f"{name}/up", inner, hidden)
        return Expert(gate, up, self.matrix(f"{name}/down", hidden, inner))

    def experts(self, hidden: int, config: MoeConfig) -> list[Expert]:
        return [self.swiglu(f"moe/experts/{id}", hidden, config.expert_size) for id in range(config.experts)]

    def values(self, name: str, *shape: int) -> Floats:
        """Read and decode a small parameter."""
        return np.asarray(self.artifact.parameter(f"{self.prefix}/{name}", shape).decode(), np.float32)


class Mixer(Protocol):
    """The half of a layer that looks at other tokens: attention, or a recurrent layer."""

    output: Matrix

    def mix(self, batch: ForwardBatch, hidden: Hidden) -> Rows:
        """Compute the input of the output projection."""


class Mlp(Protocol):
    """The half of a layer that treats each token alone."""

    def add(self, hidden: Hidden, norm: Norm) -> Hidden:
        """Add its output to the residual stream, and normalise the sum."""


class SelfAttention:
    """Grouped-query attention. If it is `gated`, a fourth projection's sigmoid scales its output."""

    def __init__(self, ops: Ops, weights: Weights, hidden: int, attention: Attention, gated: bool = False) -> None:
        queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
        rows = {"query": queries, "key": keys, **({"gate": queries} if gated else {}), "value": keys}
        self._ops = ops
        self.inputs = ops.matrix(*(weights.matrix(name, count, hidden) for name, count in rows.items()))
        self.layer = self._declare(attention)
        self.output = ops.matrix(weights.matrix("output", hidden, queries))

    def _declare(self, attention: Attention) -> Layer:
        return self._ops.attention_layer(attention)

    def mix(self, batch: ForwardBatch, hidden: Hidden) -> Rows:
        query, key, *gate, value = self._ops.linear(hidden, self.inputs)
        return self._ops.attend(batch, self.layer, query, key, value, gate[0] if gate else None)


class DenseMlp:
    def __init__(self, ops: Ops, weights: Weights, hidden: int, inner: int) -> None:
        gate, up, down = weights.swiglu("mlp", hidden, inner)
        self._ops = ops
        self.gate_up = ops.gated_matrix(gate, up, Role.DENSE_MLP)
        self.down = ops.matrix(down, role=Role.DENSE_MLP)

    def add(self, hidden: Hidden, norm: Norm) -> Hidden:
        return self._ops.add_linear(hidden, self._ops.swiglu(hidden, self.gate_up), self.down, norm)


class MoeMlp:
    def __init__(self, ops: Ops, moe: Moe) -> None:
        self._ops = ops
        self._layer = ops.moe_layer(moe)

    def add(self, hidden: Hidden, norm: Norm) -> Hidden:
        return self._ops.add_moe(hidden, self._layer, norm)


def plain_mlp(ops: Ops, weights: Weights, hidden: int, config: int | MoeConfig) -> Mlp:
    """Declare a SwiGLU MLP, or an MoE with softmax routing and perhaps a gated shared expert."""
    if isinstance(config, int):
        return DenseMlp(ops, weights, hidden, config)
    moe = Moe(
        router=weights.matrix("moe/router", config.experts, hidden),
        experts=weights.experts(hidden, config),
        top_k=config.top_k,
        shared=weights.swiglu("moe/shared", hidden, config.shared_size) if config.shared_size else None,
        shared_score=weights.matrix("moe/shared_score", 1, hidden) if config.shared_size else None,
    )
    return MoeMlp(ops, moe)


class DecoderLayer:
    """One layer's declared weights. Without an `mlp`, it declares the config's plain one."""

    def __init__(
        self,
        ops: Ops,
        weights: Weights,
        config: DecoderConfig,
        input_norm: Norm,
        mixer: Mixer,
        mlp_norm: Norm,
        mlp: Mlp | None = None,
    ) -> None:
        self._ops = ops
        self.input_norm = input_norm
        self.mixer = mixer
        self.mlp_norm = mlp_norm
        self.mlp = mlp or plain_mlp(ops, weights, config.hidden_size, config.mlp)

    def forward(self, batch: ForwardBatch, hidden: Hidden, next_norm: Norm) -> Hidden:
        """Each norm is fused into the operation before it, so a layer ends by applying the next layer's."""
        hidden = self._ops.add_linear(hidden, self.mixer.mix(batch, hidden), self.mixer.output, self.mlp_norm)
        return self.mlp.add(hidden, next_norm)


class Family(ABC):
    """A model family: its config, its layers, its default sampling, and the syntax of its reasoning and tool calls."""

    schema: ClassVar[type[FamilySchema]]
    """The class that says how the family is stored, and which architectures belong to it."""
    presets: ClassVar[Presets] = GENERAL_PRESETS
    syntax: ClassVar[Syntax] = DEFAULT_SYNTAX

    @abstractmethod
    def read_config(self, fields: Fields) -> DecoderConfig:
        """Validate an artifact's text config."""

    @abstractmethod
    def layer(self, ops: Ops, weights: Weights, config: DecoderConfig, mixer: Any) -> DecoderLayer:
        """Declare a layer. `mixer` is its entry in `config.mixers`."""

    def norm(self, ops: Ops, weights: Weights, config: DecoderConfig, name: str) -> Norm:
        """Declare an RMSNorm of the residual stream."""
        return ops.norm(weights.values(name, config.hidden_size), config.eps)


class Decoder:
    """A model's layers on one backend or pipeline stage: `count` of them, after those of the `earlier` stage."""

    def __init__(
        self,
        ops: Ops,
        weights: Weights,
        config: DecoderConfig,
        family: Family,
        earlier: "Decoder | None",
        count: int | None,
    ) -> None:
        """Without a count it takes the remaining layers, and the output head."""
        first = earlier.layers.stop if earlier else 0
        self.layers: range = range(first, config.layers if count is None else first + count)
        self.earlier = earlier
        self.vocab_size = config.vocab_size
        self.native_context = config.native_context
        self._ops, self._weights, self._config = ops, weights, config
        layers = [(Weights(weights.artifact, f"{weights.prefix}/layers/{n}"), config.mixers[n]) for n in self.layers]
        self._blocks = [family.layer(ops, own, config, mixer) for own, mixer in layers]
        self._distinct = distinct_layers([(mixer, own.storages) for own, mixer in layers])
        last_norm = "final_norm" if count is None else f"layers/{self.layers.stop}/input_norm"
        self.input_norm = self._blocks[0].input_norm
        self._next_norms = [block.input_norm for block in self._blocks[1:]]
        self._next_norms.append(family.norm(ops, weights, config, last_norm))
        self._taps: list[list[tuple[int, int]]] = [[] for _ in self._blocks]
        self.feature_width = 0
        self._first_table = None if earlier else self.embedding
        self.head: Matrix = self._table("output_head", Epilogue(soft_cap=config.soft_cap)) if count is None else None

    @cached_property
    def embedding(self) -> Matrix:
        """A later stage declares its own embedding only if its drafter asks for it."""
        return self._table("token_embedding", Epilogue(scale=self._config.embedding_scale))

    def tap(self, layer: int, index: int, count: int) -> None:
        """Have every pass keep the residual stream after this layer, as feature `index` of a drafter's `count`."""
        self.feature_width = count * self._config.hidden_size
        if self.earlier and layer < self.layers.start:
            self.earlier.tap(layer, index, count)
        else:
            self._taps[layer - self.layers.start].append((index, count))

    def forward(self, batch: ForwardBatch, hidden: Hidden | None = None) -> Hidden:
        if hidden is None:
            hidden = self._ops.embed(batch, self._first_table, self.input_norm)
        for layer in self._distinct if self._ops.is_abridged(batch) else range(len(self._blocks)):
            hidden = self._blocks[layer].forward(batch, hidden, self._next_norms[layer])
            for index, count in self._taps[layer]:
                self._ops.keep_features(hidden, index, count)
        return hidden

    def _table(self, name: str, epilogue: Epilogue) -> Matrix:
        table = self._ops.matrix(self._weights.matrix(name, self.vocab_size, self._config.hidden_size))
        return table if epilogue == NO_EPILOGUE else self._ops.with_epilogue(table, epilogue)


def rotary_attention(
    config: AttentionConfig, eps: float, query_norm: Floats | None = None, key_norm: Floats | None = None
) -> Attention:
    """Describe attention with interleaved M-RoPE: pairs cycle over the axes, and time gets those past a section."""
    pairs = np.arange(config.rotated // 2)
    turn = pairs % POSITION_AXES
    axes = np.where(pairs < POSITION_AXES * np.array(config.sections)[turn], turn, 0)
    return Attention(
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_size=config.head_size,
        rotated=config.rotated,
        frequencies=(config.theta ** (-2 * pairs / config.rotated) / np.array(config.slowdowns or 1)).astype(
            np.float32
        ),
        axes=axes.astype(np.int32),
        query_norm=query_norm,
        key_norm=key_norm,
        eps=eps,
        window=config.window,
        amplitude=config.amplitude,
    )

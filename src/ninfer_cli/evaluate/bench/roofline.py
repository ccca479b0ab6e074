"""The bytes that a GPU must read and the FLOPs that it must compute for a model, which set its roofline."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from math import prod

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.artifact.quant.formats import Format
from ninfer_cli.model import build_model
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.attention.codecs import CODECS
from ninfer_cli.ops.cuda.runtime.deferral import MIN_SPANS, PERIOD
from ninfer_cli.ops.protocol import Attention, DeltaNet, Epilogue, Layer, Moe, Role
from ninfer_cli.ops.reference.attention import AttentionLayer
from ninfer_cli.ops.reference.backend import ReferenceBackend
from ninfer_cli.ops.reference.delta import DeltaLayer
from ninfer_cli.ops.reference.ops import Matrix


@dataclass(frozen=True)
class ExpertWork:
    """The total stored bytes and weight count of one layer's routed experts."""

    bytes: int
    values: int
    share: float
    """The share of the experts that one token uses."""

    def bytes_read(self, batch: int) -> float:
        """The expected bytes of the distinct experts that `batch` tokens choose, if all are equally likely."""
        return self.bytes * (1 - (1 - self.share) ** batch)


@dataclass(frozen=True)
class Work:
    """A model's work. Norms, convolutions and the embedding's one row are too small to count."""

    weight_bytes: int
    """The layers' matrices and the head, as stored, without the routed experts."""
    state_bytes: int
    """One sequence's recurrent state."""
    kv_bytes: int
    """The KV of one cached token."""
    prompt_flops: int
    """The FLOPs of one token in the layers' GEMMs and its chosen experts."""
    experts: tuple[ExpertWork, ...] = ()
    windows: tuple[tuple[int, int], ...] = ()
    """Each sliding layer's window, and its KV of one token, which `kv_bytes` leaves out."""
    defers_state: bool = False
    """Whether a batch writes the state at only some of its steps."""

    def step_bytes(self, batch: int, depth: float) -> float:
        """A decode step reads the weights once; each sequence reads its KV, and reads and writes its state."""
        weights = self.weight_bytes + sum(layer.bytes_read(batch) for layer in self.experts)
        kv = depth * self.kv_bytes + sum(min(depth, window) * size for window, size in self.windows)
        writes = 1 / PERIOD if self.defers_state and batch >= MIN_SPANS else 1
        return weights + batch * ((1 + writes) * self.state_bytes + kv)


def count_work(artifact: Artifact, kv_dtype: str = "bf16", state_fp16: bool = False) -> Work:
    counter = _WorkCounter()
    model = build_model(artifact, counter)
    body = [each for matrix, each in counter.parameters if matrix is not model.embedding and matrix is not model.head]
    head = [each for matrix, each in counter.parameters if matrix is model.head]
    return Work(
        weight_bytes=sum(parameter.stored_bytes for parameter in body + head),
        state_bytes=counter.state_values * np.dtype(np.float16 if state_fp16 else np.float32).itemsize,
        kv_bytes=sum(_token_bytes(each, kv_dtype) for each in counter.attentions if each.window is None),
        prompt_flops=2 * (_values(body) + round(sum(layer.values * layer.share for layer in counter.experts))),
        experts=tuple(counter.experts),
        windows=tuple((each.window, _token_bytes(each, kv_dtype)) for each in counter.attentions if each.window),
        defers_state=not state_fp16,
    )


def short_names(formats: Iterable[Format]) -> str:
    """Join the formats' distinct names, as in `bf16+q4+q5_k`."""
    return "+".join(dict.fromkeys(format.short_name for format in formats))


def _token_bytes(attention: Attention, kv_dtype: str) -> int:
    """Latent attention stores no values."""
    return attention.kv_heads * CODECS[kv_dtype].token_bytes(attention.head_size) // (2 if attention.latent else 1)


def _values(parameters: Iterable[Parameter]) -> int:
    return sum(prod(parameter.shape) for parameter in parameters)


class _WorkCounter(ReferenceBackend):
    """A backend that is never started, and notes what a model declares."""

    def __init__(self) -> None:
        super().__init__(BackendConfig(pass_tokens=1, slots=1, tokenizer_size=1))
        self.parameters: list[tuple[Matrix, Parameter]] = []
        self.experts: list[ExpertWork] = []
        self.attentions: list[Attention] = []
        self.state_values = 0

    def matrix(self, *parameters: Parameter, role: Role = Role.OTHER) -> Matrix:
        matrix = super().matrix(*parameters)
        self.parameters += [(matrix, parameter) for parameter in parameters]
        return matrix

    def with_epilogue(self, matrix: Matrix, epilogue: Epilogue) -> Matrix:
        return matrix

    def moe_layer(self, moe: Moe) -> Layer:
        self.matrix(*moe.routers, *(moe.shared or ()))
        routed = list(chain(*moe.experts))
        size = sum(parameter.stored_bytes for parameter in routed)
        self.experts.append(ExpertWork(size, _values(routed), moe.top_k / len(moe.experts)))
        return self.experts[-1]

    def attention_layer(self, attention: Attention) -> AttentionLayer:
        self.attentions.append(attention)
        return super().attention_layer(attention)

    def delta_layer(self, delta: DeltaNet) -> DeltaLayer:
        self.state_values += delta.value_heads * delta.value_size * delta.key_size
        return super().delta_layer(delta)

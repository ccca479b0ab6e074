"""The least that a GPU must read and compute for a model, which sets the limits of its speed."""

from dataclasses import dataclass
from math import prod

from ninfer_cli.artifact.container import Artifact
from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.model import build_model
from ninfer_cli.ops.batch import Limits
from ninfer_cli.ops.protocol import Attention, DeltaNet
from ninfer_cli.ops.reference.attention import AttentionLayer
from ninfer_cli.ops.reference.backend import Matrix, ReferenceBackend
from ninfer_cli.ops.reference.delta import DeltaLayer

KV_VALUE_BYTES = {"bf16": 2, "int8": 1 + 2 / 64}
"""By KV format. In int8, each 64 values share a scale of two bytes."""
STATE_VALUE_BYTES = 4


@dataclass(frozen=True)
class Work:
    """Norms, convolutions and the embedding's one row are too small to count."""

    weight_bytes: int
    """The layers' matrices and the head, as stored."""
    state_bytes: int
    """One sequence's recurrent state."""
    kv_bytes: int
    """One cached token."""
    prompt_flops: int
    """One token through the layers' projections."""

    def step_bytes(self, batch: int, depth: float) -> float:
        """A decode step reads the weights once; each sequence reads its KV, and reads and writes its state."""
        return self.weight_bytes + batch * (2 * self.state_bytes + depth * self.kv_bytes)


def count_work(artifact: Artifact, kv_dtype: str = "bf16") -> Work:
    census = _Census()
    model = build_model(artifact, census)
    body = [each for matrix, each in census.parameters if matrix is not model.embedding and matrix is not model.head]
    head = [each for matrix, each in census.parameters if matrix is model.head]
    return Work(
        weight_bytes=sum(map(_stored_bytes, body + head)),
        state_bytes=census.state_values * STATE_VALUE_BYTES,
        kv_bytes=round(census.kv_values * KV_VALUE_BYTES[kv_dtype]),
        prompt_flops=2 * sum(prod(parameter.shape) for parameter in body),
    )


def _stored_bytes(parameter: Parameter) -> int:
    """Each part's share of its tensor."""
    size = 0
    for part in parameter.parts:
        tensor = part.tensor
        size += tensor.format.size(tensor.shape, tensor.divisors) * (part.end - part.begin) // prod(tensor.shape)
    return size


class _Census(ReferenceBackend):
    """A backend that is never started, and notes what a model declares."""

    def __init__(self) -> None:
        super().__init__(Limits(pass_tokens=1, slots=1, public_tokens=1))
        self.parameters: list[tuple[Matrix, Parameter]] = []
        self.kv_values = 0
        self.state_values = 0

    def matrix(self, *parameters: Parameter) -> Matrix:
        matrix = super().matrix(*parameters)
        self.parameters += [(matrix, parameter) for parameter in parameters]
        return matrix

    def attention_layer(self, attention: Attention) -> AttentionLayer:
        self.kv_values += 2 * attention.kv_heads * attention.head_size
        return super().attention_layer(attention)

    def delta_layer(self, delta: DeltaNet) -> DeltaLayer:
        self.state_values += delta.value_heads * delta.value_size * delta.key_size
        return super().delta_layer(delta)

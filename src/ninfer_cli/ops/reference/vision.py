"""The vision tower in fp32."""

import math

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.base.image import ImageInput
from ninfer_cli.base.progress import Progress
from ninfer_cli.ops.backend import MemoryPlan
from ninfer_cli.ops.protocol import Floats
from ninfer_cli.ops.reference.functions import FLOAT_BYTES, gelu
from ninfer_cli.ops.vision import LayerNorm, Linear, TowerWeights

QUERY_ROWS = 512
"""How many patches' attention scores are held at a time."""
_erf = np.frompyfunc(math.erf, 1, 1)


class ReferenceTower:
    def __init__(self, weights: TowerWeights) -> None:
        self._weights = weights
        self._parameters = [parameter for linear in weights.linears for parameter in linear.weights]
        self._values: dict[Parameter, Floats] = {}
        self.memory = MemoryPlan(sum(math.prod(parameter.shape) for parameter in self._parameters) * FLOAT_BYTES)

    def start(self, progress: Progress) -> None:
        for done, parameter in enumerate(self._parameters, 1):
            self._values[parameter] = parameter.decode()
            progress("decoding the vision tower", done, len(self._parameters), "matrix")

    def warm_up(self) -> None:
        """Nothing is slower the first time."""

    def encode(self, image: ImageInput) -> Floats:
        weights = self._weights
        mean, deviation = (np.array(each, np.float32)[:, None] for each in (image.mean, image.deviation))
        row, column, inner_row, inner_column = np.indices((image.rows, image.columns, weights.merge, weights.merge))
        rows, columns = (row * weights.merge + inner_row).ravel(), (column * weights.merge + inner_column).ravel()
        angles = np.hstack([np.outer(axis.astype(np.float32), weights.frequencies) for axis in (rows, columns)])
        with np.errstate(all="ignore"):  # A NaN is reported where it is sampled.
            pixels = ((image.patches / 255 - mean) / deviation).astype(np.float32).reshape(len(rows), -1)
            residual = self._linear(weights.embedding, pixels) + _interpolated(weights.positions, rows, columns)
            for block in weights.blocks:
                attended = self._attend(self._linear(block.inputs, self._norm(block.norm, residual)), angles)
                residual += self._linear(block.output, attended)
                inner = self._linear(block.mlp.up, self._norm(block.mlp.norm, residual))
                residual += self._linear(block.mlp.down, gelu(inner))
            merged = self._norm(weights.merger.norm, residual).reshape(image.tokens, -1)
            return self._linear(weights.merger.down, _exact_gelu(self._linear(weights.merger.up, merged)))

    def _linear(self, linear: Linear, rows: Floats) -> Floats:
        return np.hstack([rows @ self._values[parameter].T for parameter in linear.weights]) + linear.bias

    def _norm(self, norm: LayerNorm, rows: Floats) -> Floats:
        centred = rows - rows.mean(-1, keepdims=True)
        normed: Floats = centred / np.sqrt(centred.var(-1, keepdims=True) + np.float32(self._weights.eps))
        return normed * norm.factor + norm.bias

    def _attend(self, inputs: Floats, angles: Floats) -> Floats:
        weights = self._weights
        query, key, value = inputs.reshape(len(inputs), 3, weights.heads, -1).transpose(1, 2, 0, 3)
        query, key = _rotated(query, angles) / np.float32(math.sqrt(weights.head_size)), _rotated(key, angles)
        output = np.empty_like(value)
        for head in range(weights.heads):
            for first in range(0, len(inputs), QUERY_ROWS):
                scores = query[head, first : first + QUERY_ROWS] @ key[head].T
                shares = np.exp(scores - scores.max(-1, keepdims=True))
                output[head, first : first + QUERY_ROWS] = shares @ value[head] / shares.sum(-1, keepdims=True)
        return output.transpose(1, 0, 2).reshape(len(inputs), -1)


def _rotated(heads: Floats, angles: Floats) -> Floats:
    (low, high), cosines, sines = np.split(heads, 2, axis=-1), np.cos(angles), np.sin(angles)
    return np.concatenate([low * cosines - high * sines, high * cosines + low * sines], axis=-1)


def _interpolated(positions: Floats, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> Floats:
    def shares(count: int) -> Floats:
        """Return [count, side]: the weight of each line of the table in each line of patches."""
        distances = np.linspace(0, len(positions) - 1, count)[:, None] - np.arange(len(positions))
        return np.asarray(np.maximum(1 - np.abs(distances), 0), np.float32)

    by_row = np.tensordot(shares(rows.max() + 1), positions, 1)
    interpolated: Floats = (shares(columns.max() + 1) @ by_row)[rows, columns]
    return interpolated


def _exact_gelu(x: Floats) -> Floats:
    result: Floats = x * (1 + _erf(x / math.sqrt(2)).astype(np.float32)) / 2
    return result

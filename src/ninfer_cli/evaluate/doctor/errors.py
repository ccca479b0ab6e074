"""Measures how far the GPU's results are from the reference's. Every measure is NaN if a result is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.ops.cuda.gemm.transforms import unify_transforms
from ninfer_cli.ops.protocol import Floats, Moe
from ninfer_cli.ops.reference.functions import silu
from ninfer_cli.ops.reference.moe import MoeLayer

GEMM_TOLERANCE = 0.03
"""bf16 keeps an input or a weight to 0.2%, and the worst of millions of sums is off by several times that."""
MIXER_TOLERANCE = 0.08
"""Attention takes the exponential of sums of rounded products."""
BLOCK_VALUES = 1 << 23
"""How many weights are dequantised at a time."""
STEEPEST_SILU = 1.1
MIN_SPREAD = 0.1
"""The least scale for an error, as a share of the token's mean: an output near zero need not be exact."""
TINY = 1e-30
ROUTING_TIE = 0.02
"""Router scores this close, as a share of the size of their terms, may swap order by rounding."""


@dataclass(frozen=True)
class GemmSample:
    """The inputs and results of one GEMM, for some of its tokens."""

    inputs: Floats
    results: Floats
    """[tokens, the rows of the matrix's parameters, one after another], or after SwiGLU the rows of one."""
    slack: Floats | None = None
    """An extra absolute tolerance for each result."""


def mixer_error(actual: Floats, expected: Floats) -> float:
    """The RMS error of the worst token, as a share of that token's RMS."""
    errors = np.linalg.norm(actual - expected, axis=1) / (np.linalg.norm(expected, axis=1) + TINY)
    return float(errors.max())


def gemm_errors(parameters: Sequence[Parameter], gated: bool, samples: Sequence[GemmSample]) -> list[float]:
    """For each sample, the worst error of any result, as a share of its size plus the size of its terms.

    The matrix is decoded once, a block of rows at a time, so memory does not grow with it.
    """
    inputs = np.concatenate([sample.inputs for sample in samples])
    # The terms that are rounded are those of the stored values and the transformed input.
    parameters, transform = unify_transforms(parameters)
    inputs = inputs if transform is None else transform.apply(inputs)
    squares = np.square(inputs)
    worst = np.zeros(len(inputs), np.float32)
    step, column = max(BLOCK_VALUES // inputs.shape[1], 1), 0
    for group in [parameters] if gated else [[parameter] for parameter in parameters]:
        for first in range(0, group[0].shape[0], step):
            count = min(step, group[0].shape[0] - first)
            expected, spread = _expected(inputs, squares, [each.decode_rows(first, count) for each in group])
            errors = _differences(samples, slice(column, column + count), expected)
            size = np.abs(expected) + spread + MIN_SPREAD * spread.mean(axis=1, keepdims=True) + TINY
            worst = np.maximum(worst, (errors / size).max(axis=1))
            column += count
    return _worst_of_each(samples, worst)


def moe_errors(moe: Moe, samples: Sequence[GemmSample]) -> list[float]:
    """Each sample's error, as in `mixer_error`. A token whose routing is nearly tied need only be finite."""
    inputs = np.concatenate([sample.inputs for sample in samples])
    expected = MoeLayer(moe, lambda *parameters: [_LazyMatrix(each) for each in parameters])(inputs)
    errors = np.linalg.norm(_differences(samples, slice(None), expected), axis=1)
    errors /= np.linalg.norm(expected, axis=1) + TINY
    if moe.top_k < len(moe.experts):
        scores, spread = _expected(inputs, np.square(inputs), [moe.router.decode()])
        ranked = -np.sort(-scores, axis=1)
        errors *= ranked[:, moe.top_k - 1] - ranked[:, moe.top_k] > ROUTING_TIE * spread.max(axis=1)
    return _worst_of_each(samples, errors)


@dataclass(frozen=True)
class _LazyMatrix:
    """A matrix that is decoded when it is used, so that one expert is in memory at a time."""

    parameter: Parameter

    @property
    def values(self) -> Floats:
        return self.parameter.decode()


def _worst_of_each(samples: Sequence[GemmSample], errors: Floats) -> list[float]:
    """Reduce per-token errors to the worst of each sample."""
    ends = np.cumsum([len(sample.inputs) for sample in samples])
    return [float(tokens.max()) for tokens in np.split(errors, ends[:-1])]


def _expected(inputs: Floats, squares: Floats, weights: Sequence[Floats]) -> tuple[Floats, Floats]:
    """The results, and the root of the sum of their squared terms, which rounding errors grow with."""
    sums = [inputs @ block.T for block in weights]
    spreads = [np.sqrt(squares @ np.square(block).T) for block in weights]
    if len(weights) == 1:
        return sums[0], spreads[0]
    gate, up = silu(sums[0]), sums[1]
    return gate * up, STEEPEST_SILU * spreads[0] * np.abs(up) + np.abs(gate) * spreads[1]


def _differences(samples: Sequence[GemmSample], columns: slice, expected: Floats) -> Floats:
    differences, first = np.empty_like(expected), 0
    for sample in samples:
        tokens = slice(first, first + len(sample.inputs))
        slack = 0 if sample.slack is None else sample.slack[:, columns]
        differences[tokens] = np.maximum(np.abs(sample.results[:, columns] - expected[tokens]) - slack, 0)
        first = tokens.stop
    return differences

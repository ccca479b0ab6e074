"""Measures how far the GPU's results are from the reference's. Every measure is NaN if a result is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.ops.cuda.gemm.transforms import unify_transforms
from ninfer_cli.ops.protocol import NO_EPILOGUE, Activation, Epilogue, Floats, Moe
from ninfer_cli.ops.reference.functions import activated, finished, rms_norm
from ninfer_cli.ops.reference.moe import MoeLayer, route

GEMM_TOLERANCE = 0.03
"""bf16 keeps an input or a weight to 0.2%, and the worst of millions of sums is off by several times that."""
MIXER_TOLERANCE = 0.08
"""Attention takes the exponential of sums of rounded products."""
BLOCK_VALUES = 1 << 23
"""How many weights are dequantised at a time."""
STEEPEST_ACTIVATION = 1.1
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
    residual: Floats | None = None
    """The residual stream that the results were added to, if they were."""


def mixer_error(actual: Floats, expected: Floats) -> float:
    """The RMS error of the worst token, as a share of that token's RMS."""
    errors = np.linalg.norm(actual - expected, axis=1) / (np.linalg.norm(expected, axis=1) + TINY)
    return float(errors.max())


def gemm_errors(
    parameters: Sequence[Parameter], gated: bool, samples: Sequence[GemmSample], epilogue: Epilogue = NO_EPILOGUE
) -> list[float]:
    """For each sample, the worst error of any result, as a share of its size plus the size of its terms.

    The matrix is decoded once, a block of rows at a time, so memory does not grow with it. After a bias or a norm, the
    error is that of `mixer_error`.
    """
    inputs = np.concatenate([sample.inputs for sample in samples])
    if epilogue.norm or epilogue.bias is not None:
        return _worst_of_each(samples, _row_errors(samples, finished(epilogue, _product(inputs, parameters[0]))))
    # The terms that are rounded are those of the stored values and the transformed input.
    parameters, transform = unify_transforms(parameters)
    inputs = inputs if transform is None else transform.apply(inputs)
    squares = np.square(inputs)
    worst = np.zeros(len(inputs), np.float32)
    step, column = max(BLOCK_VALUES // inputs.shape[1], 1), 0
    for group in [parameters] if gated else [[parameter] for parameter in parameters]:
        for first in range(0, group[0].shape[0], step):
            count = min(step, group[0].shape[0] - first)
            blocks = [each.decode_rows(first, count) for each in group]
            expected, spread = _expected(inputs, squares, blocks, epilogue.activation)
            expected = finished(epilogue, expected)
            errors = _differences(samples, slice(column, column + count), expected)
            size = np.abs(expected) + spread + MIN_SPREAD * spread.mean(axis=1, keepdims=True) + TINY
            worst = np.maximum(worst, (errors / size).max(axis=1))
            column += count
    return _worst_of_each(samples, worst)


def moe_errors(moe: Moe, samples: Sequence[GemmSample]) -> list[float]:
    """Each sample's error, as in `mixer_error`. A token whose routing is nearly tied need only be finite."""
    inputs = np.concatenate([sample.inputs for sample in samples])
    residual = np.concatenate([sample.inputs if sample.residual is None else sample.residual for sample in samples])
    errors = _row_errors(samples, finished(moe.epilogue, MoeLayer(moe, lazily)(inputs, residual)))
    errors *= _is_routed_clearly(moe, rms_norm(residual, *moe.norms.router) if moe.norms else inputs)
    return _worst_of_each(samples, errors)


def lazily(*parameters: Parameter) -> list["_LazyMatrix"]:
    """Declare matrices for a layer of the reference."""
    return [_LazyMatrix(each) for each in parameters]


def _is_routed_clearly(moe: Moe, inputs: Floats) -> NDArray[np.bool_]:
    """Whether a token keeps its experts when rounding favours all others, and when it favours any one group."""
    logits, spread = _expected(inputs, np.square(inputs), [moe.router.decode()])
    ids, rounding = np.arange(len(moe.experts)), ROUTING_TIE / 2 * spread.max(axis=1, keepdims=True)

    def chosen(shifted: Floats) -> NDArray[np.bool_]:
        flags: NDArray[np.bool_] = (route(shifted, moe.top_k, moe.routing)[0][:, :, None] == ids).any(axis=1)
        return flags

    exact, groups = chosen(logits), moe.routing.groups[0] if moe.routing.groups else 0
    favoured = [~exact, *(ids * groups // len(ids) == group for group in range(groups))]
    same = [(chosen(logits + np.where(each, rounding, -rounding)) == exact).all(axis=1) for each in favoured]
    clear: NDArray[np.bool_] = np.all(same, axis=0)
    return clear


def _product(inputs: Floats, parameter: Parameter) -> Floats:
    rows, step = parameter.shape[0], max(BLOCK_VALUES // inputs.shape[1], 1)
    blocks = (parameter.decode_rows(first, min(step, rows - first)) for first in range(0, rows, step))
    return np.hstack([inputs @ block.T for block in blocks])


def _row_errors(samples: Sequence[GemmSample], expected: Floats) -> Floats:
    errors: Floats = np.linalg.norm(_differences(samples, slice(None), expected), axis=1)
    errors /= np.linalg.norm(expected, axis=1) + TINY
    return errors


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


def _expected(
    inputs: Floats, squares: Floats, weights: Sequence[Floats], activation: Activation = Activation.SILU
) -> tuple[Floats, Floats]:
    """The results, and the root of the sum of their squared terms, which rounding errors grow with."""
    sums = [inputs @ block.T for block in weights]
    spreads = [np.sqrt(squares @ np.square(block).T) for block in weights]
    if len(weights) == 1:
        return sums[0], spreads[0]
    gate, up = activated(activation, sums[0], np.ones_like(sums[1])), sums[1]
    return activated(activation, *sums), STEEPEST_ACTIVATION * spreads[0] * np.abs(up) + np.abs(gate) * spreads[1]


def _differences(samples: Sequence[GemmSample], columns: slice, expected: Floats) -> Floats:
    differences, first = np.empty_like(expected), 0
    for sample in samples:
        tokens = slice(first, first + len(sample.inputs))
        slack = 0 if sample.slack is None else sample.slack[:, columns]
        differences[tokens] = np.maximum(np.abs(sample.results[:, columns] - expected[tokens]) - slack, 0)
        first = tokens.stop
    return differences

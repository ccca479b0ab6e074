"""Element-wise functions and norms. None of them overflows."""

import math
from collections.abc import Iterator

import numpy as np

from ninfer_cli.ops.batch import Batch, Span
from ninfer_cli.ops.protocol import Activation, Epilogue, Floats

FLOAT_BYTES = 4
MAX_HALF = 65504
CLAMP, CLAMPED_SLOPE = np.float32(7), np.float32(1.702)


def softplus(x: Floats) -> Floats:
    return np.logaddexp(np.float32(0), x)


def sigmoid(x: Floats) -> Floats:
    small: Floats = np.exp(-np.abs(x))
    result: Floats = np.where(x >= 0, np.float32(1), small) / (np.float32(1) + small)
    return result


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def gelu(x: Floats) -> Floats:
    """The tanh approximation, written with the sigmoid that equals (1 + tanh) / 2."""
    inner = math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)
    return x * sigmoid(inner.astype(np.float32))


def activated(activation: Activation, gate: Floats, up: Floats) -> Floats:
    if activation is Activation.CLAMPED_SWIGLU:
        gate, up = np.minimum(gate, CLAMP), up.clip(-CLAMP, CLAMP)
        return gate * sigmoid(CLAMPED_SLOPE * gate) * (up + np.float32(1))
    return (gelu(gate) if activation is Activation.GELU else silu(gate)) * up


def finished(epilogue: Epilogue, product: Floats) -> Floats:
    """Apply the steps of an epilogue that concern one product alone."""
    if epilogue.bias is not None:
        product = product + epilogue.bias
    if epilogue.norm is not None:
        product = rms_norm(product, *epilogue.norm)
    if epilogue.scale != 1:
        product = product * np.float32(epilogue.scale)
    if epilogue.soft_cap is not None:
        product = np.float32(epilogue.soft_cap) * np.tanh(product / np.float32(epilogue.soft_cap))
    return product


def rms_norm(x: Floats, factor: Floats, eps: float) -> Floats:
    root: Floats = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + np.float32(eps))
    return factor * (x / root)


def span_rows(batch: Batch) -> Iterator[tuple[Span, slice]]:
    """Yield each span with its rows of the activations."""
    first = 0
    for span in batch:
        yield span, slice(first, first + len(span.tokens))
        first += len(span.tokens)

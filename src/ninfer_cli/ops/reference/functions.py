"""Element-wise functions and norms. None of them overflows."""

from collections.abc import Iterator

import numpy as np

from ninfer_cli.ops.batch import Batch, Span
from ninfer_cli.ops.protocol import Floats

FLOAT_BYTES = 4
MAX_HALF = 65504


def softplus(x: Floats) -> Floats:
    return np.logaddexp(np.float32(0), x)


def sigmoid(x: Floats) -> Floats:
    small: Floats = np.exp(-np.abs(x))
    result: Floats = np.where(x >= 0, np.float32(1), small) / (np.float32(1) + small)
    return result


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def rms_norm(x: Floats, factor: Floats, eps: float) -> Floats:
    root: Floats = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + np.float32(eps))
    return factor * (x / root)


def span_rows(batch: Batch) -> Iterator[tuple[Span, slice]]:
    """Yield each span with its rows of the activations."""
    first = 0
    for span in batch:
        yield span, slice(first, first + len(span.tokens))
        first += len(span.tokens)

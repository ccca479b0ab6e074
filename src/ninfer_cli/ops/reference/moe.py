"""A mixture of experts in fp32."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.ops.protocol import Floats, Moe
from ninfer_cli.ops.reference.functions import sigmoid, silu


class Decoded(Protocol):
    @property
    def values(self) -> Floats: ...


def route(scores: Floats, top_k: int) -> tuple[NDArray[np.intp], Floats]:
    """Each token's experts, the best first, and their weights. A NaN among its scores makes its weights NaN."""
    chosen = np.argsort(-scores, axis=1, kind="stable")[:, :top_k]
    weights = np.exp(np.take_along_axis(scores, chosen, axis=1) - scores.max(axis=1, keepdims=True))
    return chosen, weights / weights.sum(axis=1, keepdims=True)


class MoeLayer:
    def __init__(self, moe: Moe, declare: Callable[..., Sequence[Decoded]]) -> None:
        self._top_k = moe.top_k
        self._router, *self._shared_score = declare(*moe.routers)
        self._experts = [declare(*expert) for expert in moe.experts]
        self._shared = moe.shared and declare(*moe.shared)

    def __call__(self, rows: Floats) -> Floats:
        chosen, weights = route(rows @ self._router.values.T, self._top_k)
        result = np.zeros_like(rows)
        if self._shared:
            result += sigmoid(rows @ self._shared_score[0].values.T) * _swiglu(rows, *self._shared)
        for expert in np.unique(chosen):
            tokens, ranks = np.nonzero(chosen == expert)
            result[tokens] += weights[tokens, ranks, None] * _swiglu(rows[tokens], *self._experts[expert])
        return result


def _swiglu(rows: Floats, gate: Decoded, up: Decoded, down: Decoded) -> Floats:
    return (silu(rows @ gate.values.T) * (rows @ up.values.T)) @ down.values.T

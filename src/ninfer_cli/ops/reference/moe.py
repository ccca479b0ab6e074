"""A mixture of experts in fp32."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.ops.protocol import SOFTMAX_ROUTING, Floats, Moe, Routing
from ninfer_cli.ops.reference.functions import activated, rms_norm, sigmoid

GATE, UP, DOWN = range(3)
TINY = np.float32(1e-20)
"""Keeps sigmoids that are all 0 from giving NaN."""


class Decoded(Protocol):
    @property
    def values(self) -> Floats: ...


def route(logits: Floats, top_k: int, routing: Routing = SOFTMAX_ROUTING) -> tuple[NDArray[np.intp], Floats]:
    """Each token's experts, the best first, and their weights. A NaN among its logits makes its weights NaN."""
    if routing.logit_bias is not None:
        logits = logits + routing.logit_bias
    highest = logits.max(axis=1, keepdims=True)
    powers = np.exp(logits - highest)
    scores = sigmoid(logits) if routing.sigmoid else powers / powers.sum(axis=1, keepdims=True)
    ranked = scores if routing.sigmoid or routing.groups else logits
    if routing.selection_bias is not None:
        ranked = scores + routing.selection_bias
    chosen = _best(_in_best_groups(ranked, *routing.groups) if routing.groups else ranked, top_k)
    weights = np.where(np.isnan(highest), highest, np.take_along_axis(scores, chosen, axis=1))
    if routing.normalises:
        weights /= weights.sum(axis=1, keepdims=True) + TINY
    return chosen, weights if routing.scales is None else weights * routing.scales[chosen]


def _best(scores: Floats, count: int) -> NDArray[np.intp]:
    return np.argsort(-scores, axis=1, kind="stable")[:, :count]


def _in_best_groups(scores: Floats, groups: int, kept: int) -> Floats:
    """Give the experts of all other groups a score of minus infinity."""
    grouped = scores.reshape(len(scores), groups, -1)
    is_kept = np.zeros(grouped.shape[:2], np.bool_)
    np.put_along_axis(is_kept, _best(np.sort(grouped)[..., -2:].sum(axis=-1), kept), True, axis=1)
    return np.where(is_kept[..., None], grouped, np.float32(-np.inf)).reshape(scores.shape)


class MoeLayer:
    def __init__(self, moe: Moe, declare: Callable[..., Sequence[Decoded]]) -> None:
        self.moe = moe
        self._router, *self._shared_score = declare(*moe.routers)
        self._experts = [declare(*expert) for expert in moe.experts]
        self._shared = moe.shared and declare(*moe.shared)

    def __call__(self, normed: Floats, residual: Floats | None = None) -> Floats:
        """Return the sum of the experts. Only an MoE with norms of its own needs the `residual` stream."""
        if (norms := self.moe.norms) is None:
            return self._add_routed(self._shared_output(normed), normed, normed)
        assert residual is not None
        inputs = (rms_norm(residual, *norm) for norm in (norms.router, norms.experts))
        routed = self._add_routed(np.zeros_like(normed), *inputs)
        return rms_norm(self._shared_output(normed), *norms.shared_output) + rms_norm(routed, *norms.routed_output)

    def _shared_output(self, rows: Floats) -> Floats:
        if not self._shared:
            return np.zeros_like(rows)
        output = self._mlp(rows, self._shared)
        return sigmoid(rows @ self._shared_score[0].values.T) * output if self._shared_score else output

    def _add_routed(self, result: Floats, router_rows: Floats, rows: Floats) -> Floats:
        chosen, weights = route(router_rows @ self._router.values.T, self.moe.top_k, self.moe.routing)
        for expert in np.unique(chosen):
            tokens, ranks = np.nonzero(chosen == expert)
            biases = [each[expert] for each in self.moe.expert_biases or ()]
            result[tokens] += weights[tokens, ranks, None] * self._mlp(rows[tokens], self._experts[expert], biases)
        return result

    def _mlp(self, rows: Floats, matrices: Sequence[Decoded], biases: Sequence[Floats] = ()) -> Floats:
        def times(index: int, inputs: Floats) -> Floats:
            product = inputs @ matrices[index].values.T
            return product + biases[index] if biases else product

        return times(DOWN, activated(self.moe.activation, times(GATE, rows), times(UP, rows)))

"""A mixture of experts in fp32."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.ops.protocol import SOFTMAX_ROUTING, Floats, Moe, Routing
from ninfer_cli.ops.reference.functions import activated, rms_norm, sigmoid

GATE, UP, DOWN = range(3)


class Decoded(Protocol):
    @property
    def values(self) -> Floats: ...


def route(logits: Floats, top_k: int, routing: Routing = SOFTMAX_ROUTING) -> tuple[NDArray[np.intp], Floats]:
    """Each token's experts, the best first, and their weights. A NaN among its logits makes its weights NaN."""
    if routing.logit_bias is not None:
        logits = logits + routing.logit_bias
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    weights = np.exp(np.take_along_axis(logits, chosen, axis=1) - logits.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    return chosen, weights if routing.scales is None else weights * routing.scales[chosen]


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

"""The reference's logits, and how near each token came to being routed otherwise."""

from unittest.mock import patch

import numpy as np

from ninfer_cli.ops.reference import moe
from tests.support.backends import REFERENCE, Driver


def logits_and_margins(artifact, token_ids):
    """A margin is the least gap between a chosen expert or group and the next, as a share of the scores' deviation."""
    margins, best = [np.full(len(token_ids), np.inf)], moe._best

    def noting(scores, count):
        ranked = -np.sort(-scores, axis=1)
        margins.append((ranked[:, count - 1] - ranked[:, count]) / scores[np.isfinite(scores)].std())
        return best(scores, count)

    sizes = dict.fromkeys(("max_context", "prefill_chunk"), max(len(token_ids), 64))
    with REFERENCE.runtime(artifact, **sizes) as runtime, patch.object(moe, "_best", noting):
        logits = Driver(runtime).logits(token_ids, [len(token_ids)])
    return logits, np.min(margins, axis=0)

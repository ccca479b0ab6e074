"""A page of plain English, and a model's perplexity on it."""

from collections.abc import Sequence

import numpy as np

from ninfer_cli.engine.runtime import Runtime

PASSAGE = """\
The village stands at the mouth of a river, where the fresh water meets the sea. For hundreds of years the people \
who lived there made their living by fishing. They went out in small wooden boats before the sun came up, and they \
came back in the afternoon to sell what they had caught. In the winter, when the weather was too bad to leave the \
harbor, they stayed at home and repaired their nets.

Everything changed when the railway was built. For the first time, it was possible to reach the city in less than \
two hours, and fish that had been caught in the morning could be eaten there on the same day. Visitors began to \
arrive in the summer. Some of them liked the place so much that they decided to stay, and new houses were built on \
the hill behind the church.

Today there are only a few fishing boats left. Most people work in the shops, the hotels and the school, or they take \
the train to the city every morning. But the tide still comes in and goes out twice a day, as it always has. It is \
caused by the pull of the moon and the sun on the water of the oceans. When the tide is low, children walk across the \
sand to look for crabs under the rocks, and their parents tell them to come back before the water rises again.
"""
ABSURD_PERPLEXITY = 200
"""The smallest useful models score under 20. One that guesses scores the size of its vocabulary."""


def perplexity(runtime: Runtime, token_ids: Sequence[int]) -> float:
    """The perplexity of all tokens but the first, or NaN if a logit is."""
    logits = runtime.logits(token_ids[:-1])
    with np.errstate(all="ignore"):
        losses = [
            np.log(np.exp(row - row.max()).sum(dtype=np.float64)) + row.max() - row[token]
            for row, token in zip(logits, token_ids[1:], strict=True)
        ]
        return float(np.exp(np.mean(losses)))

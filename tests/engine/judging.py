"""The reference's logits, by which generated tokens are judged."""

from ninfer_cli.ops.batch import Sampling
from tests.support.backends import REFERENCE

GREEDY = Sampling()


def logits_before(artifact, prompt, tokens):
    """The row that each of `tokens` was sampled from, in a lone cold run."""
    with REFERENCE.runtime(artifact) as runtime:
        return runtime.logits([*prompt, *tokens[:-1]])[len(prompt) - 1 :]

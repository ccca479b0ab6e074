"""Generates with a runtime, for tests that compare two runtimes bit for bit."""

from ninfer_cli.ops.batch import Sampling
from tests.support.backends import finish

SAMPLING = Sampling(temperature=1.0, top_k=20, presence_penalty=0.5, seed=7, top_logprobs=3)
SAMPLES = 6


def answers(runtime, *prompts, samples=SAMPLES, copies=None, sampling=SAMPLING, **options):
    sequences = [runtime.add(prompt, sampling, samples, **options) for prompt in prompts]
    sequences[0].ngram = copies
    finish(runtime, *sequences)
    for sequence in sequences:
        assert min(sequence.tokens) >= 0
        runtime.release(sequence)
    return [(each.tokens, list(each.logprobs), each.reused, each.acceptance.accepted) for each in sequences]

"""Under `--spec auto` a seed gives the tokens and logprobs of plain decoding, bit for bit."""

import numpy as np
import pytest

from ninfer_cli.artifact.synthetic import config_27b, config_35b
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.batch import Sampling
from tests.support.backends import finish, gpu
from tests.support.random_models import random_artifact
from tests.support.shapes import NARROW_27B

pytestmark = pytest.mark.gpu

VOCABULARY, TOKENS = 8192, 1200
FAVOURED = tuple((token, 30.0) for token in range(5, 9))


def prompt_of(seed, length):
    return np.random.default_rng(seed).integers(VOCABULARY, size=length).tolist()


def sampling_of(seed):
    """Odd seeds choose among four tokens, so n-gram drafts are found, and some hit. The drafter misses and rests."""
    if seed % 2:
        return Sampling(1.0, top_k=20, top_p=0.95, seed=seed, biases=FAVOURED, top_logprobs=3)
    return Sampling(1.0 if seed else 0.0, presence_penalty=0.5, seed=seed, top_logprobs=3)


def answers(runtime):
    """Four lone requests, each with a second turn, and then five together that end at different times."""
    done = []
    for seed in range(4):
        prompt = prompt_of(seed, 2200)
        for _ in range(2):
            sequence = runtime.add(prompt, sampling_of(seed), TOKENS)
            end = len(prompt) + TOKENS // 2 + seed
            while len(sequence.tokens) < end:
                runtime.step()
            runtime.release(sequence, end)
            done.append(sequence)
            prompt = sequence.tokens + prompt_of(9, 30)
    together = [runtime.add(prompt_of(10 + at, 700 * at + 9), sampling_of(at), 100 * (1 + at)) for at in range(5)]
    for sequence in together:
        sequence.repeatable = True
    finish(runtime, *together)
    return done + together


def outcome(sequence):
    return sequence.reused, sequence.tokens, list(sequence.logprobs)[: len(sequence.tokens) - sequence.prompt_length]


@pytest.mark.parametrize(
    ("config", "drafter", "settings"),
    [
        (config_27b(layers=4), "dflash2", {}),
        (NARROW_27B, "mtp", {"kv_dtype": "int8"}),
        (config_35b(layers=4), "dflash", {}),
    ],
    ids=["dflash2", "mtp", "dflash"],
)
def test_long_runs_alone_over_two_turns_and_together(config, drafter, settings):
    artifact = random_artifact(config | {"vocab_size": VOCABULARY}, drafters=(drafter,))
    options = {"max_context": 4096, "slots": 5, "prefill_chunk": 64, "prefix_cache": True, **settings}
    with gpu().runtime(artifact, **options) as runtime:
        plain = answers(runtime)
    with gpu().runtime(artifact, speculation=Speculation("auto", ngram_min_match=4), **options) as runtime:
        assert runtime.drafter == drafter
        drafted = answers(runtime)
    counts = [(each.acceptance.accepted, each.acceptance.drafted) for each in drafted]
    assert 0 < sum(accepted for accepted, _ in counts) < sum(offered for _, offered in counts)
    for actual, expected in zip(drafted, plain, strict=True):
        assert outcome(actual) == outcome(expected)

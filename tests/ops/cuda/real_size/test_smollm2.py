"""Real weights on the GPU, against the reference on the same file."""

import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.engine.engine import Engine
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.golden.smollm2 import PASSAGE, converted
from tests.support.backends import GPU, REFERENCE, Driver
from tests.support.scores import divergences

pytestmark = pytest.mark.gpu

MAX_MEAN_KL = 0.005


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return converted("q4", tmp_path_factory.mktemp("smollm2"))


def test_it_names_the_capital_of_france(model):
    with Engine(model, backend="cuda", max_context=256, device_profile="off") as engine:
        answer = engine.generate("What is the capital of France?", greedy=True, max_new=32).read()
    print(f"answer: {answer!r}")
    assert "Paris" in answer


def test_its_predictions_are_those_of_the_reference(model):
    with Artifact.open(model) as artifact:
        ids = Tokenizer(artifact.resource).encode(PASSAGE)
        with REFERENCE.runtime(artifact) as runtime:
            expected = runtime.logits(ids)
        with GPU.runtime(artifact) as runtime:
            logits = {chunk: Driver(runtime).logits(ids, [chunk]) for chunk in (len(ids), 8, 1)}
    means = []
    for chunk, actual in logits.items():
        means.append(divergences(expected, actual).mean())
        print(f"{len(ids)} tokens in passes of {chunk}: mean KL divergence {means[-1]:.5f}")
    assert all(mean < MAX_MEAN_KL for mean in means)

"""A caller may change a sequence at a token that it has named, whatever is drafted."""

from dataclasses import replace

import pytest

from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.batch import Sampling
from tests.engine.toys import Oracle, following, toy_runtime
from tests.golden.models import VOCABULARY, seeded_artifact

PROMPT = [5, 9, 11]
LIMIT = 12


def continued(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(following(tokens))
    return tokens


def run(runtime, sequence, at_pause):
    while sequence.remaining:
        sampled = [token for _, token in runtime.step()]
        assert sequence.pause_after.isdisjoint(sampled[:-1])
        if sampled and sampled[-1] in sequence.pause_after:
            at_pause()
            sequence.pause_after = frozenset()
    runtime.release(sequence)
    return sequence.tokens


@pytest.mark.parametrize("spec", [None, "mtp", "dflash2"])
@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_tokens_are_forced_right_after_the_named_one(spec, count):
    before = continued(PROMPT, count)
    with toy_runtime(speculation=spec and Speculation(spec, 3)) as runtime:
        sequence = runtime.add(PROMPT, Sampling(), LIMIT, pause_after=before[-1:])
        tokens = run(runtime, sequence, lambda: runtime.extend(sequence, [7, 8], 5))
    assert tokens == continued([*before, 7, 8], 5)


@pytest.mark.parametrize("drafts", [False, True])
def test_another_sampling_holds_from_the_next_token(drafts):
    hot, count = Sampling(2, seed=5, repetition_penalty=1.5), 3
    cold = replace(hot, temperature=0)
    options = RuntimeOptions.of(backend="cpu", max_context=64, speculation=Speculation("ngram") if drafts else None)
    runtime = Runtime(seeded_artifact("qwen35"), options, VOCABULARY)
    unchanged = run(runtime, runtime.add(PROMPT, hot, LIMIT), None)
    before = unchanged[: len(PROMPT) + count]
    expected = run(runtime, runtime.add(before, cold, LIMIT - count), None)
    assert expected != unchanged

    sequence = runtime.add(PROMPT, hot, LIMIT, pause_after=before[-1:])
    sequence.ngram = Oracle(unchanged, 7, [7] * LIMIT) if drafts else None
    assert run(runtime, sequence, lambda: runtime.resample(sequence, cold)) == expected
    assert bool(sequence.acceptance.accepted) == drafts


def test_a_sequence_that_runs_ahead_cannot_be_changed():
    with toy_runtime() as runtime:
        sequence = runtime.add(PROMPT, Sampling(), LIMIT)
        runtime.step()
        with pytest.raises(ValueError, match="pause_after"):
            runtime.resample(sequence, Sampling(1))

"""Generation on real backends, judged by the reference's logits for the same tokens."""

import numpy as np
import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.ops.batch import NOT_FINITE, Sampling
from ninfer_cli.ops.reference.sampling import sample
from tests.engine.judging import GREEDY, logits_before
from tests.golden.models import CONFIGS, TOKEN_IDS, UNUSED_TOKEN, VOCABULARY, golden, seeded_artifact
from tests.support.backends import REFERENCE, finish


@pytest.mark.parametrize("name", CONFIGS)
def test_sequences_that_run_together_match_their_solo_runs(backend, name):
    artifact = seeded_artifact(name)
    prompts, limits = [TOKEN_IDS[:60], TOKEN_IDS[7:8], TOKEN_IDS[20:41], TOKEN_IDS[50:55]], [10, 4, 7, 5]
    with backend.runtime(artifact, slots=3, prefill_chunk=32) as runtime:
        sequences = [runtime.add(prompt, GREEDY, limit) for prompt, limit in zip(prompts, limits, strict=True)]
        answers = finish(runtime, sequences[0], sequences[1], sequences[2])
        runtime.release(sequences[1])
        answers += finish(runtime, sequences[3])
    assert [len(answer) for answer in answers] == limits
    for prompt, answer in zip(prompts, answers, strict=True):
        backend.assert_greedy(answer, logits_before(artifact, prompt, answer))


def test_forced_tokens_continue_a_sequence(backend):
    artifact, prompt, forced = seeded_artifact("qwen35"), TOKEN_IDS[:58], TOKEN_IDS[70:75]
    with backend.runtime(artifact) as runtime:
        sequence = runtime.add(prompt, GREEDY, 4)
        [first] = finish(runtime, sequence)
        runtime.extend(sequence, forced, 5)
        [second] = finish(runtime, sequence)
    assert sequence.tokens == prompt + first + forced + second
    assert (len(first), len(second)) == (4, 5)
    backend.assert_greedy(second, logits_before(artifact, prompt + first + forced, second))


def test_a_slot_released_with_a_pass_in_flight_serves_its_next_user(backend):
    artifact, prompt = seeded_artifact("qwen35"), TOKEN_IDS[30:36]
    with backend.runtime(artifact) as runtime:
        abandoned = runtime.add(TOKEN_IDS[:10], GREEDY, 50)
        while abandoned.remaining > 46:
            runtime.step()
        runtime.release(abandoned)
        [answer] = finish(runtime, runtime.add(prompt, GREEDY, 5))
    backend.assert_greedy(answer, logits_before(artifact, prompt, answer))


def test_a_nan_harms_neither_its_neighbour_nor_the_next_user_of_its_slot(backend):
    artifact = seeded_artifact("qwen35", poisoned=True)
    prompts = TOKEN_IDS[:9], TOKEN_IDS[40:43]
    with backend.runtime(artifact, slots=2) as runtime:
        poisoned = runtime.add([UNUSED_TOKEN, *TOKEN_IDS[:20]], GREEDY, 9)
        sequences = [runtime.add(prompt, GREEDY, 5) for prompt in prompts]
        failure, *answers = finish(runtime, poisoned, *sequences)
    assert failure == [NOT_FINITE]
    assert sequences[1].slot == poisoned.slot
    for prompt, answer in zip(prompts, answers, strict=True):
        backend.assert_greedy(answer, logits_before(artifact, prompt, answer))


def test_only_public_ids_are_sampled_and_penalties_start_afresh(backend):
    public, never_twice = 6, Sampling(presence_penalty=1000)
    with backend.runtime(seeded_artifact("llama"), tokenizer_size=public) as runtime:
        answers = []
        for limit in (3, public):
            sequence = runtime.add(TOKEN_IDS[:3], never_twice, limit)
            answers += finish(runtime, sequence)
            runtime.release(sequence)
    assert sorted(answers[1]) == list(range(public))
    assert answers[1][:3] == answers[0]


def test_samples_are_keyed_by_position_and_count_only_sampled_tokens():
    artifact, prompt = seeded_artifact("qwen35"), TOKEN_IDS[:12]
    sampling = Sampling(temperature=1.5, top_k=20, top_p=0.95, presence_penalty=1.5, frequency_penalty=0.5, seed=9)
    with REFERENCE.runtime(artifact, prefill_chunk=5) as runtime:
        [answer] = finish(runtime, runtime.add(prompt, sampling, 30))
    for index, logits in enumerate(logits_before(artifact, prompt, answer)):
        counts = np.bincount(np.array(answer[:index], int), minlength=VOCABULARY)
        assert answer[index] == sample(logits, counts, sampling, len(prompt) + index)


def test_logits_between_steps_disturb_nothing(backend):
    artifact, prompt = seeded_artifact("qwen35"), TOKEN_IDS[60:66]
    with backend.runtime(artifact, slots=2, prefill_chunk=8) as runtime:
        sequence = runtime.add(prompt, GREEDY, 7)
        while sequence.remaining > 4:
            runtime.step()
        backend.assert_logits(runtime.logits(TOKEN_IDS[:20]), golden("qwen35")["logits"][:20])
        finish(runtime, sequence)
    answer = sequence.tokens[len(prompt) :]
    backend.assert_greedy(answer, logits_before(artifact, prompt, answer))


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ([], "empty"),
        ([1, VOCABULARY], f"token id {VOCABULARY} is outside"),
        ([1, -1], "token id -1 is outside"),
        ([1.5], "whole numbers"),
        ([[1, 2]], "flat list"),
        ("text", "whole numbers"),
        ([1] * 101, "101 tokens, more than the context of 100"),
    ],
)
def test_bad_ids_get_one_line(ids, words):
    with REFERENCE.runtime(seeded_artifact("llama"), max_context=100) as runtime:
        with pytest.raises(NinferError, match=words):
            runtime.logits(ids)
        with pytest.raises(NinferError, match=words):
            runtime.add(ids, GREEDY, 1)
        assert runtime.logits([1]).shape == (1, VOCABULARY)


def test_a_prompt_that_fills_the_context_can_be_scored_but_not_continued():
    with REFERENCE.runtime(seeded_artifact("llama"), max_context=64) as runtime:
        assert len(runtime.logits(TOKEN_IDS[:64])) == 64
        with pytest.raises(NinferError, match="no room to answer"):
            runtime.add(TOKEN_IDS[:64], GREEDY, 1)


def test_logits_need_a_free_slot():
    with REFERENCE.runtime(seeded_artifact("llama")) as runtime:
        runtime.add([1], GREEDY, 5)
        runtime.step()
        with pytest.raises(NinferError, match="busy"):
            runtime.logits([1])


def test_a_closed_runtime_says_so():
    with REFERENCE.runtime(seeded_artifact("llama")) as runtime:
        runtime.close()
        for call in (runtime.step, lambda: runtime.logits([1]), lambda: runtime.add([1], GREEDY, 1)):
            with pytest.raises(NinferError, match="closed"):
                call()

"""What the runtime asks of a backend, and when."""

import random

import pytest

from ninfer_cli.ops.batch import Sampling
from tests.engine.toys import following, toy_runtime
from tests.golden.models import VOCABULARY
from tests.support.backends import finish

GREEDY = Sampling()


def test_decoding_runs_one_pass_ahead_but_never_past_the_limit():
    with toy_runtime(prefill_chunk=4) as runtime:
        runtime.add([5] * 10, GREEDY, 4)
        delivered = [len(runtime.step()) for _ in range(7)]
    assert delivered == [0, 0, 1, 1, 1, 1, 0]
    assert runtime.backend.events == [[4], [4], "read", [2], "read", "read", [1], [1], "read", [1], "read", "read"]


def test_prompts_share_passes_and_those_that_are_done_ride_along():
    with toy_runtime(prefill_chunk=8, slots=3) as runtime:
        finish(runtime, *(runtime.add([5] * length, GREEDY, limit) for length, limit in [(3, 3), (9, 2), (2, 3)]))
    assert runtime.backend.events == [[2, 3, 3], "read", [1, 1, 6], "read", [1, 1, 1], "read"]


def test_a_token_does_not_wait_for_another_prompt_to_be_queued():
    with toy_runtime(slots=2) as runtime:
        first = runtime.add([5], GREEDY, 9)
        runtime.step()
        runtime.step()
        runtime.add([5] * 100, GREEDY, 1)
        assert [sequence for sequence, _ in runtime.step()] == [first]
        assert [100] not in runtime.backend.events


def test_limits_are_cut_to_the_context():
    with toy_runtime(max_context=70) as runtime:
        sequence = runtime.add([5] * 60, GREEDY, 32_000)
        assert sequence.limit == 10
        assert len(finish(runtime, sequence)[0]) == 10
        runtime.extend(sequence, [1, 2], 5)
        assert sequence.limit == 0
        assert runtime.step() == []


def test_a_sequence_waits_for_pages():
    with toy_runtime(max_context=128, kv_capacity=128, slots=2) as runtime:
        first, second = runtime.add([5] * 70, GREEDY, 2), runtime.add([6], GREEDY, 2)
        finish(runtime, first)
        assert runtime.step() == []
        runtime.release(first)
        assert len(finish(runtime, second)[0]) == 2


def test_when_pages_run_out_the_youngest_gives_way_and_comes_back():
    with toy_runtime(max_context=192, kv_capacity=256, slots=2) as runtime:
        old, young = runtime.add([5] * 60, GREEDY, 100), runtime.add([6] * 60, GREEDY, 100)
        finish(runtime, old)
        assert (runtime.sequences(), runtime.occupancy().preemptions) == ([old], 1)
        assert young.remaining
        runtime.release(old)
        finish(runtime, young)
    assert all(young.tokens[index] == following(young.tokens[:index]) for index in range(60, 160))


def test_decoding_goes_on_during_a_long_prompt():
    with toy_runtime(max_context=4096, slots=2) as runtime:
        runtime.add([5], GREEDY, 100)
        runtime.step()
        long = runtime.add([6] * 2500, GREEDY, 1)
        runtime.step()
        assert (long.started, long.processed) == (True, 511)
        finish(runtime, long)
    assert runtime.backend.passes == [[1], *[[1, 511], [1]] * 4, [1, 456]]


def test_a_short_prompt_is_not_interrupted_for_sequences_that_have_been_decoding():
    with toy_runtime(max_context=4096, slots=3) as runtime:
        finish(runtime, *(riders := [runtime.add([5], GREEDY, 5), runtime.add([7], GREEDY, 5)]))
        for rider in riders:
            runtime.extend(rider, [], 100)
        finish(runtime, runtime.add([6] * 2000, GREEDY, 1))
    assert runtime.backend.passes[5:] == [*[[1, 1, 510]] * 3, [1, 1, 470]]
    assert all(each.tokens[at] == following(each.tokens[:at]) for each in riders for at in range(1, 10))


def test_chunks_with_riders_are_queued_one_ahead_until_the_prompt_ends():
    with toy_runtime(prefill_chunk=8, slots=2) as runtime:
        runtime.add([5], GREEDY, 9)
        runtime.step()
        finish(runtime, runtime.add([6] * 16, GREEDY, 1))
    assert runtime.backend.events[2:] == [[1, 7], [1, 7], "read", [1, 2], "read", "read"]


def test_decoding_never_takes_the_four_bit_activations_of_a_prompt():
    with toy_runtime(max_context=4096, slots=2, prefill_a4=True) as runtime:
        runtime.add([5], GREEDY, 100)
        runtime.step()
        finish(runtime, runtime.add([6] * 2500, GREEDY, 1))
    assert runtime.backend.passes == [[1], [1024], *[[1]] * 4, [1024], *[[1]] * 4, [452]]


def test_short_prompts_overtake_a_long_one_but_leave_it_half():
    with toy_runtime(prefill_chunk=16, slots=4) as runtime:
        finish(runtime, *(runtime.add([5] * length, GREEDY, 1) for length in (40, 6, 3, 7)))
    assert runtime.backend.passes == [[3, 5, 8], [1, 7, 8], [16], [8]]


def test_only_a_live_sequence_at_its_limit_can_be_extended():
    with toy_runtime() as runtime:
        sequence = runtime.add([5], GREEDY, 2)
        with pytest.raises(ValueError, match="only at its limit"):
            runtime.extend(sequence, [1], 1)
        runtime.release(sequence)
        with pytest.raises(ValueError, match="until released"):
            runtime.extend(sequence, [1], 1)


@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_gets_right_answers_and_leaks_nothing(seed):
    chance, live, delivered = random.Random(seed), [], 0
    with toy_runtime(max_context=192, kv_capacity=384, prefill_chunk=48, slots=4) as runtime:
        for _ in range(1500):
            if len(live) < 6 and chance.random() < 0.2:
                prompt = chance.choices(range(VOCABULARY), k=chance.randint(1, 150))
                live.append(runtime.add(prompt, GREEDY, chance.randint(0, 30)))
            if live and chance.random() < 0.1:
                dropped = live.pop(chance.randrange(len(live)))
                runtime.release(dropped)
                runtime.release(dropped)
            for sequence in live:
                if not sequence.remaining:
                    runtime.extend(sequence, [7] * chance.randint(0, 3), chance.randint(0, 5))
            for sequence, token in runtime.step():
                assert sequence in live
                assert token == sequence.tokens[-1] == following(sequence.tokens[:-1])
                delivered += 1
        for sequence in live:
            runtime.release(sequence)
        assert delivered > 1000

        left = runtime.occupancy()
        assert (left.running, left.waiting, left.pages_running, left.pages_cached) == (0, 0, 0, 0)


def test_64_sequences_decode_in_one_pass():
    with toy_runtime(slots=64, max_context=128) as runtime:
        sequences = [runtime.add([seed] * 3, GREEDY, 9) for seed in range(64)]
        finish(runtime, *sequences)
    assert [1] * 64 in runtime.backend.passes
    assert all(sequence.tokens[-1] == following(sequence.tokens[:-1]) for sequence in sequences)

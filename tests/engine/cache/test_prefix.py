"""What the prefix cache hits and keeps. The toy backend fails on any wrong page or state."""

import random

import pytest

from ninfer_cli.engine.cache.prefix import LADDER_TOKENS
from ninfer_cli.ops.batch import NOT_FINITE
from tests.engine.cache.prompts import GREEDY, OPENER, ask, text
from tests.engine.toys import following, toy_runtime
from tests.support.backends import finish


def cached_runtime(**options):
    return toy_runtime(**{"max_context": 4096, "prefix_cache": True, **options})


def turn(runtime, history, *breakpoints):
    return ask(runtime, history + OPENER, [*breakpoints, len(history)])


def test_a_turn_resumes_after_an_answer_that_is_sent_back_and_before_one_that_is_not():
    with cached_runtime() as runtime:
        history = text(100, 0)
        first = turn(runtime, history)
        assert first.reused == 0
        assert turn(runtime, first.tokens + text(20, 1)).reused == len(first.tokens) - 1
        assert turn(runtime, history + text(20, 2)).reused == 100
        assert turn(runtime, history).reused == 100


def test_the_step_queued_behind_a_stop_token_is_kept():
    with cached_runtime() as runtime:
        sequence = runtime.add(text(50, 0), GREEDY, 100)
        while len(sequence.tokens) < 60:
            runtime.step()
        runtime.release(sequence)
        assert ask(runtime, sequence.tokens + OPENER).reused == 60


@pytest.mark.parametrize("host_cache_mib", [0, 2])
def test_thirty_tool_rounds_flush_neither_their_own_turn_nor_another_chat(host_cache_mib):
    with cached_runtime(max_context=2048, kv_capacity=5120, host_cache_mib=host_cache_mib) as runtime:
        other, system = text(500, 1), text(200, 2)
        turn(runtime, other)
        question = history = system + text(40, 3)
        turn(runtime, history, 200)
        for index in range(30):
            history = history + text(50, 10 + index)
            assert turn(runtime, history, 200, 240).reused == len(history) - 50
        assert runtime.occupancy().evictions > 20
        assert turn(runtime, question + text(300, 4), 200).reused == 240
        assert turn(runtime, other + text(9, 5)).reused == 500


def test_many_short_requests_do_not_flush_a_long_chat():
    with cached_runtime(max_context=2048, kv_capacity=6400, snapshot_pages=12) as runtime:
        chat = text(1900, 0)
        turn(runtime, chat)
        for seed in range(1, 9):
            turn(runtime, text(50, seed))
        assert runtime.occupancy().evictions > 8
        assert turn(runtime, chat + text(30, 99)).reused == 1900


def test_a_chat_that_is_never_used_again_gives_way_in_the_end():
    with cached_runtime(max_context=2048, kv_capacity=3072) as runtime:
        turn(runtime, text(1900, 0))
        for seed in range(1, 60):
            turn(runtime, text(50, seed))
        assert turn(runtime, text(1900, 0)).reused == 0


@pytest.mark.parametrize("length", [960, 1000])
def test_chats_that_each_fill_the_device_take_turns_through_the_host(length):
    with cached_runtime(max_context=1024, kv_capacity=1024, host_cache_mib=4) as runtime:
        chats = [text(length, seed) for seed in range(2)]
        for chat in chats:
            turn(runtime, chat)
        for extra in (2, 5):
            for chat in chats:
                assert turn(runtime, chat + text(extra, 9)).reused >= length
        assert runtime.occupancy().host_pages_cached >= 15


def test_an_edit_far_back_resumes_from_the_snapshot_ladder():
    with cached_runtime(max_context=5 * LADDER_TOKENS) as runtime:
        history = text(4 * LADDER_TOKENS + 9, 0)
        ask(runtime, history, limit=1)
        assert ask(runtime, history[: 2 * LADDER_TOKENS + 100] + OPENER, limit=1).reused == 2 * LADDER_TOKENS


def test_a_document_that_two_prompts_share_is_there_for_the_third():
    with cached_runtime() as runtime:
        assert [turn(runtime, text(700, 0) + [seed] * 9).reused for seed in (5, 6, 7)] == [0, 0, 700]


@pytest.mark.parametrize("breakpoints", [[700], []])
def test_prompts_that_arrive_together_compute_what_they_share_once(breakpoints):
    with cached_runtime(slots=4) as runtime:
        sequences = [runtime.add(text(700, 0) + [seed] * 9, GREEDY, 3, breakpoints=breakpoints) for seed in (5, 6, 7)]
        finish(runtime, *sequences)
        assert [sequence.reused for sequence in sequences] == [0, 700, 700]
        assert runtime.occupancy().pages_running == 10 + 3 * 2


def test_a_model_without_state_resumes_anywhere():
    with cached_runtime(snapshot_pages=0) as runtime:
        prompt = text(300, 0)
        ask(runtime, prompt)
        assert [ask(runtime, prompt[:cut] + OPENER).reused for cut in (7, 128, 299)] == [7, 128, 299]
        assert ask(runtime, prompt).reused == 299


def test_a_request_can_keep_out_of_the_cache():
    with cached_runtime() as runtime:
        ask(runtime, text(100, 0), [90], reuse=False)
        assert ask(runtime, text(100, 0), [90]).reused == 0
        assert ask(runtime, text(100, 0), [90], reuse=False).reused == 0


def test_a_cancelled_prefill_is_not_lost():
    with cached_runtime(prefill_chunk=100) as runtime:
        sequence = runtime.add(text(1000, 0), GREEDY, 5)
        runtime.step()
        runtime.release(sequence)
        assert ask(runtime, text(1000, 0)).reused == 200


def test_a_preempted_sequence_resumes_from_the_host():
    with cached_runtime(max_context=192, kv_capacity=256, slots=2, host_cache_mib=1) as runtime:
        old, young = runtime.add(text(60, 0), GREEDY, 100), runtime.add(text(60, 1), GREEDY, 100)
        finish(runtime, old)
        runtime.release(old)
        finish(runtime, young)
        assert runtime.occupancy().preemptions == 1
        assert sum(map(sum, runtime.backend.passes)) == 2 * 159


@pytest.mark.parametrize("released_first", [False, True])
def test_a_state_that_went_bad_is_forgotten_with_its_source(released_first):
    with cached_runtime() as runtime:
        turn(runtime, text(100, 0))
        failing = runtime.add(text(100, 0) + text(50, 1), GREEDY, 9, breakpoints=[140])
        while len(failing.tokens) < 152:
            runtime.step()
        runtime.backend.choose = lambda slot, tokens: NOT_FINITE
        runtime.step()
        if released_first:
            runtime.release(failing)
        while runtime.busy:
            runtime.step()
        del runtime.backend.choose
        assert ask(runtime, failing.tokens + OPENER).reused == 0


@pytest.mark.parametrize(("snapshot_pages", "host_cache_mib"), [(3, 0), (3, 1), (0, 0), (0, 1), (9, 1), (20, 1)])
def test_random_traffic_in_a_small_pool_is_right_and_leaks_nothing(snapshot_pages, host_cache_mib):
    chance, live, known, finished, reused = random.Random(snapshot_pages), [], [[]], 0, 0
    sizes = {"max_context": 400, "kv_capacity": 640, "prefill_chunk": 96, "slots": 4}
    with cached_runtime(snapshot_pages=snapshot_pages, host_cache_mib=host_cache_mib, **sizes) as runtime:
        for _ in range(2500):
            if len(live) < 6 and chance.random() < 0.2:
                start = chance.choice(known[-8:])[: chance.choice([70, 300, 300])]
                prompt = start * (chance.random() < 0.8) + text(chance.randint(1, 90), chance.random())
                live.append(runtime.add(prompt, GREEDY, chance.randint(1, 90), breakpoints=[70, len(prompt) - 1]))
            for sequence, token in runtime.step():
                assert token == sequence.tokens[-1] == following(sequence.tokens[:-1])
            for sequence in list(live):
                if not sequence.remaining and chance.random() < 0.2:
                    runtime.extend(sequence, [7] * chance.randint(0, 3), chance.randint(0, 5))
                elif not sequence.remaining or chance.random() < 0.003:
                    runtime.release(sequence)
                    live.remove(sequence)
                    known.append(sequence.tokens)
                    finished, reused = finished + 1, reused + sequence.reused
        for sequence in live:
            runtime.release(sequence)
        left = runtime.occupancy()
        assert finished > 60
        assert left.preemptions > 0
        assert (reused > 0) == (snapshot_pages < 20)
        assert (left.running, left.waiting, left.pages_running) == (0, 0, 0)
        for key in list(runtime._cache._entries):
            runtime._cache.forget(key)
        assert (runtime.occupancy().pages_cached, runtime.occupancy().host_pages_cached) == (0, 0)

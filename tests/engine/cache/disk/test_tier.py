"""What the disk tier writes and restores, and when. The toy backend fails on any wrong page or state."""

import random
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from ninfer_cli.engine.cache.disk import backlog, staging, tier
from ninfer_cli.engine.cache.disk.backlog import Backlog
from ninfer_cli.engine.cache.prefix import SUPERSEDED, UNSALTED, Entry
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.batch import NOT_FINITE
from tests.engine.cache.disk.entries import CHAT, stored
from tests.engine.cache.disk.runtimes import GREEDY, PAGE_BYTES, ask, files, held_up, settle, toy_on_disk
from tests.engine.cache.prompts import OPENER, text
from tests.engine.toys import following
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("sizes", "buffers"),
    [
        ({}, 24),
        ({"host_cache_mib": 0, "max_context": 768, "kv_capacity": 960}, 4),
        ({"host_cache_mib": 1, "max_context": 768, "kv_capacity": 768, "snapshot_pages": 9}, 4),
    ],
    ids=["roomy", "no host pool", "snapshots on the host"],
)
def test_a_conversation_resumes_after_a_restart_where_it_would_have_without(folder, monkeypatch, sizes, buffers):
    monkeypatch.setattr(staging, "MAX_PAGES", buffers)
    with toy_on_disk(folder, **sizes) as runtime:
        first = ask(runtime, CHAT + OPENER)
    with toy_on_disk(folder, **sizes) as runtime:
        assert ask(runtime, first.tokens + OPENER).reused == len(first.tokens) - 1
        assert sum(map(sum, runtime.backend.passes)) == 4 + 4
        stats = runtime.occupancy()
    assert (stats.disk_restores, stats.disk_restored_tokens, stats.disk_failures) == (1, 707, 0)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("disk")]


def test_only_a_prompt_that_holds_all_of_an_entry_resumes_from_its_snapshot(folder):
    with toy_on_disk(folder) as runtime:
        ask(runtime, CHAT + OPENER, breakpoints=[300, 700])
    with toy_on_disk(folder) as runtime:
        prompts = (CHAT[:299] + OPENER, CHAT[:300], CHAT[:699] + OPENER, CHAT + text(9, 1))
        assert [ask(runtime, prompt, limit=1).reused for prompt in prompts] == [0, 0, 300, 700]


def test_a_model_without_state_resumes_anywhere_and_keeps_one_entry_a_conversation(folder):
    stored(folder, CHAT[:300], CHAT, snapshot_pages=0)
    assert len(files(folder, ".entry")) == 1
    for prompt, reused in ((CHAT[:100] + OPENER, 100), (CHAT[:640] + OPENER, 640), (CHAT, 699)):
        with toy_on_disk(folder, snapshot_pages=0) as runtime:
            assert ask(runtime, prompt, limit=1).reused == reused


def test_without_restore_it_is_only_written(folder):
    stored(folder, CHAT, restore=False)
    for restore in (False, True):
        with toy_on_disk(folder, restore=restore) as runtime:
            assert ask(runtime, CHAT + OPENER).reused == 700 * restore


def test_what_memory_has_evicted_comes_back(folder):
    with toy_on_disk(folder, max_context=1024, kv_capacity=1024) as runtime:
        for prompt in (CHAT, text(800, 1)):
            ask(runtime, prompt, limit=1)
            settle(runtime)
        assert runtime.occupancy().evictions == 1
        assert ask(runtime, CHAT + OPENER).reused == 700


def test_each_turn_writes_only_its_new_pages_even_after_a_restart(folder):
    history, written = text(1290, 0), []
    for _ in range(2):
        with toy_on_disk(folder) as runtime:
            for _ in range(2):
                before = sum(path.stat().st_size for path in files(folder, ".pages"))
                history = ask(runtime, history + text(319, len(history)), limit=1).tokens
                settle(runtime)
                written.append((sum(path.stat().st_size for path in files(folder, ".pages")) - before) // PAGE_BYTES)
    assert written == [25 + 1 + 3, *[5 + 1 + 3] * 3]


def test_a_page_that_fills_after_it_was_written_is_written_again(folder):
    with toy_on_disk(folder, slots=2) as runtime:
        growing = runtime.add(CHAT[:305], GREEDY, 1, breakpoints=[300])
        eventually(lambda: not runtime.busy, runtime.step)
        assert ask(runtime, CHAT[:300] + OPENER).reused == 300
        assert settle(runtime).disk_entries == 1
        runtime.extend(growing, text(400, 1), 1)
        eventually(lambda: not runtime.busy, runtime.step)
    with toy_on_disk(folder) as runtime:
        assert ask(runtime, growing.tokens).reused == 706


def test_conversations_that_began_alike_share_those_pages_again(folder):
    chats = [text(640, 0) + text(300, seed) for seed in (1, 2)]
    with toy_on_disk(folder) as runtime:
        for chat in chats:
            ask(runtime, chat, breakpoints=[640], limit=1)
    with toy_on_disk(folder, slots=2) as runtime:
        sequences = [runtime.add(chat + OPENER, GREEDY, 1) for chat in chats]
        eventually(lambda: not runtime.busy, runtime.step)
        assert [sequence.reused for sequence in sequences] == [940, 940]
        assert runtime.occupancy().pages_running == 14 + 4 + 2


def test_prompts_that_arrive_together_read_once(folder):
    stored(folder, CHAT)
    with toy_on_disk(folder, slots=3) as runtime:
        sequences = [runtime.add([*CHAT, seed], GREEDY, 2) for seed in range(3)]
        eventually(lambda: not runtime.busy, runtime.step)
        assert ([sequence.reused for sequence in sequences], runtime.occupancy().disk_restores) == ([700] * 3, 1)


def test_decoding_goes_on_and_others_overtake_during_a_restore_but_leave_it_a_slot(folder, monkeypatch):
    stored(folder, CHAT)
    with toy_on_disk(folder, slots=2) as runtime:
        with held_up(monkeypatch, "read_page"):
            waiting, first, second = (runtime.add(each, GREEDY, 30) for each in (CHAT + OPENER, [5], [6]))
            eventually(lambda: not first.remaining, runtime.step)
            assert (waiting.started, second.started, runtime.busy) == (False, False, True)
        eventually(lambda: not waiting.remaining, runtime.step)
    assert waiting.reused == 700


def test_decoding_goes_on_during_a_write_and_may_take_its_pages(folder, monkeypatch):
    with toy_on_disk(folder, max_context=1024, kv_capacity=1024) as runtime:
        with held_up(monkeypatch, "write_page") as writing:
            ask(runtime, CHAT, limit=1)
            settle(runtime, writing.is_set)
            ask(runtime, text(900, 1), limit=100, reuse=False)
        assert settle(runtime).disk_failures == 0
    assert files(folder) == []


def test_cancelling_during_a_restore_frees_everything(folder, monkeypatch):
    stored(folder, CHAT)
    with toy_on_disk(folder, max_context=1024, kv_capacity=1024) as runtime:
        with held_up(monkeypatch, "read_page") as reading:
            sequence = runtime.add(CHAT + OPENER, GREEDY, 5)
            eventually(reading.is_set, runtime.step)
            assert runtime.occupancy().pages_running == 11 + 3
            runtime.release(sequence)
            assert (runtime.occupancy().pages_running, runtime.occupancy().entries, runtime.busy) == (0, 0, False)
            other = runtime.add(text(500, 1), GREEDY, 400)
            runtime.step()
        eventually(lambda: not other.remaining, runtime.step)
        runtime.release(other)
        assert other.tokens[-1] == following(other.tokens[:-1])
        assert ask(runtime, CHAT + OPENER).reused == 700


def test_a_restore_gives_way_to_a_running_sequence_that_needs_pages(folder, monkeypatch):
    stored(folder, CHAT)
    with toy_on_disk(folder, max_context=1024, kv_capacity=1024, slots=2) as runtime, held_up(monkeypatch, "read_page"):
        running, waiting = runtime.add([5], GREEDY, 400), runtime.add(CHAT + OPENER, GREEDY, 2)
        eventually(lambda: not running.remaining, runtime.step)
        runtime.release(running)
        eventually(lambda: not waiting.remaining, runtime.step)
        assert (waiting.reused, runtime.occupancy().disk_failures) == (0, 0)


def test_pages_that_a_restore_holds_on_the_host_still_need_room_on_the_device(folder, monkeypatch):
    system = text(640, 0)
    stored(folder, system, system + text(100, 1))
    with toy_on_disk(folder, max_context=1024, kv_capacity=1024, host_cache_mib=2, slots=3) as runtime:
        assert ask(runtime, system + OPENER).reused == 640
        ask(runtime, text(1000, 2), reuse=False)
        with held_up(monkeypatch, "read_page"):
            prompts = (text(150, 3), system + text(100, 1) + OPENER, [*system, 9])
            sequences = [runtime.add(prompt, GREEDY, 1) for prompt in prompts]
            eventually(lambda: not sequences[0].remaining, runtime.step)
            assert [sequence.started for sequence in sequences] == [True, False, False]
        runtime.release(sequences[0])
        eventually(lambda: not runtime.busy, runtime.step)
        assert [sequence.reused for sequence in sequences] == [0, 740, 640]


def test_a_restore_that_has_no_room_for_its_snapshot_leaves_memory_to_serve(folder):
    stored(folder, CHAT)
    with toy_on_disk(folder, max_context=768, kv_capacity=768) as runtime:
        ask(runtime, CHAT[:100], limit=1)
        assert ask(runtime, CHAT + OPENER).reused == 100


def test_a_disk_that_hangs_costs_a_miss_and_its_readers_keep_their_memory(folder, monkeypatch, caplog):
    stored(folder, CHAT)
    with held_up(monkeypatch, "read_page") as reading, toy_on_disk(folder) as runtime:
        runtime.backend.close = lambda: pytest.fail("the host pages were freed under a reader")
        sequence = runtime.add(CHAT + OPENER, GREEDY, 2)
        eventually(reading.is_set, runtime.step)
        monkeypatch.setattr(tier, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 999))
        monkeypatch.setattr(tier, "JOIN_SECONDS", 0)
        eventually(lambda: not sequence.remaining, runtime.step)
        assert sequence.reused == 0
    assert "the disk is too slow" in caplog.text
    eventually(lambda: not any(thread.name.startswith("disk") for thread in threading.enumerate()))


def test_a_stop_saves_running_sequences_and_gives_up_at_its_limit(folder, monkeypatch):
    with toy_on_disk(folder) as runtime:
        sequence = runtime.add(CHAT, GREEDY, 100)
        eventually(lambda: len(sequence.tokens) == 720, runtime.step)
    with toy_on_disk(folder) as runtime:
        assert ask(runtime, sequence.tokens + OPENER, limit=1).reused == 720
        kept = set(files(folder))
        runtime.add(text(900, 1), GREEDY, 9)
        runtime.step()
        monkeypatch.setattr(tier, "FLUSH_SECONDS", 0)
        monkeypatch.setattr(runtime._disk.tasks, "run", lambda timeout: None)
    assert set(files(folder)) == kept


@pytest.mark.parametrize("snapshot_pages", [0, 3])
@pytest.mark.parametrize("released_first", [False, True])
def test_a_state_that_went_bad_leaves_nothing_on_disk_nor_its_source(folder, snapshot_pages, released_first):
    stored(folder, CHAT, snapshot_pages=snapshot_pages)
    with toy_on_disk(folder, snapshot_pages=snapshot_pages) as runtime:
        prompt = CHAT[: 700 if snapshot_pages else 500] + text(400, 1)
        failing = runtime.add(prompt, GREEDY, 9, breakpoints=[len(prompt) - 10])
        eventually(lambda: len(failing.tokens) == len(prompt) + 2, runtime.step)
        assert failing.reused
        runtime.backend.choose = lambda slot, tokens: NOT_FINITE
        runtime.step()
        if released_first:
            runtime.release(failing)
            runtime.poll()
        eventually(lambda: not runtime.busy, runtime.step)
    assert files(folder) == []


def entry(length):
    return Entry(UNSALTED + np.zeros(length, np.int32).tobytes(), [], [], None)


def taken(queue, now, stopping=False, size=0):
    lengths = []
    while found := queue.take(now, stopping):
        lengths.append(len(found.tokens))
        queue.done(size)
    return lengths


def test_large_gains_are_written_at_once_smaller_ones_after_a_delay_and_the_last_few_at_shutdown():
    queue = Backlog(lambda entry: len(entry.tokens), 37, 1 << 30, now=0)
    entries = {length: entry(length) for length in (*range(40, 60), 300, 400, 500, 37 * 64)}
    for each in entries.values():
        queue.offer(each)
    assert (taken(queue, 0), taken(queue, backlog.DELAY_SECONDS - 1), queue.pending) == ([37 * 64], [], 3)
    entries[400].priority, entries[500].forgotten = SUPERSEDED, True
    assert (taken(queue, backlog.DELAY_SECONDS), queue.pending) == ([300], 0)
    assert (taken(queue, 99, stopping=True), queue.pending) == (list(range(44, 60)), 0)


def test_a_day_of_heavy_traffic_writes_only_the_allowance():
    queue, size, lengths = Backlog(lambda entry: len(entry.tokens), 37, 1 << 30, now=0), 1 << 30, []
    for now in range(0, 86_400, 30):
        queue.offer(entry(300))
        queue.offer(entry(5000))
        lengths += taken(queue, now, size=size)
    assert len(lengths) == pytest.approx(64 + 4 * 64, abs=2)
    assert 0 < lengths.count(300) <= 17


@pytest.mark.parametrize(
    ("snapshot_pages", "host_cache_mib", "speculation"), [(3, 0, None), (0, 1, None), (9, 1, None), (3, 1, "mtp")]
)
def test_random_traffic_over_restarts_is_right_and_leaks_nothing(
    folder, monkeypatch, snapshot_pages, host_cache_mib, speculation
):
    monkeypatch.setattr(backlog, "MIN_GAIN", 32)
    chance, known, restores = random.Random(snapshot_pages), [[]], 0
    options = {
        "max_context": 448,
        "kv_capacity": 768,
        "prefill_chunk": 96,
        "slots": 4,
        "snapshot_pages": snapshot_pages,
    }
    options |= {"host_cache_mib": host_cache_mib, "speculation": speculation and Speculation(speculation)}
    for _ in range(3):
        with toy_on_disk(folder, pages=150, **options) as runtime:
            live = []
            if known[-1]:
                assert ask(runtime, known[-1] + OPENER).reused >= len(known[-1]) - 1
            for _ in range(350):
                if len(live) < 6 and chance.random() < 0.2:
                    start = chance.choice(known[-12:])[: chance.choice([70, 300, 300])]
                    prompt = start * (chance.random() < 0.8) + text(chance.randint(1, 90), chance.random())
                    breakpoints, reuse = [70, len(prompt) - 1], chance.random() < 0.9
                    live.append(
                        runtime.add(prompt, GREEDY, chance.randint(1, 30), breakpoints=breakpoints, reuse=reuse)
                    )
                for sequence in {sequence for sequence, _ in runtime.step()}:
                    assert sequence.tokens[-1] == following(sequence.tokens[:-1])
                for sequence in [each for each in live if not each.remaining or chance.random() < 0.01]:
                    runtime.release(sequence)
                    live.remove(sequence)
                    known.append(sequence.tokens)
                    if chance.random() < 0.3 and not runtime.busy:
                        settle(runtime)
            for sequence in live:
                runtime.release(sequence)
            eventually(lambda: not runtime.busy, runtime.step)
            left = settle(runtime)
            assert (left.running, left.waiting, left.pages_running, left.disk_failures) == (0, 0, 0, 0)
            for key in list(runtime._cache._entries):
                runtime._cache.forget(key)
            assert (runtime.occupancy().pages_cached, runtime.occupancy().host_pages_cached) == (0, 0)
            known.append(ask(runtime, text(200, chance.random())).tokens)
            restores += left.disk_restores
        assert sum(path.stat().st_size for path in files(folder)) <= 150 * PAGE_BYTES
    assert restores >= 2

"""Requests share cached prefixes, in every tier, only when their salts are equal."""

import struct
import zlib

import numpy as np
import pytest

from tests.engine.cache.disk.runtimes import GREEDY, ask, files, settle, toy_on_disk
from tests.engine.toys import toy_runtime
from tests.support.waiting import eventually

CHAT = np.random.default_rng(0).integers(1, 100, 700).tolist()
SALTS = (None, "alice's secret", "bob's secret", "", "half an emoji \ud83d")

with_and_without_state = pytest.mark.parametrize("snapshot_pages", [0, 3])


def reused(runtime, prompt):
    return [ask(runtime, prompt, limit=1, salt=salt).reused for salt in SALTS]


@with_and_without_state
@pytest.mark.parametrize("spills", [False, True], ids=["device", "host"])
def test_memory_serves_only_the_same_salt(snapshot_pages, spills):
    sizes = {"max_context": 1024, "kv_capacity": 1024 if spills else 8192, "host_cache_mib": 8}
    with toy_runtime(snapshot_pages, prefix_cache=True, **sizes) as runtime:
        assert reused(runtime, CHAT) == [0] * len(SALTS)
        assert bool(runtime.occupancy().host_pages_cached) == spills
        assert reused(runtime, [*CHAT, 1]) == [700] * len(SALTS)


@with_and_without_state
def test_the_disk_serves_only_the_same_salt_and_never_holds_it(folder, snapshot_pages):
    for turn, salt in enumerate(SALTS, 1):
        with toy_on_disk(folder, snapshot_pages=snapshot_pages) as runtime:
            assert ask(runtime, CHAT, limit=1, salt=salt).reused == 0
            assert settle(runtime).disk_entries == turn
    assert not any(b"secret" in path.read_bytes() for path in files(folder))
    with toy_on_disk(folder, snapshot_pages=snapshot_pages) as runtime:
        assert reused(runtime, [*CHAT, 1]) == [700] * len(SALTS)
        assert runtime.occupancy().disk_restores == len(SALTS)


def test_an_unsalted_entry_has_the_bytes_that_it_had_before_there_were_salts(folder):
    with toy_on_disk(folder) as runtime:
        ask(runtime, CHAT, limit=1)
    [path] = files(folder, ".entry")
    data, key = path.read_bytes(), bytes.fromhex(path.parent.name.removeprefix("ninfer-kv1-"))
    start = b"NINKVE\0\1" + key + struct.pack("<II700i", 700, 3, *CHAT)
    assert (data[: len(start)], len(data)) == (start, len(start) + (11 + 3) * 24 + 4)
    assert data[-4:] == struct.pack("<I", zlib.crc32(data[:-4]))


def test_prompts_that_arrive_together_wait_only_for_one_with_their_salt():
    with toy_runtime(prefix_cache=True, max_context=1024, slots=3, prefill_chunk=128) as runtime:
        sequences = [runtime.add([*CHAT, end], GREEDY, 1, salt=salt) for end, salt in enumerate("aba")]
        runtime.step()
        assert [sequence.started for sequence in sequences] == [True, True, False]
        eventually(lambda: not runtime.busy, runtime.step)
        assert [sequence.reused for sequence in sequences] == [0, 0, 700]


def test_another_salt_s_prompt_does_not_decide_where_a_snapshot_is_saved():
    with toy_runtime(prefix_cache=True, max_context=1024, kv_capacity=8192) as runtime:
        prompts = zip(("a", "b", "b", "b"), ([*CHAT, end] for end in range(4)), strict=True)
        assert [ask(runtime, prompt, salt=salt).reused for salt, prompt in prompts] == [0, 0, 0, 700]

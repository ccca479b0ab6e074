"""What the runtime asks of a backend, and when."""

import random
from contextlib import closing, suppress

import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.ops.batch import LAST_SAMPLED, PAGE_TOKENS, Sampling
from ninfer_cli.ops.reference import ReferenceBackend
from tests.golden.models import VOCABULARY, seeded_artifact
from tests.support.backends import finish

GREEDY = Sampling()
ARTIFACT = seeded_artifact("llama")


def following(tokens):
    """A toy model whose answer depends on every token and its place."""
    return sum(index * token for index, token in enumerate(tokens, 1)) % (VOCABULARY - 1)


class ToyBackend(ReferenceBackend):
    """Keeps token ids in its KV pages, holds the engine to the protocol, and logs passes and reads."""

    def __init__(self, limits):
        super().__init__(limits)
        self.limits, self.events, self.unread, self.cache, self.last = limits, [], [], {}, {}

    def start(self, pages, progress):
        self.pages = pages

    def open_slot(self, slot, sampling):
        assert 0 <= slot < self.limits.slots
        self.last[slot] = None

    def submit(self, batch):
        assert 0 < sum(len(span.tokens) for span in batch) <= self.limits.pass_tokens
        assert len({span.slot for span in batch}) == len(batch)
        assert len(self.unread) < 2
        self.events.append([len(span.tokens) for span in batch])
        tokens = [token for span in batch for token in self._run_span(span)]
        self.unread.append(tokens)

        def read():
            assert self.unread.pop(0) is tokens
            self.events.append("read")
            return tokens

        return read

    def _run_span(self, span):
        end = span.start + len(span.tokens)
        assert len(span.pages) == -(-end // PAGE_TOKENS)
        assert span.pages.max() < self.pages
        pages = span.pages.tolist()
        places = [(pages[index // PAGE_TOKENS], index % PAGE_TOKENS) for index in range(end)]
        for place, token in zip(places[span.start :], span.tokens, strict=True):
            self.cache[place] = self.last[span.slot] if token == LAST_SAMPLED else token
        if span.sample:
            self.last[span.slot] = following(self.cache[place] for place in places)
            yield self.last[span.slot]


def toy_runtime(**options):
    options = RuntimeOptions(**{"max_context": 256, "kv_headroom_mib": 0, **options})
    return closing(Runtime(ARTIFACT, options, VOCABULARY, make_backend=ToyBackend))


def test_decoding_runs_one_pass_ahead_but_never_past_the_limit():
    with toy_runtime(prefill_chunk=4) as runtime:
        runtime.add([5] * 10, GREEDY, 4)
        delivered = [len(runtime.step()) for _ in range(7)]
    assert delivered == [0, 0, 1, 1, 1, 1, 0]
    assert runtime.backend.events == [[4], [4], "read", [2], "read", "read", [1], [1], "read", [1], "read", "read"]


def test_prompts_share_passes_and_then_decode_together():
    with toy_runtime(prefill_chunk=8, slots=3) as runtime:
        finish(runtime, *(runtime.add([5] * length, GREEDY, limit) for length, limit in [(3, 3), (9, 2), (2, 3)]))
    assert runtime.backend.events == [[3, 5], "read", [4, 2], "read", [1, 1, 1], [1, 1], "read", "read"]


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


def test_extending_into_a_full_cache_is_refused_and_can_be_tried_again():
    with toy_runtime(max_context=128, kv_capacity=128, slots=2) as runtime:
        first, second = runtime.add([5] * 60, GREEDY, 2), runtime.add([6], GREEDY, 2)
        finish(runtime, first, second)
        with pytest.raises(NinferError, match="KV cache is full"):
            runtime.extend(first, [1, 2, 3], 1)
        runtime.release(second)
        runtime.extend(first, [1, 2, 3], 1)
        assert finish(runtime, first) == [[following(first.tokens[:65])]]


def test_only_a_live_sequence_at_its_limit_can_be_extended():
    with toy_runtime() as runtime:
        sequence = runtime.add([5], GREEDY, 2)
        with pytest.raises(ValueError, match="delivered its limit"):
            runtime.extend(sequence, [1], 1)
        runtime.release(sequence)
        with pytest.raises(ValueError, match="not released"):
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
                    with suppress(NinferError):  # The cache may be full.
                        runtime.extend(sequence, [7] * chance.randint(0, 3), chance.randint(0, 5))
            for sequence, token in runtime.step():
                assert sequence in live
                assert token == sequence.tokens[-1] == following(sequence.tokens[:-1])
                delivered += 1
        for sequence in live:
            runtime.release(sequence)
        assert delivered > 1000

        # These start only if every page, and then every slot, is free.
        for count, length in (2, 190), (4, 10):
            sequences = [runtime.add([5] * length, GREEDY, 2) for _ in range(count)]
            assert [len(answer) for answer in finish(runtime, *sequences)] == [2] * count
            for sequence in sequences:
                runtime.release(sequence)

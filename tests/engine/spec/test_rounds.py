"""What rounds the runtime asks for. The toy backend fails on any broken rule, wrong page or wrong state."""

import random
from contextlib import closing

import numpy as np
import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.engine.spec.config import Acceptance, SpecConfig, Speculation
from ninfer_cli.ops.batch import NOT_FINITE, Sampling, drafted
from tests.engine.cache.prompts import ask, text
from tests.engine.toys import ARTIFACT, Oracle, Toy, drafting_artifact, following, toy_runtime
from tests.golden.models import VOCABULARY, seeded_artifact
from tests.support.backends import finish
from tests.support.matchers import RuleMatcher

GREEDY = Sampling()
MTP = Speculation("mtp", ngram_draft_tokens=0)
NGRAM = Speculation("ngram")


def repeating(tokens):
    """Often what followed the last token where it first stood, so that n-grams match, and some fail."""
    first = tokens.index(tokens[-1])
    return tokens[first + 1] if first + 1 < len(tokens) and following(tokens) % 16 else following(tokens)


def continued(prompt, count):
    return prompt + Toy.foresee(Toy, None, prompt, count)


def test_a_round_is_alone_in_the_queue_and_never_passes_the_limit():
    with toy_runtime(speculation=MTP, prefill_chunk=4) as runtime:
        sequence = runtime.add([5] * 6, GREEDY, 11)
        assert [len(runtime.step()) for _ in range(6)] == [0, 1, 4, 4, 2, 0]
    assert runtime.backend.events == [[4], [2], "read", "read", [4], "read", [4], "read", [4], "read"]
    assert runtime.backend.proposals == [0, 3, 3, 3, 3]
    assert sequence.acceptance == Acceptance(3, 7, 7, [3, 2, 2])
    assert sequence.tokens == continued([5] * 6, 11)


@pytest.mark.parametrize(("batch", "width"), [(8, 8), (9, 7), (20, 3), (32, 2), (33, 1)])
def test_rounds_shorten_as_the_batch_grows(batch, width):
    with toy_runtime(speculation=Speculation("dflash"), slots=40) as runtime:
        sequences = [runtime.add([token], GREEDY, 1) for token in range(batch)]
        finish(runtime, *sequences)
        for sequence in sequences:
            runtime.extend(sequence, [], 20)
        runtime.step()
        runtime.step()
    assert runtime.backend.passes[-2:] == [[width] * batch] * 2


@pytest.mark.parametrize("context", [64, 70, 128])
@pytest.mark.parametrize(
    "speculation", [Speculation("mtp"), Speculation("dflash2", 15), NGRAM], ids=lambda each: each.kind
)
def test_sequences_fill_a_pool_of_exactly_one_context(speculation, context):
    with toy_runtime(speculation=speculation, max_context=context, kv_capacity=context, slots=2) as runtime:
        sequences = [runtime.add([token] * length, GREEDY, 999) for token, length in [(5, 9), (6, context - 2)]]
        for sequence in sequences:
            truth = continued(sequence.tokens, sequence.limit)
            sequence.ngram = Oracle(truth, 15, [15, 2] * 20)
            finish(runtime, sequence)
            runtime.release(sequence)
            assert (len(truth), sequence.tokens) == (context, truth)
    assert sequences[0].acceptance.accepted > context / 2


@pytest.mark.parametrize("kept", range(1, 5))
@pytest.mark.parametrize("snapshot_pages", [0, 3])
def test_a_release_cuts_the_latest_round(kept, snapshot_pages):
    with toy_runtime(snapshot_pages, speculation=MTP, prefix_cache=True) as runtime:
        sequence = runtime.add(text(61, 0), GREEDY, 50)
        runtime.step()
        runtime.step()
        runtime.release(sequence, 62 + kept)
        assert sequence.tokens == continued(text(61, 0), 1 + kept)
        assert sequence.acceptance.accepted == sum(sequence.acceptance.by_position) == min(kept, 3)
        assert ask(runtime, [*sequence.tokens, 1, 2]).reused == 62 + min(kept, 3)


def test_a_release_that_comes_too_late_to_cut_saves_nothing_wrong():
    with toy_runtime(speculation=MTP, prefix_cache=True, slots=2) as runtime:
        sequence = runtime.add(text(61, 0), GREEDY, 5)
        finish(runtime, sequence)
        ask(runtime, [7])
        whole = list(sequence.tokens)
        runtime.release(sequence, 63)
        assert [ask(runtime, [*prompt, 1, 2]).reused for prompt in (whole, sequence.tokens)] == [65, 0]


def test_a_round_that_was_interrupted_is_not_saved():
    class Interrupted(Toy):
        def verify(self, batch):
            reads = [super().verify(batch), lambda: {}["interrupted"]]
            return (lambda: reads.pop()()) if len(self.rounds) == 1 else reads[0]

    with toy_runtime(kind=Interrupted, speculation=MTP, prefix_cache=True) as runtime:
        sequence = runtime.add(text(61, 0), GREEDY, 50)
        runtime.step()
        with pytest.raises(KeyError):
            runtime.step()
        runtime.release(sequence, 62)
        assert ask(runtime, [*sequence.tokens, 1]).reused == 0


def test_scores_that_go_bad_inside_a_round_end_only_their_sequence():
    with toy_runtime(speculation=MTP, prefix_cache=True, slots=2) as runtime:
        runtime.backend.rule = lambda tokens: NOT_FINITE if len(tokens) == 43 else following(tokens)
        failing, sound = runtime.add(text(40, 0), GREEDY, 9), runtime.add([5], GREEDY, 9)
        assert finish(runtime, failing, sound)[0] == [*continued(text(40, 0), 3)[40:], NOT_FINITE]
        assert (sound.tokens, runtime.occupancy().entries) == (continued([5], 9), 0)


def test_a_forbidden_draft_lowers_what_is_usable_and_nothing_else():
    spans, asked, anything = [], [], np.full(VOCABULARY // 32, 2**32 - 1, np.uint32)

    def allow_one_draft(drafts):
        asked.append(drafts)
        return [anything] * (2 if drafts else 1)

    class Watched(Toy):
        def verify(self, batch):
            spans.extend(batch)
            return super().verify(batch)

    with toy_runtime(kind=Watched, speculation=MTP) as runtime:
        sequence = runtime.add([5], GREEDY, 9, matcher=RuleMatcher(allow_one_draft))
        assert [len(runtime.step()) for _ in range(2)] == [1, 2]
    assert asked == [[], continued([5], 4)[2:]]
    assert (spans[0].tokens, spans[0].usable) == ([drafted(number) for number in range(4)], 1)
    assert sequence.acceptance == Acceptance(1, 3, 1, [1, 0, 0])


def test_plain_passes_run_ahead_until_an_ngram_matches():
    with toy_runtime(speculation=Speculation("ngram", ngram_min_match=4)) as runtime:
        runtime.backend.rule = lambda tokens: tokens[-1] + 1
        finish(runtime, runtime.add([*range(10, 60), 9], GREEDY, 37))
    ahead, rounds = [[1], [1], "read", [1], "read", [1], "read", "read"], [[16], "read"] * 2
    assert runtime.backend.events == [[51], "read", *ahead, *rounds]


@pytest.mark.parametrize(
    ("speculation", "batch", "copy", "width"),
    [
        (NGRAM, 1, 2, 4),
        (NGRAM, 1, 5, 8),
        (NGRAM, 1, 9, 16),
        (NGRAM, 4, 15, 16),
        (NGRAM, 4, 9, 8),
        (NGRAM, 5, 15, 1),
        (Speculation("ngram", 5), 1, 5, 6),
        (Speculation("mtp"), 2, 3, 4),
        (Speculation("mtp"), 2, 15, 16),
    ],
)
def test_one_ngram_draft_lengthens_a_round_as_far_as_it_pays(speculation, batch, copy, width):
    with toy_runtime(speculation=speculation, slots=batch) as runtime:
        first, *others = (runtime.add([token], GREEDY, 40) for token in range(5, 5 + batch))
        first.ngram = Oracle(continued([5], 40), copy, [copy])
        runtime.step()
        runtime.step()
    assert runtime.backend.passes[1] == [width] * batch
    assert first.acceptance.accepted == min(copy, width - 1)
    assert all(other.acceptance.accepted == runtime.spec.drafts for other in others)


@pytest.mark.parametrize("speculation", [Speculation("auto"), NGRAM], ids=lambda each: each.kind)
def test_warming_up_runs_rounds(speculation):
    class Biased(Toy):
        def choose(self, slot, tokens):
            return 0 if slot.sampling.biases else following(tokens)

    class Device:
        """The reference is never warmed up."""

        def __init__(self, limits):
            self.toy = Biased(limits)

        def __getattr__(self, name):
            return getattr(self.toy, name)

    with toy_runtime(kind=Device, speculation=speculation, prefix_cache=True) as runtime:
        runtime.warm_up()
        assert (runtime.occupancy().entries, runtime.occupancy().running) == (0, 0)
    assert runtime.backend.rounds.count([16]) >= 3
    assert len(runtime.backend.passes) - runtime.backend.rounds.count([16]) >= 6


@pytest.mark.parametrize(
    ("speculation", "snapshot_pages", "host_cache_mib"),
    [
        (Speculation("mtp", ngram_min_match=4), 3, 1),
        (Speculation("dflash", 15), 3, 0),
        (Speculation("auto", ngram_min_match=4), 0, 1),
        (Speculation("ngram", ngram_min_match=4), 3, 0),
    ],
    ids=["mtp", "dflash", "auto", "ngram"],
)
def test_random_traffic_in_a_small_pool_is_right_and_leaks_nothing(speculation, snapshot_pages, host_cache_mib):
    chance, live, known, accepted, reused = random.Random(snapshot_pages), [], [[]], 0, 0
    sizes = {"max_context": 300, "kv_capacity": 576, "prefill_chunk": 96, "slots": 5, "host_cache_mib": host_cache_mib}
    with toy_runtime(snapshot_pages, speculation=speculation, prefix_cache=True, **sizes) as runtime:
        runtime.backend.rule, runtime.backend.accuracy = repeating, 0.7
        for step in range(1000):
            if len(live) < (7 if step % 200 < 120 else 2) and chance.random() < 0.3:
                prompt = known[-1][: chance.choice([0, 70, 200])] + text(chance.randint(1, 90), step)
                sampling = Sampling(top_logprobs=chance.choice([None, 1]))
                live.append(runtime.add(prompt, sampling, chance.randint(1, 150), breakpoints=[70, len(prompt) - 1]))
            delivered = runtime.step()
            for sequence in list(live):
                tokens = [token for each, token in delivered if each is sequence]
                start = len(sequence.tokens) - len(tokens)
                assert tokens == [repeating(sequence.tokens[:end]) for end in range(start, len(sequence.tokens))]
                if sequence.sampling.top_logprobs:
                    assert [sequence.logprobs.popleft().best[0][0] for _ in range(len(sequence.logprobs))] == tokens
                if not sequence.remaining and chance.random() < 0.3:
                    runtime.extend(sequence, [7] * chance.randint(0, 3), chance.randint(0, 9))
                elif not sequence.remaining or chance.random() < 0.01:
                    runtime.release(sequence, start + chance.randint(0, len(tokens)))
                    live.remove(sequence)
                    known.append(sequence.tokens)
                    accepted, reused = accepted + sequence.acceptance.accepted, reused + sequence.reused
        for sequence in live:
            runtime.release(sequence)
        left = runtime.occupancy()
    assert accepted > 1000
    assert reused > 200
    assert left.preemptions > 0
    assert (left.running, left.waiting, left.pages_running) == (0, 0, 0)


@pytest.mark.parametrize(
    ("speculation", "held", "method"),
    [
        (Speculation("mtp"), ["mtp", "dflash"], SpecConfig("mtp", 3, True, False, 15)),
        (Speculation("dflash", None, False, True, 0, 20), ["dflash"], SpecConfig("dflash", 7, False, True, 0, 20)),
        (Speculation("auto"), ["mtp", "dflash", "dflash2"], SpecConfig("dflash2", 7, True, True, 15, automatic=True)),
        (Speculation("auto", 5), ["mtp", "dflash"], SpecConfig("dflash", 5, True, True, 15, automatic=True)),
        (Speculation("auto"), [], SpecConfig(ngram_drafts=15, automatic=True)),
        (Speculation("ngram", 7), ["mtp"], SpecConfig(ngram_drafts=7)),
    ],
)
def test_what_is_left_out_is_chosen(speculation, held, method):
    assert speculation.resolve(held, has_proposal_head=bool(held)) == method


@pytest.mark.parametrize(
    ("drafters", "speculation", "complaint"),
    [
        ((), Speculation("mtp"), "--spec mtp .* holds no drafter, but --spec ngram needs none$"),
        (("mtp",), Speculation("dflash2"), "--spec dflash2 .* holds mtp, a proposal head$"),
        ((), Speculation("auto", proposal_head=True), "--lm-head-draft .* holds no drafter"),
        (("mtp",), Speculation("mtp", 16), "draft-tokens .* from 1 to 15, not 16; this file holds mtp"),
        (("mtp",), Speculation("mtp", 0), "draft-tokens .* not 0; this file holds mtp"),
        (("mtp",), Speculation("mtp", ngram_draft_tokens=63), "ngram-draft-tokens .* from 0 to 15"),
        ((), Speculation("ngram", ngram_draft_tokens=0), "ngram-draft-tokens .* from 1 to 15"),
    ],
)
def test_what_the_file_cannot_do_is_refused_before_a_backend_is_made(drafters, speculation, complaint):
    artifact = seeded_artifact("qwen35", drafters=drafters) if drafters else ARTIFACT
    with pytest.raises(NinferError, match=complaint):
        Runtime(artifact, RuntimeOptions(speculation=speculation), VOCABULARY, make_backend=pytest.fail)


def test_memory_is_planned_for_the_drafter_and_its_rounds():
    options = {"backend": "cpu", "max_context": 64, "prefill_chunk": 4, "slots": 2}
    with (
        closing(Runtime(drafting_artifact(), RuntimeOptions.of(**options), VOCABULARY)) as plain,
        closing(Runtime(drafting_artifact(), RuntimeOptions.of(speculation=MTP, **options), VOCABULARY)) as drafting,
    ):
        assert (plain.drafter, plain.prefill_chunk, drafting.drafter, drafting.prefill_chunk) == (None, 4, "mtp", 4)
        assert drafting.plan.weights > plain.plan.weights
        assert drafting.plan.page == 2 * plain.plan.page

"""Sampling on the device gives the tokens that the reference gives from the same logits."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from ninfer_cli.artifact.synthetic.text import QWEN_ROWS
from ninfer_cli.ops.batch import ALL_TOKENS, LAST_SAMPLED, MAX_BIASES, NOT_FINITE, Logprobs, Sampling, Span
from ninfer_cli.ops.cuda.weights.layout import TILE_COLUMNS
from ninfer_cli.ops.reference.sampling import logprobs, sample
from tests.ops.cuda.support.probe import Probe
from tests.ops.cuda.support.rounding import to_bf16
from tests.ops.cuda.support.weights import bf16_matrix

KINDS = 8
"""Rows of logits that a head holds."""
SLOTS = 8
VOCABULARY, PUBLIC = 1400, 1333
QWEN_PUBLIC = 248_077
SCORE_STEP = 2.0**-9
"""Multiples of this below 128 are the sum of two bf16."""
HUGE_INPUT, HUGE_WEIGHT = 2.0**120, 2.0**15
"""Their product overflows, so a finite weight can give an infinite logit and leave the other rows alone."""
WEIGHT_STEP = 2.0**-31
"""The device adds up each candidate's share of the weight in multiples of this, rounded down."""
CUT_SLACK = 2.0**-20
"""For the fp32 exponential and quotient that a share comes from."""
PAGES = np.zeros(64, np.int32)


def exact_head(scores):
    """A head, and the size of its input in each column. Kind k has the columns k, k + KINDS, and so on."""
    infinite = np.isinf(scores)
    others = np.where(infinite, 0, scores)
    columns = [to_bf16(others), others - to_bf16(others)]
    if infinite.any():  # The huge inputs get a tile of their own, as a tile's fp16 operands share a scale.
        overflowing = np.where(infinite, np.copysign(HUGE_WEIGHT, scores), 0)
        columns += [np.zeros((TILE_COLUMNS - 2 * KINDS, scores.shape[1])), overflowing, np.zeros_like(scores)]
    head = np.concatenate(columns).T
    return head, np.where(np.arange(head.shape[1]) < TILE_COLUMNS, 1, HUGE_INPUT).astype(np.float32)


class Sampler:
    """A model whose logits after token t are exactly `scores[t % KINDS]`, with the reference's counts beside it."""

    def __init__(self, device, scores, public=PUBLIC):
        self.scores = np.asarray(scores, np.float32)
        head, inputs = exact_head(self.scores)
        probe = Probe(device, 4 * SLOTS, SLOTS, public)
        self.backend, ops = probe.backend, probe.ops
        table = ops.matrix(bf16_matrix(np.tile(np.eye(KINDS), (VOCABULARY // KINDS, len(inputs) // KINDS))))
        norm = ops.norm(inputs * np.float32(KINDS**-0.5), 0)
        probe.start(lambda batch: ops.embed(batch, table, norm), ops.matrix(bf16_matrix(head)), len(PAGES))
        self._samplings = [None] * SLOTS
        self._counts = np.zeros((SLOTS, public), np.int32)
        self._last = [None] * SLOTS

    def open(self, samplings, sampled=()):
        for slot, sampling in enumerate(samplings):
            self.backend.open_slot(slot, sampling, sampled)
            self._samplings[slot] = sampling
            self._counts[slot] = np.bincount(np.array(sampled, int), minlength=self._counts.shape[1])

    def check(self, batch):
        """Returns the tokens."""
        read = self.backend.submit(batch)
        all_logprobs, tokens = self.backend.logprobs()(), read()
        for span, token, own_logprobs in zip(
            [span for span in batch if span.sample], tokens, all_logprobs, strict=True
        ):
            sampling, counts = self._samplings[span.slot], self._counts[span.slot]
            kind = (self._last[span.slot] if span.tokens[-1] == LAST_SAMPLED else span.tokens[-1]) % KINDS
            position = span.start + len(span.tokens)
            expected = sample(self.scores[kind], counts, sampling, position, *span.masks)
            if token != expected:
                others = nearby(sampling, len(counts))
                allowed = {sample(self.scores[kind], counts, near, position, *span.masks) for near in others}
                assert token in allowed, f"{sampling} draws {expected} from row {kind} at {position}"
            if token == NOT_FINITE or sampling.top_logprobs is None:
                assert own_logprobs is None
            else:
                assert_logprobs(own_logprobs, logprobs(self.scores[kind], counts, sampling, token, *span.masks))
            if token != NOT_FINITE:
                counts[token] += 1
                self._last[span.slot] = token
        return tokens

    def check_each(self, samplings, kinds):
        """Sample once with each `Sampling`, from its kind of row."""
        tokens = []
        for first in range(0, len(samplings), SLOTS):
            self.open(samplings[first : first + SLOTS])
            tokens += self.check(step(kinds[first : first + SLOTS], first))
        return tokens


def assert_logprobs(actual, expected):
    assert [token for token, _ in actual.best] == [token for token, _ in expected.best]
    values = [[each.log_probability, *(value for _, value in each.best)] for each in (actual, expected)]
    np.testing.assert_allclose(*values, rtol=1e-5, atol=1e-5, equal_nan=False)


def mask_of(ids, public=PUBLIC):
    return np.packbits(np.isin(np.arange(-(-public // 32) * 32), ids), bitorder="little").view(np.uint32)


def nearby(sampling, public):
    """The ends of the range that rounding can move the top-p cut over. Nothing else is allowed to differ."""
    if sampling.top_p >= 1:
        return []
    candidates = min(sampling.top_k or public, public)
    shifts = -CUT_SLACK, CUT_SLACK + candidates * WEIGHT_STEP
    return [replace(sampling, top_p=sampling.top_p + shift) for shift in shifts]


def step(tokens, start=0):
    return [Span([int(token)], start, slot, PAGES, sample=True) for slot, token in enumerate(tokens)]


def varied_scores(vocabulary=VOCABULARY, public=PUBLIC):
    """Ids that are not public have the best scores."""
    random = np.random.default_rng(0)
    scores = random.normal(0, 3, (KINDS, vocabulary))
    scores[1] /= 10
    scores[2] = np.round(scores[2] / 4)  # many ties
    scores[3] = 0
    scores[4] -= 50
    scores[5, 300:330] += 12  # the best lie side by side
    scores[6, [0, public - 1]] = scores[6].max() + 1
    scores[7] = np.linspace(-20, 20, vocabulary)
    scores[:, public:] = 100
    return np.round(scores / SCORE_STEP) * SCORE_STEP


@pytest.mark.parametrize("top_k", [0, 1, 3, 20, PUBLIC - 1, 10**10])
def test_every_combination_of_cuts(hardware, top_k):
    grid = list(product((0.3, 1.5), (0, 0.8, 1), (0, 0.05), range(KINDS)))
    samplings = [Sampling(heat, top_k, top_p, min_p, seed=seed) for seed, (heat, top_p, min_p, _) in enumerate(grid)]
    Sampler(hardware.open(), varied_scores()).check_each(samplings, [kind for *_, kind in grid])


@pytest.mark.parametrize(
    "sampling",
    [Sampling(0, 20, 0.8), Sampling(1e-4), Sampling(1e-42, 0, 0.8), Sampling(1e4, 0, 0.8), Sampling(1, min_p=1)],
    ids=["greedy", "cold", "subnormal", "hot", "only the best"],
)
def test_extreme_settings(hardware, sampling):
    Sampler(hardware.open(), varied_scores()).check_each([sampling] * KINDS, range(KINDS))


@pytest.mark.parametrize(("top_p", "min_p"), [(0.05, 0), (0.5, 0), (0.95, 0.02), (1, 0.3), (1, 0.9)])
def test_without_top_k_a_winner_that_is_cut_gives_way_to_the_next(hardware, top_p, min_p):
    samplings = [Sampling(2, 0, top_p, min_p, seed=seed) for seed in range(4 * KINDS)]
    Sampler(hardware.open(), varied_scores()).check_each(samplings, list(range(KINDS)) * 4)


def test_seeds_use_all_64_bits(hardware):
    seeds = [0, 1, 1 << 31, 1 << 32, (1 << 32) + 1, 1 << 53, 1 << 63, (1 << 64) - 1]
    tokens = Sampler(hardware.open(), varied_scores()).check_each([Sampling(1, seed=seed) for seed in seeds], [3] * 8)
    assert len(set(tokens)) == len(seeds)


def test_penalties_count_each_slots_own_samples_until_it_is_opened_again(hardware):
    sampler = Sampler(hardware.open(), varied_scores())
    penalties = (1.5, 0), (0, 0.75), (0.5, 0.25), (-1, -0.5)
    samplings = [Sampling(heat, 20, 0.9, 0, *penalty, seed=5) for heat in (0, 0.7) for penalty in penalties]
    runs = []
    for _ in range(2):
        sampler.open(samplings)
        runs.append([sampler.check(step([0] * SLOTS, start)) for start in range(10)])
    assert runs[0] == runs[1]
    assert len({tokens[0] for tokens in runs[0]}) > 1


def test_a_sequence_that_comes_back_keeps_its_penalties(hardware):
    sampler = Sampler(hardware.open(), varied_scores())
    sampler.open([Sampling(frequency_penalty=0.5)], sampled=[PUBLIC - 1] * 3 + [PUBLIC - 2])
    assert sampler.check(step([7])) == [PUBLIC - 3]


@pytest.mark.parametrize(
    "sampling",
    [Sampling(), Sampling(0.8, 20, 0.9), Sampling(1.5), Sampling(1.5, 0, 0.6, 0.01)],
    ids=["greedy", "cut", "whole", "nucleus"],
)
def test_masks_biases_and_logprobs(hardware, sampling):
    random, sampler = np.random.default_rng(3), Sampler(hardware.open(), varied_scores())
    many = tuple((int(token), float(random.integers(-8, 8))) for token in random.permutation(PUBLIC)[:MAX_BIASES])
    biases = [(), ((PUBLIC - 1, 100.0),), many, ((0, -100.0), (255, 3.0), (256, 3.0))] * 2
    listed = [20, 0, 5, None, 20, 1, None, 20]
    pairs = zip(biases, listed, strict=True)
    sampler.open([replace(sampling, presence_penalty=1, biases=own, top_logprobs=count) for own, count in pairs])
    choices = [None, [0], [PUBLIC - 1], [31, 32, 700], range(0, PUBLIC, 3), range(256, 512), None, range(PUBLIC)]
    for start in range(4):
        allowed = choices[start:] + choices[:start]
        masks = [None if ids is None else mask_of(ids) for ids in allowed]
        tokens = sampler.check([replace(span, masks=[masks[span.slot]]) for span in step(range(KINDS), start)])
        assert all(ids is None or token in ids for token, ids in zip(tokens, allowed, strict=True))


def test_logprobs_by_hand(hardware):
    scores = np.full((KINDS, VOCABULARY), -100.0)
    scores[:, [9, 600, 3]] = 2, 1, 1
    sampler = Sampler(hardware.open(), scores)
    sampler.open([Sampling(0.5, top_k=1, top_logprobs=3)])
    sampler.backend.submit(step([0]))
    total = np.log(1 + 2 * np.exp(-2))
    assert_logprobs(
        sampler.backend.logprobs()()[0], Logprobs(-total, ((9, -total), (3, -2 - total), (600, -2 - total)))
    )


@pytest.mark.parametrize("window", [ALL_TOKENS, 0, 1, 3, 12])
def test_the_repetition_penalty_counts_the_prompt_and_the_output_within_its_window(hardware, window):
    """Rows 4 and 7 are negative where it matters, and the prompt ends with each row's best ids."""
    scores = varied_scores()
    sampler = Sampler(hardware.open(), scores)
    sampling = Sampling(presence_penalty=0.25, top_logprobs=3, repetition_penalty=1.7, repeat_last_n=window)
    histories = [[VOCABULARY - 1, *np.argsort(row[:PUBLIC])[-4:].tolist(), kind] for kind, row in enumerate(scores)]
    for slot, history in enumerate(histories):
        sampler.backend.open_slot(slot, sampling, (), history)
    counts = np.zeros((KINDS, PUBLIC), int)
    for position in range(6, 14):
        read = sampler.backend.submit(step([history[-1] for history in histories], position - 1))
        for history, own, token, got in zip(histories, counts, read(), sampler.backend.logprobs()(), strict=True):
            row = np.float32(scores[history[-1] % KINDS])
            for repeat in set(history if window == ALL_TOKENS else history[max(position - window, 0) :]):
                row[repeat] = min(row[repeat] / np.float32(1.7), row[repeat] * np.float32(1.7))
            assert token == sample(row, own, sampling, position)
            assert_logprobs(got, logprobs(row, own, sampling, token))
            history.append(token)
            own[token] += 1


def test_ragged_passes_sample_from_the_last_row_of_the_spans_that_ask(hardware):
    sampler = Sampler(hardware.open(), varied_scores())
    sampler.open([Sampling(1, 20, seed=slot) for slot in range(SLOTS)])
    sampler.check([Span([1, 2, 5], 0, 6, PAGES, True), Span([3, 4], 0, 0, PAGES), Span([7], 0, 2, PAGES, True)])
    for start in range(1, 4):
        following = [Span([LAST_SAMPLED], start, slot, PAGES, True) for slot in (2, 6)]
        sampler.check([Span([1] * 9, 9 * start, 0, PAGES), *following])


def test_an_infinite_public_logit_fails_only_its_own_sample(hardware):
    scores = varied_scores()
    scores[0, 0], scores[1, 700], scores[2, PUBLIC - 1] = np.inf, -np.inf, np.inf
    scores[3, PUBLIC], scores[4, -1] = np.inf, np.nan
    sampler = Sampler(hardware.open(), scores)
    for sampling in (Sampling(), Sampling(1, 20, 0.8, top_logprobs=2)):
        tokens = sampler.check_each([sampling] * KINDS, range(KINDS))
        assert [token == NOT_FINITE for token in tokens] == [True] * 3 + [False] * 5


def test_after_a_nan_the_pass_that_is_already_queued_still_runs(hardware):
    scores = varied_scores()
    scores[:, 1000] = np.nan
    sampler = Sampler(hardware.open(), scores)
    sampler.open([Sampling(), Sampling(1, 20, 0.8)] * 4)
    results = [
        sampler.backend.submit(step(tokens, start)) for start, tokens in enumerate([range(8), [LAST_SAMPLED] * 8])
    ]
    assert [result() for result in results] == [[NOT_FINITE] * SLOTS] * 2


def test_the_real_vocabulary(hardware):
    sampler = Sampler(hardware.open(), varied_scores(QWEN_ROWS, QWEN_PUBLIC), QWEN_PUBLIC)
    cuts = (20, 0.95), (0, 0.8), (969, 1), (5000, 0.8), (0, 1), (20, 0.8), (1, 1), (0, 0.999)
    for turn in range(KINDS if hardware.real else 1):
        sampler.check_each([Sampling(1, *cut, seed=turn, top_logprobs=20) for cut in cuts], np.roll(range(KINDS), turn))


def test_samples_follow_the_distribution(hardware):
    ids, weights = [3, 255, 256, 900, PUBLIC - 1], np.array([8, 4, 2, 1, 1]) / 16
    temperature, passes = 0.5, 100
    scores = np.full((KINDS, VOCABULARY), -40.0)
    scores[:, ids] = np.round(temperature * np.log(weights) / SCORE_STEP) * SCORE_STEP
    sampler = Sampler(hardware.open(), scores)
    sampler.open([Sampling(temperature, seed=slot) for slot in range(SLOTS)])
    tokens = [sampler.backend.submit(step([0] * SLOTS, start))() for start in range(passes)]
    counts, expected = np.bincount(np.ravel(tokens), minlength=PUBLIC)[ids], passes * SLOTS * weights
    assert counts.sum() == passes * SLOTS
    assert np.sum((counts - expected) ** 2 / expected) <= 18.47  # chi-squared, 4 degrees of freedom, p = 0.001

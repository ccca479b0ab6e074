import numpy as np
import pytest

from ninfer_cli.ops.batch import NOT_FINITE, Sampling
from ninfer_cli.ops.reference.sampling import sample, split_mix, uniform

SHARES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
LOGITS = np.log(SHARES).astype(np.float32)
UNDRAWN = np.zeros(len(SHARES), np.int32)


def samples(count, logits=LOGITS, **settings):
    return [sample(logits, UNDRAWN, Sampling(**settings), position) for position in range(count)]


def test_split_mix_gives_the_known_stream_of_seed_0():
    states = np.array([0, 0x9E3779B97F4A7C15], np.uint64)
    assert split_mix(states).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_uniform_is_keyed_by_seed_then_position_then_id():
    def mix(value):
        return int(split_mix(np.array([value], np.uint64))[0])

    seed = 2**64 - 3
    assert uniform(seed, 77, np.array([5]))[0] == ((mix(mix(mix(seed) ^ 77) ^ 5) >> 41) + 0.5) / 2**23


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_samples_follow_the_tempered_softmax(temperature):
    count, expected = 2000, SHARES ** (1 / temperature) / np.sum(SHARES ** (1 / temperature))
    seen = np.bincount(samples(count, temperature=temperature), minlength=len(SHARES)) / count
    assert np.all(np.abs(seen - expected) <= 4 * np.sqrt(expected * (1 - expected) / count))


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 2}, {1, 3}),
        ({"top_k": 99}, {0, 1, 2, 3, 4}),
        ({"top_p": 0.75}, {1, 3, 4}),
        ({"top_p": 0.0}, {1}),
        ({"top_k": 3, "top_p": 0.75}, {1, 3}),
        ({"min_p": 0.3}, {1, 3, 4}),
        ({"min_p": 0.3, "top_p": 0.75}, {1, 3, 4}),
        ({"min_p": 1.0}, {1}),
    ],
)
def test_filters(settings, kept):
    assert set(samples(200, temperature=1, **settings)) == kept


def test_the_lower_id_wins_a_tie():
    tied = np.array([0, 1, 1, 1, 1], np.float32)
    assert samples(1, tied) == [1]
    assert set(samples(100, tied, temperature=1, top_k=2)) == {1, 2}


@pytest.mark.parametrize(
    ("presence", "frequency", "winner"), [(0.2, 0, 1), (0.4, 0, 3), (0, 0.05, 1), (0, 0.1, 3), (0.2, 0.05, 3)]
)
def test_penalties_apply_to_greedy_samples(presence, frequency, winner):
    sampling = Sampling(presence_penalty=presence, frequency_penalty=frequency)
    assert sample(LOGITS, np.array([0, 3, 0, 0, 0]), sampling, 0) == winner


def test_ids_past_the_public_ones_are_left_out():
    assert samples(1, np.append(LOGITS, np.float32([100, np.nan]))) == [1]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_reported(bad, temperature):
    assert samples(1, np.float32([0, 1, bad, 2, 3]), temperature=temperature) == [NOT_FINITE]


def test_the_seed_decides_the_samples():
    assert (
        samples(30, temperature=1, seed=1) == samples(30, temperature=1, seed=1) != samples(30, temperature=1, seed=2)
    )

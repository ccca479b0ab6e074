"""Which reasoning counts as a loop."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_cli.text.output.loops import LoopDetector


def words(count, seed=0):
    luck = random.Random(seed)
    return [f"w{luck.randrange(10**6)}" for _ in range(count)]


def loops(text, step=1 << 30):
    detector = LoopDetector()
    for start in range(0, len(text), step):
        detector.feed(text[start : start + step])
    return detector.loops


@pytest.mark.parametrize(("period", "length", "expected"), [(1, 2048, True), (64, 2048, True), (1, 2047, False)])
def test_a_short_period(period, length, expected):
    assert loops("So: " + (("a" * (period - 1) + "b") * 2048)[:length]) == expected


def test_a_longer_period_within_one_word_is_no_loop():
    assert not loops(("a" * 64 + "b") * 99)


@pytest.mark.parametrize(("length", "expected"), [(500, True), (499, False)])
def test_a_quarter_of_the_recent_words_must_have_come_three_times(length, expected):
    passage = words(length)
    text = [*passage, *words(9, 1), *map(str.upper, passage), *words(2000, 2), *passage, *words(700, 3), ""]
    assert loops(" ".join(text), step=777) == expected


def test_what_came_twice_or_long_ago_is_no_loop():
    passage = words(1000)
    assert not loops(" ".join(passage * 2))
    assert not loops(" ".join([*passage, *words(30_000, 1), *passage, *passage]))


@settings(max_examples=20)
@given(st.integers(1, 400), st.integers(40, 130))
def test_marks_count_singly_wherever_the_text_is_cut(step, length):
    passage = ",".join(words(length)) + "\n"
    assert loops(passage * 3, step) == (3 * (2 * length - 1) >= 500)

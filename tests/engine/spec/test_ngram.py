"""N-gram drafts, against a search that tries every position."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.engine.spec.ngram import NgramProposer, Sources
from ninfer_cli.text.prompt.listings import listings
from tests.text.samples import quick

TEXT = list(range(100, 200))


def places(tokens, length):
    return [place for place in range(length, len(tokens)) if tokens[place - length : place] == tokens[-length:]]


@quick
@given(st.integers(), st.sampled_from([4, 5, 12, 20]), st.integers(1, 150))
def test_a_draft_follows_a_real_match_and_none_is_missed(seed, least, prompt_length):
    chance, tokens = random.Random(seed), []
    while len(tokens) < 200:
        start = chance.randint(0, len(tokens))
        tokens += [*tokens[start : start + chance.randint(0, 30)], chance.choice([0, 1, 2, 248_000])]
    finder = NgramProposer(7, least)
    finder._update_backoff = lambda followed: None
    length = prompt_length
    while length < len(tokens):
        known = tokens[:length]
        copy = finder.propose(known)
        assert not copy or copy in [(known[place:] * 7)[:7] for place in places(known, least)]
        assert copy or not places(known, least) or least > 12
        length += chance.randint(0, 5)


def test_the_longest_match_wins():
    prompt = [*TEXT[:20], 1, *TEXT[10:20], 2, 3]
    assert NgramProposer(1, 4).propose([*prompt, *TEXT[:20]]) == [1]
    assert NgramProposer(1, 4).propose([*prompt, *TEXT[15:20]]) == [2]


def test_a_source_is_followed_through_lines_that_are_all_alike():
    table = [token for row in range(30) for token in (*TEXT[:20], row)]
    finder, tokens = NgramProposer(15, 12), [*TEXT[50:70], *table, 99, *TEXT[50:70]]
    for _ in range(20):
        tokens += finder.propose(tokens)
    assert tokens[-300:] == table[:300]


def test_other_sources_are_drafted_from_up_to_their_ends():
    sources = Sources([TEXT[:20], TEXT[20:40]], ends={135})
    copies = [NgramProposer(15, 4, sources).propose(TEXT[end - 4 : end]) for end in (16, 20, 22, 32, 35)]
    assert copies == [TEXT[16:20], [], [], TEXT[32:35], []]


def test_drafts_that_keep_failing_back_off_and_come_back():
    finder, tokens, proposed = NgramProposer(15, 4), list(TEXT), 0
    for stranger in range(1000, 1200):
        for token in (*TEXT[:4], stranger):
            tokens.append(token)
            proposed += bool(finder.propose(tokens))
    assert 3 <= proposed <= 10
    found = [bool(finder.propose(tokens := [*tokens, token])) for token in TEXT * 4]
    assert all(found[-100:])


@pytest.mark.parametrize("form", ["{:>6}\t{}", "{:>6}→{}", "{}: {}", "L{}: {}", "{:05}| {}"])
def test_numbered_lines_of_tool_results_lose_their_numbers(form):
    lines = ["def f():", "", "    return 1"]
    numbered = "\n".join(form.format(number, line) for number, line in enumerate(lines, 9))
    messages = [
        {"role": "user", "content": numbered},
        {"role": "tool", "content": f"File:\n{numbered}\n{numbered}\n1: too\n2: short\n4: and\n9: not in turn"},
    ]
    assert listings(messages) == ["\n".join(lines)] * 2


@quick
@given(st.text("0123\n\t :|L٣", max_size=60))
def test_any_tool_result_gives_only_ends_of_its_lines(content):
    for line in "\n".join(listings([{"role": "tool", "content": content}])).split("\n"):
        assert f"{line}\n" in f"{content}\n"

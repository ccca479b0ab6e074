import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.text.output.reasoning import OutputParser
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX
from tests.text.samples import quick

pieces = st.lists(st.sampled_from(["a", "b", "ab", " ", "\n", "<", "</", "think", ">", "</think>", "</think>\n"]))
marked_pieces = st.lists(st.sampled_from(["<think>", "</think>", "<", "think>", " " * 5, *"\n`.\\na"]))
stops = st.lists(st.text("ab <\n", min_size=1, max_size=3), max_size=3)


def parse(texts, **options):
    parser = OutputParser(DEFAULT_SYNTAX, **options)
    deltas = [*map(parser.feed, texts), parser.feed("", last=True)]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.answer for delta in deltas), parser.matched_stop


def cut(text, stops):
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ended, key=len)
            return text[: end - len(stop)], stop
    return text, None


@quick
@given(pieces, stops, stops, st.booleans())
def test_streaming_agrees_with_reading_the_whole_text(texts, stop, reasoning_stop, in_reasoning):
    whole = "".join(texts)
    reasoning, answer = [*re.split(r"</think>\s*", whole, maxsplit=1), ""][:2] if in_reasoning else ("", whole)
    reasoning, matched = cut(reasoning, reasoning_stop)
    answer, matched = ("", matched) if matched else cut(answer, stop)
    for split in (texts, list(whole), [whole]):
        parsed = parse(split, in_reasoning=in_reasoning, stop=stop, reasoning_stop=reasoning_stop)
        assert parsed == (reasoning, answer, matched)


@quick
@given(marked_pieces, st.booleans())
def test_raw_output_loses_nothing(texts, in_reasoning):
    assert parse(texts, in_reasoning=in_reasoning, may_open=True, raw=True) == ("", "".join(texts), None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("why\n</think>\n\nso", ("why\n", "so", None)),
        ("the `</think>` tag</think> so </think> on", ("the `</think>` tag", "so </think> on", None)),
        ("why</think>", ("why", "", None)),
        ("why</think>Four.", ("why", "Four.", None)),
        ("</think>Four.", ("", "Four.", None)),
        ('why</think>"Four"', ("why", '"Four"', None)),
        ("why</think>```py", ("why", "```py", None)),
        ("why</think><tool_call>", ("why", "<tool_call>", None)),
        ("why\n</think>...so", ("why\n", "...so", None)),
        ('end with </think>. Or "</think>\\n"\n</think>so', ('end with </think>. Or "</think>\\n"\n', "so", None)),
        ("Question: why</think>\nso Question: more", ("Question: why", "so ", "Question:")),
        ("why</think>\nQuest", ("why", "Quest", None)),
    ],
)
def test_reasoning_and_stops(text, expected):
    assert parse(list(text), in_reasoning=True, stop=["Question:"]) == expected


@pytest.mark.parametrize("in_reasoning", [False, True])
@pytest.mark.parametrize("start", ["<think>", "<think>\n", "\n<think>\n\n"])
def test_the_model_may_open_the_reasoning_itself(start, in_reasoning):
    text = f"{start}why\n</think>\n\nso"
    assert parse(list(text), in_reasoning=in_reasoning, may_open=True) == ("why\n", "so", None)


@pytest.mark.parametrize("text", ["Use <think> tags.", " <thing>", "<thin", "\n"])
def test_only_a_tag_at_the_start_opens_the_reasoning(text):
    assert parse(list(text), in_reasoning=False, may_open=True) == ("", text, None)


@quick
@given(marked_pieces, st.booleans())
def test_tags_read_the_same_however_they_are_cut(texts, in_reasoning):
    whole = "".join(texts)
    readings = {parse(split, in_reasoning=in_reasoning, may_open=True) for split in (texts, list(whole), [whole])}
    assert len(readings) == 1


def test_only_what_may_become_a_stop_is_held_back():
    parser = OutputParser(DEFAULT_SYNTAX, in_reasoning=False, stop=["END"])
    assert [parser.feed(text).answer for text in ("the E", "N", "VY", "!")] == ["the ", "", "ENVY", "!"]

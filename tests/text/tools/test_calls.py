import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.text.tools import cursor
from ninfer_cli.text.tools.calls import Tool
from ninfer_cli.text.tools.parser import STREAM_FROM
from tests.text.samples import call, quick
from tests.text.tools.turns import gather, parser, read


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("s", '{"a":1}', '{"a":1}'),
        ("s", "123", "123"),
        ("s", "null", "null"),
        ("s", "", ""),
        ("s", "    return 1\n", "    return 1\n"),
        ("s", '\n"é\\🙂\t', '\n"é\\🙂\t'),
        ("s", "a </parameter> b </tool_call> c", "a </parameter> b </tool_call> c"),
        ("s", 'x = "</parameter></function></tool_call>"', 'x = "</parameter></function></tool_call>"'),
        ("s", "a</parameter>", "a</parameter>"),
        ("s", "<x>\n</parameter>\n</x>\n</tool_call>\n", "<x>\n</parameter>\n</x>\n</tool_call>\n"),
        ("b", "True", True),
        ("b", " false ", False),
        ("n", "12", 12),
        ("n", "twelve", "twelve"),
        ("n", "NaN", "NaN"),
        ("n", "1e999", "1e999"),
        ("o", "{'a': [True, None]}", {"a": [True, None]}),
        ("o", '{"a": "\\ud83d"}', '{"a": "\\ud83d"}'),
        ("list", "[1]", [1]),
        ("maybe", "null", None),
        ("maybe", "None", None),
        ("maybe", "nul", "nul"),
        ("maybe", "nulls", "nulls"),
        ("either", "1", "1"),
        ("one", "1", 1),
        ("one", "all", "all"),
        ("enum", "1", "1"),
        ("enum", "2", 2),
        ("ref", "[1]", [1]),
        ("wrapped", "[1]", [1]),
        ("loop", "1", "1"),
        ("any", "1", "1"),
        ("undeclared", "1", "1"),
        ("any", '{"k": 1}', {"k": 1}),
        ("any", "{k} and more", "{k} and more"),
        ("paths", '["u", "v"]', ["u", "v"]),
        ("paths", "[draft] notes.txt", "[draft] notes.txt"),
        ("paths", '{"k": 1}', '{"k": 1}'),
        ("list", r'[{"re": "\d+", "on": true}]', [{"re": r"\d+", "on": True}]),
        ("list", r'["\bx\.\\", "\b"]', ["\\bx\\.\\", "\b"]),
        ("list", '["a\nb, ]", True, null,]', ["a\nb, ]", True, None]),
        ("list", r"['\d']", [r"\d"]),
    ],
)
def test_the_schema_decides_the_type(key, written, value):
    assert json.dumps(read(call("f", **{key: written}))) == json.dumps(("", "", [("f", {key: value})]))


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call><function name="f"><param name="s">a</param><param name="n">1</param></function></tool_call>',
        '<tool_call>\n<invoke name="f">\n <parameter name="s">a</parameter>\n <parameter=n>1</parameter>\n</invoke>',
        "<tool_call>\n<function=f>\n<parameter=s>\na</parameter>\n<parameter=n>\n1\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=s>\na\n</parameter>\n<parameter=n>\n1\n</parameter>\n",
        "<tool_call>\n<function=f>\n<parameter=n>2</parameter><parameter=s>a</parameter><parameter=n>1</parameter>",
        '<tool_call>\n<function=f>\n{"s": "a", "n": 1}\n</function>\n</tool_call>',
        '<tool_call>\n{"name": "f", "arguments": {"s": "a", "n": 1}}\n</tool_call>',
        '<tool_call>{"name":"f","parameters":{"s":"\\u0061","n":"1",}, "id": [7]}</tool_call>',
        '<tool_call>\n{"arguments": {"s": "a", "n": 1}, "name": "f"}\n</tool_call>',
        '<tool_call>\n{"name": "f", "arguments": "{\\"s\\": \\"a\\", \\"n\\": 1}"}\n</tool_call>',
    ],
)
def test_other_spellings_and_small_slips(text):
    assert read(text) == ("", "", [("f", {"s": "a", "n": 1})])


@pytest.mark.parametrize(
    "text",
    [
        "Write <function=f> and then the parameters.",
        "For example:\n```\n<function=f>\n<parameter=s>\na\n</parameter>\n</function>\n```",
        "Use <tool_call> tags, as in <tool_call><function=f> and so on.\n",
        "a < b <tool_",
        "<tool_call>\nnever closed",
    ],
)
def test_what_is_no_call_stays_text(text):
    assert read(text) == ("", text, [])


@pytest.mark.parametrize("body", ["f(s='a')", '{"name": f}', "<function f>"])
def test_an_unreadable_call_is_reported_to_the_agent(body):
    text = f"<tool_call>\n{body}\n</tool_call>"
    assert read(text) == ("", "", [("malformed_tool_call", {"text": text})])


def test_text_and_several_calls():
    text = f"Let me look.\n\n{call('f')}\n{call('g', x='1')}\n"
    assert read(text) == ("", "Let me look.", [("f", {}), ("g", {"x": 1})])
    assert read(text + "Done.") == ("", "Let me look.\nDone.", [("f", {}), ("g", {"x": 1})])
    assert read(text + "Done.", parallel=False) == ("", "Let me look.", [("f", {})])


@pytest.mark.parametrize(
    "start", ["<tool_call>\n<function=f>\n<parameter=s>\n", '<tool_call>{"name":"f","arguments":{"s":"']
)
def test_a_string_streams_as_it_forms(start):
    turn = parser()
    [delta] = turn.feed(start + "a" * STREAM_FROM)[0].calls
    assert (delta.name, delta.arguments) == ("f", '{"s": "' + "a" * STREAM_FROM)
    assert turn.feed("c")[0].calls[0].arguments == "c"


@pytest.mark.parametrize(
    "text", [call("f", s="a", n="12"), '<tool_call>\n{"name": "f", "arguments": {"s": "a", "n": 12}']
)
def test_a_call_that_is_cut_off_is_never_done_and_is_no_text(text):
    for length in range(len("<tool_call>"), len(text.removesuffix("\n</tool_call>"))):
        assert read(text[:length], finished=False) in (("", "", []), ("", "", [("f", None)]))


@pytest.mark.parametrize("ending", ["", "\n", "\n</think>", "\n</think>\n\n"])
def test_a_call_in_the_reasoning_counts_if_the_turn_ends(ending):
    text = f"I need it.\n{call('f', n='1')}{ending}"
    assert read(text, in_reasoning=True) == ("I need it.", "", [("f", {"n": 1})])
    assert read(text, in_reasoning=True, finished=False) == (text.partition("</think>")[0], "", [])


def test_a_call_in_the_reasoning_is_a_draft_if_an_answer_follows():
    thought = f"Perhaps\n{call('f', n='1')}\nor rather\n{call('f', n='2')}\n"
    assert read(f"{thought}</think>\n\nNo.", in_reasoning=True) == (thought, "No.", [])
    assert read(f"{thought}</think>\n\n{call('g')}", in_reasoning=True) == (thought, "", [("g", {})])
    assert read(thought, in_reasoning=True)[2] == [("f", {"n": 2})]


def test_stops_watch_only_the_answers_text():
    text = f"Q: hm</think>\n\nQ{call('f', s='Q:')}a Q: b{call('g')}"
    assert read(text, in_reasoning=True, stop=["Q:"]) == ("Q: hm", "Qa ", [("f", {"s": "Q:"})])


def test_a_json_answer_may_spell_a_call():
    text = '{"how": "<tool_call><function=f></function></tool_call>"}'
    assert read(text, or_json=True, constrained=True) == ("", text, [])


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=s>", "<parameter=n>", "</parameter>"),
    *("<tool_call>\n<function=f>\n", '<tool_call>{"name":"f","arguments":{', "</think>", "null", "\\ud83d", '"s":'),
    *("<think>", "\n</parameter>\n", "</function>\n</tool_call>", "<parameter=s>\n", "<parameter=t", "a" * 130),
    *'\n <>{}[]"\\,1a',
]


@quick
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=24), st.booleans(), st.booleans(), st.booleans())
def test_any_output_reads_the_same_however_it_is_cut(pieces, in_reasoning, finished, constrained):
    options = {"in_reasoning": in_reasoning, "finished": finished, "constrained": constrained, "stop": ["1a"]}
    assert gather(pieces, **options) == read("".join(pieces), **options)


documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@quick
@given(st.text() | st.lists(st.sampled_from(["</tool_call>", " </parameter> ", "\n", "<"])).map("".join), documents)
def test_values_survive_both_forms(text, document):
    arguments = {"s": text, "list": [document]}
    assert read(call("f", s=text, list=json.dumps([document])))[2] == [("f", arguments)]
    assert read(f"<tool_call>{json.dumps({'name': 'f', 'arguments': arguments})}</tool_call>")[2] == [("f", arguments)]


keywords = st.sampled_from(
    ["type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref", "properties", "s", "#", "string"]
)
schemas = st.recursive(
    st.none() | st.integers(0, 1) | keywords,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keywords, inner, max_size=3),
    max_leaves=6,
)


@quick
@given(st.dictionaries(keywords, schemas, max_size=2), schemas)
def test_no_schema_breaks_the_parser(top, member):
    [(_, arguments)] = gather([call("f", s="1")], tools={"f": Tool({"properties": {"s": member}} | top)})[2]
    assert arguments in ({"s": 1}, {"s": "1"})


@pytest.mark.parametrize("start", ["", "<tool_call>", "<tool_call>{", "<tool_call><function=f><parameter=n>"])
@pytest.mark.parametrize("unit", [" ", "<", "\n</parameter>", "a"])
def test_little_text_is_ever_kept_to_be_read_again(start, unit):
    turn = parser()
    for piece in [start, *[unit * 10] * 200]:
        turn.feed(piece)
    assert len(turn._calls._cursor._text) < 2 * cursor.MAX_TAG

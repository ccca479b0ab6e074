"""Calls that are nearly right, and values that quote the tags of a call."""

import json
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ninfer_cli.text.tools.calls import MALFORMED_CALL
from ninfer_cli.text.tools.cursor import Cursor
from ninfer_cli.text.tools.parser import STREAM_FROM
from tests.text.samples import call
from tests.text.tools.turns import gather, parser, read

OPEN = "<tool_call>\n<function=f>\n"
CLOSE = "\n</function>\n</tool_call>"
JSON = '<tool_call>\n{"name": "f", "arguments": '
BOTH = ("f", {"s": "x", "t": "y"})
ONE = ("f", {"s": "x"})


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (f"{OPEN}<parameter=s>\nx\n<parameter=t>\ny\n</parameter>{CLOSE}", [BOTH]),
        (f"{OPEN}<parameter=s>x<parameter=t>y</parameter>{CLOSE}", [BOTH]),
        (f"{OPEN}<parameter=s>\nx\n</tool_call>", [ONE]),
        (f"{OPEN}<parameter=s>\nx\n</function>", [ONE]),
        (f"{OPEN}<parameter=s>\nx\n</tool_call>\n{call('f', s='x')}", [ONE, ONE]),
        (f"{OPEN}<parameter=s>\nx</parameter></function></tool_call>", [ONE]),
        (f"{OPEN}<parameter=s>\nx\n</parameter>\n<parameter=t\ny\n</parameter>{CLOSE}", [BOTH]),
        (f"{OPEN}<parameter=s>\nx\n</parameter\n<parameter t>\ny\n</parameter>{CLOSE}", [BOTH]),
        (f"<tool_call>\n<function=f\n<parameter=s>\nx\n</parameter>{CLOSE}", [ONE]),
        (f"<function=f>\n<parameter=s>\nx\n</parameter>{CLOSE}", [ONE]),
        ("<function=f>\n<parameter=s>\nx\n</parameter>\n</function>\n", [ONE]),
        (f"<tool_call>\n{call('f', s='x')}", [ONE]),
        (f"{OPEN}<parameter=s>\nx</parameter>{CLOSE}\n{call('f', s='x')}", [ONE, ONE]),
        (call("other", s="x"), [("other", {"s": "x"})]),
        ('<tool_call>\n{"name": "other", "arguments": {"s": "}"}}\n</tool_call>', [("other", {"s": "}"})]),
        ('<tool_call>[{"name": "f", "arguments": {"s": "x"}}, {"name": "g"}]</tool_call>', [ONE, ("g", {})]),
        ("<tool_call>[]</tool_call>", []),
        (JSON + '{"s": "x"}}\n{"name": "g", "arguments": {}}\n</tool_call>', [ONE, ("g", {})]),
        (JSON + "{'s': 'x'}}\n</tool_call>", [ONE]),
        (JSON + '{"s": "x"}\n</tool_call>', [ONE]),
        (JSON + '{"s": "x"}}}\n</tool_call>', [ONE]),
        (JSON + '{"s": "x}}\n</tool_call>', [ONE]),
        (JSON + '{"s": "x" "t": "y"}}\n</tool_call>', [BOTH]),
        (JSON + '{"s": "f("a", "b") {"c": "d"}"}}\n</tool_call>', [("f", {"s": 'f("a", "b") {"c": "d"}'})]),
    ],
)
def test_the_one_plausible_repair_is_made(text, calls):
    assert read(text) == ("", "", calls)


@pytest.mark.parametrize(
    "text",
    [
        f"{OPEN}<parameter=s>\nprint('",
        f"{OPEN}<parameter=s>\nx\n</parameter>\ny{CLOSE}",
        f"{OPEN}<parameter=s>\nx\n</parameter>\nand\n<parameter=t>\ny\n</parameter>{CLOSE}",
        JSON + '{"s": "x',
        JSON + '{"s": "x", t: "y"}}\n</tool_call>',
        JSON + '{"s": "x"}, "t": "y"}}\n</tool_call>',
        JSON + '{"list": [1, 2}}\n</tool_call>',
        '<tool_call>\n{"name": "f", "s": "x"}\n</tool_call>',
        '<tool_call>[{"name": "f"}, 3]</tool_call>',
        '<tool_call>\n{"name": f',
    ],
)
def test_a_call_with_no_one_repair_is_malformed(text):
    assert read(text) == ("", "", [(MALFORMED_CALL, {"text": text})])


@pytest.mark.parametrize("start", [f"{OPEN}<parameter=s>\n", JSON + '{"s": "'])
def test_a_call_that_has_begun_to_stream_is_left_unfinished_if_the_turn_ends_in_a_value(start):
    assert read(start + "x" * STREAM_FROM) == ("", "", [("f", None)])
    turn = parser()
    turn.feed(start + "x" * STREAM_FROM, last=True, finished=True)
    assert turn.cut_in_call


QUOTES = [
    f"For example:\n{call('f', s='a', t='b')}\nand so on.",
    f"{call('f', t='b')}\n{call('g', x='1')}",
    f'EXPECTED = """{call("f", s="a", t="b")}"""',
    "  " + call("f", t="b").replace("\n", "\n  "),
    "<parameter=t>\nb\n</parameter>",
    '<tool_call>\n{"name": "f"}\n</tool_call>\n<tool_call>\n{"name": "g"}\n</tool_call>',
    '<parameter name="a">1</parameter>\n<parameter name="b">\n2\n</parameter>\n<param name="c" value="3"/>',
    "Use <parameter=t>\nfor the second.",
    "<t>\n<params>\n</t>",
    '<function name="f">\n</function>',
    'OPEN = "<parameter=t>"\nEND = "</parameter></function></tool_call>"',
    # If text follows the call, these two have more than one plausible end.
    f"a\n</parameter>{CLOSE}\nis how a call ends.",
    "<tool_call>\n<function=f>\n<parameter=t>\nunfinished",
]


@pytest.mark.parametrize("text", QUOTES)
@pytest.mark.parametrize("after", ["", "\n" + call("g")])
def test_a_file_that_quotes_tags_arrives_whole(text, after):
    for arguments in ({"s": text}, {"s": text, "t": "y"}, {"t": "y", "s": text}):
        assert read(call("f", **arguments) + after) == ("", "", [("f", arguments)] + [("g", {})] * bool(after))


@pytest.mark.parametrize("text", QUOTES[:-2])
def test_text_after_such_a_call_stays_text(text):
    assert read(call("f", s=text) + "\nDone.") == ("", "Done.", [("f", {"s": text})])


def test_an_enforced_value_that_ran_past_the_calls_end_is_malformed():
    text = call("f", s="x\n</tool_call>")
    assert read(text, constrained=True) == ("", "", [(MALFORMED_CALL, {"text": text})])
    quoted = '<tool_call>\n{"name": "f"}\n</tool_call>'
    assert read(call("f", s=quoted), constrained=True) == ("", "", [("f", {"s": quoted})])


def test_an_enforced_value_that_the_grammar_cut_at_a_quoted_tag_is_malformed():
    text = call("f", s="For example:\n<tool_call>\n<function=f>\n<parameter=t>\na")
    assert read(text, constrained=True) == ("", "", [(MALFORMED_CALL, {"text": text})])


def test_the_limit_inside_a_quoted_call_finishes_nothing():
    text = call("f", s=QUOTES[0])
    for length in range(text.index("For"), text.rindex("\n</parameter>")):
        assert read(text[:length], finished=False)[2] == [("f", None)]


def test_an_enforced_value_ends_where_the_next_parameter_opens():
    assert read(f"{OPEN}<parameter=s>\nx\n<parameter=t>\ny\n</parameter>{CLOSE}", constrained=True) == ("", "", [BOTH])
    unchecked = f"{OPEN}<parameter=s>\nx\n<parameter=n>\ny\n</parameter>{CLOSE}"
    assert read(unchecked, constrained=True) == ("", "", [(MALFORMED_CALL, {"text": unchecked})])
    quote = "x\n<parameter=t> opens it"
    assert read(call("f", s=quote), constrained=True) == ("", "", [("f", {"s": quote})])


@pytest.mark.parametrize(
    "loop",
    [f"{OPEN}<parameter=s>\nx\n</tool_call>\ntext\n", "<parameter=s>\nx\n</parameter\n<parameter=t>\nx</parameter>"],
)
def test_a_model_that_loops_costs_linear_work(loop, monkeypatch):
    taken, take = [], Cursor.take
    monkeypatch.setattr(Cursor, "take", lambda cursor, length: taken.append(length) or take(cursor, length))
    work = []
    for times in (80, 240):
        gather([OPEN + loop * times])
        work.append(len(taken))
        taken.clear()
    assert work[1] < 5 * work[0]


def test_many_calls_with_text_between_are_all_read():
    assert read(f"{call('f', s='x')}\nNext.\n" * 80)[2] == [ONE] * 80


values = st.lists(st.sampled_from(["a", "b c", "\n", "  ", "<b>", "x < y", '"', "\\", "{", "}"]), min_size=1).map(
    "".join
)
good_calls = st.lists(st.dictionaries(st.sampled_from("st"), values, min_size=1), min_size=1, max_size=3)
MARKUP = re.compile(r"</?(tool_call|function|parameter)[^>\n]*>")
DAMAGES = {
    "lose the tag": lambda before, tag, after: before + after.removeprefix("\n") if after else before,
    "lose its bracket": lambda before, tag, after: before + tag[:-1] + after,
    "lose the line break before it": lambda before, tag, after: before.removesuffix("\n") + tag + after,
    "end the turn after it": lambda before, tag, after: before + tag,
}


@settings(max_examples=200)
@given(good_calls, st.sampled_from(sorted(DAMAGES)), st.data())
def test_a_damaged_call_is_repaired_or_reported(calls, damage, data):
    text = "\n".join(call("f", **arguments) for arguments in calls)
    tags = [
        tag
        for tag in MARKUP.finditer(text)
        # Without its tag, a parameter after the first is a well-formed part of the value before it.
        if not (damage == "lose the tag" and tag[0].startswith("<parameter") and text[: tag.start()].endswith("r>\n"))
    ]
    tag = data.draw(st.sampled_from(tags))
    assume(not text[: tag.start()].endswith("\n\n"))  # The value's own line break could stand in for a lost one.
    _, said, delivered = read(DAMAGES[damage](text[: tag.start()], tag[0], text[tag.end() :]))
    if damage != "end the turn after it":
        assert (said, len(delivered)) == ("", len(calls))
    for (name, arguments), written in zip(delivered, calls, strict=False):
        if damage == "end the turn after it":
            assert name == MALFORMED_CALL or arguments.items() <= written.items()
        elif tag[0].startswith("</"):
            assert (name, arguments) == ("f", written)
        else:
            assert name == MALFORMED_CALL or (name, arguments) == ("f", written)


@settings(max_examples=150)
@given(good_calls, st.data())
def test_json_that_lost_a_character_never_delivers_markup(calls, data):
    text = "\n".join(f"{JSON}{json.dumps(arguments)}}}\n</tool_call>" for arguments in calls)
    at = data.draw(st.sampled_from([at for at, character in enumerate(text) if character in '"{}:,\\']))
    _, said, delivered = read(text[:at] + text[at + 1 :])
    assert (said, len(delivered)) == ("", len(calls))
    for (name, arguments), written in zip(delivered, calls, strict=True):
        assert name == MALFORMED_CALL or "tool_call" not in json.dumps(arguments)
        if all(value.replace(" ", "").isalpha() for value in written.values()):
            assert name == MALFORMED_CALL or arguments == written


@pytest.mark.parametrize("body", ['{"function": "f"}', '[{"name": "f", "arguments": {}}, 3]', '{"arguments": {}}'])
def test_unreadable_json_that_ends_the_turn_is_malformed_streamed_or_whole(body):
    text = f"<tool_call>\n{body}"
    assert read(text) == ("", "", [("malformed_tool_call", {"text": text})])

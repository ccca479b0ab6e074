"""Calls in the forms of Llama 3 and Mistral, each read whole and a character at a time."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_cli.text.forms.llama3 import LLAMA3_SYNTAX
from ninfer_cli.text.forms.mistral import MISTRAL_SYNTAX
from ninfer_cli.text.tools.calls import MALFORMED_CALL
from ninfer_cli.text.tools.cursor import Cursor
from ninfer_cli.text.tools.parser import STREAM_FROM
from tests.support.near_families import FAMILIES, written
from tests.text.samples import quick
from tests.text.tools import turns

THINKING = replace(MISTRAL_SYNTAX, think_open="[THINK]", think_close="[/THINK]", think_on_lines=False)
SYNTAXES = {"llama3": LLAMA3_SYNTAX, "mistral-array": MISTRAL_SYNTAX, "mistral-named": THINKING}
TAG, CALLS = "<|python_tag|>", "[TOOL_CALLS]"
F, G = ("f", {"s": "x"}), ("g", {})
BARE = '{"name": "f", "parameters": {"s": "x"}}'
OBJECT = '{"name": "f", "arguments": {"s": "x"}}'


def llama(text, **options):
    return turns.read(text, syntax=LLAMA3_SYNTAX, **options)


def mistral(text, **options):
    return turns.read(text, syntax=THINKING, **options)


@pytest.mark.parametrize(
    ("text", "said", "calls"),
    [
        (BARE, "", [F]),
        (f"\n {BARE}\n", "", [F]),
        (TAG + BARE, "", [F]),
        (f"Let me see. {TAG} {BARE}", "Let me see.", [F]),
        (f"{BARE}\nDone.", "Done.", [F]),
        (OBJECT, "", [F]),
        (json.dumps(json.loads(BARE), indent=4), "", [F]),
        ('{"type": "function", "name": "f", "parameters": {"s": "x"}}', "", [F]),
        ('{"type": "function", "function": "f", "parameters": {"s": "x"}}', "", [F]),
        ('{"name": "f", "parameters": "{\\"s\\": \\"x\\"}"}', "", [F]),
        ('{"name": "f", "parameters": {\'s\': \'x\'}}', "", [F]),
        ('{"name": "f", "parameters": {"n": "5", "b": True}}', "", [("f", {"n": 5, "b": True})]),
        (BARE[:-1], "", [F]),
        (f"{BARE[:-1]}; {BARE}", "", [F, F]),
        *((f'{BARE}{gap}{{"name": "g", "parameters": {{}}}}', "", [F, G]) for gap in ("; ", ",", "\n", "", TAG)),
        (TAG + '{"parameters": {"s": "x"}, "name": "f"}', "", [F]),
        (TAG + f'[{BARE}, {{"name": "g"}}]', "", [F, G]),
        (TAG + '{"name": "other", "parameters": {}}', "", [("other", {})]),
    ],
)
def test_llamas_calls(text, said, calls):
    assert llama(text) == ("", said, calls)


@pytest.mark.parametrize(
    "text",
    [
        '{"answer": 4}',
        ' {"name": "Ada", "parameters": {"age": 36}}\n',
        '{"name": "f", "description": "A tool", "parameters": {}}',
        '{"name": "f"}',
        '{"name": "ff", "parameters": {}}',
        f"[{BARE}]",
        f"Call it as {BARE}.",
        f"```json\n{BARE}\n```",
        "{braces} and <tool_call>",
        '{"name": "f", "param',
        "{",
    ],
)
def test_llamas_json_answers_and_prose_stay_text(text):
    assert llama(text) == ("", text, [])


@pytest.mark.parametrize("start", ["H", '{"a', '{"name": "A'])
def test_llamas_text_is_held_only_while_it_may_be_a_call(start):
    assert turns.parser(syntax=LLAMA3_SYNTAX).feed(start)[0].text == start


@pytest.mark.parametrize(
    ("text", "said", "calls"),
    [
        (f"{CALLS}[{OBJECT}]", "", [F]),
        (f'{CALLS} [{OBJECT}, {{"name": "g", "arguments": {{}}, "id": "a1B2c3D4e"}}]', "", [F, G]),
        (f"I will look.\n\n{CALLS}[{OBJECT}]\n\nDone.", "I will look.\n\nDone.", [F]),
        (CALLS + '[{"id": "a1B2c3D4e", "arguments": {"s": "x"}, "name": "f"}]', "", [F]),
        (CALLS + OBJECT, "", [F]),
        (f"{CALLS}[{OBJECT}", "", [F]),
        (f"{CALLS}[{OBJECT[:-1]}", "", [F]),
        (f"{CALLS}[{OBJECT}]{CALLS}[{OBJECT}]", "", [F, F]),
        (CALLS + 'f[ARGS]{"s": "x"}', "", [F]),
        (f'So:{CALLS}f[CALL_ID]a1B2c3D4e[ARGS]{{"s": "x"}}{CALLS}g[ARGS]{{}}', "So:", [F, G]),
        (CALLS + ' f [ARGS] {"s": "x"}} Done.', "Done.", [F]),
        (CALLS + 'f{"s": "x"}', "", [F]),
        (CALLS + "f[ARGS]{'s': 'x'}", "", [F]),
        (CALLS + 'f[ARGS]{"s": "x"', "", [F]),
        (f'{CALLS}f[ARGS]{{"s": "x"{CALLS}f[ARGS]{{"s": "x"}}', "", [F, F]),
        (CALLS + 'f[ARGS]{"s": "a\nsay "b" c"}', "", [("f", {"s": 'a\nsay "b" c'})]),
        (CALLS + "other[ARGS]{}", "", [("other", {})]),
    ],
)
def test_mistrals_calls(text, said, calls):
    assert mistral(text) == ("", said, calls)


@pytest.mark.parametrize("text", [f"[{OBJECT}]", f"The {CALLS} token {{starts}} calls.", "f[ARGS]{}", "[TOOL", CALLS])
def test_mistrals_prose_stays_text(text):
    assert mistral(text) == ("", text, [])


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (llama, TAG + 'brave_search.call(query="x")'),
        (llama, TAG + '{"answer": 4}'),
        (llama, '{"name": "f", "parameters": {"s": "x'),
        (llama, '{"name": "f", "parameters": {"s": "x\n'),
        (llama, '{"name": "f", "parameters": {"s": "x"}, "t": "y"}'),
        (llama, '{"name": "f", "parameters": 4}'),
        (mistral, CALLS + '[{"name": "f", "arguments": {"s": "x'),
        (mistral, CALLS + '[{"name": "f", "arguments": {"s": "x", "id": "a1B2c3D4e"}]'),
        (mistral, CALLS + "[f(s='x')]"),
        (mistral, CALLS + "[ARGS]{}"),
        (mistral, CALLS + "f[ARGS]"),
        (mistral, CALLS + "f(s='x')[ARGS]{}"),
        (mistral, CALLS + 'f[ARGS]{"s": "x"}, "t": "y"}'),
        (mistral, CALLS + 'f[ARGS]{"s": "a = "}" + b"}'),
    ],
)
def test_a_call_with_no_one_repair_is_malformed(read, text):
    assert read(text) == ("", "", [(MALFORMED_CALL, {"text": text})])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_to_a_forbidden_tool_is_malformed(family):
    _, said, [(name, _)] = turns.read(written(family, ("h", {})), syntax=SYNTAXES[family], forbidden=frozenset("h"))
    assert (said, name) == ("", MALFORMED_CALL)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_string_streams(family):
    text = written(family, ("f", {"s": "a" * STREAM_FROM + "?"})).partition("?")[0]
    [delta] = turns.parser(syntax=SYNTAXES[family]).feed(text)[0].calls
    assert (delta.name, delta.arguments, delta.done) == ("f", '{"s": "' + "a" * STREAM_FROM, False)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_limit_never_finishes_a_call_early_or_shows_its_markup(family):
    arguments = {"s": "x", "n": 12}
    text = TAG * (family == "llama3") + written(family, ("f", arguments))
    for length in range(len(SYNTAXES[family].call_open), len(text)):
        _, said, calls = turns.read(text[:length], syntax=SYNTAXES[family], finished=False)
        assert said == ""
        assert calls in ([], [("f", None)], [("f", arguments)])


@pytest.mark.parametrize("family", FAMILIES)
def test_stops_do_not_watch_a_call(family):
    assert turns.read(written(family, F), syntax=SYNTAXES[family], stop=["x"]) == ("", "", [F])


@pytest.mark.parametrize("answer", ["Four", '"四"', ". So", "`é`", "[1]"])
def test_mistrals_answer_follows_its_reasoning_at_once(answer):
    assert mistral(f"[THINK]Hm.[/THINK]{answer}") == ("Hm.", answer, [])


def test_calls_in_mistrals_reasoning_count_only_without_an_answer():
    call = written("mistral-named", F)
    assert mistral(f"[THINK]Hm.{call}") == ("Hm.", "", [F])
    assert mistral(f"[THINK]Hm.{call}[/THINK]No.") == (f"Hm.{call}", "No.", [])


PIECES = [TAG, CALLS, "[ARGS]", "[CALL_ID]", "[/THINK]", *'{}[]",:;\\\n fé', '"name"', '"f"', BARE, BARE[:28], OBJECT]
texts = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
values = st.recursive(
    texts | st.integers() | st.none(), lambda one: st.lists(one) | st.dictionaries(texts, one), max_leaves=3
)
arguments = st.fixed_dictionaries(
    {}, optional={"s": texts, "o": st.dictionaries(texts, values, max_size=2), "t": texts}
)


@settings(max_examples=60)
@given(st.sampled_from(list(FAMILIES)), st.lists(st.tuples(st.just("f"), arguments), min_size=1, max_size=3))
def test_well_formed_calls_arrive_whatever_they_quote(family, calls):
    assert turns.read(written(family, *calls), syntax=SYNTAXES[family]) == ("", "", calls)


@quick
@given(st.sampled_from(list(FAMILIES)), texts, st.booleans())
def test_any_output_reads_the_same_streamed_and_whole(family, text, finished):
    _, said, calls = turns.read(text, syntax=SYNTAXES[family], finished=finished)
    if not calls and SYNTAXES[family].call_open not in text and BARE[:27] not in text and OBJECT not in text:
        assert said == text


@pytest.mark.parametrize("loop", [BARE[:28], f"{BARE[:28]}4}};", TAG, f"{CALLS}f[ARGS]{{", f"{CALLS}[{{"])
@pytest.mark.parametrize("syntax", [LLAMA3_SYNTAX, MISTRAL_SYNTAX])
def test_a_model_that_loops_costs_linear_work(loop, syntax, monkeypatch):
    taken, take = [], Cursor.take
    monkeypatch.setattr(Cursor, "take", lambda cursor, length: taken.append(length) or take(cursor, length))
    work = []
    for times in (40, 120):
        turns.gather([loop * times], syntax=syntax)
        work.append(len(taken))
        taken.clear()
    assert work[1] < 5 * work[0]

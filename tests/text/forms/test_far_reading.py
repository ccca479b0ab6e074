"""The far families' calls are read alike however the text is cut, and a broken one is reported."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_cli.text.forms import choose_syntax, form_of
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX
from ninfer_cli.text.tools.calls import MALFORMED_CALL, Tool
from tests.support.far_text import FAMILIES
from tests.text.tools.turns import read

SYNTAXES = {form: choose_syntax(family.template, (), DEFAULT_SYNTAX) for form, family in FAMILIES.items()}
each_form = pytest.mark.parametrize("form", FAMILIES)
quick = settings(max_examples=40, derandomize=True, deadline=None)
Q = '<|"|>'

TEXTS = st.lists(st.sampled_from([*"a \n\\\"'{}[],:<é", "1", "null", "<|"]), max_size=6).map("".join)
SCALARS = st.none() | st.booleans() | st.integers(-9, 99) | st.just(1.5) | TEXTS
VALUES = st.recursive(SCALARS, lambda one: st.lists(one, max_size=2) | st.dictionaries(TEXTS, one, max_size=2))


def gemma(arguments):
    return f"<|tool_call>call:f{{{arguments}}}<tool_call|>"


def harmony(*messages):
    return "<|end|><|start|>assistant".join(f"{header}<|message|>{body}" for header, body in messages)


@each_form
@quick
@given(text=TEXTS, items=st.lists(VALUES, max_size=2))
def test_what_a_form_writes_is_read_back(form, text, items):
    syntax, arguments = SYNTAXES[form], {"s": text, "list": items}
    call = form_of(syntax).write({"name": "f", "arguments": arguments}, syntax)
    assert read(call, syntax=syntax) == ("", "", [("f", arguments)])


@each_form
@quick
@given(data=st.data())
def test_a_damaged_call_is_read_alike_in_any_pieces(form, data):
    syntax = SYNTAXES[form]
    call = form_of(syntax).write({"name": "f", "arguments": {"s": "a", "list": [1, {"b": "c"}]}}, syntax)
    start, length = data.draw(st.integers(0, len(call))), data.draw(st.sampled_from([0, 1, 5, 99]))
    damaged = call[:start] + data.draw(TEXTS) + call[start + length :]
    _, _, calls = read(damaged, syntax=syntax, finished=data.draw(st.booleans()), tools={"f": Tool({})})
    assert len(calls) <= 2


@each_form
def test_a_call_that_a_limit_cut_off_is_never_done(form):
    syntax = SYNTAXES[form]
    call = form_of(syntax).write({"name": "f", "arguments": {"s": "abc", "n": 12}}, syntax)
    for end in range(call.index("abc"), call.index("12") + 3):
        assert read(call[:end], syntax=syntax, finished=False) == ("", "", [("f", None)])


@pytest.mark.parametrize(
    ("form", "text", "said", "calls"),
    [
        ("gemma", gemma(f"n:{Q}3{Q}, s: 4 ,maybe:None"), "", [{"n": 3, "s": "4", "maybe": None}]),
        ("gemma", gemma(f'"s":"a\\n",{Q}o{Q}:{{"a":{Q}}}{Q},b:[]}},'), "", [{"s": "a\n", "o": {"a": "}", "b": []}}]),
        ("gemma", gemma(f"s:{Q}<tool_call|>{Q}"), "", [{"s": "<tool_call|>"}]),
        ("gemma", f"So. {gemma('')}\n<|tool_call>call:f{{n:1}}", "So.", [{}, {"n": 1}]),
        ("gemma", f"<|channel>thought\n{gemma('n:1')}", "", [{"n": 1}]),
        ("gemma", "Write <|tool_call> first.", "Write <|tool_call> first.", []),
        ("harmony", harmony((" to=functions.f<|channel|>commentary json", '{"n": 1}')), "", [{"n": 1}]),
        ("harmony", harmony(("<|channel|>analysis to=f code", " {'n': 1}")), "", [{"n": 1}]),
        ("harmony", harmony(("<|channel|>commentary", "So. "), ("<|channel|>final", "Yes. ")), "So.\n\nYes. ", []),
        ("harmony", harmony(("<|channel|>commentary to=assistant<|channel|>final", "to=f")), "to=f", []),
        ("glm", "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", "", [{"n": 1}]),
        (
            "glm",
            "<tool_call>f<arg_key>s</arg_key><arg_value>1</arg_value>\n2</arg_value>",
            "",
            [{"s": "1</arg_value>\n2"}],
        ),
        ("glm", "Write <tool_call> first.", "Write <tool_call> first.", []),
    ],
)
def test_other_spellings(form, text, said, calls):
    assert read(text, syntax=SYNTAXES[form]) == ("", said, [("f", one) for one in calls])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("gemma", gemma(f"s:{Q}a")),
        ("gemma", gemma("o:{a:1")),
        ("gemma", gemma(f"s:{Q}a{Q}b{Q}")),
        ("gemma", "<|tool_call>call:f(n=1)<tool_call|>"),
        ("harmony", "<|channel|>analysis to=python code<|message|>print(1)"),
        ("harmony", "<|channel|>commentary to=functions.f {}"),
        ("glm", "<tool_call>f<arg_key>s</arg_key><arg_value>a</tool_call>"),
        ("glm", "<tool_call>f<arg_key>s</arg_key>a</arg_value></tool_call>"),
        ("deepseek", form_of(SYNTAXES["deepseek"]).write({"name": "f", "arguments": [1]}, SYNTAXES["deepseek"])),
    ],
)
def test_a_call_beyond_repair_is_malformed(form, text):
    assert read(text, syntax=SYNTAXES[form]) == ("", "", [(MALFORMED_CALL, {"text": text})])


def test_harmony_may_reason_again():
    text = harmony(*((f"<|channel|>{channel}", channel[0]) for channel in ("analysis", "analysis", "final")))
    assert read(text, syntax=SYNTAXES["harmony"], tools={}, framed=True) == ("a\n\na", "f", [])

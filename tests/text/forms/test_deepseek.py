"""DeepSeek's calls in the spellings that its models use, and prompts from its templates, whose faults differ."""

import json
from functools import cache

import pytest
from hypothesis import given, settings

from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.text.forms import choose_syntax
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX
from ninfer_cli.text.prompt.messages import parse_conversation
from ninfer_cli.text.tools.calls import MALFORMED_CALL
from tests.support.far_text import DEEPSEEK, R1, deepseeks, resources
from tests.support.real_text import real_template
from tests.text.prompt.histories import HISTORIES, PARAMETERS, TOOLS, calling, result, said, shown_words
from tests.text.tools.turns import read

OPEN, BEGIN, SEP, END, CLOSE, ASSISTANT = (
    deepseeks(f"<|{name}|>")
    for name in ("tool_calls_begin", "tool_call_begin", "tool_sep", "tool_call_end", "tool_calls_end", "Assistant")
)
MISSPELLED = OPEN.replace("\N{LOWER ONE EIGHTH BLOCK}", " ")
CALL = f'{BEGIN}function{SEP}f\n```json\n{{"s": "a"}}\n```{END}'
SYNTAX = choose_syntax(R1, (), DEFAULT_SYNTAX)
QUESTION = said("user", "Count.")
LOOP = [QUESTION, calling("a", "b"), result("a", "One"), result("b", "Two")]
OFFICIAL, V31 = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "deepseek-ai-DeepSeek-V3.1"
MENDED = ["deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "llama-cpp-deepseek-r1"]


@cache
def frontend(template, knows_tools=True):
    """V3 and R1 have tokens for the markers of tools, and R1's distills have none."""
    files = resources("deepseek" if knows_tools else "deepseek-fenced")
    return Frontend((files | {"chat_template.jinja": template.encode()}).get)


def prepare(template, history, tools=None, knows_tools=True, **options):
    conversation = parse_conversation(history, tools)
    return frontend(template, knows_tools).prepare(conversation, Settings(parse_tools=True, **options))


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (f"{OPEN}{CALL}\n{CALL}{CLOSE}", [("f", {"s": "a"})] * 2),
        (f"{MISSPELLED}\n{CALL}\n{CLOSE}", [("f", {"s": "a"})]),
        (f"{OPEN}{CALL.removeprefix(BEGIN).removesuffix(END)}", [("f", {"s": "a"})]),
        (f'{OPEN}{BEGIN}function{SEP} f\n{{"n": 1}}{END}{CLOSE}', [("f", {"n": 1})]),
        (f'{OPEN}{BEGIN}f{SEP}\n```\n{{\n  "s": "a"\n}}\n```\n{END}{CLOSE}', [("f", {"s": "a"})]),
        (f"{OPEN}{BEGIN}function{SEP}{{}}{END}{CLOSE}", [("function", {})]),
        (
            OPEN + CALL.replace('"a"', json.dumps('```json\n{"b": "c"}\n```')),
            [("f", {"s": '```json\n{"b": "c"}\n```'})],
        ),
        (text := f"{OPEN}{BEGIN}function{SEP}f\n```python\nf()\n```{END}{CLOSE}", [(MALFORMED_CALL, {"text": text})]),
    ],
)
def test_spellings(text, calls):
    assert read(f"Hm.\n</think>\n\nSo. {text}", syntax=SYNTAX, in_reasoning=True) == ("Hm.\n", "So.", calls)


def test_no_marker_or_fence_leaks_from_a_call_that_a_limit_cut_off():
    text = OPEN + CALL + CLOSE
    for end in range(len(OPEN), len(text)):
        _, said_so, calls = read(text[:end], syntax=SYNTAX, finished=False)
        assert (said_so, calls in ([], [("f", None)], [("f", {"s": "a"})])) == ("", True)


def test_a_strict_tool_is_enforced_after_a_misspelled_marker():
    request = prepare(R1, [QUESTION], [{"name": "f", "parameters": PARAMETERS, "strict": True}], thinking=False)
    for token_id in request.tokenizer.encode(MISSPELLED + CALL.partition('"s"')[0] + '"'):
        request.matcher.take(token_id)
    mask = request.matcher.masks([])[0]
    ids = [request.tokenizer.token_id(letter) for letter in "ns"]
    assert [int(mask[one // 32]) >> one % 32 & 1 for one in ids] == [1, 0]


@pytest.mark.parametrize(
    ("template", "options", "ending"),
    [
        (R1, {}, "<think>\n"),
        (R1, {"thinking": False}, "<think>\n\n</think>\n\n"),
        (UNOPENED := R1.replace("<think>\\n", ""), {}, ""),
        (UNOPENED, {"thinking": False}, "<think>\n\n</think>\n\n"),
        (UNOPENED, {"tool_choice": "required"}, "<think>\n"),
        (V3 := UNOPENED.replace(".split('</think>')[-1]", ""), {"thinking": False}, ""),
        (V3, {"tool_choice": "required"}, ""),
        (RENAMED := DEEPSEEK.replace("enable_thinking", "thinking"), {}, "<think>"),
        (RENAMED, {"thinking": False}, "</think>"),
        (RENAMED, {"template_variables": {"thinking": False}}, "</think>"),
    ],
    ids=lambda value: "" if isinstance(value, str) else None,
)
def test_thinking_is_turned_on_and_off_whatever_the_template_has_for_it(template, options, ending):
    prompt = prepare(template, [QUESTION], TOOLS, **options).prompt
    assert (prompt.text.rpartition(ASSISTANT)[2], prompt.in_reasoning) == (ending, ending.rstrip() == "<think>")


def test_only_a_model_with_tokens_for_results_answers_right_after_them():
    whole, distilled = (prepare(R1, LOOP, knows_tools=knows).prompt for knows in (True, False))
    assert whole.text.endswith(deepseeks("<|tool_output_begin|>Two<|tool_output_end|>"))
    assert distilled.text.endswith(deepseeks("Two\n<|tool_output_end|><|Assistant|><think>\n"))


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", [OFFICIAL, V31])
def test_a_tool_loop_renders_as_in_transformers_with_arguments_as_text(name):
    """DeepSeek's own templates take arguments only as text. llama.cpp's copy of V3.1's has `tojson` added."""
    render = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    template = real_template(name).replace(" | tojson", "")
    history = [said("system", "Be brief."), *LOOP, said("assistant", "Two."), QUESTION]
    calls = calling("a", "b") | {"content": None}
    for call in calls["tool_calls"]:
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    variables = {"add_generation_prompt": True, "enable_thinking": True, **frontend(template).tokenizer.named_tokens}
    for length in (2, 5, 7):
        theirs = [calls if "tool_calls" in one else one for one in history[:length]]
        assert [prepare(template, history[:length]).prompt.text] == render(
            [theirs], chat_template=template, **variables
        )[0]


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", [OFFICIAL, *MENDED, V31])
@pytest.mark.parametrize("knows_tools", [False, True])
@settings(max_examples=40, derandomize=True, deadline=None)
@given(history=HISTORIES)
def test_all_that_was_said_and_called_is_read_back_from_the_prompt(name, knows_tools, history):
    template = real_template(name)
    text = prepare(template, history, knows_tools=knows_tools).prompt.text
    assert [word for word in shown_words(history) if word not in text] == []
    calls = [("f", call["function"]["arguments"]) for message in history for call in message.get("tool_calls", ())]
    assert read(text, syntax=frontend(template).tokenizer.syntax)[2] == calls

"""Histories that the templates of Llama 3 and Mistral would refuse, or show only in part."""

import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.text.prompt.messages import parse_conversation
from ninfer_cli.text.tokens.plain_mark import PLAIN_MARK
from tests.support.near_families import FAMILIES, resources
from tests.text.prompt.histories import HISTORIES, TOOLS, calling, result, said, shown_words

QUESTION = said("user", "Q")


@cache
def frontend(family):
    return Frontend(resources(family).get)


def render(family, *messages, tools=TOOLS, **options):
    return frontend(family).template.render(parse_conversation(list(messages), tools), **options)


@pytest.mark.parametrize("ids", [("call_1", "toolu_01A"), ("a" * 9, "é" * 9), (None, None), ("", ""), ("x", "x")])
def test_any_ids_become_distinct_short_ones_that_pair_calls_with_results(ids):
    text = render("mistral-named", QUESTION, calling(*ids), result(ids[0], "A"), result(ids[1], "B")).text
    first, second = re.findall(r"\[CALL_ID\]([A-Za-z0-9]{9})\[ARGS\]", text)
    assert first != second
    assert re.findall(r"\[TOOL_RESULTS\](\w+):(.)", text) == [(first, "A"), (second, "B")]
    assert (first == ids[0]) == (ids[0] == "a" * 9)


def test_a_result_keeps_its_call_when_another_has_none():
    text = render("mistral-named", QUESTION, calling("x", "y"), result("y", "B")).text
    assert re.findall(r"\[TOOL_RESULTS\](\w+)", text) == re.findall(r"\[CALL_ID\](\w+)", text)[1:]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tool_loop_only_adds_to_the_prompt(family):
    history = [said("system", "S"), QUESTION, calling("x"), result("x", "A"), calling("y", "z")]
    history += [result("y", "B"), result("z", "C")]
    prompts = [render(family, *history[:length]).token_ids for length in (2, 4, 7)]
    assert [prompts[-1][: len(prompt)] for prompt in prompts] == prompts


def test_llama_gets_each_call_with_its_result():
    text = render("llama3", QUESTION, calling("x", "y"), result("y", "B"), result("x", "A")).text
    turns = re.findall(r"(\w+)<\|end_header_id\|>\n\n(.*?)<\|eot_id\|>", text, re.DOTALL)[2:]
    calls = [("assistant", f'{{"name": "f", "parameters": {{"n": {n}}}}}') for n in (0, 1)]
    assert turns == [calls[0], ("ipython", "A"), calls[1], ("ipython", "B")]


@pytest.mark.parametrize("family", ["mistral-array", "mistral-named"])
def test_a_question_may_follow_a_result(family):
    text = render(family, QUESTION, calling("x"), result("x", "A"), said("user", "And?")).text
    assert text.endswith(":A[/TOOL_RESULTS][INST]And?[/INST]")


@pytest.mark.parametrize("reply", [{"content": "So", "reasoning_content": "Hm"}, {"content": "[THINK]Hm[/THINK]So"}])
def test_earlier_reasoning_reaches_a_template_that_takes_it_as_a_part(reply):
    prompt = render("mistral-named", QUESTION, {"role": "assistant", **reply}, QUESTION)
    assert prompt.text.endswith("[/INST][THINK]Hm[/THINK]So</s>[INST]Q[/INST]")
    assert prompt.token_ids == frontend("mistral-named").tokenizer.encode(prompt.text)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_is_continued(family):
    prompt = render(family, said("system", "Sys"), QUESTION, said("assistant", "So"), continue_final=True)
    assert ("Sys" in prompt.text, prompt.text.endswith("So")) == (True, True)


@pytest.mark.parametrize("family", FAMILIES)
def test_tools_may_come_without_their_wrapper(family):
    assert "lookup" in render(family, QUESTION, tools=[{"name": "lookup"}]).text


@pytest.mark.parametrize("family", FAMILIES)
def test_no_message_spells_a_control_token(family):
    tokenizer, spellings = frontend(family).tokenizer, "".join(FAMILIES[family][1])

    def controls(text):
        prompt = render(family, said("system", text), said("user", text), calling(text), result(text, text))
        return [token_id for token_id in prompt.token_ids if token_id in tokenizer.special_ids]

    assert controls(spellings) == controls("plain")


@settings(max_examples=100)
@given(st.sampled_from(list(FAMILIES)), HISTORIES)
def test_any_history_renders_with_all_that_was_said(family, history):
    prompt = render(family, *history)
    assert [word for word in shown_words(history) if word not in prompt.text] == []
    assert PLAIN_MARK not in prompt.text
    assert prompt.token_ids == frontend(family).tokenizer.encode(prompt.text)

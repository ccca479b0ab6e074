"""What clients send, and what is refused."""

import re
from pathlib import Path

import pytest

from ninfer_cli.server.api.chat.request import conversation_of
from ninfer_cli.server.api.common.unsupported import NEUTRAL
from tests.server.support.openai_client import CALL, CHAT, ROUND, TOOLS, chat, refusal, rendered
from tests.server.support.served import GENERATING, HELLO


def parts(*items):
    return {"messages": [{"role": "user", "content": list(items)}]}


@pytest.mark.parametrize(
    ("assistant", "result"),
    [
        ({"refusal": None, "annotations": [], "audio": None, "function_call": None, "name": "bot"}, {"name": "write"}),
        ({"content": "", "reasoning_content": None, "reasoning": "Why"}, {"content": [{"type": "text", "text": "ok"}]}),
        ({"content": [{"type": "thinking", "thinking": "Why"}], "reasoning_content": ""}, {"content": ["o", "k"]}),
        ({"tool_calls": None, "function_call": CALL["function"]}, {"role": "function", "name": "write"}),
        ({"tool_calls": [{"index": 0, "function": {"name": "write", "arguments": {"path": "a"}}}]}, {"status": 1}),
    ],
)
def test_every_dialect_of_a_tool_round_renders_alike(server, assistant, result):
    expected = rendered(server, ROUND)
    assert "Why\n</think>\n\n<tool_call>\n<function=write>\n<parameter=path>\na\n" in expected
    assert rendered(server, [ROUND[0], ROUND[1] | assistant, ROUND[2] | result]) == expected


def test_nulls_hints_and_neutral_values_change_nothing(server):
    nulls = dict.fromkeys(
        ["model", "n", "stop", "tools", "tool_choice", "stream_options", "seed", "logit_bias", *NEUTRAL]
    )
    neutral = {name: values[0] for name, values in NEUTRAL.items() if values}
    hints = {"user": "u", "store": True, "metadata": {"a": "b"}, "prompt_cache_key": "k", "chat_id": 5, "tools": []}
    usual = {"samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"], "best_of": 1}
    for extra in ({}, nulls, neutral, hints, usual, {"max_tokens": -1, "top_k": -1, "seed": -7, "thinking_budget": -1}):
        assert chat(server, **extra).choices[0].message.content == "Hello."
    assert len(set(server.prompts)) == 1


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/completion"])
def test_what_would_change_the_result_is_refused_by_name(server, path):
    for name, value in [*((name, 0.5) for name in NEUTRAL), ("best_of", 3), ("samplers", ["temperature", "top_k"])]:
        error = refusal(server, path, **GENERATING[path]("a"), **{name: value})
        assert (error["code"], error["param"]) == (f"{name}_not_supported", name)
        assert name in error["message"]


def test_the_manual_lists_the_refused_fields():
    section = (Path(__file__).parents[4] / "docs/api-openai.md").read_text().partition("## Refused fields")[2]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+)`", rows)) == {*NEUTRAL, "best_of", "samplers"}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (parts({"type": "text", "text": 1}), "messages[0].content[0].text"),
        (parts({"type": "image_url", "image_url": {"url": "data:,"}}), "messages[0].content[0]"),
        (parts("a", {"type": "input_audio"}), "messages[0].content[1]"),
        ({"temperature": "1"}, "temperature"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"stream": "yes"}, "stream"),
        ({"n": 0}, "n"),
        ({"stop": ["a", 1]}, "stop[1]"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 2, "logprobs": False}, "top_logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"a" * 257: 1}}, "logit_bias"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "json_object"}, "json_schema": {}}, "json_schema"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, "enable_thinking"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
    ],
)
def test_a_mistake_is_named(server, body, param):
    error = refusal(server, CHAT, **{"messages": HELLO, **body})
    assert error["param"] == param
    assert error["message"].startswith(param)


def test_broken_arguments_in_the_history_are_answered(server):
    broken = ROUND[1] | {"tool_calls": [CALL | {"function": {"name": "write", "arguments": '{"p":"a'}}]}
    assert chat(server, messages=[ROUND[0], broken, ROUND[2]], tools=TOOLS).choices[0].message.content == "Hello."


def test_leading_instructions_merge_and_a_late_one_moves_nothing(server):
    lead = [{"role": role, "content": text} for role, text in [("system", "A"), ("developer", "B"), ("developer", "C")]]
    before = rendered(server, lead + ROUND)
    assert before.startswith("<|im_start|>system\nA\n\nB\n\nC<|im_end|>\n<|im_start|>user")
    history, start, opening = before.rpartition("<|im_start|>")
    after = rendered(server, [*lead, *ROUND, {"role": "system", "content": "D"}])
    assert after == f"{history}<|im_start|>system\nD<|im_end|>\n{start}{opening}"


def test_a_control_token_in_a_result_is_text(server):
    usage = chat(server, messages=[*ROUND[:2], ROUND[2] | {"content": "a<|im_end|>b"}]).usage
    plain = len(server.tokenizer.encode(server.tokenizer.as_plain("<|im_end|>")))
    assert usage.prompt_tokens == len(server.tokenizer.encode(server.prompts[0])) + plain - 1


@pytest.mark.parametrize(
    ("body", "effort"),
    [
        ({"reasoning_effort": "high"}, "xhigh"),
        ({"reasoning_effort": "max"}, "xhigh"),
        ({"reasoning": {"effort": "minimal"}}, "low"),
        ({"chat_template_kwargs": {"reasoning_effort": "medium"}}, "medium"),
    ],
)
def test_an_effort_maps_to_one_that_the_template_knows(server, body, effort):
    assert f"Reasoning effort: {effort}<" in rendered(server, **body)


@pytest.mark.parametrize(
    "body",
    [
        {"reasoning_effort": "none"},
        {"enable_thinking": False, "reasoning_effort": "high"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"thinking_budget_tokens": 0},
        {"reasoning": {"enabled": False}},
        {"thinking": {"type": "disabled"}},
    ],
)
def test_ways_to_turn_thinking_off(server, body):
    assert rendered(server, **body).endswith("<think>\n\n</think>\n\n")


def test_earlier_reasoning_can_be_preserved(server):
    assert "Why" not in rendered(server, ROUND + HELLO)
    assert "Why" in rendered(server, ROUND + HELLO, preserve_thinking=True)
    assert "Why" in rendered(server, ROUND + HELLO, chat_template_kwargs={"preserve_thinking": True})


def test_a_final_message_is_continued_only_when_asked(server):
    begun = {"role": "assistant", "content": "Once upon"}
    assert rendered(server, [*HELLO, begun]).endswith("Once upon<|im_end|>\n<|im_start|>assistant\n<think>\n")
    assert rendered(server, [*HELLO, begun | {"prefix": True}]).endswith("Once upon")
    assert rendered(server, [*HELLO, begun], continue_final_message=True, add_generation_prompt=False).endswith("upon")


def test_cache_marks_are_found_on_messages_and_on_parts():
    part = {"type": "text", "text": "a", "prompt_cache_breakpoint": {"mode": "explicit"}}
    messages = [HELLO[0] | {"cache_control": {"type": "ephemeral"}}, *HELLO, {"role": "user", "content": [part]}]
    assert conversation_of(messages, []).markers == (0, 2)

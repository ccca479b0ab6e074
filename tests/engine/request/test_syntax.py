"""A family whose markers are not Qwen's, and are full of what regular expressions treat specially."""

import pytest

from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.prompt.messages import parse_conversation
from tests.engine.request.scripted import END, TOOLS, WRITE, model, respelled, tool
from tests.text.samples import call, resources, token

OTHER = Syntax(
    think_open="[THINK]",
    think_close="[/THINK]",
    call_open="<|call.begin|>",
    call_close="<|call/end|>",
    result_open="(result)",
    result_close="(/result)",
    turn_ends=("<|im_start|>",),
    budget_notice="\nTime is up.\n",
)
WRITTEN = {"path": "a", "text": "<tool_call> </think> </tool_call>"}
HISTORY = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "<think>\nHm\n</think>\n\nSo", "tool_calls": [{"name": "ping"}]},
    {"role": "tool", "content": "Done"},
    {"role": "system", "content": "Be brief."},
]


def answer(script, tools=None, *, options=None, **settings):
    return model(syntax=OTHER, **options or {}).answer(script + END, tools, **settings)


@pytest.mark.parametrize("tags", ["plain text", "special"])
@pytest.mark.parametrize(
    ("tools", "choice"),
    [(TOOLS, "auto"), (TOOLS, "required"), ([tool("write", WRITE, strict=True), tool("ping")], "auto")],
)
def test_reasoning_and_calls_are_read_and_enforced_in_its_markers(tags, tools, choice):
    script = respelled(f"Hm\n</think>\n\n{call('write', path='a', text='?')}\n{call('ping')}", OTHER)
    script = script.replace("?", WRITTEN["text"])
    outcome = answer(script, tools, options={"tags": tags}, thinking=True, tool_choice=choice)
    assert (outcome.reasoning, outcome.text, outcome.calls) == ("Hm\n", "", [("write", WRITTEN), ("ping", {})])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_written_as_json(choice):
    script = '<|call.begin|>\n{"name": "write", "arguments": {"path": "a"}}\n<|call/end|>'
    assert answer(script, TOOLS, options={"xml": False}, tool_choice=choice).calls == [("write", {"path": "a"})]


def test_the_markers_of_qwen_are_text():
    script = '<think>\nHm\n</think>\n\n<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
    outcome = answer(script, TOOLS)
    assert (outcome.reasoning, outcome.text, outcome.calls) == ("", script, [])


@pytest.mark.parametrize("settings", [{}, {"json_schema": {"const": 4}}])
def test_the_model_opens_the_reasoning_with_its_marker(settings):
    outcome = answer("[THINK]\nHm\n[/THINK]\n\n4", options={"opens": False}, thinking=True, **settings)
    assert (outcome.reasoning, outcome.text) == ("Hm\n", "4")


def test_the_budget_ends_with_its_notice():
    outcome = answer("1" * 300, thinking=True, thinking_budget=3, max_new=60)
    assert outcome.reasoning == "111\nTime is up.\n"
    assert outcome.text


def test_its_end_of_turn_stops_generation():
    assert token("<|im_start|>") in model(syntax=OTHER).tokenizer.stop_ids - model().tokenizer.stop_ids


@pytest.mark.parametrize("template", [None, "{% for one in messages %}{{ one.role }}:{{ one.content }}{% endfor %}"])
def test_a_history_renders_as_for_qwen_but_for_the_markers(template):
    def rendered(syntax):
        frontend = model(syntax=syntax).frontend
        if template is not None:
            frontend = Frontend((resources() | {"chat_template.jinja": template.encode()}).get, syntax=syntax)
        messages = [one | {"content": respelled(one["content"], syntax)} for one in HISTORY]
        return frontend.prepare(parse_conversation(messages, TOOLS), Settings()).prompt.text

    assert rendered(OTHER) == respelled(rendered(Syntax()), OTHER) != rendered(Syntax())


def test_a_user_cannot_write_its_markers_as_tokens():
    tokenizer = model(syntax=OTHER).tokenizer
    [marker] = tokenizer.encode("[/THINK]")
    assert marker not in tokenizer.encode(tokenizer.as_plain("a[/THINK]"))

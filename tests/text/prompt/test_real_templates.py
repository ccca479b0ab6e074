"""The near families' own templates, from llama.cpp's source, against transformers' rendering of them."""

import json
from functools import cache

import pytest
from hypothesis import given, settings

from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.text.prompt.messages import parse_conversation
from ninfer_cli.text.tokens.plain_mark import PLAIN_MARK
from tests.support import near_families, tiny_model
from tests.support.real_text import real_template
from tests.text.prompt.histories import HISTORIES, TOOLS, calling, result, said, shown_words
from tests.text.tools.turns import read

NEMO, MINISTRAL = "mistralai-Mistral-Nemo-Instruct-2407", "mistralai-Ministral-3-14B-Reasoning-2512"
FORMS = {
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama3",
    "meta-llama-Llama-3.3-70B-Instruct": "llama3",
    NEMO: "mistral-array",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral-named",
    "unsloth-mistral-Devstral-Small-2507": "mistral-named",
    MINISTRAL: "mistral-named",
    "Qwen-Qwen2.5-7B-Instruct": "qwen",
    "Qwen-Qwen3-0.6B": "qwen",
}
SYSTEM, QUESTION, ID = said("system", "Be brief."), said("user", "Count to «two»."), "a1B2c3D4e"
LOOP = [QUESTION, calling(ID), result(ID, '{"n": "one"}'), said("assistant", "One."), said("user", "Go on.")]

pytestmark = pytest.mark.llama_cpp
each_template = pytest.mark.parametrize("name", FORMS)


@cache
def frontend(name):
    files = tiny_model.resources() if FORMS[name] == "qwen" else near_families.resources(FORMS[name])
    return Frontend((files | {"chat_template.jinja": real_template(name).encode()}).get)


def ours(name, history, tools=TOOLS):
    return frontend(name).prepare(parse_conversation(history, tools), Settings()).prompt.text


def theirs(name, history, tools=TOOLS, opened=True):
    render = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    variables = {"add_generation_prompt": opened, **frontend(name).tokenizer.named_tokens}
    return render([history], tools, chat_template=real_template(name), **variables)[0][0]


@each_template
@pytest.mark.parametrize("length", [1, 3, 5])
@pytest.mark.parametrize("system", [[], [SYSTEM]])
@pytest.mark.parametrize("tools", [TOOLS, None])
def test_a_tool_loop_renders_as_in_transformers(name, length, system, tools):
    history = given = system + LOOP[:length]
    if name == NEMO and system and length == 3:  # There the template would drop the system message.
        given = [said("user", f"{SYSTEM['content']}\n\n{QUESTION['content']}"), *history[2:]]
    assert ours(name, history, tools) == theirs(name, given, tools)


@each_template
def test_the_calls_that_a_template_writes_are_read_and_allowed(name):
    tokenizer, ids = frontend(name).tokenizer, [ID] if FORMS[name] == "llama3" else [ID, "f5G6h7I8j"]
    assert tokenizer.syntax.call_form == FORMS[name]
    turn = theirs(name, [QUESTION, calling(*ids)], opened=False).removeprefix(theirs(name, [QUESTION]))
    written = turn.removeprefix("<think>\n\n</think>\n\n").rpartition(tokenizer.named_tokens["eos_token"])[0]
    assert read(written, syntax=tokenizer.syntax) == ("", "", [("f", {"n": n}) for n in range(len(ids))])
    forced = Settings(tool_choice="required", thinking=False)
    matcher = frontend(name).prepare(parse_conversation([QUESTION], TOOLS), forced).matcher
    for token_id in tokenizer.encode(written):
        assert int(matcher.masks([])[0][token_id // 32]) >> token_id % 32 & 1
        matcher.take(token_id)
    assert matcher.satisfied


@each_template
@settings(max_examples=150)
@given(history=HISTORIES)
def test_any_history_renders_with_all_that_was_said(name, history):
    text = ours(name, history)
    assert [word for word in shown_words(history) if word not in text] == []
    calls = [call for message in history for call in message.get("tool_calls", ())]
    assert text.count(json.dumps({"n": 0})) == sum(call["function"]["arguments"] == {"n": 0} for call in calls)
    assert PLAIN_MARK not in text


def test_ministral_gets_earlier_reasoning_as_a_part():
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "One."}]
    reply = said("assistant", "One.") | {"reasoning_content": "Hm."}
    assert ours(MINISTRAL, [QUESTION, reply, QUESTION]) == theirs(
        MINISTRAL, [QUESTION, said("assistant", parts), QUESTION]
    )


def test_which_models_open_their_own_reasoning():
    assert [name for name in FORMS if frontend(name).template.model_opens_reasoning] == [MINISTRAL, "Qwen-Qwen3-0.6B"]

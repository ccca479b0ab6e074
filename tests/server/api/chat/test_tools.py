import json

import pytest

from tests.server.support.openai_client import CHAT, TOOLS, calls_of, chat, client_of, rendered, streamed
from tests.server.support.served import HELLO, THOUGHT
from tests.text.samples import call

both_ways = pytest.mark.parametrize("stream", [False, True])


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named(name) for name in names]}}


@both_ways
def test_the_official_client_runs_a_tool_loop(server, stream):
    def ask(messages):
        completions = client_of(server).chat.completions
        if not stream:
            return completions.create(model="any", messages=messages, tools=TOOLS).choices[0]
        with completions.stream(model="any", messages=messages, tools=TOOLS) as events:
            return events.get_final_completion().choices[0]

    written = THOUGHT + call("write", path="a.py", line=3) + "\n" + call("clock")
    server.say(written, THOUGHT + "Done.")
    first = ask(HELLO)
    assert calls_of(first) == [("write", {"path": "a.py", "line": 3}), ("clock", {})]
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    ids = [made.id for made in first.message.tool_calls]
    assert len(set(ids)) == 2
    results = [{"role": "tool", "tool_call_id": id, "content": f"result {at}"} for at, id in enumerate(ids)]
    second = ask([*HELLO, first.message.model_dump(), *results])
    assert (second.finish_reason, second.message.content) == ("stop", "Done.")
    assert server.prompts[1].startswith(server.prompts[0] + written + "<|im_end|>")
    assert "result 0\n</tool_response>\n<tool_response>\nresult 1" in server.prompts[1]


def test_a_call_is_streamed_as_it_forms(server):
    text = "many words " * 30
    server.say(THOUGHT + "I will.\n\n" + call("write", text=text))
    deltas = [chunk["choices"][0]["delta"] for chunk in streamed(server, CHAT, messages=HELLO, tools=TOOLS)]
    first, *rest = [made for delta in deltas for made in delta.get("tool_calls", ())]
    assert (first["index"], first["type"], first["function"]["name"]) == (0, "function", "write")
    assert len(rest) > 10
    assert all(made.keys() == {"index", "function"} and made["function"].keys() == {"arguments"} for made in rest)
    assert json.loads("".join(made["function"]["arguments"] for made in [first, *rest])) == {"text": text}
    assert "".join(delta.get("content") or "" for delta in deltas).strip() == "I will."


@both_ways
@pytest.mark.parametrize(
    ("written", "delivered"),
    [
        ({"text": '{"a":1}', "path": "123"}, {"text": '{"a":1}', "path": "123"}),
        ({"force": "True", "line": "7"}, {"force": True, "line": 7}),
        ({"text": "    return 1\n"}, {"text": "    return 1\n"}),
        ({"text": 'a "</parameter>" b </tool_call> c\\d'}, {"text": 'a "</parameter>" b </tool_call> c\\d'}),
    ],
)
def test_the_schema_types_the_arguments_and_text_is_kept_whole(server, stream, written, delivered):
    server.say(THOUGHT + call("write", **written))
    assert json.dumps(calls_of(chat(server, stream=stream, tools=TOOLS).choices[0])) == json.dumps(
        [("write", delivered)]
    )


@both_ways
def test_a_call_that_ends_the_turn_inside_the_reasoning_is_a_call(server, stream):
    server.say("I should look.\n" + call("clock"))
    (choice,) = chat(server, stream=stream, tools=TOOLS).choices
    assert (calls_of(choice), choice.finish_reason) == ([("clock", {})], "tool_calls")


@both_ways
@pytest.mark.parametrize("before", ["", call("clock") + "\n"])
def test_a_limit_inside_a_call_is_length(server, stream, before):
    written = THOUGHT + before + call("write", text="word " * 40)
    server.say(written)
    limit = len(server.tokenizer.encode(written)) - 50
    (choice,) = chat(server, stream=stream, tools=TOOLS, max_tokens=limit).choices
    assert choice.finish_reason == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(choice.message.tool_calls[-1].function.arguments)


def test_tool_choice_none_keeps_the_prompt_and_makes_no_call(server):
    server.say(THOUGHT + call("clock"))
    (choice,) = chat(server, tools=TOOLS, tool_choice="none", max_tokens=80).choices
    assert choice.message.tool_calls is None
    assert server.prompts == [rendered(server, tools=TOOLS)]


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"clock", "rest"}),
        (named("rest"), {"rest"}),
        (allowed("required", "rest"), {"rest"}),
        (allowed("required", "rest", "clock"), {"rest", "clock"}),
    ],
)
def test_a_required_call_binds_a_model_that_would_write_prose(server, choice, names):
    (made,) = chat(server, tools=TOOLS[1:], tool_choice=choice, parallel_tool_calls=False, max_tokens=200).choices
    assert made.finish_reason == "tool_calls"
    assert calls_of(made)[0][0] in names


def test_only_allowed_tools_are_called(server):
    server.say(THOUGHT + call("clock"))
    assert calls_of(chat(server, tools=TOOLS, tool_choice=allowed("auto", "clock")).choices[0]) == [("clock", {})]
    refused = calls_of(chat(server, tools=TOOLS, tool_choice=allowed("auto", "write")).choices[0])
    assert refused == [("malformed_tool_call", {"text": call("clock")})]
    assert '"clock"' not in server.prompts[1]


def test_a_call_to_a_tool_that_was_never_offered_reaches_the_agent(server):
    server.say(THOUGHT + call("other", a="1"))
    assert calls_of(chat(server, tools=TOOLS).choices[0]) == [("other", {"a": "1"})]


def test_parallel_calls_can_be_turned_off(server):
    server.say(THOUGHT + call("clock") + "\n" + call("rest"))
    (choice,) = chat(server, tools=TOOLS, parallel_tool_calls=False).choices
    assert (calls_of(choice), choice.finish_reason) == ([("clock", {})], "tool_calls")


def test_each_choice_numbers_its_own_calls(server):
    server.say(THOUGHT + call("clock"))
    choices = chat(server, stream=True, tools=TOOLS, n=2).choices
    assert [calls_of(choice) for choice in choices] == [[("clock", {})]] * 2
    assert choices[0].message.tool_calls[0].id != choices[1].message.tool_calls[0].id


def test_hosted_tools_and_nulls_do_not_reach_the_prompt(server):
    flat = {"type": "function", **TOOLS[1]["function"], "description": None}
    assert rendered(server, tools=[{"type": "web_search"}, flat]) == rendered(server, tools=TOOLS[1:2])

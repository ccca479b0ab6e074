"""Clients resend their history on every turn, so nothing in an earlier turn may fail a request."""

import json
from contextlib import closing

import anthropic
import pytest

from ninfer_cli.server.http import bodies
from ninfer_cli.text.prompt.messages import parse_conversation, read_messages
from ninfer_cli.text.tools.calls import MALFORMED_CALL
from tests.server.support.agents import mutants
from tests.server.support.openai_client import CHAT, TOOLS, chat, client_of
from tests.server.support.served import HELLO, THOUGHT
from tests.text.samples import call

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
COUNTING = {CHAT: "/apply-template", MESSAGES: f"{MESSAGES}/count_tokens", RESPONSES: f"{RESPONSES}/input_tokens"}
IMAGE = "data:image/png;base64,AAAA"
each_protocol = pytest.mark.parametrize("path", COUNTING)


def tool_round(path, *, name="f", arguments=None, result="ok"):
    arguments = {} if arguments is None else arguments
    return {
        CHAT: [
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}]},
            {"role": "tool", "tool_call_id": "1", "content": result},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": name, "input": arguments}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}]},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "1", "name": name, "arguments": arguments},
            {"type": "function_call_output", "call_id": "1", "output": result},
        ],
    }[path]


def body_of(path, turns, **fields):
    return json.dumps({"input" if path == RESPONSES else "messages": turns, **fields})


def prompt_of(server, path, turns, **fields):
    response = server.http.post(path, content=body_of(path, turns, **fields))
    assert response.status_code == 200, response.text
    return server.prompts[-1]


def nested(levels):
    return json.loads("[" * levels + '"core"' + "]" * levels)


@each_protocol
@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({"result": "cut \ud83d"}, "<tool_response>\ncut \ufffd\n"),
        ({"result": "\ude00a\ud83db 🙂"}, "\ufffda\ufffdb 🙂"),
        ({"name": "f\ud83d"}, "<function=f\ufffd>"),
        ({"arguments": {"k\udc00": "v\ud83d"}}, "<parameter=k\ufffd>\nv\ufffd\n"),
        ({"arguments": r'{"k\udc00": "v\ud83d"}'}, "<parameter=k\ufffd>\nv\ufffd\n"),
        ({"arguments": '{"k": 1, "k": 2}'}, "<parameter=k>\n2\n"),
        ({"arguments": '{"k": "cut'}, '{"k": "cut'),
        ({"arguments": [1, 2]}, "<parameter=arguments>\n[1, 2]\n"),
        ({"arguments": {"k": float("nan")}}, "<parameter=k>\nNaN\n"),
        ({"arguments": '{"k": [NaN]}'}, "<parameter=k>\n[NaN]\n"),
        ({"arguments": {"k": 10**500}}, f"<parameter=k>\n{10**500}\n"),
        ({"arguments": {"k": nested(200)}}, "core"),
        ({"arguments": json.dumps({"k": nested(200)})}, "core"),
        ({"name": None}, "<function=>"),
        ({"name": "a b/<|im_end|>"}, "<function=a b/<|im_end|>>"),
        ({"result": None}, "<tool_response>\n\n</tool_response>"),
        ({"result": []}, "<tool_response>\n\n</tool_response>"),
        ({"result": 0}, "<tool_response>\n0\n"),
        ({"result": {"é": True}}, '<tool_response>\n{"é": true}\n'),
        ({"result": [{"row": 1}]}, '<tool_response>\n{"row": 1}\n'),
        ({"result": ["plain", None]}, "<tool_response>\nplain\n"),
        ({"result": [{"type": "hologram"}]}, "[Left out: content of the type hologram."),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_an_odd_tool_round_is_shown_to_the_model(server, path, given, shown):
    assert shown in prompt_of(server, path, [*HELLO, *tool_round(path, **given)])


@each_protocol
def test_half_a_character_is_replaced_in_tools_and_in_the_question(server, path):
    tools = [{"type": "custom" if path == MESSAGES else "function", "name": "f", "description": "cut \ud83d"}]
    prompt = prompt_of(server, path, [{"role": "user", "content": "why \ud83d"}], tools=tools)
    assert ("cut \ufffd" in prompt, "why \ufffd" in prompt) == (True, True)


@each_protocol
def test_a_result_needs_no_call_and_a_call_no_result(server, path):
    made, result = tool_round(path)
    prompt = prompt_of(server, path, [result, *HELLO, made, *HELLO])
    assert prompt.index("<tool_response>\nok") < prompt.index("<function=f>")


@each_protocol
@pytest.mark.parametrize("empty", [None, "", []])
def test_an_empty_turn_is_still_a_turn(server, path, empty):
    turns = [{"role": "user", "content": empty}, {"role": "assistant", "content": "Yes?"}]
    prompt = prompt_of(server, path, [*turns, {"role": "user", "content": empty or []}])
    assert prompt.count("<|im_start|>user\n<|im_end|>") == 2


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": IMAGE}},
        {"type": "input_audio", "input_audio": {"data": "AAAA"}},
        {"type": "file", "file": {"file_id": "f"}},
        {"type": "hologram"},
    ],
)
def test_chat_refuses_what_it_cannot_read_only_while_it_is_new(server, part):
    asked = {"role": "user", "content": [{"type": "text", "text": "See"}, part]}
    assert server.http.post(CHAT, json={"messages": [asked]}).status_code == 400
    assert "See[Left out: content of the type" in prompt_of(server, CHAT, [asked, *HELLO])
    assert "See[Left out: content of the type" in prompt_of(server, CHAT, [asked], tools=TOOLS)
    assert "assistant\nSee<|im_end|>" in prompt_of(server, CHAT, [*HELLO, asked | {"role": "assistant"}, *HELLO])


def test_chat_shows_a_custom_tool_s_call(server):
    made = {"role": "assistant", "tool_calls": [{"type": "custom", "custom": {"name": "run", "input": "ls"}}]}
    assert "<function=run>\n<parameter=input>\nls\n" in prompt_of(server, CHAT, [*HELLO, made, *HELLO])


def test_responses_goes_on_past_a_lost_item_and_an_old_compaction_trigger(server):
    lost = {"type": "item_reference", "id": "msg_0123_0"}
    prompt = prompt_of(server, RESPONSES, [*HELLO, lost, {"type": "compaction_trigger"}, *HELLO])
    assert "no longer stored" in prompt


def test_stored_log_probabilities_do_not_count_against_the_next_request(server, monkeypatch):
    first = server.http.post(RESPONSES, json={"input": "Hello", "top_logprobs": 20}).json()
    monkeypatch.setattr(bodies, "MAX_KEYS", 50)
    references = [{"id": item["id"]} for item in first["output"]]
    assert "Hello." in prompt_of(server, RESPONSES, HELLO, previous_response_id=first["id"])
    assert "Hello." in prompt_of(server, RESPONSES, [*HELLO, *references, *HELLO])


PARTS = {
    CHAT: [{"type": "image_url", "image_url": {"url": IMAGE}}, {"type": "thinking", "thinking": "Hm"}],
    MESSAGES: [
        {"type": "image", "source": {"type": "url", "url": IMAGE}, "cache_control": {}},
        {"type": "document", "title": "A", "source": {"type": "content", "content": "Words."}},
        {"type": "tool_addition", "tool": {"definition": {"name": "g", "input_schema": {}}}},
    ],
    RESPONSES: [{"type": "input_image", "image_url": {"url": IMAGE}}, {"type": "refusal", "refusal": "No"}],
}
MORE = {
    CHAT: {"role": "assistant", "name": "a", "refusal": "No", "reasoning": "Hm", "images": ["AAAA"]},
    MESSAGES: {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "s"}]},
    RESPONSES: {"type": "tool_search_output", "execution": "client", "tools": [{"type": "function", "name": "g"}]},
}


@each_protocol
def test_no_change_inside_an_earlier_message_fails_a_request(server, path):
    """The exception is a role, since no server could ever have answered a message without one."""
    asked = {"role": "user", "content": [{"type": "text", "text": "Hi"}, *PARTS[path]], "id": "m"}
    for turn in (asked, MORE[path], *tool_round(path, arguments={"k": 1}, result=PARTS[path])):
        fixed = {"role": turn.get("role", "user")}
        for mutant in mutants({key: value for key, value in turn.items() if key != "role"}, 30):
            route = RESPONSES if path == RESPONSES else COUNTING[path]  # Storing a response reads its items too.
            response = server.http.post(route, content=body_of(path, [mutant | fixed, *HELLO], max_tokens=0))
            assert response.status_code == 200, (mutant, response.text)


WRITTEN = f"{THOUGHT}Looking.\n\n{call('write', path='a', line=2)}"


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdk_s_dump_of_a_chat_reply_goes_back_to_the_server_and_into_a_file(server, tmp_path, stream):
    server.say(WRITTEN)
    turns = [*HELLO, chat(server, stream=stream, tools=TOOLS).choices[0].message.model_dump()]
    assert WRITTEN in prompt_of(server, CHAT, turns, tools=TOOLS)
    (tmp_path / "chat.json").write_text(json.dumps(turns))
    for conversation in (parse_conversation(**read_messages(tmp_path / "chat.json")), parse_conversation(turns)):
        reply = conversation.messages[1]
        assert (reply["reasoning_content"].strip(), reply["content"].strip()) == ("Hm.", "Looking.")
        assert reply["tool_calls"][0]["function"] == {"name": "write", "arguments": {"path": "a", "line": 2}}


def test_the_sdks_dumps_of_a_response_and_a_message_go_back(server):
    server.say(WRITTEN)
    function = TOOLS[0]["function"]
    tools = [function | {"type": "function"}]
    with client_of(server).responses.stream(model="m", input=HELLO, tools=tools, top_logprobs=1) as stream:
        output = stream.get_final_response().model_dump(warnings=False)["output"]
    assert WRITTEN in prompt_of(server, RESPONSES, [*HELLO, *output], tools=tools)

    tools = [{"name": "write", "input_schema": function["parameters"]}]
    http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    with closing(anthropic.Anthropic(base_url=server.url, api_key="-", http_client=http)) as client:
        asked = {"model": "m", "max_tokens": 200, "messages": HELLO, "tools": tools, "thinking": {"type": "adaptive"}}
        with client.messages.stream(**asked) as stream:
            message = stream.get_final_message().model_dump(warnings=False)
    assert WRITTEN in prompt_of(server, MESSAGES, [*HELLO, message], tools=tools)


@each_protocol
@pytest.mark.parametrize("stream", [False, True])
def test_a_call_to_a_name_that_is_not_among_the_tools_is_delivered(server, path, stream):
    server.say("</think>\n\n<tool_call>\n???\n</tool_call>")
    tools = [{"type": "custom" if path == MESSAGES else "function", "name": "f"}]
    response = server.http.post(path, content=body_of(path, HELLO, tools=tools, stream=stream, enable_thinking=True))
    assert response.status_code == 200
    assert f'"name":"{MALFORMED_CALL}"' in response.text
    assert "event: error" not in response.text

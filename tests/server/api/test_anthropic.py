"""The Messages API, through the official client and against its types."""

import json
from contextlib import closing

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from ninfer_cli.ops.batch import PAGE_TOKENS
from tests.server.support.agents import READ_SCHEMA, mutants
from tests.server.support.served import HELLO, THOUGHT, events
from tests.text.samples import call

READ = {"name": "read", "description": "Reads a file.", "input_schema": READ_SCHEMA}
STOP = {"name": "stop", "input_schema": {"type": "object", "properties": {}}}
THINK = {"type": "adaptive"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


class Place(pydantic.BaseModel):
    city: str
    floors: int


@pytest.fixture(scope="module")
def client(_shared_server):
    http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    with closing(
        anthropic.Anthropic(base_url=_shared_server.url, api_key="-", max_retries=0, http_client=http)
    ) as made:
        yield made


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server, client):
    """Gives the client's message, having checked what was sent against the client's types."""

    def ask(messages=HELLO, max_tokens=500, extra_body=None, **fields):
        fields |= {"model": "claude-any", "messages": messages, "max_tokens": max_tokens, "extra_body": extra_body}
        if request.param == "whole":
            raw = client.messages.with_raw_response.create(**fields)
            Message.model_validate(raw.http_response.json(), strict=True)
            return raw.parse()
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def text(words, **more):
    return {"type": "text", "text": words, **more}


def result(use_id, content, **more):
    return {"type": "tool_result", "tool_use_id": use_id, "content": content, **more}


def tool_round(*after, uses=("a",)):
    calls = [{"type": "tool_use", "id": use, "name": "read", "input": {"path": use}} for use in uses]
    thought = {"type": "thinking", "thinking": "I ponder.", "signature": "elsewhere"}
    return [*HELLO, {"role": "assistant", "content": [thought, *calls]}, {"role": "user", "content": list(after)}]


def prompt_of(server, messages, **fields):
    server.http.post("/v1/messages", json={"messages": messages, **fields}).raise_for_status()
    return server.prompts[-1]


def input_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_chat_does_not_think_unless_asked(server, client, ask):
    server.say("Grüß dich 🙂")
    message = ask(system="Be brief.")
    assert [block.text for block in message.content] == ["Grüß dich 🙂"]
    assert (message.model, message.stop_reason, message.stop_sequence) == ("claude-any", "end_turn", None)
    assert server.prompts[0].startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert server.prompts[0].endswith("</think>\n\n")
    counted = client.messages.count_tokens(model="any", messages=HELLO, system="Be brief.").input_tokens
    assert input_tokens(message) == counted == len(server.tokenizer.encode(server.prompts[0]))
    assert message.usage.output_tokens == len(server.tokenizer.encode("Grüß dich 🙂")) + 1


def test_the_server_s_flags_may_ask_for_thinking(serve):
    assert prompt_of(serve(defaults={"reasoning_effort": "low"}), HELLO).endswith("<think>\n")


def test_thinking_comes_first_and_effort_is_mapped(server, ask):
    message = ask(thinking=THINK, output_config={"effort": "max"})
    thinking, answer = message.content
    assert (thinking.thinking.strip(), answer.text) == ("Hm.", "Hello.")
    assert thinking.signature
    assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens
    assert "Reasoning effort: xhigh" in server.prompts[0]


def test_a_budget_ends_the_thinking(server, ask):
    server.say("so " * 200)
    thinking, answer = ask(thinking={"type": "enabled", "budget_tokens": 8}, max_tokens=200).content
    assert "Considering the limited time" in thinking.thinking
    assert answer.type == "text"


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_renders_each_reply_as_it_was_written(server, ask, display):
    first = f"Où?\n</think>\n\nLooking.\n\n{call('read', path='123', lines=2)}\n{call('stop')}"
    server.say(first, THOUGHT + "Done.")
    fields = {"tools": [READ, STOP], "thinking": THINK | {"display": display}}
    message = ask(**fields)
    thinking, _, read, stop = message.content
    assert thinking.thinking.strip() == ("" if display == "omitted" else "Où?")
    assert (message.stop_reason, read.input, stop.input) == ("tool_use", {"path": "123", "lines": 2}, {})

    results = {"role": "user", "content": [result(read.id, "one"), result(stop.id, "two")]}
    last = ask([*HELLO, {"role": "assistant", "content": message.content}, results], **fields)
    assert (last.stop_reason, last.content[-1].text) == ("end_turn", "Done.")
    assert server.prompts[1].startswith(server.prompts[0] + first + "<|im_end|>")
    assert last.usage.cache_read_input_tokens >= input_tokens(message) + message.usage.output_tokens - PAGE_TOKENS


def test_events_have_the_client_s_types_and_nest(server):
    server.say(f"{THOUGHT}Looking.\n\n{call('read', path='a long path ' * 25)}")
    body = {"messages": HELLO, "tools": [READ], "thinking": THINK, "stream": True}
    sent = events(server.http.post("/v1/messages?beta=true", json=body).text)
    assert all(EVENT.validate_python(data, strict=True).type == name for name, data in sent)
    frame = [(name.rpartition("_")[2], data.get("index")) for name, data in sent if name != "content_block_delta"]
    blocks = [(edge, index) for index in range(3) for edge in ("start", "stop")]
    assert frame == [("start", None), *blocks, ("delta", None), ("stop", None)]
    assert sum("partial_json" in data.get("delta", {}) for _, data in sent) > 4


def test_the_limit_inside_a_call_is_not_tool_use(server, ask):
    written = call("read", path="word " * 80)
    server.say(written)
    message = ask(tools=[READ], max_tokens=len(server.tokenizer.encode(written)) // 2)
    assert (message.stop_reason, message.content[-1].type) == ("max_tokens", "tool_use")


def test_a_stop_sequence_applies_to_the_answer(server, ask):
    server.say("Question: why?\n</think>\n\nBecause. Question: next")
    message = ask(thinking=THINK, stop_sequences=["never", "Question:"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "Question:")
    assert (message.content[0].thinking.strip(), message.content[1].text.strip()) == ("Question: why?", "Because.")


def test_no_tokens_only_reads_the_prompt(ask):
    message = ask(max_tokens=0)
    assert (message.content, message.stop_reason) == ([], "max_tokens")


def test_a_final_assistant_message_is_continued(server, ask):
    server.say(" blue.")
    assert ask([*HELLO, {"role": "assistant", "content": "The sky is"}]).content[0].text == " blue."
    assert server.prompts[0].endswith("The sky is")


def test_structured_output(server, client):
    server.say(THOUGHT + '{"city": "Oslo", "floors": 3} and more')
    message = client.messages.parse(model="any", max_tokens=200, messages=HELLO, thinking=THINK, output_format=Place)
    assert message.parsed_output == Place(city="Oslo", floors=3)


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "stop"}])
def test_a_forced_call_is_made_by_a_model_that_would_rather_talk(server, ask, choice):
    server.say("No, thank you.")
    tools = [STOP] if choice["type"] == "any" else [READ, STOP]
    message = ask(tools=tools, tool_choice=choice | {"disable_parallel_tool_use": True})
    assert (message.stop_reason, [block.name for block in message.content]) == ("tool_use", ["stop"])


def test_tool_choice_none_gives_no_call(server, ask):
    server.say(call("stop"))
    assert all(block.type == "text" for block in ask(tools=[STOP], tool_choice={"type": "none"}).content)


def test_the_billing_header_does_not_spoil_the_cache(server, ask):
    rules = "Follow these rules. " * 40
    ask(system=[text("x-anthropic-billing-header: cch=1a2b3;"), text(rules)])
    second = ask(system=f"x-anthropic-billing-header: cch=9f8e7;\n\n{rules}")
    assert server.prompts[0] == server.prompts[1]
    assert "billing" not in server.prompts[0]
    assert second.usage.input_tokens <= PAGE_TOKENS < second.usage.cache_read_input_tokens


def test_cache_control_marks_a_breakpoint(server, client):
    shared = {"role": "user", "content": [text("A long document. " * 60, cache_control={"type": "ephemeral"})]}
    for question in ("Who wrote it? ", "When was that? "):
        rest = [{"role": "assistant", "content": question * 30}, *HELLO]
        message = client.messages.create(model="any", max_tokens=1, messages=[shared, *rest])
    assert message.usage.cache_read_input_tokens >= len(server.tokenizer.encode("A long document. " * 60)) - PAGE_TOKENS


def test_late_instructions_and_reminders_move_no_earlier_token(server):
    plain = prompt_of(server, tool_round(result("a", "one")))
    reminded = tool_round(result("a", "one"), text("<system-reminder>Hurry.</system-reminder>"))
    late = prompt_of(server, [*reminded, {"role": "system", "content": [text("Two tokens left.")]}])
    assert late.startswith(plain.rpartition("<|im_start|>assistant")[0])
    assert "I ponder." in late
    assert late.index("Hurry.") < late.index("<|im_start|>system\nTwo tokens left.")


def test_keeping_all_thinking_keeps_it_past_a_new_question(server):
    history = tool_round(result("a", "one"), text("And now?"))
    assert "I ponder." not in prompt_of(server, history)
    keep = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    assert "I ponder." in prompt_of(server, history, context_management=keep)


def test_results_follow_the_order_of_their_calls(server):
    history = tool_round(result("b", "no such file", is_error=True), result("a", [text("x"), text("y")]), uses="ab")
    responses = "<tool_response>\nx\n\ny\n</tool_response>\n<tool_response>\nError: no such file\n</tool_response>"
    assert responses in prompt_of(server, history)


def test_what_cannot_be_read_does_not_end_an_agent_s_conversation(server):
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "plain words"}}
    history = tool_round(result("a", [text("seen"), IMAGE]), IMAGE, document, {"type": "future", "content": {}})
    history[1]["content"][:0] = [
        {"type": "redacted_thinking", "data": "zzzz"},
        {"type": "thinking", "thinking": "", "signature": "ninfer-reasoning.v1:/w=="},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"error_code": "unavailable"}},
    ]
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    prompt = prompt_of(server, history, tools=[READ, hosted], metadata={"user_id": "u"}, novelty=1)
    assert prompt.count("[Left out: content of the type image") == 2
    assert "Notes\n\nplain words" in prompt
    assert not any(word in prompt for word in ("AAAA", "zzzz", "web_search"))


@pytest.mark.parametrize("way", ["reference", "addition"])
def test_a_deferred_tool_is_defined_where_it_is_loaded(server, ask, way):
    before = prompt_of(server, HELLO, tools=[READ])
    history = tool_round(result("a", [{"type": "tool_reference", "tool_name": "stop"}] * (way == "reference")))
    tools = [READ, STOP | {"defer_loading": True}]
    if way == "addition":
        added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tools.pop()}}
        history.append({"role": "system", "content": [added]})
    server.say(call("stop"))
    assert ask(history, tools=tools).content[0].name == "stop"
    assert server.prompts[0].startswith(before.rpartition("<think>")[0])
    assert server.prompts[0].count('<function>{"name": "stop"') == 1


def test_overflow_is_refused_before_the_stream_in_known_words(client, ask):
    long = [{"role": "user", "content": "word " * 5000}]
    tokens = client.messages.count_tokens(model="any", messages=long).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {tokens} tokens > 4096 maximum"):
        ask(long)


def test_a_reply_that_fills_the_context_says_so(serve):
    small = serve(context=128)
    small.say("word " * 200)
    reply = small.http.post("/v1/messages", json={"messages": HELLO, "max_tokens": 32000}).json()
    assert reply["stop_reason"] == "model_context_window_exceeded"


def test_a_waiting_stream_gets_pings_and_then_the_error(serve):
    served = serve(keep_alive_seconds=0.01)
    with served.paused(), served.http.stream("POST", "/v1/messages", json={"messages": HELLO, "stream": True}) as sent:
        lines = sent.iter_lines()
        assert "event: ping" in lines
        served.server.stop()
        name, data = events("\n".join(lines))[-1]
    assert (name, ErrorResponse.model_validate(data, strict=True).error.type) == ("error", "api_error")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": 5}]}]}, "messages[0].content[0].text"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "reads only text"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": 9}, "temperature"),
        ({"tools": [READ, READ]}, "tools[1]"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
        ({"tools": [READ], "tool_choice": {"type": "tool", "name": "web_search"}}, "web_search"),
        ({"tools": [READ], "tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"tool_choice": {"type": "any"}}, "tool"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"not": {"type": "string"}}}}}, "not"),
        ({"thread": {"type": "continue", "previous_message_id": "m"}}, "thread"),
    ],
)
def test_a_bad_request_is_named(server, fields, words):
    response = server.http.post("/v1/messages", json={"messages": HELLO, **fields})
    error = ErrorResponse.model_validate(response.json(), strict=True)
    assert (response.status_code, error.error.type) == (400, "invalid_request_error")
    assert error.request_id == response.headers["request-id"]
    assert words in error.error.message


EVERYTHING = {
    "model": "any",
    "max_tokens": 4,
    "stream": True,
    "top_k": 5,
    "stop_sequences": ["end"],
    "system": [text("Rules.", cache_control={"type": "ephemeral"})],
    "tools": [READ, STOP | {"defer_loading": True, "type": "custom", "strict": True}],
    "tool_choice": {"type": "tool", "name": "read"},
    "thinking": {"type": "enabled", "budget_tokens": 2, "display": "omitted"},
    "output_config": {"effort": "high", "format": {"type": "json_schema", "schema": {"type": "object"}}},
    "context_management": {"edits": [{"type": "clear_thinking", "keep": "all"}]},
    "messages": [
        *tool_round(
            result("a", [IMAGE, {"type": "tool_reference", "tool_name": "stop"}], is_error=True),
            {"type": "document", "source": {"type": "content", "content": "Words."}},
            {"type": "search_result", "source": "here", "content": [text("Found.")]},
        ),
        {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": STOP}}]},
    ],
}


def test_no_mutant_of_a_request_is_a_server_error(server):
    for body in mutants(EVERYTHING, 80):
        response = server.http.post("/v1/messages", content=json.dumps(body))
        assert response.status_code in (200, 400)
        if response.status_code == 400:
            ErrorResponse.model_validate(response.json(), strict=True)
        else:
            assert "event: error" not in response.text

"""The Responses API, through the official client and against its types."""

import json
from contextlib import closing

import openai
import pydantic
import pytest
from openai.types import responses as types

from ninfer_cli.ops.batch import PAGE_TOKENS
from tests.server.support.agents import READ_SCHEMA, mutants
from tests.server.support.served import HELLO, THOUGHT, events
from tests.text.samples import call

READ = {"type": "function", "name": "read", "description": "Reads a file.", "parameters": READ_SCHEMA, "strict": False}
STOP = {"type": "function", "name": "stop", "parameters": {"type": "object", "properties": {}}, "strict": False}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [READ]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /(.|\\n)*/'}
PATCH = {"type": "custom", "name": "apply_patch", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {"type": "string"}}}}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
CODEX = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
EVENT = pydantic.TypeAdapter(types.ResponseStreamEvent)


class Place(pydantic.BaseModel):
    city: str
    floors: int


@pytest.fixture(scope="module")
def client(_shared_server):
    http = openai.DefaultHttpxClient(trust_env=False, verify=False)
    with closing(
        openai.OpenAI(base_url=f"{_shared_server.url}/v1", api_key="-", max_retries=0, http_client=http)
    ) as made:
        yield made


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server, client):
    """Gives the response, having checked it and its events against the client's types, and against each other."""

    def ask(input="Hello", **fields):
        if request.param == "whole":
            raw = client.responses.with_raw_response.create(model="any", input=input, **fields)
            return types.Response.model_validate(raw.http_response.json(), strict=True)
        stream = client.responses.create(model="any", input=input, stream=True, **fields)
        sent = [EVENT.validate_python(event.to_dict(), strict=True) for event in stream]
        assert [event.sequence_number for event in sent] == list(range(len(sent)))
        response = sent[-1].response
        assert (sent[0].type, sent[-1].type) == ("response.created", f"response.{response.status}")
        assert [event.item for event in sent if event.type == "response.output_item.done"] == response.output
        for item in response.output:
            deltas = [event.delta for event in sent if event.type.endswith(".delta") and event.item_id == item.id]
            assert "".join(deltas) == text_of(item)
        return response

    return ask


def text_of(item):
    if item.type in ("reasoning", "message"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else getattr(item, "input", "")


def output_for(item, output):
    return {"type": f"{item.type}_output", "call_id": item.call_id, "output": output}


def prompt_of(server, input, **fields):
    server.http.post("/v1/responses", json={"input": input, **fields}).raise_for_status()
    return server.prompts[-1]


def test_a_chat(server, client, ask):
    server.say(THOUGHT + "Grüß dich 🙂")
    fields = {"instructions": "Be brief.", "reasoning": {"effort": "high"}}
    response = ask(metadata={"a": "b"}, temperature=0.5, **fields)
    assert [(item.type, text_of(item).strip()) for item in response.output] == [
        ("reasoning", "Hm."),
        ("message", "Grüß dich 🙂"),
    ]
    assert (response.status, response.model, response.metadata, response.temperature) == (
        "completed",
        "tiny",
        {"a": "b"},
        0.5,
    )
    assert server.prompts[0].startswith("<|im_start|>system\nReasoning effort: xhigh\n\nBe brief.<|im_end|>")
    counted = client.responses.input_tokens.count(model="any", input="Hello", **fields).input_tokens
    assert response.usage.input_tokens == counted == len(server.tokenizer.encode(server.prompts[0]))
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    assert client.responses.retrieve(response.id).to_dict() == response.to_dict()


def test_the_client_s_stream_helper_accumulates(server, client):
    server.say(f"{THOUGHT}Looking.\n\n{call('read', path='a long path ' * 25)}")
    with client.responses.stream(model="any", input="Hello", tools=[READ]) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.function_call_arguments.delta"]
        response = stream.get_final_response()
    assert len(snapshots) > 4
    assert json.loads(snapshots[-1]) == json.loads(response.output[-1].arguments) == {"path": "a long path " * 25}
    assert response.output_text.strip() == "Looking."


@pytest.mark.parametrize("way", ["items", "sealed items", "references", "previous_response_id"])
def test_a_tool_loop_renders_each_reply_as_it_was_written(server, ask, way):
    patch = '*** Begin Patch\n+print("é\\n")\t\n*** End Patch\n'
    first = f"Où?\n</think>\n\nLooking.\n\n{call('files__read', path='1', lines=2)}\n{call('apply_patch', input=patch)}"
    server.say(first, THOUGHT + "Done.")
    fields = {"tools": [FILES, PATCH, {"type": "web_search"}], **(CODEX if way == "sealed items" else {})}
    response = ask(**fields)
    _, _, read, edit = response.output
    assert (read.namespace, read.name, json.loads(read.arguments)) == ("files", "read", {"path": "1", "lines": 2})
    assert (edit.type, edit.name, edit.input) == ("custom_tool_call", "apply_patch", patch)
    assert "web_search" not in server.prompts[0]

    echoed = [item.to_dict() for item in response.output]
    if way == "sealed items":
        echoed[0]["content"] = None
    elif way == "references":
        echoed = [{"type": "item_reference", "id": item["id"]} for item in echoed]
    results = [output_for(edit, [{"type": "input_text", "text": "two"}]), output_for(read, "one")]
    if way == "previous_response_id":
        last = ask(results, previous_response_id=response.id, **fields)
    else:
        last = ask([*HELLO, *echoed, *results], **fields)
    assert last.output_text == "Done."
    assert server.prompts[1].startswith(f"{server.prompts[0]}{first}<|im_end|>\n<|im_start|>user\n<tool_response>\none")
    assert last.usage.input_tokens_details.cached_tokens >= response.usage.total_tokens - PAGE_TOKENS


def test_a_response_repeats_only_the_tools_and_grammars_in_force(server, ask):
    definitions = {"nested": 'start: "(" start? ")"', "unknown": "start: %json {}"}
    loose = [PATCH | {"name": name, "format": GRAMMAR | {"definition": one}} for name, one in definitions.items()]
    server.say(THOUGHT + call("nested", input="(("))
    response = ask(tools=[PATCH, {"type": "web_search"}, *loose])
    formats = {tool.name: tool.format.type for tool in response.tools}
    assert formats == {"apply_patch": "grammar", "nested": "text", "unknown": "text"}
    assert response.output[-1].input == "(("
    assert ("*** Begin Patch" in server.prompts[0], "pattern" in server.prompts[0]) == (True, False)


def test_a_custom_tool_is_held_to_its_lark_grammar(server, ask):
    lark = 'start: "<" line+ ">"\nline: ("+" | "-") /[a-z]*/ LF\n%import common.LF'
    edit = PATCH | {"format": GRAMMAR | {"definition": lark}}
    server.say(*(THOUGHT + call("apply_patch", input=text) for text in ("<+a\n-\n>", "<+a\n*b\n>")))
    assert [ask(tools=[edit], max_output_tokens=150).output[1].input for _ in range(2)] == ["<+a\n-\n>", "<+a\n+b\n>"]


def test_the_grammars_of_custom_tools_have_a_limit(server):
    tools = [PATCH | {"name": name, "format": GRAMMAR | {"definition": " " * 70_000}} for name in "ab"]
    response = server.http.post("/v1/responses", json={"input": "Hello", "tools": tools})
    assert (response.status_code, "131,072 characters" in response.text) == (400, True)


def test_a_custom_tool_is_held_to_its_regular_expression(server, ask):
    server.say(THOUGHT + call("pick", input="green"))
    pick = {
        "type": "custom",
        "name": "pick",
        "format": {"type": "grammar", "syntax": "regex", "definition": "red|blue"},
    }
    assert ask(tools=[pick], parallel_tool_calls=False, max_output_tokens=150).output[1].input in ("red", "blue")


def test_a_searched_tool_is_defined_where_it_is_loaded(server, ask):
    first = THOUGHT + call("tool_search", query="files")
    server.say(first, THOUGHT + call("files__read", path="a"))
    response = ask(tools=[SEARCH, STOP | {"defer_loading": True}])
    search = response.output[-1]
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "files"})
    assert '"stop"' not in server.prompts[0]
    found = {"type": "tool_search_output", "execution": "client", "call_id": search.call_id, "tools": [FILES]}
    read = ask([found], tools=[SEARCH], previous_response_id=response.id).output[-1]
    assert (read.namespace, read.name) == ("files", "read")
    assert server.prompts[1].startswith(server.prompts[0] + first)
    assert '<function>{"name": "files__read", "description": "On disk.\\n\\nReads a file."' in server.prompts[1]


@pytest.mark.parametrize(
    ("tools", "choice"),
    [
        ([STOP], "required"),
        ([READ, STOP], {"type": "function", "name": "stop"}),
        ([READ, FILES | {"tools": [STOP]}], {"type": "function", "name": "stop"}),
        ([READ, STOP], {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "stop"}]}),
    ],
)
def test_a_forced_call_is_made_by_a_model_that_would_rather_talk(server, ask, tools, choice):
    server.say("No, thank you.")
    response = ask(tools=tools, tool_choice=choice, parallel_tool_calls=False, reasoning={"effort": "none"})
    assert [item.name for item in response.output] == ["stop"]


def test_a_tool_that_is_not_allowed_is_not_called(server, ask):
    server.say(THOUGHT + call("stop"))
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "read"}]}
    assert [item.name for item in ask(tools=[READ, STOP], tool_choice=choice).output[1:]] == ["malformed_tool_call"]
    assert [item.name for item in ask(tools=[READ]).output[1:]] == ["stop"]


def test_the_limit_inside_a_call_leaves_it_incomplete_and_the_history_usable(server, ask):
    written = THOUGHT + call("read", path="word " * 80)
    server.say(written, THOUGHT + "Sorry.")
    response = ask(tools=[READ], max_output_tokens=len(server.tokenizer.encode(written)) // 2)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "incomplete"]
    assert ask("Go on.", tools=[READ], previous_response_id=response.id).output_text == "Sorry."


def test_structured_output(server, client):
    server.say(THOUGHT + '{"city": "Oslo", "floors": 3} and more')
    assert client.responses.parse(model="any", input="Hello", text_format=Place).output_parsed == Place(
        city="Oslo", floors=3
    )


def test_log_probabilities_cover_the_answer(ask):
    logprobs = ask(include=["message.output_text.logprobs"], top_logprobs=2).output[-1].content[0].logprobs
    assert b"".join(bytes(token.bytes) for token in logprobs).strip() == b"Hello."
    assert all(len(token.top_logprobs) == 2 and token.logprob <= 0 for token in logprobs)


def test_leading_instructions_merge_and_late_ones_stay(server):
    rules = [{"role": "developer", "content": words} for words in ("Two.", "Three.")]
    tools = {"type": "additional_tools", "role": "developer", "tools": [STOP]}
    prompt = prompt_of(server, [tools, *rules, *HELLO, {"role": "developer", "content": "Late."}], instructions="One.")
    assert "One.\n\nTwo.\n\nThree.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>system\nLate." in prompt
    assert prompt.index("<tools>") < prompt.index('"stop"') < prompt.index("</tools>")


def test_what_cannot_be_read_does_not_end_an_agent_s_conversation(server):
    history = [
        {"role": "user", "content": [IMAGE]},
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAzzzz"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "function_call", "call_id": "a", "name": "read", "arguments": '{"p":"a'},
        {"type": "function_call_output", "call_id": "a", "output": [IMAGE]},
        {"type": "agent_message", "author": "/root", "content": [{"type": "x", "encrypted_content": "Do this."}]},
    ]
    prompt = prompt_of(server, history, tools=[READ], client_metadata={"a": "b"}, text={"verbosity": "low"})
    assert prompt.count("[Left out: content of the type image") == 2
    assert "<|im_start|>user\nDo this." in prompt
    assert "AAAA" not in prompt


def test_a_chain_keeps_its_history_but_not_its_instructions(server, client):
    first = client.responses.create(model="any", input="One.", instructions="Only once.")
    second = client.responses.create(model="any", input="Two.", previous_response_id=first.id)
    client.responses.delete(first.id)
    client.responses.create(model="any", input="Three.", previous_response_id=second.id)
    assert [server.prompts[-1].count(words) for words in ("One.", "Two.", "Hello.", "Only once.")] == [1, 1, 2, 0]

    listed = list(client.responses.input_items.list(second.id, order="asc", limit=3))
    assert [text_of(item).strip() for item in listed] == ["One.", "Hm.", "Hello.", "Two."]
    page = types.ResponseItemList.model_validate(server.http.get(f"/v1/responses/{second.id}/input_items").json())
    assert [item.id for item in page.data] == [item.id for item in reversed(listed)]
    for query in ("limit=0", "limit=x", "order=up", "after=nothing"):
        assert server.http.get(f"/v1/responses/{second.id}/input_items?{query}").status_code == 400

    for gone in (first.id, client.responses.create(model="any", input="Hello", store=False).id):
        for use in (client.responses.retrieve, client.responses.delete, client.responses.input_items.list):
            with pytest.raises(openai.NotFoundError, match="not stored"):
                use(gone)
        with pytest.raises(openai.NotFoundError, match=gone):
            client.responses.create(model="any", input="Hello", previous_response_id=gone)


def test_overflow_is_refused_before_the_stream_in_known_words(ask):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096 tokens") as caught:
        ask("word " * 5000)
    assert caught.value.code == "context_length_exceeded"


def test_a_stream_that_fails_says_so_in_both_ways(serve):
    served = serve()
    with served.paused(), served.http.stream("POST", "/v1/responses", json={"input": "Hi", "stream": True}) as sent:
        served.server.stop()
        *_, (_, error), (_, failed) = events(sent.read().decode())
    assert EVENT.validate_python(error, strict=True).message == error["error"]["message"]
    assert EVENT.validate_python(failed, strict=True).response.error.code == "server_error"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_text", "text": 5}]}]}, "input[0].content[0].text"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "reads only text"),
        ({"input": [*HELLO, {"type": "compaction_trigger"}]}, "compaction"),
        ({"tools": [READ, READ]}, "tools[1]"),
        ({"tools": [{"type": "shell"}]}, "tools[0]"),
        ({"tools": [READ], "tool_choice": {"type": "function", "name": "write"}}, "write"),
        ({"tools": [READ, {"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "hosted"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {"type": "string"}}}}}, "not"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "previous_response_id"),
    ],
)
def test_a_bad_request_is_named(server, fields, words):
    response = server.http.post("/v1/responses", json={"input": "Hello", **fields})
    error = openai.types.ErrorObject.model_validate(response.json()["error"], strict=True)
    assert (response.status_code, error.type) == (400, "invalid_request_error")
    assert words in error.message


EVERYTHING = {
    "instructions": "Rules.",
    "max_output_tokens": 4,
    "stream": True,
    "top_logprobs": 1,
    "include": ["reasoning.encrypted_content"],
    "reasoning": {"effort": "high", "context": "all_turns"},
    "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
    "tools": [STOP | {"defer_loading": True}, FILES, PATCH, SEARCH, {"type": "web_search"}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "read"}]},
    "input": [
        {"type": "message", "id": "m", "role": "user", "content": [{"type": "input_text", "text": "Hi"}, IMAGE]},
        {"type": "reasoning", "encrypted_content": "ninfer-reasoning.v1:SG0u"},
        {"role": "assistant", "content": "Well."},
        {"type": "function_call", "call_id": "a", "namespace": "files", "name": "read", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "apply_patch", "input": "item_reference"},
        {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": {}},
        {"type": "function_call_output", "call_id": "a", "output": "One."},
        {"type": "tool_search_output", "call_id": "c", "execution": "client", "tools": [STOP]},
    ],
}


def test_no_mutant_of_a_request_is_a_server_error(server):
    for body in mutants(EVERYTHING, 80):
        response = server.http.post("/v1/responses", content=json.dumps(body))
        assert response.status_code in (200, 400, 404)
        if response.status_code == 200:
            assert "event: error" not in response.text
        else:
            openai.types.ErrorObject.model_validate(response.json()["error"], strict=True)

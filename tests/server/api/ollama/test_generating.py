"""Ollama's chat and generate routes, through its official client."""

import json

import ollama
import pytest
from pydantic import BaseModel

from ninfer_cli.engine.options import VisionOptions
from ninfer_cli.engine.service.worker import Service
from ninfer_cli.ops.batch import NOT_FINITE
from tests.media.samples import png
from tests.server.support.agents import mutants
from tests.server.support.coder import CODER_CONFIG, files_with
from tests.server.support.ollama_client import ollama_of
from tests.server.support.openai_client import TOOLS, post, refusal, rendered
from tests.server.support.served import HELLO, THOUGHT

CHAT, GENERATE = "/api/chat", "/api/generate"
HABITS = {"num_ctx": 2048, "num_gpu": 99, "num_thread": 8, "num_batch": 512, "num_keep": 24, "use_mmap": True}
HABITS |= {"mirostat": 0, "mirostat_tau": 5.0, "tfs_z": 1, "typical_p": 1.0, "penalize_newline": True, "top_k": None}
HABITS |= {"num_predict": -1, "repeat_penalty": 1, "system": "Open WebUI's own", "stream": "often"}

each_way = pytest.mark.parametrize("stream", [False, True])


def call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def chat(served, messages=HELLO, *, stream=False, **fields):
    """The response, or the last of a stream with the message that all of them add up to."""
    result = ollama_of(served).chat("any", messages, stream=stream, **fields)
    *pieces, last = result if stream else [result]
    assert [piece.done for piece in [*pieces, last]] == [False] * len(pieces) + [True]
    parts = [piece.message for piece in [*pieces, last]]
    last.message = ollama.Message(
        role="assistant",
        content="".join(part.content for part in parts),
        thinking="".join(part.thinking or "" for part in parts),
        tool_calls=[made for part in parts for made in part.tool_calls or ()],
    )
    return last


@pytest.fixture
def settings_of(server, monkeypatch):
    jobs, submit = [], Service.submit
    monkeypatch.setattr(Service, "submit", lambda service, given: jobs.extend(given) or submit(service, given))
    return lambda **fields: chat(server, **fields) and jobs[-1].request.settings


@each_way
def test_a_chat_is_that_of_chat_completions(server, stream):
    server.say(f"{THOUGHT}Café\u2028au lait.")
    reply = chat(server, stream=stream)
    assert (reply.message.thinking, reply.message.content, reply.done_reason) == ("Hm.\n", "Café\u2028au lait.", "stop")
    assert server.prompts == [rendered(server)]
    usage = post(server, "/v1/chat/completions", messages=HELLO).json()["usage"]
    assert (reply.prompt_eval_count, reply.eval_count) == (usage["prompt_tokens"], usage["completion_tokens"])
    assert reply.total_duration >= reply.eval_duration + reply.prompt_eval_duration > 0


def test_the_default_is_a_stream_of_lines(server):
    response = post(server, CHAT, messages=HELLO)
    assert response.headers["content-type"] == "application/x-ndjson"
    assert json.loads(response.text.splitlines()[-1])["done"]


@each_way
def test_a_tool_loop_pairs_results_with_calls_by_name(server, stream):
    def add(a: int, b: int) -> int:
        """Add two numbers."""

    server.say(f"{THOUGHT}{call('add', a=1, b=2)}\n{call('clock')}", f"{THOUGHT}Three.")
    first = chat(server, tools=[add, TOOLS[1]], stream=stream)
    made = [(each.function.name, each.function.arguments) for each in first.message.tool_calls]
    assert (made, first.done_reason) == ([("add", {"a": 1, "b": 2}), ("clock", {})], "stop")
    results = [{"role": "tool", "tool_name": name, "content": text} for name, text in (("clock", "noon"), ("add", "3"))]
    second = chat(server, [*HELLO, first.message, *results], tools=[add, TOOLS[1]], stream=stream)
    assert second.message.content == "Three."
    written = f"{THOUGHT}{call('add', a=1, b=2)}\n{call('clock')}<|im_end|>\n<|im_start|>user\n<tool_response>\n3\n"
    assert server.prompts[1].startswith(server.prompts[0] + written)


@each_way
def test_a_call_that_is_cut_short_is_not_delivered(server, stream):
    server.say(call("write", path="a", text="1" * 200))
    reply = chat(server, tools=TOOLS, think=False, options={"num_predict": 100}, stream=stream)
    assert (reply.done_reason, reply.message.tool_calls, reply.eval_count) == ("length", [], 100)


def test_a_number_that_no_double_holds_stays_json(server):
    server.say('<tool_call>\n{"name": "write", "arguments": {"line": 1e999}}\n</tool_call>')
    text = post(server, CHAT, messages=HELLO, tools=TOOLS, think=False, stream=False).text
    assert json.loads(text, parse_constant=pytest.fail)["message"]["tool_calls"]


@each_way
def test_a_schema_is_enforced(server, stream):
    class Pet(BaseModel):
        tame: bool

    server.say('{"tame": true} And more.')
    reply = chat(server, format=Pet.model_json_schema(), think=False, stream=stream)
    assert Pet.model_validate_json(reply.message.content).tame


def test_fields_reach_the_settings(settings_of):
    options = {"temperature": 0, "top_k": 7, "top_p": 0.5, "min_p": 0.25, "seed": 0, "stop": ["x"]}
    options |= {"presence_penalty": 0.5, "frequency_penalty": -0.5}
    settings = settings_of(options=options | {"num_predict": 3}, format="json", think="low", logprobs=True)
    assert options.items() <= vars(settings).items()
    assert (settings.max_new, settings.json_schema, settings.top_logprobs) == (3, {"type": "object"}, 0)
    assert (settings.thinks, settings.reasoning_effort, settings_of(think=False).thinks) == (True, "low", False)


@pytest.mark.parametrize(("options", "window"), [({}, 64), ({"repeat_last_n": -1}, -1)])
def test_the_repeat_penalty_has_ollama_s_window(settings_of, options, window):
    settings = settings_of(options={"repeat_penalty": 1.1, **options})
    assert (settings.repetition_penalty, settings.repeat_last_n) == (1.1, window)


def test_what_apps_send_by_habit_changes_nothing(settings_of):
    plain = settings_of(options={"repeat_penalty": 1})
    assert settings_of(options=HABITS, format="", tools=[], keep_alive="5m") == plain


def test_logprobs(server):
    reply = chat(server, logprobs=True, top_logprobs=2)
    assert "".join(each.token for each in reply.logprobs) == "Hello."
    assert {len(each.top_logprobs) for each in reply.logprobs} == {2}


def test_a_last_message_from_the_assistant_is_continued(server):
    chat(server, [*HELLO, {"role": "Assistant", "content": "Once upon"}])
    assert server.prompts[0].endswith("Once upon")


def test_generate_takes_a_system_prompt_and_an_earlier_context(server):
    first = ollama_of(server).generate("any", "Hello", system="Be brief.")
    assert (first.thinking, first.response) == ("Hm.\n", "Hello.")
    assert server.prompts == [rendered(server, [{"role": "system", "content": "Be brief."}, *HELLO])]
    *pieces, last = ollama_of(server).generate("any", "Hello", context=first.context, stream=True)
    assert "".join(piece.response for piece in pieces) == "Hello."
    assert server.prompts[1] == f"{server.prompts[0]}{THOUGHT}Hello.<|im_end|>{rendered(server)}"
    assert server.tokenizer.decode(last.context) == f"{server.prompts[1]}{THOUGHT}Hello.<|im_end|>"


@pytest.mark.parametrize("fields", [{"raw": True}, {"template": "{{ .Prompt }}"}])
def test_a_raw_prompt_has_no_template(server, fields):
    reply = ollama_of(server).generate("any", "Once", **fields)
    assert (server.prompts, reply.response, reply.context) == (["Once"], f"{THOUGHT}Hello.", None)


def test_a_suffix_fills_in(serve):
    coder = serve(config=CODER_CONFIG, files=files_with())
    coder.say("b<|file_sep|>")
    assert ollama_of(coder).generate("any", "a", "c").response == "b"
    assert coder.prompts == ["<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"]
    assert "insert" in ollama_of(coder).show("any").capabilities


def test_images(serve):
    seeing, image = serve(runtime={"vision": VisionOptions()}), png()
    chat(seeing, [{"role": "user", "content": "", "images": [image]}])
    assert ollama_of(seeing).generate("any", "What?", images=[image]).context is None
    assert ["<|image_pad|>" in prompt for prompt in seeing.prompts] == [True, True]
    assert "vision" in ollama_of(seeing).show("any").capabilities


def test_a_request_without_a_prompt_leaves_the_model_loaded(server):
    client = ollama_of(server)
    replies = client.chat("any"), client.generate("any", keep_alive=0)
    assert [(reply.done, reply.done_reason) for reply in replies] == [(True, "load")] * 2
    assert (server.prompts, len(client.ps().models)) == ([], 1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"options": {"mirostat": 2}}, "mirostat is not supported; leave it out or send 0"),
        ({"options": {"typical_p": 0.7}}, "typical_p is not supported"),
        ({"options": {"temperature": 3}}, "options.temperature: Input should be less than or equal to 2"),
        ({"options": []}, "options must be an object"),
        ({"keep_alive": "soon"}, "keep_alive must be"),
        ({"think": "very"}, "there is no reasoning effort 'very'"),
        ({"format": "yaml"}, "format: Input should be '' or 'json'"),
        ({"template": "{{ .System }}"}, "template is not supported"),
        ({"raw": True, "system": "a"}, "system cannot be combined with raw"),
        ({"context": [1], "images": ["a"]}, "images cannot be combined with context"),
        ({"context": [-1]}, "the context's token id -1 is outside"),
        ({"suffix": "a"}, "suffix is not supported; this model cannot fill in the middle"),
        ({"images": ["a"]}, "messages[0].images has an image or a video, but this server reads only text"),
        ({"prompt": "1" * 5000}, "This model's maximum context length is 4096 tokens"),
    ],
)
def test_a_refusal_is_a_string_that_names_its_cause(server, body, message):
    assert refusal(server, GENERATE, **{"prompt": "a"} | body).startswith(message)


@each_way
def test_a_failure_during_the_answer_is_raised_by_the_client(server, stream):
    server.say(["Hm", NOT_FINITE])
    with pytest.raises(ollama.ResponseError, match=r"^the model's scores are not finite"):
        chat(server, stream=stream)


def test_keep_alives_are_pieces_that_the_client_can_read(serve):
    slow = serve(keep_alive_seconds=0.01)
    with slow.paused():
        pieces = ollama_of(slow).chat("any", HELLO, stream=True)
        assert [next(pieces).message.content for _ in range(2)] == ["", ""]
    assert "".join(piece.message.content for piece in pieces) == "Hello."


def test_a_key_is_needed_here_too(serve):
    with pytest.raises(ollama.ResponseError, match=r"^give the server's API key") as refused:
        ollama_of(serve(api_key="secret")).list()
    assert refused.value.status_code == 401


@pytest.mark.parametrize("path", [CHAT, GENERATE])
def test_a_damaged_body_is_answered_or_refused(server, path):
    called = {"role": "assistant", "thinking": "a", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    body = {"stream": False, "think": False, "format": "", "keep_alive": "1s", "options": {"num_predict": 1}}
    if path == CHAT:
        body |= {"messages": [*HELLO, called, {"role": "tool", "tool_name": "f", "content": "a"}], "tools": TOOLS[1:2]}
    else:
        body |= {"prompt": "a", "system": "a", "context": [1], "raw": False, "images": []}
    server.say("a")
    for mutant in mutants(body, 80):
        response = server.http.post(path, content=json.dumps(mutant))
        assert response.status_code in (200, 400), mutant
        assert response.status_code == 200 or isinstance(response.json()["error"], str)

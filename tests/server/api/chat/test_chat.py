import json

import openai
import pydantic
import pytest

from tests.server.support.openai_client import CHAT, chat, client_of, refusal, streamed
from tests.server.support.served import HELLO, THOUGHT

both_ways = pytest.mark.parametrize("stream", [False, True])


def prompt_of(server, tokens):
    """Messages that render to just that many tokens."""
    frame = chat(server, messages=[{"role": "user", "content": "\x01"}], max_tokens=0).usage.prompt_tokens - 1
    return [{"role": "user", "content": "\x01" * (tokens - frame)}]


def test_the_official_client_chats(server):
    reply = client_of(server).chat.completions.create(model="any", messages=HELLO)
    (choice,) = reply.choices
    assert (choice.message.content, choice.message.reasoning_content, choice.finish_reason) == (
        "Hello.",
        "Hm.\n",
        "stop",
    )
    assert (reply.model, choice.message.tool_calls, choice.logprobs) == ("tiny", None, None)
    usage, timings = reply.usage, reply.timings
    assert usage.prompt_tokens == len(server.tokenizer.encode(server.prompts[0]))
    assert usage.completion_tokens == len(server.tokenizer.encode(f"{THOUGHT}Hello.<|im_end|>"))
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert 0 < usage.completion_tokens_details.reasoning_tokens <= len(server.tokenizer.encode(THOUGHT))
    assert timings["cache_n"] + timings["prompt_n"] == usage.prompt_tokens
    assert timings["predicted_n"] == usage.completion_tokens


def test_the_official_client_streams(server):
    options = {"include_usage": True}
    with client_of(server).chat.completions.stream(model="any", messages=HELLO, stream_options=options) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        reply = stream.get_final_completion()
    message = reply.choices[0].message
    assert len(deltas) > 1
    assert ("".join(deltas), message.content, message.reasoning_content) == ("Hello.", "Hello.", "Hm.\n")
    assert reply.usage.completion_tokens == chat(server).usage.completion_tokens


def test_the_order_of_a_stream(server):
    role, *middle, finish, usage = chunks = streamed(
        server, CHAT, messages=HELLO, stream_options={"include_usage": True}
    )
    assert role["choices"][0]["delta"]["role"] == "assistant"
    kinds = [key for chunk in middle for key in chunk["choices"][0]["delta"]]
    assert kinds == ["reasoning_content"] * kinds.count("reasoning_content") + ["content"] * kinds.count("content")
    assert (finish["choices"][0]["finish_reason"], usage["choices"]) == ("stop", [])
    assert usage["timings"]["predicted_n"] == usage["usage"]["completion_tokens"]
    assert len({chunk["id"] for chunk in chunks}) == 1
    last = streamed(server, CHAT, messages=HELLO)[-1]
    assert ("timings" in last, "usage" in last) == (True, False)


def test_the_usage_chunk_can_have_a_choice(serve):
    last = streamed(serve(usage_chunk_choice=True), CHAT, messages=HELLO, stream_options={"include_usage": True})[-1]
    assert (last["choices"], "usage" in last) == ([{"index": 0, "delta": {}, "finish_reason": None}], True)


def test_timings_for_every_token_and_progress(server):
    messages = prompt_of(server, 1500)
    _, *chunks, last = streamed(
        server, CHAT, messages=messages, timings_per_token=True, return_progress=True, cache_prompt=False
    )
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert {(step["total"], step["cache"]) for step in progress} == {(1500, 0)}
    assert [step["processed"] for step in progress] == sorted(step["processed"] for step in progress)
    counts = [chunk["timings"]["predicted_n"] for chunk in chunks[len(progress) :]]
    assert counts == list(range(1, last["timings"]["predicted_n"] + 1))


@both_ways
def test_cached_tokens_are_counted_unless_the_cache_is_refused(server, stream):
    messages = [{"role": "user", "content": f"{stream} " + "a long story " * 40}]
    first = chat(server, messages=messages).usage
    messages += [{"role": "assistant", "content": "Hello."}, *HELLO]
    cached = chat(server, stream=stream, messages=messages).usage.prompt_tokens_details.cached_tokens
    assert first.prompt_tokens - 64 < cached <= first.prompt_tokens
    assert (
        chat(server, stream=stream, messages=messages, cache_prompt=False).usage.prompt_tokens_details.cached_tokens
        == 0
    )


@both_ways
def test_several_choices_count_their_prompt_once(server, stream):
    one, six = chat(server), chat(server, stream=stream, n=6)
    assert [(choice.index, choice.message.content, choice.finish_reason) for choice in six.choices] == [
        (index, "Hello.", "stop") for index in range(6)
    ]
    assert six.usage.prompt_tokens == one.usage.prompt_tokens
    assert six.usage.completion_tokens == 6 * one.usage.completion_tokens


@both_ways
def test_a_thinking_budget_closes_the_reasoning(server, stream):
    server.say("on and on " * 60)
    message = chat(server, stream=stream, thinking_budget=5, max_tokens=150).choices[0].message
    assert message.reasoning_content.startswith(server.tokenizer.decode(server.tokenizer.encode("on and on " * 9)[:4]))
    assert message.reasoning_content.rstrip().endswith("directly now.")
    assert message.content


@both_ways
@pytest.mark.parametrize(
    ("limit", "tokens"), [({"max_tokens": 0}, 0), ({"max_tokens": 9, "max_completion_tokens": 2.0}, 2)]
)
def test_limits(server, stream, limit, tokens):
    reply = chat(server, stream=stream, **limit)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", tokens)


def test_ignore_eos_runs_to_the_limit(server):
    assert chat(server, ignore_eos=True, max_tokens=40).usage.completion_tokens == 40


@both_ways
def test_overflow_is_refused_before_any_stream_in_the_words_that_agents_know(server, stream):
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 4096 tokens.* 5000 tokens") as raised:
        client_of(server).chat.completions.create(model="any", messages=prompt_of(server, 5000), stream=stream)
    assert raised.value.code == "context_length_exceeded"


def test_a_limit_beyond_the_context_runs_until_it_is_full(server):
    messages = prompt_of(server, 3000)
    server.say("\x01" * 2000)
    reply = chat(server, messages=messages, max_tokens=32_000)
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 4096)


def test_characters_are_whole_and_a_lone_byte_is_replaced(server):
    by_bytes = {server.tokenizer.token_bytes(id): id for id in range(server.tokenizer.tokenizer_size)}
    emoji = [by_bytes[bytes([byte])] for byte in "😀".encode()]
    server.say([*emoji, by_bytes[b"\x80"], "!\u2028!"])
    chunks = streamed(server, CHAT, messages=HELLO, enable_thinking=False)
    texts = [text for chunk in chunks if (text := chunk["choices"][0]["delta"].get("content"))]
    assert (texts[0], "".join(texts)) == ("😀", "😀\ufffd!\u2028!")


@both_ways
@pytest.mark.parametrize("stop", ["Question:", ["", "never", "Question:"]])
def test_stops_apply_to_the_answer_across_token_edges(server, stream, stop):
    server.say(["Question: why?\n</think>\n\nQuest done. ", *"Question:", " more"])
    (choice,) = chat(server, stream=stream, stop=stop).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Question: why?\n", "Quest done. ")
    assert choice.finish_reason == "stop"


class Weather(pydantic.BaseModel):
    city: str
    degrees: int


def test_the_official_client_parses_structured_output(server):
    server.say(THOUGHT + '{"city": "Oslo", "degrees": -3}')
    completions, expected = client_of(server).chat.completions, Weather(city="Oslo", degrees=-3)
    message = completions.parse(model="any", messages=HELLO, response_format=Weather).choices[0].message
    assert (message.parsed, message.reasoning_content) == (expected, "Hm.\n")
    with completions.stream(model="any", messages=HELLO, response_format=Weather) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == expected


@pytest.mark.parametrize(
    "field",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": {"a": 1}}}}},
        {"response_format": {"type": "json_object", "schema": {"const": {"a": 1}}}},
        {"json_schema": {"const": {"a": 1}}},
    ],
)
def test_a_schema_binds_a_model_that_would_write_prose(server, field):
    assert json.loads(chat(server, **field, max_tokens=200).choices[0].message.content) == {"a": 1}


def test_json_mode_gives_an_object(server):
    server.say(THOUGHT + "Hello.")
    content = chat(server, response_format={"type": "json_object"}, max_tokens=30).choices[0].message.content
    assert content.lstrip().startswith("{")


@both_ways
def test_a_constraint_that_cannot_be_enforced_is_refused(server, stream):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": "#/$defs/missing"}}}
    error = refusal(server, CHAT, messages=HELLO, response_format=form, stream=stream)
    assert error["code"] == "response_format_not_supported"


def test_the_official_client_tells_errors_apart(serve):
    served = serve(api_key="secret")
    with pytest.raises(openai.AuthenticationError):
        client_of(served).chat.completions.create(model="any", messages=HELLO)
    with pytest.raises(openai.BadRequestError) as raised:
        client_of(served).with_options(api_key="secret").chat.completions.create(model="any", messages=HELLO, top_p=2)
    assert (raised.value.param, raised.value.type) == ("top_p", "invalid_request_error")

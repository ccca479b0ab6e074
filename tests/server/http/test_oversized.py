"""Requests that are far too large are refused with little work, and hold up no other."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ninfer_cli.server import served_model
from ninfer_cli.server.http.bodies import MAX_ITEMS
from ninfer_cli.text.prompt import messages
from ninfer_cli.text.tokens.length_check import MIN_CHARACTERS, FarTooLongError, check_length_early
from ninfer_cli.text.tokens.tokenizer import MAX_TEXT_CHARACTERS, Tokenizer
from tests.server.support.served import GENERATING, HELLO, events
from tests.support.tiny_model import tokenizer
from tests.support.waiting import PATIENCE_SECONDS

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
LENGTH = 1_000_000
DIGITS = "7" * LENGTH
"""One token each."""
MANY = MAX_ITEMS + 1


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that any tokenizer is given."""
    lengths, real = [], Tokenizer.encode_many
    monkeypatch.setattr(
        Tokenizer, "encode_many", lambda self, texts: lengths.extend(map(len, texts)) or real(self, texts)
    )
    return lengths


@pytest.mark.parametrize("path", GENERATING)
def test_a_prompt_far_past_the_context_is_estimated_in_the_words_that_agents_know(server, tokenised, path):
    response = server.http.post(path, json=GENERATING[path](DIGITS) | {"stream": True})
    known = r"prompt is too long: (\d+) tokens > 4096 maximum"
    if path != MESSAGES:
        known = r"maximum context length is 4096 tokens. However, your messages resulted in (\d+) tokens"
    found = re.search(known + r" \(the count is an estimate\)", response.json()["error"]["message"])
    assert (response.status_code, int(found[1])) == (400, pytest.approx(LENGTH, rel=0.05))
    assert sum(tokenised) < LENGTH / 10


@pytest.mark.parametrize(("path", "ending"), [(MESSAGES, "/count_tokens"), (RESPONSES, "/input_tokens")])
def test_so_is_its_count(server, tokenised, path, ending):
    response = server.http.post(path + ending, json=GENERATING[path](DIGITS))
    assert response.json()["input_tokens"] == pytest.approx(LENGTH, rel=0.05)
    assert sum(tokenised) < LENGTH / 10


def test_a_prompt_past_the_tokenizer_s_own_limit_is_an_overflow_too(server):
    response = server.http.post("/completion", json={"prompt": "7" * (MAX_TEXT_CHARACTERS + 1)})
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_raw_prompts_are_refused_at_the_first_that_does_not_fit(server, tokenised):
    response = server.http.post("/v1/completions", json={"prompt": [str(digit) * 5000 for digit in range(10)]})
    assert ("resulted in 5000 tokens," in response.text, sum(tokenised) <= 5000) == (True, True)
    assert "resulted in 5002 tokens," in server.http.post("/completion", json={"prompt": [*[1] * 5000, "77"]}).text


def test_a_near_miss_is_left_to_be_counted_exactly(tokenised):
    check_length_early(DIGITS, tokenizer(), LENGTH // 2 + 1)
    check_length_early(DIGITS[:MIN_CHARACTERS], tokenizer(), 1)
    assert sum(tokenised) < LENGTH / 100
    with pytest.raises(FarTooLongError):
        check_length_early(DIGITS[: MIN_CHARACTERS + 1], tokenizer(), 1)


def test_samples_that_mislead_refuse_nothing_that_fits():
    text = ("7" * 128 + "<|im_start|>" * 1000) * 32
    check_length_early(text, tokenizer(), len(tokenizer().encode(text)))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HELLO * MANY}),
        (CHAT, {"messages": HELLO, "tools": [{"name": "f"}] * MANY}),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}] * MANY}]}),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "other"}] * MANY}]}),
        (RESPONSES, {"input": HELLO * MANY}),
        ("/completion", {"prompt": [1, *"a" * MANY]}),
    ],
    ids=["messages", "tools", "calls", "blocks", "items", "strings"],
)
def test_lists_are_bounded(server, path, body):
    response = server.http.post(path, json=body)
    assert (response.status_code, bool(re.search("16,?384", response.text))) == (400, True)


def test_token_ids_may_be_more(server):
    assert server.http.post("/detokenize", json={"tokens": [1] * MANY}).status_code == 200


def test_json_inside_strings_is_parsed_only_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(messages, "MAX_ARGUMENT_MARKS", 5)
    text = json.dumps({"a": [1, 2]})
    history = [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": text}]}] * 2
    read = [message["tool_calls"][0]["function"] for message in messages.parse_conversation(history).messages]
    assert [function["arguments"] for function in read] == [{"a": [1, 2]}, {"arguments": text}]


def test_a_stream_runs_to_its_end_while_a_large_body_is_being_read(server, monkeypatch):
    reading, finish = threading.Event(), threading.Event()

    def parse_body(data, model, real=served_model.parse_body):
        if len(data) > LENGTH:
            reading.set()
            finish.wait(PATIENCE_SECONDS)
        return real(data, model)

    monkeypatch.setattr(served_model, "parse_body", parse_body)
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(server.http.post, CHAT, content="[" + DIGITS)
        assert reading.wait(PATIENCE_SECONDS)
        assert events(server.http.post(CHAT, json={"messages": HELLO, "stream": True}).text)[-1][1] == "[DONE]"
        assert not large.done()
        finish.set()
        assert large.result().status_code == 400

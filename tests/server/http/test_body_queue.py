"""Large requests take turns, hold up no smaller one, and share a bounded amount of memory."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager

import pytest

from ninfer_cli.server import served_model
from ninfer_cli.server.http import body_queue
from ninfer_cli.server.http.body_queue import SIZE_CLASSES
from ninfer_cli.text.tokens.segments import SLICE_CHARACTERS
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.server.support.served import HELLO
from tests.support.waiting import PATIENCE_SECONDS, eventually

CHAT = "/v1/chat/completions"
LARGE = SIZE_CLASSES[-1].over + 1000
BODIES = {
    "/tokenize": {"content": "Hello"},
    "/detokenize": {"tokens": [1]},
    "/apply-template": {"messages": HELLO},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/v1/responses/input_tokens": {"input": "Hello"},
    "/v1/completions": {"prompt": "Hello"},
    CHAT: {"messages": HELLO},
}


def padded(path, size):
    return json.dumps(BODIES[path]).ljust(size)


@pytest.fixture
def stalled(monkeypatch):
    """While it is entered, the parsing of large bodies does not end. It gives the list of those that have begun."""
    begun, finish, real = [], threading.Event(), served_model.parse_body

    def parse_body(data, model):
        if len(data) >= LARGE:
            begun.append(model)
            assert finish.wait(PATIENCE_SECONDS)
        return real(data, model)

    @contextmanager
    def stalled():
        try:
            yield begun
        finally:
            finish.set()

    monkeypatch.setattr(served_model, "parse_body", parse_body)
    return stalled


def held(served):
    return served.server.readiness.serving.body_queue.held


def test_large_requests_of_every_kind_take_turns_and_hold_up_no_smaller_one(server, stalled):
    with ThreadPoolExecutor(len(BODIES)) as pool:
        with stalled() as begun:
            large = [pool.submit(server.http.post, path, content=padded(path, LARGE)) for path in BODIES]
            eventually(lambda: begun and held(server).total() == len(BODIES) * LARGE)
            for size in (0, *(each.over + 1 for each in SIZE_CLASSES[:-1])):
                assert server.http.post(CHAT, content=padded(CHAT, size)).status_code == 200
            assert len(begun) == 1
        assert [each.result().status_code for each in large] == [200] * len(BODIES)
    assert held(server).total() == 0


def test_large_bodies_past_the_budget_get_429_and_smaller_ones_do_not(serve, stalled, monkeypatch):
    monkeypatch.setattr(body_queue, "MIN_BUDGET_BYTES", 0)
    monkeypatch.setattr(body_queue, "BUDGET_BODIES", 1)
    served, body = serve(max_request_mib=3), padded("/tokenize", LARGE)
    with ThreadPoolExecutor(1) as pool:
        with stalled() as begun:
            first = pool.submit(served.http.post, "/tokenize", content=body)
            eventually(lambda: begun)
            refused = served.http.post("/tokenize", content=body)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert served.http.post(CHAT, content=padded(CHAT, 1 << 20)).status_code == 200
        assert first.result().status_code == 200
    assert served.http.post("/tokenize", content=body).status_code == 200


def test_a_request_gives_up_its_turn_when_it_fails_or_reaches_the_engine(server):
    assert server.http.post(CHAT, content="[" * LARGE).status_code == 400
    with ThreadPoolExecutor(2) as pool:
        with server.paused():
            chats = [pool.submit(server.http.post, CHAT, content=padded(CHAT, LARGE)) for _ in range(2)]
            server.wait_until(lambda stats: sum(stats["requests"].values()) == 2)
            assert held(server).total() == 0
        assert [each.result().status_code for each in as_completed(chats)] == [200, 200]


def test_no_work_is_done_for_a_client_that_left_the_line(serve, stalled):
    served = serve()
    with ThreadPoolExecutor(1) as pool:
        with stalled() as begun:
            first = pool.submit(served.http.post, "/tokenize", content=padded("/tokenize", LARGE))
            eventually(lambda: begun)
            with served.post_and_hold("/tokenize", {"content": "7" * LARGE}):
                eventually(lambda: held(served).total() > 2 * LARGE)
            eventually(lambda: len(served.server.connections.open) == 1)
        assert first.result().status_code == 200
    eventually(lambda: held(served).total() == 0)
    assert len(begun) == 1


def test_the_tokenizer_is_given_a_long_text_in_slices(server, monkeypatch):
    text = "Some words, 123.\n" * (SLICE_CHARACTERS // 7)
    expected, lengths, real = server.tokenizer.encode(text), [], Tokenizer.encode_many
    monkeypatch.setattr(
        Tokenizer, "encode_many", lambda self, texts: lengths.append(sum(map(len, texts))) or real(self, texts)
    )
    assert server.http.post("/tokenize", json={"content": text}).json() == {"tokens": expected}
    assert max(lengths) <= SLICE_CHARACTERS

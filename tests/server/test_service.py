"""Queueing, cancelling and failing, as clients see them."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from ninfer_cli.base.errors import GpuError
from ninfer_cli.engine.request.reply import Reply
from ninfer_cli.ops.batch import NOT_FINITE
from ninfer_cli.server.http.context import SCOPE_KEY, RequestContext
from ninfer_cli.server.http.sse import EventStream, frame
from ninfer_cli.server.response_stream import ReplyDelta, ResponseStream
from ninfer_cli.server.server import EngineError
from tests.server.support.served import HELLO, events
from tests.support.waiting import eventually

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
BODY = {"model": "m", "messages": HELLO}
STREAM = {**BODY, "stream": True}
LONG = "ab " * 1000


def waiting(count):
    return lambda stats: stats["requests"]["waiting"] == count


def idle(stats):
    return stats["requests"] == {"running": 0, "waiting": 0} and not stats["occupancy"]["pages_running"]


def in_turn(server, pool, *bodies):
    """Queue requests in this order, at a paused server."""
    answers = []
    for body in bodies:
        answers.append(pool.submit(server.http.post, CHAT, json=body))
        server.wait_until(waiting(len(answers)))
    return answers


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def test_more_requests_than_slots_each_get_their_own_answer(server, pool):
    server.say(*(f"</think>\n\nAnswer {number}{'!' * number}" for number in range(7)))
    with server.paused():
        answers = in_turn(server, pool, *({"messages": [{"role": "user", "content": str(n)}]} for n in range(7)))
    texts = [answer.result().json()["choices"][0]["message"]["content"] for answer in answers]
    asked = [int(prompt.partition("user\n")[2][0]) for prompt in server.prompts]
    assert [texts[n] for n in asked] == [f"Answer {number}{'!' * number}" for number in range(7)]
    assert idle(server.stats())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("words", "steps"), [(1, 0), (1200, 1), (1, 5)], ids=["queued", "prefill", "decode"])
def test_hanging_up_frees_everything_without_another_step(server, stream, words, steps):
    server.say(LONG)
    before = server.stats()["counters"]
    body = {"messages": [{"role": "user", "content": "cd " * words}], "stream": stream, "cache_prompt": False, "n": 2}
    with server.paused() as allow:
        with closing(server.post_and_hold(CHAT, body)):
            server.wait_until(waiting(2))
            if steps:
                allow(steps)
                progress = "prefilled_tokens" if steps == 1 else "generated_tokens"
                server.wait_until(lambda stats: stats["counters"][progress] > before[progress])
        server.wait_until(lambda stats: stats["counters"]["requests_cancelled"] > before["requests_cancelled"])
        after = server.stats()
    assert idle(after)
    assert after["counters"]["generated_tokens"] - before["generated_tokens"] <= (2 * steps if steps > 1 else 0)


def test_a_full_queue_refuses_until_a_place_is_free(serve):
    server = serve(slots=1, max_pending_requests=1)
    with server.paused(), ExitStack() as held:
        for _ in range(2):
            held.enter_context(server.post_and_hold(CHAT, BODY))
        server.wait_until(waiting(2))
        openai, anthropic = server.http.post(CHAT, json=STREAM), server.http.post(MESSAGES, json=STREAM)
        assert (openai.status_code, openai.json()["error"]["code"]) == (429, "server_overloaded")
        assert (anthropic.status_code, anthropic.json()["error"]["type"]) == (529, "overloaded_error")
    server.wait_until(idle)
    assert [server.http.post(CHAT, json={**BODY, "n": n}).status_code for n in (2, 3)] == [200, 400]


def test_waiting_has_a_deadline(serve):
    server = serve(pending_timeout_ms=1)
    with server.paused():
        assert [server.http.post(path, json=BODY).status_code for path in (CHAT, MESSAGES)] == [503, 504]
        assert events(server.http.post(CHAT, json=STREAM).text)[-1][1]["error"]["code"] == "request_queue_timeout"
        assert idle(server.stats())


def test_keep_alives_come_from_a_timer(serve):
    server = serve(keep_alive_seconds=0.01)
    with ExitStack() as stream:
        with server.paused():
            lines = stream.enter_context(server.http.stream("POST", CHAT, json=STREAM)).iter_lines()
            for _ in range(3):
                assert ": keep-alive" in lines
        assert "data: [DONE]" in lines


def test_one_failure_leaves_the_others_running(server, pool, monkeypatch, caplog):
    def take(reply, token_id, real=Reply.take):
        if token_id == server.tokenizer.encode("#")[0]:
            raise KeyError("a secret from the prompt")
        return real(reply, token_id)

    monkeypatch.setattr(Reply, "take", take)
    server.say(["Hm", NOT_FINITE], "Hm#", "Hm, and on it goes.\n</think>\n\nFine.")
    with server.paused():
        answers = in_turn(server, pool, BODY, STREAM, BODY)
    not_finite, bug, fine = (answer.result() for answer in answers)
    assert (not_finite.status_code, not_finite.json()["error"]["code"]) == (500, "generation_failed")
    assert events(bug.text)[-1][1]["error"]["code"] == "internal_error"
    assert fine.json()["choices"][0]["message"]["content"] == "Fine."
    assert "KeyError" in caplog.text
    assert "secret" not in caplog.text + bug.text
    assert idle(server.stats())


@pytest.mark.parametrize("error", [GpuError("the GPU is lost"), IndexError(), None], ids=["gpu", "bug", "stall"])
def test_a_dead_engine_fails_open_requests_and_stops_the_server(serve, pool, error):
    server, released = serve(), threading.Event()

    def step():
        if error:
            raise error
        server.server._options = replace(server.server._options, stall_seconds=0.01)  # Set-up may take longer.
        released.wait()
        return []

    with server.paused():
        whole, streamed = in_turn(server, pool, BODY, STREAM)
        server.runtime.step = step
    assert (whole.result().status_code, whole.result().json()["error"]["code"]) == (503, "engine_failed")
    assert events(streamed.result().text)[-1][1]["error"]["code"] == "engine_failed"
    released.set()
    server.wait_for_exit()
    assert isinstance(server.failure, EngineError)


def test_an_idle_engine_sleeps(server):
    server.http.post(CHAT, json=BODY)
    eventually(lambda: server.server.readiness.serving.service.working_since is None)
    assert server.stats()["engine"]["steps"] == server.stats()["engine"]["steps"]


def test_loading_answers_503_with_progress_and_a_stop_unwinds_it(serve, caplog):
    caplog.set_level(logging.INFO, "ninfer")
    server = serve(before_load=lambda progress: eventually(lambda: progress("loading weights", 25, 100, "B")))
    eventually(lambda: "25%" in server.http.get("/health").text)
    response = server.http.post(CHAT, json=BODY)
    error = response.json()["error"]
    assert (response.status_code, response.headers["retry-after"], error["code"]) == (503, "2", "model_loading")
    assert error["progress"] == {"stage": "loading weights", "done": 25, "total": 100, "unit": "B"}
    assert server.http.get("/").status_code == 200
    server.close()
    server.wait_for_exit()
    assert (server.failure, server.server.engine.is_alive()) == (None, False)


def test_what_a_slow_reader_has_not_taken_goes_out_in_one_write():
    writes = []

    async def stream():
        stream = ResponseStream([None], asyncio.Event().wait, lambda stream: None)

        async def frames():
            async for _, piece in stream:
                yield frame(piece.text)
                if piece.text == "end":
                    return

        async def send(message):
            writes.append(message.get("body"))
            for text in {1: ["a"], 2: ["b", "\u2028", "c"], 3: ["end"]}.get(len(writes), ()):
                stream.put(0, ReplyDelta(text=text))

        await EventStream(stream, frames())({SCOPE_KEY: RequestContext("POST", CHAT, False, 60)}, None, send)

    asyncio.run(stream())
    assert writes[1:] == [b'data: "a"\n\n', b'data: "b"\n\ndata: "\\u2028"\n\ndata: "c"\n\n', b'data: "end"\n\n']

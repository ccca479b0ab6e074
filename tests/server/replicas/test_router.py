"""The router and its replicas' servers, with threads in the place of Ray."""

import json
import queue
import random
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import pairwise
from unittest.mock import patch

import anthropic
import httpx
import ollama
import openai
import pytest
from openai.types.responses import ResponseFailedEvent
from prometheus_client.parser import text_string_to_metric_families

from ninfer_cli.base.errors import NinferError
from ninfer_cli.server.base_server import EngineError
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.proxy.heartbeat import Failed, Gone, Loading
from ninfer_cli.server.proxy.relay import EventBuffer
from ninfer_cli.server.proxy.reporting import UpstreamServer
from ninfer_cli.server.replicas import proxy
from ninfer_cli.server.replicas.router import Router
from tests.server.support import served as support
from tests.server.support.coder import CODER_CONFIG, QWEN_INFILL, files_with
from tests.server.support.ollama_client import ollama_of
from tests.server.support.served import GENERATING, HELLO, Served, events
from tests.support.waiting import PATIENCE_SECONDS, eventually

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"


class ServedReplica(Served):
    def _run(self):
        self.server.thread.run()


class Fronted:
    connect, post_and_hold = Served.connect, Served.post_and_hold

    def __init__(self, count=2, started=2, **options):
        self.post, self.replicas, self.failure = queue.SimpleQueue(), [], None
        self._options = queue.SimpleQueue()
        self.router = Router(ServerOptions(port=0, **options), count, self._deploy)
        self.url = self.router.url
        key = {"x-api-key": options.get("api_key", "")}
        self.http = httpx.Client(
            base_url=self.url, headers=key, timeout=PATIENCE_SECONDS, trust_env=False, verify=False
        )
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()
        self.options = self._options.get(timeout=PATIENCE_SECONDS)
        for _ in range(started):
            self.add()
        if started:
            self.wait_for(["ready"] * started)

    def add(self, **settings):
        name = f"id{len(self.replicas)}"

        def replica(options, load):
            return UpstreamServer(options, "127.0.0.1", load, lambda heartbeat: self.post.put((name, heartbeat)))

        shared = {key: getattr(self.options, key) for key in ("api_key", "request_log", "keep_alive_seconds")}
        with patch.object(support, "Server", replica):
            self.replicas.append(ServedReplica(slots=2, **shared, **settings))

    def stats(self):
        return self.http.get("/stats").json()

    def wait_for(self, states):
        eventually(lambda: [each["state"] for each in self.stats().get("replicas", ())] == states)

    def close(self):
        self.http.close()
        self.router.stop()
        for replica in self.replicas:
            replica.close()

    def _deploy(self, options, stopping, on_death):
        self._options.put(options)
        while not stopping():
            with suppress(queue.Empty):
                yield [self.post.get(timeout=0.02)]
        for replica in self.replicas:
            replica.server.stop()
            replica.wait_for_exit()
        yield [self.post.get() for _ in range(self.post.qsize())]

    def _run(self):
        try:
            self.router.run_until_stopped()
        except NinferError as error:
            self.failure = error

    def ending(self):
        self.thread.join(PATIENCE_SECONDS)
        assert not self.thread.is_alive()
        return self.failure


@pytest.fixture
def routed():
    with ExitStack() as started:
        yield lambda **options: started.enter_context(closing(Fronted(**options)))


@pytest.fixture(scope="module")
def pair():
    with closing(Fronted(api_key="key", cors=True, max_request_mib=1, keep_alive_seconds=0.02)) as pair:
        yield pair


def test_the_official_clients_are_served_and_stored_responses_are_found(pair):
    client = openai.OpenAI(base_url=f"{pair.url}/v1", api_key="key", max_retries=0, http_client=plain(openai))
    made = [client.responses.create(input=f"Question {index}") for index in range(2)]
    for index in range(2, 4):
        made.append([*client.responses.create(input=f"Question {index}", stream=True)][-1].response)
    assert all(replica.prompts for replica in pair.replicas)
    for index, response in enumerate(made):
        assert client.responses.retrieve(response.id).output_text == "Hello."
        assert client.responses.input_items.list(response.id, limit=1).data[0].content[0].text == f"Question {index}"
        assert client.responses.create(input="More", previous_response_id=response.id).output_text == "Hello."
        client.responses.delete(response.id)
        with pytest.raises(openai.NotFoundError, match="not stored"):
            client.responses.retrieve(response.id)

    claude = anthropic.Anthropic(base_url=pair.url, api_key="key", max_retries=0, http_client=plain(anthropic))
    with claude.messages.stream(model="m", max_tokens=99, messages=HELLO) as stream:
        assert stream.get_final_text().endswith("Hello.")


def plain(library):
    return library.DefaultHttpxClient(trust_env=False, verify=False)


def test_replies_and_refusals_are_those_of_one_server(pair, serve):
    alone = serve(api_key="key", cors=True, max_request_mib=1, slots=2)
    key = {"x-api-key": "key"}
    for method, path, headers, body in [
        ("GET", "/", {}, None),
        ("GET", "/health", {}, None),
        ("HEAD", "/health", {}, None),
        ("GET", "/v1", key, None),
        ("GET", "/stats", {}, None),
        ("POST", "/stats", key, None),
        ("GET", "/v1/models/a%20b/%2e%2e/%ff?x=%00", key, None),
        ("GET", "/absent", key | {"anthropic-version": ""}, None),
        ("GET", f"{RESPONSES}/resp_0", key, None),
        ("OPTIONS", CHAT, {"origin": "http://page"}, None),
        ("POST", "/v1/v1//messages", key, b"{"),
        ("POST", MESSAGES, {"x-api-key": pair.options.api_key}, b"{}"),
        ("POST", CHAT, key, b" " * (1 << 20) + b"{}"),
        ("POST", CHAT, key | {"content-encoding": "gzip"}, b"{}"),
        ("POST", CHAT, key, json.dumps({"messages": [{"role": "user", "content": "a b " * 9000}]})),
        ("POST", "/tokenize", key | {"origin": "http://page"}, b'{"content": "Hello"}'),
    ]:
        seen = []
        for served in (pair, alone):
            reply = served.http.send(httpx.Request(method, served.url + path, headers=headers, content=body))
            id = reply.headers.get("x-request-id", "no id")
            named = sorted((name, value.replace(id, "")) for name, value in reply.headers.multi_items())
            seen.append((reply.status_code, [each for each in named if each[0] != "date"], reply.text.replace(id, "")))
        assert seen[0] == seen[1], path


def test_a_replica_takes_only_the_key_of_its_router(pair):
    assert pair.replicas[0].http.get("/stats", headers={"x-api-key": "key"}).status_code == 401


def test_the_router_checks_the_host_and_its_replicas_answer_whatever_it_accepts(routed):
    served = routed(count=1, started=1, allowed_hosts=("llm.example",))
    for path in ("/", "/health", "/slots", "/v1/models"):
        replies = [served.http.get(path, headers={"host": host}) for host in ("rebound.example", "llm.example")]
        assert [reply.status_code for reply in replies] == [403, 200], path
    assert served.replicas[0].http.get("/slots", headers={"host": "rebound.example"}).status_code == 401


def test_the_router_gives_up_on_a_body_that_never_comes(pair, monkeypatch):
    with pair.connect() as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nhost: x\r\nx-api-key: key\r\ncontent-length: 9\r\n\r\n")
        assert pair.http.get("/health").status_code == 200
        monkeypatch.setattr("ninfer_cli.server.http.connections.REQUEST_SECONDS", 0)
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_large_body_is_traced_off_the_event_loop(pair, monkeypatch):
    affinity_of, entered, released = proxy.affinity_of, threading.Event(), threading.Event()

    def held(path, body, lengths):
        if body:
            entered.set()
            assert released.wait(PATIENCE_SECONDS)
        return affinity_of(path, body, lengths)

    monkeypatch.setattr(proxy, "affinity_of", held)
    body = {"messages": HELLO, "padding": "x" * 100_000}
    asking = threading.Thread(target=pair.http.post, args=[CHAT], kwargs={"json": body})
    asking.start()
    assert entered.wait(PATIENCE_SECONDS)
    assert pair.http.get("/health").status_code == 200
    released.set()
    asking.join()


@pytest.mark.parametrize("stream", [False, True])
def test_keep_alives_pass_and_hanging_up_cancels(routed, stream):
    served = routed(count=1, started=1, keep_alive_seconds=0.02)
    [replica] = served.replicas
    with replica.paused():
        with served.post_and_hold(CHAT, {"messages": HELLO, "stream": stream}) as connection:
            replica.wait_until(lambda stats: sum(stats["requests"].values()))
            if stream:
                assert any(b": keep-alive" in line for line in connection.makefile("rb"))
        eventually(lambda: served.stats()["counters"]["requests_cancelled"] == 1)


def test_a_lost_replica_ends_its_own_requests_in_their_protocols(routed, tmp_path):
    served = routed(started=1, request_log=tmp_path / "log")
    with ExitStack() as held:
        held.enter_context(served.replicas[0].paused())
        streams = {
            path: held.enter_context(served.http.stream("POST", path, json=body("Hi") | {"stream": True}))
            for path, body in GENERATING.items()
        }
        whole = held.enter_context(served.post_and_hold(MESSAGES, {"messages": HELLO}))
        served.replicas[0].wait_until(lambda stats: sum(stats["requests"].values()) == len(streams) + 1)
        served.add()
        served.wait_for(["ready", "ready"])
        with served.replicas[1].paused():
            other = held.enter_context(served.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}))
            served.post.put(("id0", Gone()))
            told = {path: events(stream.read().decode()) for path, stream in streams.items()}
        assert events(other.read().decode())[-1] == (None, "[DONE]")
        assert whole.makefile("rb").readline().startswith(b"HTTP/1.1 503")

    name, last = told.pop(MESSAGES)[-1]
    assert (name, last["error"]["type"]) == ("error", "api_error")
    assert last["request_id"] == streams[MESSAGES].headers["request-id"]
    data = [event for _, event in told.pop(RESPONSES)]
    assert [event["sequence_number"] for event in data] == list(range(len(data)))
    assert data[-2]["error"]["code"] == "replica_lost"
    assert ResponseFailedEvent.model_validate(data[-1]).response.id == data[0]["response"]["id"]
    assert {found[-1][1]["error"]["code"] for found in told.values()} == {"replica_lost"}
    eventually(lambda: (tmp_path / "log").read_text().count("replica_lost") == len(streams) + 1)


def test_only_whole_events_are_passed_on():
    chance = random.Random(3)
    text = b"".join(b'event: e\ndata: {"n":%d}\n\n: keep-alive\n\n' % n for n in range(9))
    for _ in range(200):
        stream, passed = EventBuffer(), b""
        cuts = [0, *sorted(chance.sample(range(len(text)), 12))]
        for start, end in pairwise(cuts):
            passed += stream.whole(text[start:end])
            assert passed == b"".join(text[:end].rpartition(b"\n\n")[:2])


def test_figures_add_up_and_counters_outlive_a_replica(routed):
    served = routed()
    for index in range(4):
        served.http.post(CHAT, json=GENERATING[CHAT](f"Question {index}")).raise_for_status()
    assert served.http.post(CHAT, headers={"origin": "http://page"}).status_code == 403
    own = [replica.wait_until(lambda stats: stats["counters"]["requests"] == 2) for replica in served.replicas]
    stats = served.stats()
    assert stats["counters"]["generated_tokens"] == sum(each["counters"]["generated_tokens"] for each in own) > 0
    assert (stats["counters"]["requests"], stats["counters"]["requests_rejected"]) == (4, 1)
    assert [stats["capacity"][name] for name in ("slots", "max_context", "page_tokens")] == [4, 4096, 64]
    assert [(slot["id"], slot["replica"]) for slot in served.http.get("/slots").json()] == [*enumerate((0, 0, 1, 1))]
    assert served.http.get("/props").json()["total_slots"] == 4
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    series = {(each.name, each.labels.get("replica")): each.value for family in families for each in family.samples}
    assert [series["ninfer:requests_total", label] for label in ("0", "1", "front")] == [2, 2, 0]
    assert series["ninfer:replicas_ready", None] == 2

    served.replicas[0].server.stop()
    served.replicas[0].wait_for_exit()
    assert {served.http.get("/health").status_code for _ in range(3)} == {200}
    served.post.put(("id0", Gone()))
    served.wait_for(["ready"])
    assert (served.stats()["counters"], served.stats()["capacity"]["slots"]) == (stats["counters"], 2)


def test_a_stop_ends_open_requests_and_each_request_is_logged_once(routed, tmp_path):
    served = routed(count=1, started=1, request_log=tmp_path / "log")
    done = served.http.post(CHAT, json={"messages": HELLO})
    with served.replicas[0].paused(), served.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as cut:
        served.router.stop()
        assert events(cut.read().decode())[-1][1]["error"]["code"] == "server_shutting_down"
        assert served.ending() is None
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    expected = {done.headers["x-request-id"]: None, cut.headers["x-request-id"]: "server_shutting_down"}
    assert (len(lines), {line["id"]: line["error"] for line in lines}) == (2, expected)


def test_progress_is_told_while_none_is_ready_and_a_failed_start_ends_the_router(routed):
    served, go_on = routed(started=0), threading.Event()

    def load(progress):
        progress("loading weights", 1, 4, "B")
        assert go_on.wait(PATIENCE_SECONDS)
        raise NinferError("the file is cut short")

    served.add(before_load=load)
    eventually(lambda: "loading weights, 25%" in served.http.get("/health").text)
    reply = served.http.post(MESSAGES, json={})
    assert (reply.status_code, reply.headers["retry-after"], reply.json()["type"]) == (503, "2", "error")
    go_on.set()
    failure = served.ending()
    assert (type(failure), str(failure)) == (NinferError, "replica 0 could not load: the file is cut short")


def test_a_stalled_engine_ends_its_replica_and_failed_reloads_end_the_router(routed):
    served, released = routed(count=1, started=1), threading.Event()
    [replica] = served.replicas

    def hang():
        replica.server._options = replace(replica.server._options, stall_seconds=0.01)
        released.wait(PATIENCE_SECONDS)
        return []

    replica.runtime.step = hang
    assert served.http.post(CHAT, json={"messages": HELLO}).json()["error"]["code"] == "engine_failed"
    released.set()
    replica.wait_for_exit()
    assert "has not answered" in replica.server.problem
    eventually(lambda: "waiting for a replica" in served.http.get("/health").text)

    for attempt in range(3):
        served.post.put((f"new{attempt}", Loading(f"attempt {attempt}", 0, 0, "")))
        eventually(lambda attempt=attempt: f"attempt {attempt}" in served.http.get("/health").text)
        served.post.put((f"new{attempt}", Failed("no GPU")))
    failure = served.ending()
    assert isinstance(failure, EngineError)
    assert "no replica is left" in str(failure)


def test_ollama_s_editors_and_rerank_routes_pass_through(routed):
    front = routed(count=1, started=0)
    front.add(config=CODER_CONFIG, files=files_with((*QWEN_INFILL, "yes")))
    front.wait_for(["ready"])
    [replica], client = front.replicas, ollama_of(front)
    replica.say("yes")
    assert [model.model for model in client.list().models] == ["tiny"]
    assert front.http.post("/infill", json={"input_prefix": "a", "input_suffix": "b"}).json()["content"] == "yes"
    assert front.http.post("/rerank", json={"query": "a", "texts": ["b"]}).json()[0]["index"] == 0
    assert front.http.post("/responses", json={"input": "a"}).json()["status"] == "completed"
    replica.say("1" * 100)
    with replica.paused() as step:
        step(10)
        pieces = client.chat("any", HELLO, think=False, stream=True)
        assert next(pieces).message.content == "1"
        front.post.put(("id0", Gone()))
        with pytest.raises(ollama.ResponseError, match="replica"):
            list(pieces)

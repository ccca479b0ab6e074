"""Clients that keep the server waiting: the deadlines run on a clock that the tests move."""

import json
import select
import socket
from http.client import HTTPResponse

import pytest

from ninfer_cli.server.http import connections
from ninfer_cli.server.http.connections import IDLE_SECONDS, MIN_BYTES_PER_SECOND, REQUEST_SECONDS
from tests.server.support.served import HELLO
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
HEALTH = b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n"


class Clocked:
    def __init__(self, served, monkeypatch):
        self.served, self.now, self.sweeps = served, 0.0, 0
        self.open = served.server.connections.open
        sweep = connections.Connections.close_overdue

        def counted(each):
            sweep(each)
            self.sweeps += each is served.server.connections

        monkeypatch.setattr(connections, "monotonic", lambda: self.now)
        monkeypatch.setattr(connections.Connections, "close_overdue", counted)
        monkeypatch.setattr("ninfer_cli.server.base_server.SWEEP_TICKS", 1)

    def connect(self, data=b""):
        connection = self.served.connect()
        connection.sendall(data)
        eventually(lambda: self.open)
        return connection

    def advance(self, seconds):
        """The server sees what was sent before the clock moves, and checks the deadlines after."""
        for step in (0, seconds):
            self.now += step
            wanted = self.sweeps + 1
            eventually(lambda wanted=wanted: self.sweeps >= wanted)


@pytest.fixture
def clocked(serve, monkeypatch):
    return lambda **options: Clocked(serve(**options), monkeypatch)


def head(length, path=CHAT):
    return f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n\r\n".encode()


def reply(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def ended(connection):
    return bool(select.select([connection], [], [], 0)[0])


@pytest.mark.parametrize(("start", "drip"), [(b"", b""), (b"GET / HTTP/1.1\r\nx: ", b"a" * 2000)], ids=["none", "slow"])
def test_headers_have_a_deadline(clocked, start, drip):
    clock = clocked()
    with clock.connect(start) as connection:
        clock.advance(REQUEST_SECONDS - 1)
        assert not ended(connection)
        connection.sendall(drip)
        clock.advance(1.5)
        assert connection.recv(1) == b""


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
def test_a_body_that_drips_gets_408_and_the_log_one_line(clocked, caplog, path):
    caplog.set_level("INFO", "ninfer")
    clock = clocked()
    caplog.clear()
    with clock.connect(head(1000, path)) as first, clock.connect(head(1000, path)) as second:
        for _ in range(2):
            assert not ended(first)
            first.sendall(b" ")
            clock.advance(0.6 * REQUEST_SECONDS)
        for status, body in map(reply, (first, second)):
            assert (status, "too slowly" in body["error"]["message"]) == (408, True)
            assert ("request_id" in body) == (path != CHAT)
    assert clock.served.stats()["counters"]["requests_rejected"] == 2
    assert len(caplog.records) == 1


def test_a_fast_start_buys_a_body_no_long_silence(clocked):
    clock = clocked()
    with clock.connect(head(1 << 20)) as connection:
        clock.advance(0)
        connection.sendall(b" " * 60 * MIN_BYTES_PER_SECOND)
        clock.advance(REQUEST_SECONDS + 5)
        assert reply(connection)[0] == 408


def test_a_steady_upload_may_take_longer_than_any_deadline(clocked):
    clock, body, piece = clocked(), json.dumps({"messages": HELLO}).encode(), b" " * 25 * MIN_BYTES_PER_SECOND
    with clock.connect(head(6 * len(piece) + len(body))) as connection:
        for _ in range(6):
            connection.sendall(piece)
            clock.advance(25)
        connection.sendall(body)
        assert reply(connection)[0] == 200


def test_the_rest_of_a_refused_body_is_not_read_for_ever(clocked):
    clock = clocked(api_key="key")
    with clock.connect(head(1 << 30)) as connection:
        assert reply(connection)[0] == 401
        for _ in range(2):
            connection.sendall(b" " * REQUEST_SECONDS * MIN_BYTES_PER_SECOND)
            clock.advance(0.6 * REQUEST_SECONDS)
        assert not clock.open


def test_a_connection_may_idle_between_requests_but_not_for_ever(clocked):
    clock = clocked()
    with clock.connect() as connection:
        for seconds in (IDLE_SECONDS - 1, IDLE_SECONDS - 1, IDLE_SECONDS + 1):
            connection.sendall(HEALTH)
            assert reply(connection)[0] == 200
            clock.advance(seconds)
        assert connection.recv(1) == b""


def test_waiting_for_the_model_has_no_deadline(clocked):
    clock = clocked()
    with clock.served.paused() as step, clock.served.post_and_hold(CHAT, {"messages": HELLO}) as connection:
        clock.served.wait_until(lambda stats: sum(stats["requests"].values()))
        clock.advance(10 * IDLE_SECONDS)
        step(1000)
        assert reply(connection)[0] == 200


def test_a_client_keeps_its_connection_only_while_it_reads(clocked):
    clock = clocked()
    [token] = clock.served.tokenizer.encode("<|endoftext|>")
    body = json.dumps({"tokens": [token] * 100_000}).encode()
    with clock.connect() as connection:
        [theirs] = clock.open
        theirs.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.sendall(head(len(body), "/detokenize") + body)
        eventually(theirs.transport.get_write_buffer_size)
        for _ in range(2):
            clock.advance(0.9 * IDLE_SECONDS)
            assert len(connection.makefile("rb").read(300_000)) == 300_000
        clock.advance(0.9 * IDLE_SECONDS)
        assert clock.open
        clock.advance(IDLE_SECONDS)
        assert not clock.open


def test_a_full_server_drops_silent_connections_and_keeps_working_ones(clocked):
    clock, body = clocked(), json.dumps({"messages": HELLO}).encode()
    clock.served.server.connections.limit = 4
    with clock.served.paused() as step, clock.connect(head(len(body)) + body) as answered:
        with clock.connect(head(5000 + len(body))) as uploading:
            clock.advance(0)
            uploading.sendall(b" " * 5000)
            clock.advance(1)
            silent = [clock.served.connect() for _ in range(10)]
            eventually(lambda: sum(map(ended, silent)) == 8)
            uploading.sendall(body)
            step(1000)
            assert [reply(each)[0] for each in (answered, uploading)] == [200, 200]
        for each in silent:
            each.close()

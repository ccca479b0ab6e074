"""The load generator's arithmetic, and what it says about servers that misbehave."""

import json
import socket
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.app import dispatch
from ninfer_cli.evaluate.serving.client import MAX_LINE_BYTES, ServerClient, StreamedAnswer, event_data
from ninfer_cli.evaluate.serving.trace import TokenTimes, joint_rate, overall_rate


def trace(*arrivals):
    made = TokenTimes()
    for time, count in arrivals:
        made.add(time, count)
    return made


def chunks(*counts):
    timings = ({"cache_n": 3, "prompt_n": 4, "predicted_n": count} for count in counts)
    return "".join(f"data: {json.dumps({'timings': each})}\n\n" for each in timings)


@pytest.fixture
def answering():
    """The address of a server that gives every request one answer."""
    answer = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers["content-length"] or 0))
            self.wfile.write(answer[0].encode())

        do_POST = do_GET

    def set_up(body, status="HTTP/1.0 200 OK"):
        answer.append(f"{status}\r\n\r\n{body}")
        return f"http://127.0.0.1:{server.server_port}"

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield set_up
        server.shutdown()


def test_the_joint_rate_counts_tokens_and_leaves_out_prefill_and_the_tail():
    early = trace((1, 1), (7, 2), (10.1, 3), (11.1, 5), (12.1, 7))
    late = trace((10, 1), (11, 4), (12, 7), (12.5, 9), (13, 23))
    assert joint_rate([early, late]) == pytest.approx(2 + 3)
    assert joint_rate([early, late], until=10.5) is None
    assert overall_rate([early, late]) == 30 / 13
    assert (early.largest_gap(), early.largest_gap(8, 9), early.tokens_by(11)) == (6, pytest.approx(3.1), 3)


def test_streams_that_took_turns_have_no_joint_rate():
    assert joint_rate([trace((1, 1), (2, 2)), trace((3, 1), (4, 2))]) is None


@settings(max_examples=50)
@given(st.lists(st.from_regex(rb"[!-~]{1,8}", fullmatch=True)), st.lists(st.integers(0, 99)), st.booleans())
def test_events_survive_any_cut(values, cuts, crlf):
    stream = b"".join(b": keep-alive\n\ndata: %s\n\n" % value for value in values)
    stream = stream.replace(b"\n", b"\r\n") if crlf else stream
    assert list(event_data(stream[a:b] for a, b in pairwise([0, *sorted(cuts), None]))) == values


def test_tokens_are_counted_by_the_timings_and_not_by_the_chunks(answering):
    with closing(ServerClient(answering(f"data: {{}}\n\n{chunks(0, 1, 6, 6)}data: [DONE]\n\n"))) as server:
        answer = StreamedAnswer(server, [], 6, 0).wait()
    assert (answer.counts, answer.cached_tokens, answer.new_tokens) == ([1, 6], 3, 4)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (chunks(1), "closed a stream before its end"),
        ("data: {}\n\ndata: [DONE]\n\n", "do not count tokens"),
        ('data: {"error": {"message": "no\\nmore"}}\n\n', "ended an answer with: no more"),
        ("data: [1]\n\n", "of another form"),
        ('data: {"timings": {"cache_n": 1e999}}\n\n', "of another form"),
        pytest.param("x" * (MAX_LINE_BYTES + 1), "of another form", id="endless"),
    ],
)
def test_a_bad_stream_gets_one_line(answering, body, words):
    with closing(ServerClient(answering(body))) as server, pytest.raises(NinferError, match=words):
        StreamedAnswer(server, [], 1, 0).wait()


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        ("HTTP/1.0 200 OK", "<html>", "does not look like 'ninfer serve'"),
        ("HTTP/1.0 200 OK", '{"data": [{"id": "other"}]}', "does not give the model's context"),
        ("HTTP/1.0 404 Not Found", "", "does not look like 'ninfer serve': /v1/models answered 404"),
        ("HTTP/1.0 503 Busy", '{"error": {"message": "loading"}}', "answered 503: loading"),
        ("HTTP/1.0 502 Bad Gateway", "<html>", "answered 502: Bad Gateway"),
        ("SSH-2.0", "", "broke off"),
    ],
)
def test_a_foreign_server_gets_one_line(answering, status, body, words):
    with pytest.raises(NinferError, match=words):
        dispatch("ninfer", ["bench", "--url", answering(body, status)])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--url DEAD", "cannot connect to http://127.0.0.1"),
        ("--url ftp://DEAD", "--url takes an address"),
        ("--url http://", "--url takes an address"),
        ("--url http://[", "--url takes an address"),
        ("--url http://me:secret@DEAD", "takes no user name"),
        ("--url DEAD --api-key clé", "printable ASCII"),
        ("--url DEAD model.ninfer", "MODEL does not apply"),
        ("--url DEAD --kv-dtype int8", "--kv-dtype does not apply"),
        ("--url DEAD --new-tokens 0", "nothing to time"),
        ("--url DEAD --batch 513", "at most 512"),
        ("model.ninfer --cached-turn 100", "--cached-turn needs the --url"),
    ],
)
def test_bad_arguments_get_one_line(arguments, words):
    with socket.socket() as deaf, pytest.raises(NinferError, match=words):  # noqa: PT012
        deaf.bind(("127.0.0.1", 0))
        dispatch("ninfer", ["bench", *arguments.replace("DEAD", f"127.0.0.1:{deaf.getsockname()[1]}").split()])

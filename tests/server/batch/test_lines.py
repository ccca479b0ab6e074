"""What a batch makes of its input lines."""

import json
import random

import pytest
from anthropic.types import Message
from ollama import ChatResponse
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from ninfer_cli.base.errors import GpuError, NinferError
from ninfer_cli.server.batch import requests, run
from ninfer_cli.server.batch.requests import BadLineError, read_lines
from tests.server.batch.scripted import Files, answer, request


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def test_each_route_answers_in_the_types_of_its_official_client(files):
    def messages(number):
        return [{"role": "user", "content": f"#{number}"}]

    files.write(
        request(1, model="gpt-4o-mini", stream=True, stream_options={"include_usage": True}),
        request(2, "/v1/completions", prompt="#2"),
        request(3, "/v1/responses", input="#3"),
        request(4, "/v1/messages?beta=true", messages=messages(4), max_tokens=50),
        request(5, "/api/chat", model="any", messages=messages(5)),
    )
    summary, results = files.run(), files.results()
    assert [list(one) for one in results] == [["id", "custom_id", "response", "error"]] * 5
    assert [(one["custom_id"], one["response"]["status_code"], one["error"]) for one in results] == [
        (f"id-{number}", 200, None) for number in range(1, 6)
    ]
    assert len({one["id"] for one in results}) == len({one["response"]["request_id"] for one in results}) == 5
    kinds = ChatCompletion, Completion, Response, Message, ChatResponse
    chat, raw, response, message, ollama = (
        kind.model_validate(one["response"]["body"]) for kind, one in zip(kinds, results, strict=True)
    )
    texts = [chat.choices[0].message.content, raw.choices[0].text, response.output_text, message.content[0].text]
    assert [*texts, ollama.message.content] == [answer(number) for number in range(1, 6)]
    assert summary.completion_tokens == sum(len(answer(number)) + 1 for number in range(1, 6))


def test_a_bad_line_is_reported_in_its_place(files, monkeypatch):
    monkeypatch.setattr(requests, "MAX_LINE_CHARACTERS", 2000)
    bad = [
        (b'{"custom_id": "a",}', None, "invalid_json_line", "line 2 is not valid JSON at column 19"),
        (b"[1]", None, "invalid_json_line", "must be a JSON object"),
        (b"[1]", None, "invalid_json_line", "line 4 "),
        (b'{"custom_id": "caf\xe9"}', None, "invalid_json_line", "save the file as UTF-8"),
        (b"[" * 1500, None, "invalid_json_line", "nested"),
        (b"x" * 5000, None, "line_too_long", "2,000 characters"),
        (request(2) | {"custom_id": 2}, None, "invalid_custom_id", "in quotes"),
        (request(1, temperature=1), None, "duplicate_custom_id", "the custom_id of line 1"),
        (request(3) | {"method": "GET"}, "id-3", "invalid_method", "POST"),
        (request(4) | {"url": "https://api.openai.com/v1/completions"}, "id-4", "invalid_url", "such as"),
        (request(5) | {"body": "{}"}, "id-5", "invalid_body", "JSON object"),
        (request(6, "/v1/nothing"), "id-6", "not_found", "no route"),
        (request(7, temperature=9), "id-7", "invalid_request", "temperature"),
        (request(8, messages=[{"role": "user", "content": "1" * 300}]), "id-8", "context_length_exceeded", "256"),
    ]
    files.write(1, *(line for line, *_ in bad), b"  ", 9)
    summary = files.run()
    assert files.answers() == [answer(1), *(code for _, _, code, _ in bad), answer(9)]
    assert (summary.lines, summary.succeeded, summary.failed) == (16, 2, 14)
    for (_, custom_id, _, words), result in zip(bad, files.results()[1:-1], strict=True):
        assert result["custom_id"] == custom_id
        assert words in BatchError.model_validate(result["error"]).message
    statuses = [one["response"] and one["response"]["status_code"] for one in files.results()]
    assert statuses == [200, *[None] * 11, 404, 400, 400, 200]


@pytest.mark.parametrize(
    "save",
    [
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data.rstrip(),
        lambda data: b"\n" + data.replace(b"\n", b" \t\n\n"),
    ],
)
def test_how_a_file_is_saved_changes_no_line(files, save):
    files.write(1, json.dumps(request(2, user="a\u2028b\x85c"), ensure_ascii=False).encode())
    clean = [(line.digest, line.request()) for line in read_lines(files.source)]
    files.source.write_bytes(save(files.source.read_bytes()))
    assert [(line.digest, line.request()) for line in read_lines(files.source)] == clean
    assert clean[1][1].body["user"] == "a\u2028b\x85c"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n", "it is empty"),
        (json.dumps(request(1)).encode("utf-16"), "save the file as UTF-8"),
        (json.dumps(request(1), indent=1).encode(), "each line must be one object"),
        (json.dumps([request(1)]).encode(), "must be a JSON object"),
        (b'{"messages": []}', "needs a custom_id"),
    ],
)
def test_a_file_without_a_request_is_refused_before_anything_is_made(files, data, cause):
    files.source.write_bytes(data)
    with pytest.raises(NinferError, match=f"has no request.*{cause}"):
        files.run()
    assert (files.backend, files.target.exists()) == (None, False)


def test_a_mutated_line_is_a_request_or_a_bad_line(files):
    luck, clean, lines = random.Random(0), json.dumps(request(1)).encode(), []
    for _ in range(1000):
        at, piece = (
            luck.randrange(len(clean)),
            luck.choice([*map(bytes, zip(b'{}[]",:\\\0\xff 1')), b"\\ud800", b"NaN"]),
        )
        lines.append(clean[:at] + piece + clean[at + luck.randrange(3) :])
    files.write(*lines)
    outcomes = []
    for line in read_lines(files.source):
        try:
            outcomes.append(isinstance(json.loads(line.request().unstreamed()), dict))
        except BadLineError:
            outcomes.append(False)
    assert len(outcomes) == 1000
    assert 100 < sum(outcomes) < 900


def test_lines_wait_for_every_slot_and_only_so_many_are_open(files, monkeypatch):
    opened, at_once, result = set(), [], run._result

    async def counted(client, line, entry):
        opened.add(line.number)
        at_once.append(len(opened))
        try:
            return await result(client, line, entry)
        finally:
            opened.remove(line.number)

    monkeypatch.setattr(run, "_result", counted)
    files.write(*range(80))
    files.run(slots=4)
    assert files.answers() == [answer(number) for number in range(80)]
    assert max(at_once) == 4 + run.MIN_WAITING
    assert [1] * 4 in files.backend.passes
    monkeypatch.setattr(run, "MAX_OPEN_BYTES", 200)
    files.write(*range(90))
    at_once.clear()
    files.run()
    assert max(at_once) == 2


def test_lines_that_overfill_the_queue_are_not_failures(files):
    files.write(*(request(number, n=5) for number in range(12)))
    files.run(slots=2, max_pending_requests=6)
    assert files.answers() == [answer(number) for number in range(12)]
    assert sorted(files.asked) == sorted([*range(12)] * 5)


def test_a_failed_engine_is_no_lines_result(files):
    def fail(number):
        if number == 25:
            raise GpuError("the GPU failed")

    files.write(*range(30))
    files.before_answer = fail
    with pytest.raises(NinferError, match="the GPU failed; the same command resumes"):
        files.run()
    assert {one["error"] for one in files.results()} == {None}
    files.before_answer = lambda number: None
    files.run()
    assert files.answers() == [answer(number) for number in range(30)]


def test_an_input_that_changes_stops_the_run(files):
    def change(stage, done, total, unit):
        if stage == "answering" and not done:
            files.write(2, 1)

    files.write(1, 2)
    with pytest.raises(NinferError, match="changed while the batch ran"):
        files.run(progress=change)
    assert not files.asked

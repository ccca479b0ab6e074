"""What holds on every route that generates."""

import json
from contextlib import closing

import pytest

from ninfer_cli.engine.service.worker import Service
from tests.server.support.served import GENERATING

pytestmark = pytest.mark.parametrize("path", GENERATING)


def test_sampling_fields_mean_the_same(server, monkeypatch, path):
    jobs, submit = [], Service.submit
    monkeypatch.setattr(Service, "submit", lambda service, given: jobs.extend(given) or submit(service, given))
    fields = {"temperature": 0.5, "top_p": 0.25, "min_p": 0.125, "presence_penalty": 1, "frequency_penalty": -1}
    fields["seed"] = 7.0
    limits = {"top_k": -1, "max_tokens": 2**40, "max_output_tokens": 2**40, "stop": [""], "stop_sequences": [""]}
    server.http.post(path, json=GENERATING[path]("Hello") | fields | limits).raise_for_status()
    sampling = jobs[0].request.sampling
    assert ({name: getattr(sampling, name) for name in fields}, sampling.top_k) == (fields, 0)
    refusal = server.http.post(path, json=GENERATING[path]("Hello") | {"top_p": 2})
    assert refusal.json()["error"]["message"].startswith("top_p: ")


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_the_slot(server, path, stream):
    server.say("ab " * 100)
    with server.paused() as allow:
        with closing(server.post_and_hold(path, GENERATING[path]("Hello") | {"stream": stream})):
            server.wait_until(lambda stats: stats["requests"]["waiting"])
            allow(3)
            server.wait_until(lambda stats: stats["requests"]["running"])
        server.wait_until(lambda stats: stats["requests"] == {"running": 0, "waiting": 0})


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"choice": ["yes", "zero"]}},
        {"structured_outputs": {"regex": "yes|z.*"}},
        {"structured_outputs": {"grammar": 'start: "yes" | "z" start'}},
        {"grammar": 'root ::= "yes" | "z" root'},
    ],
)
def test_an_answer_is_held_to_its_grammar(server, path, fields):
    server.say("no")
    off = {} if "prompt" in GENERATING[path]("") else {"enable_thinking": False}
    response = server.http.post(path, json=GENERATING[path]("Hello") | fields | off).raise_for_status()
    assert '"yes"' in response.text


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"grammar": 'root ::= "a" missing'}, "line 1 of the GBNF grammar: missing is not defined"),
        ({"guided_regex": "a" * 200_000}, "guided_regex is refused: the regular expression may have at most 131,072"),
        ({"guided_regex": "a(?=b)"}, "the regular expression cannot be enforced (look-around"),
        ({"guided_choice": []}, "guided_choice: "),
        ({"guided_json": "[1]"}, "guided_json must be a JSON schema"),
        ({"guided_json": "{"}, "guided_json is refused"),
        ({"json_schema": {}, "structured_outputs": {"regex": "a"}}, "and structured_outputs.regex both constrain"),
        ({"structured_outputs": {"json_object": True, "whitespace_pattern": " "}}, "not with whitespace_pattern"),
    ],
)
def test_a_bad_grammar_is_refused_before_any_stream(server, path, fields, complaint):
    response = server.http.post(path, json=GENERATING[path]("Hello") | fields | {"stream": True})
    assert (response.status_code, complaint in response.json()["error"]["message"]) == (400, True)


def test_a_huge_schema_is_refused(server, path):
    schema = {"properties": {f"p{number}": {} for number in range(5000)}}
    wanted = {"type": "json_schema", "schema": schema}
    fields = {"response_format": wanted}
    response = server.http.post(path, content=json.dumps(GENERATING[path]("Hello") | fields))
    assert (response.status_code, "4,096 properties" in response.json()["error"]["message"]) == (400, True)

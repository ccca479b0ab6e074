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


def test_a_huge_schema_is_refused(server, path):
    schema = {"properties": {f"p{number}": {} for number in range(5000)}}
    wanted = {"type": "json_schema", "schema": schema}
    fields = {"response_format": wanted}
    response = server.http.post(path, content=json.dumps(GENERATING[path]("Hello") | fields))
    assert (response.status_code, "4,096 properties" in response.json()["error"]["message"]) == (400, True)

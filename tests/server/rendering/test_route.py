"""The route that renders for the web page, and its worker."""

import asyncio
import sys
import threading
from contextlib import closing

import pytest

from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.rendering import renderer
from ninfer_cli.server.rendering.route import PATH
from tests.support.waiting import PATIENCE_SECONDS

CODE = {"kind": "code", "language": "c", "text": "return"}
FORMULA = {"kind": "formula", "text": "x"}
RUNS = [["keyword", "return"]]
STALLING = "import time; input(); print(1, flush=True); time.sleep(600)"


def test_it_needs_the_key_but_no_model(serve):
    loaded = threading.Event()
    served = serve(api_key="secret", before_load=lambda _: loaded.wait(PATIENCE_SECONDS))
    body = {"items": [CODE, FORMULA | {"text": "x^{" * 990 + "}" * 990}, FORMULA]}
    assert served.http.post(PATH, json=body).status_code == 401
    results = served.http.post(PATH, json=body, headers={"x-api-key": "secret"}).json()["results"]
    loaded.set()
    x = {"tag": "mi", "attributes": {}, "children": ["x"]}
    assert results == [RUNS, None, {"tag": "math", "attributes": {}, "children": [x]}]


@pytest.mark.parametrize(
    ("items", "headers", "status", "code"),
    [
        ([], {"host": "a.invalid"}, 403, "host_not_allowed"),
        ([], {"origin": "http://a.invalid"}, 403, "origin_not_allowed"),
        ([FORMULA] * 129, {}, 400, "invalid_request"),
        ([FORMULA | {"text": "x" * 4001}], {}, 400, "invalid_request"),
        ([CODE | {"text": "x" * 50_001}], {}, 400, "invalid_request"),
        ([CODE | {"language": "x" * 41}], {}, 400, "invalid_request"),
        ([{"kind": "picture"}], {}, 400, "invalid_request"),
        ([CODE | {"text": "x" * 50_000}] * 21, {}, 413, "request_too_large"),
    ],
)
def test_refusals(server, items, headers, status, code):
    response = server.http.post(PATH, json={"items": items}, headers=headers)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)


def test_it_goes_with_the_page(serve):
    assert serve(webui=False).http.post(PATH, json={"items": []}).status_code == 404


@pytest.mark.slow
@pytest.mark.parametrize("program", [STALLING, "input(); print(1)"], ids=["stalls", "dies"])
def test_a_lost_worker_costs_only_what_it_had_not_finished(monkeypatch, program):
    with closing(renderer.Renderer()) as ours:
        with monkeypatch.context() as patch:
            patch.setattr(renderer, "COMMAND", (sys.executable, "-c", program))
            patch.setattr(renderer, "MAX_SECONDS", 3)
            assert asyncio.run(ours.render([CODE, CODE])) == [b"1", b"null"]
        assert asyncio.run(ours.render([CODE])) == [b'[["keyword", "return"]]']


def test_only_so_many_requests_wait():
    async def crowd(ours):
        return await asyncio.gather(*(ours.render([CODE]) for _ in range(17)), return_exceptions=True)

    with closing(renderer.Renderer()) as ours:
        *served, refused = asyncio.run(crowd(ours))
    assert served == [[b'[["keyword", "return"]]']] * 16
    assert (type(refused), refused.status) == (ApiError, 429)

"""A real router and its children, as clients and operators use them."""

# ruff: noqa: F811

import json
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import anthropic
import httpx
import ollama
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.support.router import CHAT, KEY, NAMES, RouterProcess, asking, is_alive, start_router, zoo  # noqa: F401
from tests.server.support.served import GENERATING, HELLO, events
from tests.support.checkpoints import LLAMA, write_checkpoint
from tests.support.waiting import PATIENCE_SECONDS, eventually

ENDLESS = {"tokens": 60_000, "stream": True}
PLAIN = {"trust_env": False, "verify": False, "timeout": PATIENCE_SECONDS}


@pytest.fixture(scope="module")
def _shared_router(tmp_path_factory, zoo):
    folder = tmp_path_factory.mktemp("router")
    shutil.copytree(zoo, folder / "my models")
    (folder / "my models/junk.ninfer").write_text("junk")
    flags = "--models-dir", folder / "my models", "--request-log-jsonl", folder / "log", "--max-request-mib", 1
    with closing(RouterProcess(folder, *flags, "--cors", "--default-max-tokens", 4)) as router:
        yield router


@pytest.fixture
def router(_shared_router):
    for id in _shared_router.loaded():
        _shared_router.http.post("/models/unload", json={"model": id}).raise_for_status()
    return _shared_router


def error_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


def ollama_of(router):
    return closing(ollama.Client(router.url, headers={"authorization": f"Bearer {KEY}"}, **PLAIN))


def test_what_needs_no_model_or_is_refused_loads_none(router, zoo):
    post, get = router.http.post, router.http.get
    listed = get("/v1/models").json()["data"]
    assert [(each["id"], each["path"]) for each in listed] == [(id, f"{id}.ninfer") for id in (*NAMES, "junk")]
    assert get("/v1/models/BEE:latest").json() == listed[1]
    assert "POST /models/load" in get("/v1").json()["routes"]
    assert {get(path).status_code for path in ("/", "/health", "/metrics", "/api/version", "/api/ps")} == {200}
    for name in ("gpt-4", str(zoo / "ant.ninfer"), "../my models/ant", "owner/repository:Q4_K_M", "x" * 10**5, "\0"):
        assert {post(path, json={"model": name}).status_code for path in (*GENERATING, "/models/load")} == {404}
    known = "there is no model 'x'; this server has ant, bee, cow, junk"
    assert post(CHAT, json={"model": "x"}).json()["error"]["message"] == known
    assert post("/v1/messages", json={"model": "x"}).json()["error"] == {"type": "not_found_error", "message": known}
    assert post("/api/chat", json={"model": "x"}).json()["error"] == known
    ant = {"model": "ant"}
    for reply, expected in [
        (post(CHAT, json=ant, headers={"x-api-key": "other"}), (401, "invalid_api_key")),
        (get("/models/sse", headers={"x-api-key": "other"}), (401, "invalid_api_key")),
        (post(CHAT, content=b'{"model": "ant"'), (400, "invalid_json")),
        (post(CHAT, json={"model": ["ant"]}), (400, "invalid_request")),
        (post(CHAT, json=ant | {"padding": " " * 2**20}), (413, "request_too_large")),
        (post(CHAT + "?autoload=maybe", json=ant), (400, "invalid_request")),
        (post(CHAT + "?autoload=0", json=ant), (503, "model_not_loaded")),
        (get("/stats?model=ant"), (503, "model_not_loaded")),
        (get("/props?model=x"), (404, "model_not_found")),
        (post("/v1/absent", json=ant), (404, "not_found")),
        (get(CHAT), (405, "method_not_allowed")),
        (post("/models/sleep", json=ant), (501, "not_implemented")),
        (get("/v1/responses/resp_0"), (404, "response_not_found")),
    ]:
        assert (error_of(reply), reply.headers["access-control-allow-origin"]) == (expected, "*"), reply.request
    assert post("/api/chat", json=ant | {"keep_alive": "soon"}).status_code == 400
    assert router.loaded() == []


def test_stored_responses_outlive_swaps_and_go_on_with_any_model(router):
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key=KEY, http_client=openai.DefaultHttpxClient(**PLAIN)) as api:
        first = api.responses.create(model="ant", input="The first question")
        [ant] = router.servers()
        second = [*api.responses.create(model="bee", input="More", previous_response_id=first.id, stream=True)][-1]
        assert (first.model, second.response.model, router.loaded(), is_alive(ant)) == ("ant", "bee", ["bee"], False)
        assert second.response.usage.input_tokens > first.usage.input_tokens
        reference = [{"type": "item_reference", "id": first.output[0].id}, {"role": "user", "content": "And?"}]
        third = api.responses.create(model="bee", input=reference)
        assert api.responses.input_items.list(third.id, order="asc").data[0].id == first.output[0].id
        with pytest.raises(openai.NotFoundError, match="not stored"):
            api.responses.create(model="bee", input="More", previous_response_id="resp_0")
        router.http.post("/models/unload", json={"model": "bee"}).raise_for_status()
        assert api.responses.retrieve(first.id) == first
        inputs = api.responses.input_items.list(second.response.id, order="asc").data
        assert (inputs[0].content[0].text, router.loaded()) == ("The first question", [])
    lines = [json.loads(line) for line in (router.folder / "log").read_text().splitlines()]
    assert [line["model"] for line in lines if line["id"] == first._request_id] == ["ant"]
    assert (lines[-1]["path"], lines[-1]["status"]) == ("/models/unload", 200)


@pytest.mark.slow
def test_status_follows_the_models_and_only_the_router_reaches_a_child(router):
    with router.http.stream("GET", "/models/sse") as stream:
        assert router.http.post("/models/load", json={"model": "cow"}).json() == {"success": True}
        failed = router.chat("junk")
        told = []
        for line in filter(lambda line: line.startswith("data"), stream.iter_lines()):
            told += [event for _, event in events(line)]
            if told[-1]["data"].get("failed"):
                break
    assert list(dict.fromkeys(e["data"]["status"] for e in told if e["model"] == "cow")) == [
        "unloaded",
        "loading",
        "loaded",
    ]
    assert error_of(failed) == (503, "model_load_failed")
    assert "junk.ninfer is not a .ninfer model" in told[-1]["data"]["error"]
    assert "my models" not in failed.text + router.http.get("/models").text
    with anthropic.Anthropic(
        base_url=router.url, api_key=KEY, http_client=anthropic.DefaultHttpxClient(**PLAIN)
    ) as api:
        assert api.messages.create(model="cow", max_tokens=2, messages=HELLO).model == "cow"
        assert [model.id for model in api.models.list()] == [*NAMES, "junk"]
    assert router.chat(None).json()["model"] == router.http.get("/stats").json()["model"] == "cow"
    assert router.http.get("/v1/models/cow").json()["max_model_len"] == 65_536
    families = text_string_to_metric_families(router.http.get("/metrics").text)
    series = {(each.name, each.labels.get("model")): each.value for family in families for each in family.samples}
    assert [series["ninfer:model_loaded", id] for id in NAMES] == [0, 0, 1]
    assert series["ninfer:requests_total", "cow"] == 2
    child = router.servers()[0]
    [address] = [each.laddr for each in child.net_connections() if each.status == psutil.CONN_LISTEN]
    direct = httpx.get(f"http://127.0.0.1:{address.port}/stats", headers={"x-api-key": KEY}, **PLAIN)
    assert (address.ip, direct.status_code, len(child.cmdline())) == ("127.0.0.1", 401, 4)


@pytest.mark.slow
def test_ollama_s_client_lists_shows_loads_and_unloads(router):
    with ollama_of(router) as client:
        assert [model.model for model in client.list().models] == list(NAMES)
        shown = client.show("bee:latest")
        assert (shown.modelinfo["llama.context_length"], "completion" in shown.capabilities) == (65_536, True)
        with pytest.raises(ollama.ResponseError, match="this server has ant") as refusal:
            client.chat("llama3", HELLO)
        assert (refusal.value.status_code, client.ps().models, router.loaded()) == (404, [], [])

        assert client.generate("bee:latest", keep_alive="1h").done_reason == "load"
        [running] = client.ps().models
        assert (running.model, round((running.expires_at - shown.modified_at).total_seconds() / 3600)) == ("bee", 1)
        endless = client.chat("bee", HELLO, stream=True, keep_alive=-1, options={"num_predict": 50, "temperature": 0})
        assert [piece.done for piece in endless][-2:] == [False, True]
        assert client.ps().models[0].expires_at.year > running.expires_at.year + 50
        assert client.chat("bee", keep_alive=0).done_reason == "unload"
        assert (client.generate("ant", keep_alive=0).done_reason, router.loaded()) == ("unload", [])
        assert client.generate("ant", "Hello", keep_alive=0, options={"temperature": 0}).eval_count == 4
        eventually(lambda: router.loaded() == [])


@pytest.mark.slow
def test_a_crash_ends_only_its_own_requests_and_a_killed_router_leaves_no_process(start_router, zoo):
    router = start_router("--models-dir", zoo, "--models-max", 2)
    with (
        router.http.stream("POST", CHAT, json=asking("ant", **ENDLESS)) as doomed,
        router.http.stream("POST", CHAT, json=asking("bee", **ENDLESS)) as spared,
    ):
        router.servers()[0].kill()
        assert events(doomed.read().decode())[-1][1]["error"]["code"] == "model_lost"
        assert router.chat("ant").status_code == 200
        assert router.http.get("/stats?model=bee").json()["requests"]["running"] == 1
        assert (spared.status_code, router.log.count("loading bee")) == (200, 1)
        assert "ant has crashed" in router.log
        children = router.children()
        router.process.kill()
        eventually(lambda: not any(map(is_alive, children)))
    assert len(children) == 3


@pytest.mark.slow
def test_one_model_answers_to_any_name_and_resumes_from_disk_after_it_was_idle(start_router, zoo, tmp_path):
    disk = "--disk-kv-path", tmp_path / "kv", "--disk-kv-restore"
    router = start_router(zoo / "ant.ninfer", "--unload-idle-seconds", 1, *disk, key=None)
    first = router.chat("gpt-4", text="a b c " * 99).json()
    eventually(lambda: router.http.get("/stats").status_code == 503 and not router.loaded())
    for header, code in (("host", "host_not_allowed"), ("origin", "origin_not_allowed")):
        assert error_of(router.http.post(CHAT, json={}, headers={header: "other.example"})) == (403, code)
    again = router.chat("another", text="a b c " * 99).json()
    assert (again["model"], again["choices"]) == ("ant", first["choices"])
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 64

    with router.http.stream("POST", CHAT, json=asking("ant", **ENDLESS)) as open_stream:
        children = router.children()
        router.process.send_signal(signal.SIGINT)
        eventually(lambda: "Ctrl-C again" in router.log)
        router.process.terminate()
        assert events(open_stream.read().decode())[-1][1]["error"]["code"] == "server_shutting_down"
    assert (router.process.wait(PATIENCE_SECONDS), any(map(is_alive, children))) == (0, False)
    assert router.log.endswith("ninfer: stopped\n")


@pytest.mark.slow
def test_a_model_that_is_added_later_is_served_and_autoload_can_be_off(start_router, tmp_path, monkeypatch):
    from ninfer_cli.artifact.hub.resolve import pull

    router = start_router("--no-models-autoload")
    assert "no model yet" in router.chat("tuned").text
    monkeypatch.setenv("NINFER_MODEL_DIR", str(tmp_path / "held"))
    write_checkpoint(tmp_path / "tuned", LLAMA)
    pull(f"{tmp_path / 'tuned'}:bf16")
    assert error_of(router.chat("tuned")) == (503, "model_not_loaded")
    assert router.http.post(CHAT + "?autoload=1", json=asking("tuned")).json()["model"] == "tuned:bf16"
    assert router.chat("tuned").status_code == 200


@pytest.mark.slow
def test_the_router_imports_neither_ray_nor_cupy():
    program = "import sys, ninfer_cli.cli.commands.serve_models; sys.exit(bool({'ray', 'cupy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}; {program}"]).returncode == 0

"""Keys, web pages, paths and headers."""

import socket

import httpx
import pytest

import ninfer_cli
from ninfer_cli.server.http import access
from ninfer_cli.server.options import ServerOptions
from tests.server.support.served import HELLO

KEY = "sesame-4711"
CHAT = "/v1/chat/completions"
BODY = {"model": "somebody-else's", "messages": HELLO}
FOREIGN = {"origin": "https://page.example"}


def test_the_key_guards_all_but_health_and_the_page(serve):
    server = serve(api_key=KEY)
    for route in server.http.get("/v1", headers={"x-api-key": KEY}).json()["routes"]:
        method, path = route.split()
        assert server.http.request(method, path).status_code == (200 if path.endswith("/health") else 401), route
    assert server.http.get("/").status_code == 200
    assert server.http.options(CHAT).status_code == 204
    for wrong in (KEY, f"Basic {KEY}", f"Bearer {KEY[:-1]}", f"Bearer {KEY}1", "Bearer", b"Bearer \xff"):
        response = server.http.post(CHAT, json=BODY, headers={"authorization": wrong})
        assert response.json()["error"]["code"] == "invalid_api_key"
    assert server.http.post("/v1/messages", json=BODY).json()["error"]["type"] == "authentication_error"
    for right in ({"authorization": f"bearer {KEY}", **FOREIGN}, {"authorization": "Bearer old", "x-api-key": KEY}):
        assert server.http.post(CHAT, json=BODY, headers=right).status_code == 200


def test_without_a_key_only_our_own_page_may_post(server):
    refused = server.http.post(CHAT, json=BODY, headers=FOREIGN)
    assert (refused.status_code, refused.json()["error"]["code"], server.prompts) == (403, "origin_not_allowed", [])
    assert "access-control-allow-origin" not in refused.headers
    assert server.http.post(CHAT, json=BODY, headers={"origin": server.url}).status_code == 200


@pytest.mark.parametrize(
    ("origin", "host", "code"),
    [
        ("http://localhost:8080", "localhost:8080", None),
        ("http://[::1]:8080", "[::1]:8080", None),
        ("http://box.local:8080", "box.local:8080", None),
        ("http://rebound.example:8080", "rebound.example:8080", "host_not_allowed"),
        ("http://localhost:3000", "localhost:8080", "origin_not_allowed"),
        ("http://page.example", "box:8080", "origin_not_allowed"),
        ("null", "localhost:8080", "origin_not_allowed"),
        ("http://[", "localhost", "origin_not_allowed"),
    ],
)
def test_which_origins_are_ours(server, origin, host, code):
    reply = server.http.get("/v1", headers={"origin": origin, "host": host}).json()
    assert reply.get("error", {}).get("code") == code


@pytest.mark.parametrize("cors", [False, True])
def test_without_a_key_a_foreign_host_is_refused_on_every_route(serve, cors):
    server = serve(cors=cors, allowed_hosts=("llm.example",))
    for route in [*server.http.get("/v1").json()["routes"], "GET /", "GET /absent", f"OPTIONS {CHAT}"]:
        method, path = route.split()
        response = server.http.request(method, path, headers={"host": "rebound.example:8080"})
        assert response.status_code == 403, route
        assert method == "HEAD" or "--allow-host rebound.example " in response.text
    listed = {"host": "LLM.example", "origin": "https://llm.example"}
    assert [server.http.get(path, headers=listed).status_code for path in ("/", "/slots")] == [200, 200]


def test_with_a_key_any_host_will_do(serve):
    server, headers = serve(api_key=KEY), {"host": "llm.example", "x-api-key": KEY}
    assert [server.http.get(path, headers=headers).status_code for path in ("/", "/slots")] == [200, 200]


@pytest.fixture
def named_machine(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "Box.lan")
    monkeypatch.setattr(access, "_full_name", lambda: "box.corp.example")
    return ServerOptions(host="Bound.example", allowed_hosts=("llm.example",))


@pytest.mark.parametrize(
    "host",
    "127.0.0.1:8080 192.0.2.1 [::1]:80 [2001:db8::1] localhost localhost.:80 ninfer:8080 my_service a.b.localhost "  # noqa: SIM905
    "printer.local host.docker.internal:8080 ninfer.default.svc.cluster.local box.lan BOX.corp.example:1 "
    "bound.example llm.example.:443".split(),
)
def test_hosts_that_no_stranger_can_point_here(named_machine, host):
    assert access.accepts_host(host, named_machine)


@pytest.mark.parametrize(
    "host",
    "rebound.example localhost.rebound.example 127.0.0.1.rebound.example box.rebound.example a.llm.example "  # noqa: SIM905
    "rebound.notlocal a.local.example example. rebound.example@localhost localhost:80@rebound.example [ "
    "[rebound.example] rebound.example/.local".split(),
)
def test_hosts_that_a_stranger_might(named_machine, host):
    assert not access.accepts_host(host, named_machine)


def test_a_client_that_names_no_host_is_no_browser(server):
    with server.connect() as connection:
        connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_cors_answers_preflights_and_marks_errors_too(serve):
    server = serve(cors=True)
    preflight = server.http.options(CHAT, headers={**FOREIGN, "access-control-request-headers": "x-api-key, x-more"})
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (204, "x-api-key, x-more")
    responses = [preflight, *(server.http.post(CHAT, json=body, headers=FOREIGN) for body in (BODY, {}))]
    assert [response.status_code for response in responses] == [204, 200, 400]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {"*"}


@pytest.mark.parametrize("path", ["/v1/v1/models", "/v1/models/", "//v1//models"])
def test_a_badly_joined_base_url_still_works(server, path):
    assert server.http.get(httpx.URL(server.url + path)).json()["data"][0]["id"] == "tiny"


@pytest.mark.parametrize(
    ("method", "path", "status", "code"),
    [
        ("GET", "/nothing", 404, "not_found"),
        ("POST", "/v1/%ff%0a", 404, "not_found"),
        ("GET", "/docs", 404, "not_found"),
        ("GET", CHAT, 405, "method_not_allowed"),
        ("GET", "/v1/models/a/b", 404, "model_not_found"),
        ("POST", "/models/load", 501, "not_implemented"),
        ("GET", "/v1/models/tiny/residency", 501, "not_implemented"),
        ("POST", "/slots/0?action=save", 501, "not_implemented"),
    ],
)
def test_what_is_not_there(server, method, path, status, code):
    response = server.http.request(method, path)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert response.headers["x-ninfer-version"] == ninfer_cli.__version__


def test_anthropic_clients_get_their_own_shape_on_any_route(server):
    assert server.http.get("/v1/v1/messages").json()["type"] == "error"
    response = server.http.get("/v1/models/other", headers={"anthropic-version": "2023-06-01"})
    assert response.json()["error"]["type"] == "not_found_error"
    assert response.json()["request_id"] == response.headers["request-id"] == response.headers["x-request-id"]
    assert server.http.get("/v1").headers["x-request-id"] != response.headers["x-request-id"]

"""Keys, web pages, paths and headers."""

import httpx
import pytest
from starlette.datastructures import Headers

import ninfer_cli
from ninfer_cli.server.access import check_origin
from ninfer_cli.server.errors import ApiError
from tests.server.support import HELLO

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
    ("origin", "host", "address", "allowed"),
    [
        ("http://localhost:8080", "localhost:8080", "127.0.0.1", True),
        ("http://[::1]:8080", "[::1]:8080", "::1", True),
        ("http://box.example:8080", "box.example:8080", "192.0.2.1", True),
        ("http://rebound.example:8080", "rebound.example:8080", "127.0.0.1", False),
        ("http://localhost:3000", "localhost:8080", "127.0.0.1", False),
        ("http://page.example", "box.example:8080", "192.0.2.1", False),
        ("null", "localhost:8080", "127.0.0.1", False),
        ("http://[", "[", "127.0.0.1", False),
    ],
)
def test_which_origins_are_ours(origin, host, address, allowed):
    headers = Headers({"origin": origin, "host": host})
    if allowed:
        check_origin(headers, address)
    else:
        with pytest.raises(ApiError, match="--cors"):
            check_origin(headers, address)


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
        ("POST", "/v1/rerank", 501, "not_implemented"),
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

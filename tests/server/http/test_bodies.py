"""Bad bodies, against the parser and against every route that takes one."""

import gzip
import json
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from ninfer_cli.server.http import bodies
from ninfer_cli.server.http.bodies import MAX_CONTAINERS, MAX_KEYS, MAX_VALUES, Many, parse_body, parse_document
from ninfer_cli.server.http.errors import ApiError
from tests.server.support.served import GENERATING, HELLO
from tests.text.samples import quick

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/completion", "/apply-template")
BAD = {
    "empty": (b"", "not valid JSON"),
    "cut short": (b'{"messages": [', "not valid JSON at line 1, column 15"),
    "no object": (b"[]", "must be a JSON object"),
    "Latin-1": (b'{"a": "\xe9"}', "not UTF-8"),
    "deep": (b'{"a":' + b"[" * 70 + b"]" * 70 + b"}", "levels deep"),
    "very deep": (b'{"a":' * 50_000, "levels deep"),
    "NaN": (b'{"temperature": NaN}', "NaN"),
    "infinity": (b'{"temperature": -1e999}', "too large"),
    "giant integer": (b'{"seed": ' + b"9" * 100_000 + b"}", "digits"),
    "millions of numbers": (b'{"a": [' + b"0," * 2_000_000 + b"0]}", f"more than {MAX_VALUES:,} values"),
    "a million keys": (b"{" + b'"":0,' * 1_000_000 + b'"":0}', f"more than {MAX_KEYS:,} keys"),
    "a million arrays": (b'{"a": [' + b"[]," * 1_000_000 + b"0]}", f"more than {MAX_CONTAINERS:,} arrays"),
}
AWKWARD = st.text('\\",[{}]é\n', max_size=8)
DOCUMENTS = st.dictionaries(
    AWKWARD,
    st.recursive(
        AWKWARD | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.none(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(AWKWARD, inner, max_size=3),
        max_leaves=6,
    ),
    max_size=3,
)


def message_of(response):
    """Checks that the error has the shape of the route's protocol."""
    body = response.json()
    if response.url.path.startswith("/v1/messages"):
        assert (body["type"], body["request_id"]) == ("error", response.headers["request-id"])
    else:
        assert body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]["message"]


@pytest.mark.parametrize("name", BAD)
def test_bad_json_gets_a_400_in_the_shape_of_its_protocol(server, name):
    data, words = BAD[name]
    for route in ROUTES if len(data) < 1000 else ROUTES[2:4]:
        response = server.http.post(route, content=data)
        assert (response.status_code, words in message_of(response)) == (400, True), route


@pytest.mark.parametrize("route", ROUTES)
def test_wrong_types_are_named(server, route):
    [name] = GENERATING.get(route, GENERATING[ROUTES[0]])("")
    response = server.http.post(route, json={"model": "m", name: 7})
    assert response.status_code == 400
    assert message_of(response).startswith(f"{name}: Input should be")


def test_a_mistake_is_told_in_json_s_terms(server):
    for route in ("/v1/chat/completions", "/v1/messages"):
        response = server.http.post(route, json={"messages": ["Hello"]})
        assert message_of(response) == "messages[0]: Input should be an object"


def test_a_compressed_body_is_called_that(server):
    data = gzip.compress(json.dumps({"messages": HELLO}).encode())
    response = server.http.post("/v1/messages", content=data, headers={"content-encoding": "gzip"})
    assert (response.status_code, "compressed" in message_of(response)) == (415, True)


def test_a_body_is_json_whatever_its_type_and_may_have_a_mark(server):
    data = json.dumps({"messages": HELLO}).encode("utf-8-sig")
    response = server.http.post("/v1/chat/completions", content=data, headers={"content-type": "text/plain"})
    assert response.json()["choices"][0]["message"]["content"] == "Hello."


def test_an_oversized_body_is_refused_by_its_header_or_as_it_comes(serve):
    server = serve(max_request_mib=1)
    with closing(server.connect()) as connection:
        connection.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 1048577\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    response = server.http.post("/v1/messages", content=iter([b" " * 65_536] * 17))
    assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")
    fitting = json.dumps({"messages": HELLO}).encode().ljust(1 << 20)
    assert server.http.post("/v1/chat/completions", content=fitting).status_code == 200


def test_punctuation_in_strings_is_not_counted():
    document = {"text": '\\"[{,' * MAX_VALUES}
    assert parse_document(json.dumps(document).encode()) == document


def containers_in(value):
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if members is None else 1 + sum(map(containers_in, members))


@quick
@given(DOCUMENTS, st.integers(1, 9))
def test_the_count_is_exact_wherever_the_slices_are_cut(document, size):
    data = json.dumps(document, ensure_ascii=False).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_SLICE_BYTES", size)
        patch.setattr(bodies, "MAX_CONTAINERS", containers_in(document))
        assert parse_document(data) == document
        patch.setattr(bodies, "MAX_CONTAINERS", containers_in(document) - 1)
        with pytest.raises(ApiError, match="arrays and objects"):
            parse_document(data)


@quick
@given(st.lists(st.sampled_from([*'{}[]":,\\-1e.a', "NaN", "\\ud800", '{"a":']), max_size=8).map("".join))
def test_any_text_is_parsed_as_the_standard_library_does_or_refused(text):
    try:
        outcome = parse_document(text.encode())
    except ApiError as error:
        outcome = error.status
    assert outcome == 400 or outcome == json.loads(text.replace("\\ud800", "\\ufffd"))


class Part(BaseModel):
    text: str


class Sample(BaseModel):
    content: str | Many[Part] = ""
    numbers: list[int] = []


@pytest.mark.parametrize(
    ("document", "param", "words"),
    [
        ({"content": [{"text": "a"}, {"text": 1}]}, "content[1].text", "valid string"),
        ({"content": [{}] * 5000}, "content[0].text", "required"),
        ({"content": 1}, "content", "valid string"),
        ({"numbers": ["a"] * 5000}, None, "5,000 values of the wrong kind"),
    ],
)
def test_a_mistake_is_located_in_the_document(document, param, words):
    with pytest.raises(ApiError, match=words) as refusal:
        parse_body(json.dumps(document).encode(), Sample)
    assert refusal.value.param == param


@pytest.mark.parametrize(("name", "item", "limit"), [("stop_token_ids", 1, 256), ("response_fields", "a", 64)])
def test_a_list_s_own_limit_beats_the_general_one(server, name, item, limit):
    bodies = ({"prompt": "a", "n_predict": 0, name: [item] * count} for count in (limit, limit + 1))
    assert [server.http.post("/completion", json=body).status_code for body in bodies] == [200, 400]

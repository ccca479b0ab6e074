"""Images and video in the three chat protocols, through the official clients."""

import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from ipaddress import ip_network

import anthropic
import pytest

from ninfer_cli.engine.options import VisionOptions
from ninfer_cli.media import limits
from ninfer_cli.media.access import Access
from ninfer_cli.server.api.responses.store import ResponseStore, new_response_id
from ninfer_cli.server.served_model import WORKERS
from tests.media.samples import IMAGE, VIDEO, movie, part, png, site, text, uri, user
from tests.server.support.agents import mutants
from tests.server.support.openai_client import CHAT, chat, client_of, refusal, rendered
from tests.server.support.served import Served
from tests.support.waiting import PATIENCE_SECONDS, eventually

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
LOOK = {"name": "look", "description": ""}
SCHEMA = {"type": "object", "properties": {}}
SEEING = {"vision": VisionOptions()}


@pytest.fixture(scope="module")
def _seeing_server(tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "requests.jsonl"
    with closing(Served(runtime=SEEING, request_log=log, defaults={"thinking": False})) as served:
        served.log = log
        yield served


@pytest.fixture
def seeing(_seeing_server):
    _seeing_server.say("A cat.")
    return _seeing_server


@pytest.fixture(scope="module")
def claude(_seeing_server):
    http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    with anthropic.Anthropic(base_url=_seeing_server.url, api_key="-", max_retries=0, http_client=http) as client:
        yield client


def block(data, kind="image"):
    if isinstance(data, str):
        return {"type": kind, "source": {"type": "url", "url": data}}
    return {
        "type": kind,
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()},
    }


def item(data, kind="image"):
    return {"type": f"input_{kind}", f"{kind}_url": uri(data) if isinstance(data, bytes) else data}


def bodies(source):
    """For each protocol, a request about one image."""
    return {
        CHAT: {"messages": [user(part(source))]},
        RESPONSES: {"input": [user(item(source))]},
        MESSAGES: {"messages": [user(block(source))]},
    }


def test_the_protocols_give_one_prompt_and_count_it(seeing, claude):
    openai = client_of(seeing)
    parts = [user("Is", part(png()), "in", part(movie(), "video"))]
    items = [user({"type": "input_text", "text": "Is"}, item(png()), "in", item(movie(), "video"))]
    blocks = [user("Is", block(png()), "in", block(movie(), "video"))]
    completion = openai.chat.completions.create(model="m", messages=parts)
    response = openai.responses.create(model="m", input=items)
    message = claude.messages.create(model="m", messages=blocks, max_tokens=99)
    assert completion.choices[0].message.content == response.output_text == message.content[0].text == "A cat."

    [prompt] = set(seeing.prompts)
    assert (prompt.count("<|image_pad|>"), prompt.count("<|video_pad|>")) == (64, 18)
    assert {
        completion.usage.prompt_tokens,
        openai.responses.input_tokens.count(model="m", input=items).input_tokens,
        claude.messages.count_tokens(model="m", messages=blocks).input_tokens,
    } == {len(seeing.tokenizer.encode(prompt))}
    assert f"user\nIs{IMAGE}in{VIDEO}<|im_end|>" in rendered(seeing, parts)
    assert f"user\n{IMAGE}Hi" in rendered(seeing, [{**user("Hi"), "images": [uri(png()).partition(",")[2]]}])


def test_an_agent_s_screenshot_is_seen_and_a_broken_one_does_not_stop_it(seeing, claude):
    shots = png(), b"broken"
    claude.messages.create(
        model="m",
        max_tokens=99,
        tools=[LOOK | {"input_schema": SCHEMA}],
        messages=[
            user("Go"),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
            user({"type": "tool_result", "tool_use_id": "a", "content": [text("Here"), *map(block, shots)]}),
        ],
    )
    client_of(seeing).responses.create(
        model="m",
        tools=[LOOK | {"type": "function", "parameters": SCHEMA}],
        input=[
            user("Go"),
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [text("Here"), *map(item, shots)]},
        ],
    )
    made = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}
    chat(seeing, messages=[user("Go"), made, {"role": "tool", "content": [text("Here"), *map(part, shots)]}])
    shown = f"<tool_response>\nHere<|vision_start|>{'<|image_pad|>' * 64}<|vision_end|>[Left out: the image here cannot"
    assert [shown in prompt for prompt in seeing.prompts] == [True, True, True]


def test_the_next_turn_reuses_an_image_but_another_image_does_not(seeing):
    openai, asked = client_of(seeing), [user(item(png(7, 512, 512)))]
    first = openai.responses.create(model="m", input=asked)
    second = openai.responses.create(model="m", input="Sure?", previous_response_id=first.id)
    assert seeing.prompts[1].count("<|image_pad|>") == 256
    assert second.usage.input_tokens_details.cached_tokens > 256
    assert openai.responses.input_items.list(second.id, order="asc").data[0].content[0].image_url == uri(
        png(7, 512, 512)
    )
    other = openai.responses.create(model="m", input=[user(item(png(8, 512, 512)))])
    assert other.usage.input_tokens_details.cached_tokens < 64


def test_the_store_keeps_one_copy_of_an_image_and_counts_it(monkeypatch):
    monkeypatch.setattr("ninfer_cli.server.api.responses.store.MAX_BYTES", 400_000)
    store, ids, size = ResponseStore(), [new_response_id() for _ in range(30)], len(uri(png()))
    for id in ids[:20]:
        assert store.put({"id": id, "output": []}, [user(item(png()))])
    assert size < store.size < 2 * size
    assert store.history(ids[0])[0]["content"] == [item(png())]
    for id in ids[:20]:
        store.delete(id)
    assert store.size == 0
    for seed, id in enumerate(ids[20:]):
        store.put({"id": id, "output": []}, [user(item(png(seed)))])
    assert 300_000 < store.size <= 400_000
    assert not store.put({"id": ids[0], "output": []}, [user(item(png(1)), item(png(2)))])


def test_refusals_have_their_codes_and_leave_no_media_in_the_log(seeing, tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    cases = [
        (b"nonsense", "invalid_media", "it is no PNG"),
        (png(0, 1, 201), "media_budget_exceeded", "crop it"),
        (png(0, 8, 8)[:-30], "invalid_media", "cut short"),
        (str(tmp_path / "a.png"), "invalid_media", "reads no files"),
        ((tmp_path / "a.png").as_uri(), "invalid_media", "reads no files"),
        (f"{seeing.url}/icon.svg", "invalid_media", "--allow-media-urls"),
    ]
    for source, code, complaint in cases:
        for path, body in bodies(source).items():
            error = refusal(seeing, path, **body)
            assert complaint in error["message"]
            assert path == MESSAGES or (error["code"], error["param"][-3:]) == (code, "[0]")
    for unread in ({"type": "input_image", "file_id": "f"}, {"type": "input_file", "file_data": ""}):
        assert refusal(seeing, RESPONSES, input=[user(unread)])["code"] == "invalid_media"
    id = seeing.http.post(CHAT, json=bodies(png())[CHAT]).headers["x-request-id"]
    log = eventually(lambda: id in (written := seeing.log.read_text()) and written)
    assert "a.png" not in log
    assert max(map(len, log.splitlines())) < 1000


def test_too_many_tokens_are_an_overflow_that_can_still_be_counted(seeing, claude):
    assert refusal(seeing, CHAT, messages=[user(*[part(png(0, 8, 8))] * 64)])["code"] == "context_length_exceeded"
    one, many = (
        claude.messages.count_tokens(model="m", messages=[user(*[block(png(0, 8, 8))] * count)]) for count in (1, 64)
    )
    assert many.input_tokens - one.input_tokens == 63 * 66


def test_a_server_full_of_images_says_to_retry(seeing, monkeypatch):
    monkeypatch.setattr(limits, "LIVE_BYTES", 0)
    assert seeing.http.post(CHAT, json=bodies(png(99, 8, 8))[CHAT]).status_code == 429


def test_servers_say_what_they_take(seeing, server):
    for served, inputs in ((seeing, ["text", "image", "video"]), (server, ["text"])):
        [model] = served.http.get("/v1/models").json()["data"]
        assert model["architecture"]["input_modalities"] == inputs
        assert model["modalities"]["vision"] == served.http.get("/props").json()["modalities"]["vision"]
        assert model["modalities"]["vision"] == ("image" in inputs)
    for path, body in bodies(png()).items():
        error = refusal(server, path, **body)
        assert "--vision" in error["message"]
        assert path == MESSAGES or error["code"] == "vision_disabled"


def test_urls_are_fetched_where_allowed_and_text_does_not_wait_for_them(serve):
    def held(write):
        release.wait(PATIENCE_SECONDS)
        write(b"HTTP/1.0 200 OK\r\n\r\n" + png())

    release, served = (
        threading.Event(),
        serve(runtime=SEEING, media=Access(urls=True, networks=(ip_network("127.0.0.1"),))),
    )
    with site() as web, site("127.0.0.2") as unlisted, ThreadPoolExecutor(WORKERS) as pool:
        web.pages["/a"] = held
        asked = [*bodies(f"{web.url}/a").items()] * WORKERS
        waiting = [pool.submit(served.http.post, path, json=body) for path, body in asked[:WORKERS]]
        try:
            eventually(lambda: len(web.requests) == WORKERS)
            assert chat(served).choices[0].message.content == "Hello."
            assert not any(one.done() for one in waiting)
        finally:
            release.set()
        assert [one.result().status_code for one in waiting] == [200] * WORKERS
        assert "not public" in refusal(served, CHAT, **bodies(f"{unlisted.url}/a")[CHAT])["message"]
        assert not unlisted.connections


@pytest.mark.parametrize("path", ["/apply-template", f"{RESPONSES}/input_tokens", f"{MESSAGES}/count_tokens"])
def test_no_change_to_a_media_part_is_a_server_error(seeing, path):
    body = bodies(png(0, 8, 8))[CHAT if path == "/apply-template" else path.rpartition("/")[0]]
    statuses = {seeing.http.post(path, content=json.dumps(mutant)).status_code for mutant in mutants(body, 60)}
    assert statuses <= {200, 400, 404}
    assert 400 in statuses

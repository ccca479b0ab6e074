"""The response store, and the reader of freeform input."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_cli.server.api.responses.reply import FreeformInput
from ninfer_cli.server.api.responses.store import ResponseStore, item_id, new_response_id
from ninfer_cli.server.http.errors import ApiError


def put(store, text="", inputs=()):
    """The new response's id, or None if it was not kept."""
    id = new_response_id()
    output = [{"id": item_id("msg", id, 0), "type": "message", "text": text}]
    return id if store.put({"id": id, "output": output}, list(inputs)) else None


def test_the_least_recently_used_response_goes_first(monkeypatch):
    monkeypatch.setattr("ninfer_cli.server.api.responses.store.MAX_ENTRIES", 2)
    store = ResponseStore()
    used, unused = put(store), put(store)
    store.history(used)
    put(store)
    assert json.loads(store.response(used))["id"] == used
    with pytest.raises(ApiError, match="not stored"):
        store.response(unused)


def test_the_store_stays_within_its_bytes(monkeypatch):
    monkeypatch.setattr("ninfer_cli.server.api.responses.store.MAX_BYTES", 8000)
    store = ResponseStore()
    ids = [put(store, "é" * 500) for _ in range(20)]
    assert 6000 < store.size <= 8000
    assert put(store, "x" * 2001) is None
    for id in ids[-6:]:
        store.delete(id)
    assert store.size < 1200


def test_references_cannot_multiply_a_request(monkeypatch):
    monkeypatch.setattr("ninfer_cli.server.api.responses.store.MAX_BYTES", 8000)
    store = ResponseStore()
    reference = {"id": item_id("msg", put(store, "x" * 1000), 0)}
    assert store.resolve([reference])[0]["text"] == "x" * 1000
    with pytest.raises(ApiError, match="too much"):
        store.resolve([reference] * 2)
    with pytest.raises(ApiError, match="not stored"):
        store.resolve([{"id": reference["id"] + "0"}])


def test_listed_items_have_distinct_ids():
    store = ResponseStore()
    listed = store.inputs(put(store, inputs=[{"id": "same", "role": "user", "content": "Hi"}] * 3))
    assert len({item["id"] for item in listed}) == 3


@settings(max_examples=100)
@given(key=st.text(max_size=5), text=st.text(st.sampled_from('au0"\\\n\x01é🙂')), size=st.integers(1, 7))
def test_freeform_input_is_read_however_it_is_split(key, text, size):
    arguments, reader = json.dumps({key: text, "another": "value"}, ensure_ascii=False), FreeformInput()
    assert "".join(reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)) == text

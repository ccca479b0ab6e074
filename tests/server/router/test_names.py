"""The ids of model files, the names that lead to them, and what clients are told of paths."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.server.router import sources
from ninfer_cli.server.router.offer import id_named, not_found
from ninfer_cli.server.router.redaction import without_folders

IDS = {"small": ("fast", "Mini"), "Small": (), "own/One-GGUF:Q4_K_M": (), "own/two:Q4_0": (), "own/two:Q8_0": ()}
OFFERS = [SimpleNamespace(id=id, aliases=aliases) for id, aliases in IDS.items()]


@pytest.mark.parametrize(
    ("name", "id"),
    [
        ("Small", "Small"),
        ("fast", "small"),
        ("mini:latest", "small"),
        ("hf.co/OWN/two:q8_0", "own/two:Q8_0"),
        ("hf.co/own/one-gguf:latest", "own/One-GGUF:Q4_K_M"),
        *((name, None) for name in ("SMALL", "own/two", "own/one-gguf:Q8_0", "./small", "small.ninfer", ":latest", "")),
    ],
)
def test_a_name_stands_for_one_model_or_none(name, id):
    assert id_named(name, OFFERS) == id


@given(st.lists(st.text(min_size=1, max_size=12), unique=True, max_size=5), st.text())
def test_every_id_finds_itself_and_no_name_finds_anything_else(ids, name):
    offers = [SimpleNamespace(id=id, aliases=(name,)) for id in ids]
    assert [id_named(id, offers) for id in ids] == ids
    assert id_named(name, offers) in (None, *ids)


def test_the_list_in_an_error_is_bounded():
    assert "m049 and 950 more" in not_found("x" * 10**6, [f"m{n:03}" for n in range(1000)]).message[:600]


def test_a_folder_s_models_are_its_files_and_subfolders(tmp_path):
    expected = {
        "a": "a.gguf",
        "a.ninfer": "a.ninfer",
        "b.v2": "b.v2.ninfer",
        "split": "split-00001-of-00002.gguf",
        "seeing": "seeing/x-Q8_0.gguf",
        "two:Q4_0": "two/y-Q4_0.gguf",
        "two:Q8_0": "two/y-Q8_0.gguf",
    }
    others = "b.v2.ninfer.part-0001 split-00002-of-00002.gguf half-00001-of-00002.gguf seeing/mmproj-F16.gguf notes.txt"
    for name in [*expected.values(), *others.split(), ".hidden.gguf", ".git/z.gguf", "deep/er/z.gguf", "dir.gguf/x"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert sources.folder_files(tmp_path) == {id: tmp_path / name for id, name in expected.items()}
    assert sources.folder_files(tmp_path / "absent") == {}


def test_held_models_are_whole_and_their_ids_show_no_more_of_a_path_than_tells_them_apart(monkeypatch):
    listed = [("a/b:q8", "/new"), ("a/b:q8", "/old"), ("/home/x/tuned:q8", "/x"), ("/home/y/tuned:q8", "/y"), ("c", "")]
    holdings = [SimpleNamespace(name=name, path=path, complete=bool(path)) for name, path in listed]
    monkeypatch.setattr(sources, "holdings", lambda: holdings)
    assert sources.held_files() == {"a/b:q8": Path("/new"), "tuned:q8": Path("/x"), "y/tuned:q8": Path("/y")}


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("/home/jo ann/my models/a.gguf is cut short", "a.gguf is cut short"),
        ("cannot read '/home/jo ann/t.jinja': denied", "cannot read 't.jinja': denied"),
        ("cannot keep the cache in /var/lib/kv: it is full", "cannot keep the cache in kv: it is full"),
        ("text/layers/0/mlp at 3 GB/s; see https://a.example/b/c",) * 2,
    ],
)
def test_clients_are_told_no_folders(text, told):
    assert without_folders(text, Path("/home/jo ann/my models/a.gguf")) == told

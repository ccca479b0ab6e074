import copy
import hashlib
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_cli.base.errors import NinferError
from ninfer_cli.evaluate.perplexity import corpus
from ninfer_cli.evaluate.perplexity.corpus import parse_manifest, read_corpus, read_custom

MANIFEST = {
    "corpus_id": "tiny-v1",
    "streams": [
        {"id": "a", "domain": "prose", "path": "data/a.txt", "bytes": 1, "sha256": "stale"},
        {"id": "b", "domain": "code", "path": "data\\b.txt"},
    ],
    "modes": {"quick": ["b"], "full": ["b", "a"]},
}
PLACES = [
    ("corpus_id",),
    ("streams",),
    ("streams", 0),
    *(("streams", 0, key) for key in ("id", "domain", "path", "sha256")),
    ("modes",),
    ("modes", "full"),
    ("modes", "full", 1),
]
FOLDER = Path("corpus")
TEXT = "Première ligne\nsecond line\n"

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("ab./\\:C\0\n é", max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["id", "path", "full"]), inner),
    max_leaves=4,
)


def parse_with(place, value):
    document = inner = copy.deepcopy(MANIFEST)
    for key in place[:-1]:
        inner = inner[key]
    inner[place[-1]] = value
    return parse_manifest(json.dumps(document), FOLDER / "manifest.json", "full")


def test_a_mode_reads_its_own_documents_in_its_own_order(tmp_path):
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(MANIFEST), "utf-16")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "b.txt").write_text("bee")
    assert [document.text for document in read_corpus(manifest, quick=True).documents] == ["bee"]
    with pytest.raises(NinferError, match=r"cannot read .*a\.txt"):
        read_corpus(manifest, quick=False)
    (tmp_path / "data" / "a.txt").write_text("ay")
    full = read_corpus(manifest, quick=False)
    assert (full.id, full.mode, full.source) == ("tiny-v1", "full", manifest)
    assert [(each.id, each.domain, each.text) for each in full.documents] == [
        ("b", "code", "bee"),
        ("a", "prose", "ay"),
    ]


@pytest.mark.parametrize(
    ("place", "value", "complaint"),
    [
        (("corpus_id",), None, "corpus_id must be a string"),
        (("streams",), [], "streams must be a non-empty array"),
        (("streams", 1), "b", r"streams\[1\] must be an object"),
        (("streams", 1, "id"), "a", "the id 'a' 2 times"),
        (("streams", 1, "domain"), "two\nlines", r"streams\[1\].domain"),
        *((("streams", 0, "path"), path, "relative") for path in ("../a", "x/../../a", "..\\a", "/a", "C:a", "\\a")),
        (("modes",), {"quick": ["a"]}, "modes.full must be a non-empty array"),
        (("modes", "full"), ["a", "c"], "names 'c', which is the id of no stream"),
        (("modes", "full"), ["a", "a"], "2 times"),
    ],
)
def test_mistakes_are_named(place, value, complaint):
    with pytest.raises(NinferError, match=complaint):
        parse_with(place, value)


@settings(max_examples=300)
@given(st.sampled_from(PLACES), json_values)
def test_any_value_anywhere_is_refused_in_a_line_or_stays_in_the_folder(place, value):
    try:
        _, entries = parse_with(place, value)
    except NinferError as error:
        complaint = str(error)
    else:
        assert entries
        assert all(entry.path.is_relative_to(FOLDER) and ".." not in entry.path.parts for entry in entries)
        return
    assert complaint.startswith("the manifest ")
    assert "\n" not in complaint


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8", "\n"), ("utf-8", "\r\n"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")]
)
def test_a_text_is_the_same_however_it_was_saved(tmp_path, caplog, encoding, line_end):
    caplog.set_level("INFO", "ninfer")
    (tmp_path / "t.txt").write_text(TEXT, encoding, newline=line_end)
    custom = read_custom(tmp_path / "t.txt")
    assert (custom.id, custom.mode, custom.documents[0].domain) == ("custom-t.txt", "custom", "custom")
    assert custom.documents[0].text == TEXT
    assert ("unlike in NInfer" in caplog.text) == ((encoding, line_end) != ("utf-8", "\n"))


@pytest.mark.parametrize(("pinned", "expected"), [(b"a\r\nb", "a\r\nb"), (b"a\nb", "a\nb")])
def test_line_ends_stay_only_if_the_digest_pins_them(tmp_path, pinned, expected):
    document = {"id": "b", "domain": "d", "path": "b.txt", "sha256": hashlib.sha256(pinned).hexdigest().upper()}
    (tmp_path / "manifest.json").write_text(json.dumps({**MANIFEST, "streams": [document]}))
    (tmp_path / "b.txt").write_bytes(b"a\r\nb")
    assert read_corpus(tmp_path / "manifest.json", quick=True).documents[0].text == expected


def test_a_text_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_TEXT_BYTES", 4)
    (tmp_path / "t.txt").write_text("12345")
    with pytest.raises(NinferError, match="larger than the limit of 4 bytes"):
        read_custom(tmp_path / "t.txt")

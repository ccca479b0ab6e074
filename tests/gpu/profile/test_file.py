"""Profile files: what applies to a card, and what writing one keeps."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ninfer_cli
from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.profile import file as profile_file
from ninfer_cli.gpu.profile.entry import TunedConfigs, hardware_class, make_entry
from ninfer_cli.gpu.profile.file import as_text, check_writable, new_document, profile_path, save_configs
from ninfer_cli.gpu.profile.lookup import read_profile
from tests.ops.cuda.support.devices import H100

pytestmark = pytest.mark.usefixtures("shipped")

RTX = Card("NVIDIA GeForce RTX 3090", 86, 82, 99 << 10)
ROUTES = {"a": TunedConfigs("1", ((1, "fast"), (8, ""))), "b": TunedConfigs("2", ((64, "cublas"),))}
DIGESTS = {"a": "1", "b": "2"}
THEIRS = {
    "hardware_class": "nvidia-geforce-rtx-3090-sm86",
    "multiprocessors": 82,
    "origin": "calibrated",
    "calibration": {"route_catalog": "0123", "note": 'é [\n 1,\n "x"\n ]'},
    "routes": {"a": [[4, 'their "own"']]},
    "unknown": [1.5, None],
}
QUICK = settings(
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "profiles.json"


def routes_in(path, card=RTX, digests=DIGESTS):
    return read_profile(card, path).configs(digests)


def test_no_file_and_no_shipped_table_is_no_profile(warnings):
    profile = read_profile(RTX)
    assert profile.configs(DIGESTS) == {}
    assert profile.describe().startswith("nvidia-geforce-rtx-3090-sm86: none yet")
    assert warnings() == []


def test_the_flag_beats_the_environment_which_beats_our_own_name(tmp_path, path, monkeypatch):
    assert profile_path() == tmp_path / "cache" / "ninfer" / "ninfer-cli-device-profiles.json"
    monkeypatch.setenv("NINFER_DEVICE_PROFILES", str(tmp_path / "other.json"))
    assert profile_path() == tmp_path / "other.json"
    assert profile_path(path) == path


def test_a_saved_entry_has_ninfers_form(path):
    save_configs(path, RTX, ROUTES, {"date": "today"})
    document = json.loads(path.read_text())
    assert (document["schema"], document["schema_version"]) == ("ninfer.device-route-profiles", 2)
    [entry] = document["devices"]
    assert (entry["hardware_class"], entry["multiprocessors"]) == ("nvidia-geforce-rtx-3090-sm86", 82)
    assert entry["routes"] == {"a": [[1, "fast"], [8, ""]], "b": [[64, "cublas"]]}
    assert {"route_catalog", "date"} <= entry["calibration"].keys()
    assert str(path) in read_profile(RTX, path).describe()


def test_an_entry_is_only_for_the_card_as_it_was_run(path):
    variants = [
        H100,
        replace(H100, pdl=False),
        replace(H100, tier=80, pdl=False),
        replace(H100, tier=75, pdl=False),
        replace(H100, sm_count=114),
    ]
    for number, card in enumerate(variants):
        assert routes_in(path, card) == {}
        save_configs(path, card, {"a": TunedConfigs("1", ((1, str(number)),))}, {})
    assert [routes_in(path, card)["a"].rows[0][1] for card in variants] == list("01234")
    assert [hardware_class(card).partition("-sm")[2] for card in variants[:3]] == ["90", "90-nopdl", "90-tier80"]


def test_per_key_and_bucket_the_file_beats_the_shipped_table(path, shipped):
    save_configs(shipped / "card.json", RTX, ROUTES, {})
    save_configs(path, RTX, {"a": TunedConfigs("1", ((1, ""),))}, {})
    assert routes_in(path) == {"a": TunedConfigs("1", ((1, ""), (8, ""))), "b": ROUTES["b"]}


def test_a_config_chosen_among_other_candidates_is_skipped(path, shipped, warnings):
    save_configs(path, RTX, ROUTES, {})
    save_configs(shipped / "card.json", RTX, {"a": TunedConfigs("new", ((1, "shipped"),))}, {})
    assert routes_in(path, digests={"a": "new", "b": "2"}) == {
        "a": TunedConfigs("new", ((1, "shipped"),)),
        "b": ROUTES["b"],
    }
    [warning] = warnings()
    assert "stale route a" in warning


@pytest.mark.parametrize("catalog", ["another", None])
def test_an_entry_of_another_catalog_is_skipped_and_then_replaced(path, warnings, catalog):
    entry = make_entry(RTX, ROUTES, {})
    entry["calibration"]["route_catalog"] = catalog
    path.write_text(as_text(new_document([entry])))
    assert routes_in(path) == {}
    assert "another route catalog" in warnings()[0]
    save_configs(path, RTX, {"b": ROUTES["b"]}, {})
    assert routes_in(path) == {"b": ROUTES["b"]}


def test_a_partial_run_keeps_other_keys_and_wider_buckets_of_the_same_candidates(path):
    save_configs(path, RTX, ROUTES, {})
    save_configs(path, RTX, {"a": TunedConfigs("1", ((1, "faster"),))}, {})
    assert routes_in(path) == {"a": TunedConfigs("1", ((1, "faster"), (8, ""))), "b": ROUTES["b"]}
    save_configs(path, RTX, {"a": TunedConfigs("new", ((1, "x"),))}, {})
    assert routes_in(path, digests={"a": "new"}) == {"a": TunedConfigs("new", ((1, "x"),))}


@pytest.mark.parametrize("version", [1, 2])
def test_entries_that_others_wrote_are_skipped_and_kept(path, warnings, version):
    path.write_text(json.dumps({**new_document([THEIRS, "?"]), "schema_version": version, "comment": "mine"}))
    assert routes_in(path) == {}
    assert len(warnings()) == 1
    for _ in range(2):
        save_configs(path, RTX, ROUTES, {})
    document = json.loads(path.read_text())
    assert (document["devices"][:-1], document["comment"], document["schema_version"]) == ([THEIRS, "?"], "mine", 2)
    assert routes_in(path) == ROUTES
    assert warnings() == []


BROKEN = [b"{", b"\xff\x00", b"[]", b'{"name": "a package"}', b"[" * 100_000]
NEWER = json.dumps({**new_document(), "schema_version": 3}).encode()


@pytest.mark.parametrize("data", [*BROKEN, NEWER], ids=lambda data: repr(data[:12]))
def test_a_named_file_that_cannot_be_read_is_a_warning_and_is_left_alone(path, warnings, data):
    path.write_bytes(data)
    assert routes_in(path) == {}
    [warning] = warnings()
    assert str(path) in warning
    with pytest.raises(NinferError, match="left as it is"):
        save_configs(path, RTX, ROUTES, {})
    assert path.read_bytes() == data
    assert list(path.parent.iterdir()) == [path]


def test_our_own_file_is_replaced_when_broken_but_not_when_newer():
    path = profile_path()
    path.parent.mkdir(parents=True)
    path.write_bytes(BROKEN[0])
    save_configs(path, RTX, ROUTES, {})
    assert routes_in(None) == ROUTES
    path.write_bytes(NEWER)
    with pytest.raises(NinferError, match="schema version 3"):
        save_configs(path, RTX, ROUTES, {})
    assert path.read_bytes() == NEWER


def test_a_folder_or_a_path_under_a_file_is_refused_in_a_line(tmp_path, path):
    with pytest.raises(NinferError, match="is not a file"):
        check_writable(tmp_path)
    path.touch()
    with pytest.raises(NinferError, match="cannot write"):
        check_writable(path / "inside.json")


def test_a_link_stays_a_link_and_an_empty_or_utf16_file_is_read(tmp_path, path):
    path.touch()
    (link := tmp_path / "link.json").symlink_to(path)
    save_configs(link, RTX, ROUTES, {})
    assert link.is_symlink()
    path.write_text(path.read_text(), "utf-16", newline="\r\n")
    assert routes_in(link) == ROUTES


def test_a_lock_that_is_never_given_up_is_an_error(path, monkeypatch):
    from filelock import FileLock

    monkeypatch.setattr(profile_file, "LOCK_SECONDS", 0)
    with FileLock(f"{path}.lock"), pytest.raises(NinferError, match="another process holds"):
        save_configs(path, RTX, ROUTES, {})


RIVAL = """
import sys
from pathlib import Path
from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.profile.entry import TunedConfigs
from ninfer_cli.gpu.profile.file import save_configs

print(flush=True)
sys.stdin.read()
for number in range(25):
    routes = {f"{sys.argv[2]}/{number}": TunedConfigs("1", ((1, "x"),))}
    save_configs(Path(sys.argv[1]), Card("NVIDIA GeForce RTX 3090", 86, 82, 99 << 10), routes, {})
"""


def test_concurrent_processes_lose_nothing(path):
    environment = {**os.environ, "PYTHONPATH": str(Path(ninfer_cli.__file__).parents[1])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    rivals = [subprocess.Popen([sys.executable, "-c", RIVAL, path, name], env=environment, **pipes) for name in "abc"]
    for rival in rivals:
        rival.stdout.readline()
    for rival in rivals:
        rival.stdin.close()
        rival.stdout.close()
    assert [rival.wait(120) for rival in rivals] == [0, 0, 0]
    digests = {f"{name}/{number}": "1" for name in "abc" for number in range(25)}
    assert routes_in(path, digests=digests).keys() == digests.keys()


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)
ANY_ROUTE = st.builds(
    TunedConfigs,
    st.text("0123456789abcdef", min_size=1),
    st.dictionaries(st.integers(1, 2**31 - 1), st.text(), min_size=1).map(lambda rows: tuple(sorted(rows.items()))),
)


def places(node, trail=()):
    """The way to every value inside a document."""
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [place for key, child in items for place in [(*trail, key), *places(child, (*trail, key))]]


@QUICK
@given(st.dictionaries(st.text(), ANY_ROUTE, max_size=3))
def test_any_configs_are_read_as_they_were_written(path, routes):
    path.write_text(as_text(new_document([make_entry(RTX, routes, {})])))
    assert routes_in(path, digests={key: route.digest for key, route in routes.items()}) == routes


@QUICK
@given(st.sampled_from(places(new_document([make_entry(RTX, ROUTES, {})]))), ANY_JSON)
def test_any_value_anywhere_gives_sound_configs_or_none_and_saving_mends_or_refuses(path, place, value):
    document = new_document([make_entry(RTX, ROUTES, {})])
    reduce(getitem, place[:-1], document)[place[-1]] = value
    path.write_text(text := json.dumps(document))
    for route in routes_in(path).values():
        widths = [width for width, name in route.rows if type(width) is int and type(name) is str]
        assert widths == sorted(set(widths))
        assert len(widths) == len(route.rows) > 0
    try:
        save_configs(path, RTX, {"c": ROUTES["a"]}, {})
    except NinferError:
        assert path.read_text() == text
    else:
        assert routes_in(path, digests={"c": "1"}) == {"c": ROUTES["a"]}

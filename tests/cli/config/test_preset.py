"""`--models-preset`: its syntax, and the models and flags that the router gets from it."""

import os
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.app import dispatch
from ninfer_cli.cli.commands import serve_models
from ninfer_cli.cli.config.preset import parse_preset

PRESET = """\
version = 1
[*]  ; for all
max-context = 100
temperature = 0.1
top-k = 1

[a]
alias = first, one
max_context = 200
top-k = 2
load-on-startup = yes

[ mine ]
artifact = elsewhere.ninfer
unload-idle-seconds = 9
vision = on
"""


@pytest.fixture
def offered(monkeypatch, tmp_path, own_surroundings):
    """Gives the router's options and its function that finds the offers."""
    (tmp_path / "models").mkdir()
    for name in ("models/a.ninfer", "models/b.gguf", "elsewhere.ninfer"):
        (tmp_path / name).touch()
    made = []
    monkeypatch.setattr(serve_models, "ModelRouter", lambda options, routing: made.append((options, routing)))
    monkeypatch.setattr(serve_models, "run_server", lambda *arguments: None)

    def offered(preset, line="--models-dir models"):
        (tmp_path / "p.ini").write_bytes(preset if isinstance(preset, bytes) else preset.encode())
        assert dispatch("ninfer-serve", ["--models-preset", "p.ini", *line.split()]) == 0
        options, routing = made.pop()
        return options, lambda: {offer.id: offer for offer in routing.find_offers()}

    return offered


def summary(offer):
    defaults = offer.options.defaults
    return offer.path.name, offer.runtime.max_context, defaults["temperature"], defaults["top_k"], defaults["top_p"]


@pytest.mark.parametrize("saved", [PRESET, ("\ufeff" + PRESET).replace("\n", "\r\n"), PRESET.encode("utf-16")])
def test_the_command_line_beats_a_section_which_beats_the_star_which_beats_a_config_file(offered, tmp_path, saved):
    (tmp_path / "c.conf").write_text("max-context = 50\ntop-p = 0.5")
    options, find = offered(saved, "--models-dir models --config c.conf --top-k 3")
    offers = find()
    assert {id: summary(offer) for id, offer in offers.items()} == {
        "a": ("a.ninfer", 200, 0.1, 3, 0.5),
        "b": ("b.gguf", 100, 0.1, 3, 0.5),
        "mine": ("elsewhere.ninfer", 100, 0.1, 3, 0.5),
    }
    assert (offers["a"].aliases, offers["a"].load_on_startup, offers["b"].load_on_startup) == (("first", "one"), 1, 0)
    assert [offers[id].idle_seconds for id in ("mine", "a")] == [9, 0]
    assert [each.max_request_mib for each in (options, offers["mine"].options, offers["a"].options)] == [128, 128, 32]


def test_files_that_come_and_go_are_followed(offered, tmp_path):
    _, find = offered(PRESET)
    (tmp_path / "models/a.ninfer").rename(tmp_path / "models/new.ninfer")
    assert (sorted(find()), find()["new"].runtime.max_context) == (["b", "mine", "new"], 100)


def test_without_a_folder_it_adds_to_ninfer_list_and_a_section_takes_a_profile(offered, monkeypatch):
    monkeypatch.setenv("NINFER_MODEL", "not for a router")
    offers = offered("[QWEN38-27b]\nprofile = c8\n[random]\nsynthetic = qwen38-27b", "")[1]()
    assert sorted(offers) == ["QWEN38-27b", "qwen36-35b-a3b", "random"]
    assert [offers[id].runtime.slots for id in sorted(offers)] == [8, None, None]
    assert (offers["QWEN38-27b"].aliases, offers["random"].path) == (("qwen38-27b",), None)


def test_each_notice_is_given_once(offered, capsys):
    offered("[*]\nkv-lease-growth = true\n[a]\n[b]", "--models-dir models --disk-kv-path kv --models-max 2")
    notices = capsys.readouterr().err.splitlines()
    assert [sum(word in line for line in notices) for word in ("never read", "lease", "fill the GPU")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("preset", "complaint"),
    [
        ("max-context = 1", "p.ini, line 1: max-context stands before any section"),
        ("[a\ntop-k = 1", "line 1: a section begins"),
        ("[]", "line 1: a model's name needs"),
        ("[a]\n[A]", "line 2: the name A is taken by line 1"),
        ("[a]\nalias = x\n[b]\nalias = y, x", "line 4: the name x is taken by line 2"),
        ("[*]\napi-key = secret", "line 2: api-key holds for the whole server"),
        ("[a]\nno-webui = 1", "line 2: no-webui holds for the whole server"),
        ("[*]\nmodel = x", "line 2: model belongs in the section of one model"),
        ("[a]\nmodel-id = x", "line 2: a model's id is its section's name"),
        ("[a]\nload-on-startup = maybe", "line 2: load-on-startup must be true or false"),
        ("[a]\nmax-contxt = 1", "^p.ini, line 2: there is no option max-contxt; did you mean max-context"),
        ("[a]\n\nmax-context = big", "^p.ini, line 3: .*--max-context"),
        ("[b]\n[a]\ntemperature = 9", "^p.ini, line 2: temperature must be"),
        ("[a]\nmodel-suspend = true", "line 2: --model-suspend needs suspending"),
        ("[c]", "line 1: models has no model c; add 'model = FILE'"),
        ("[c]\nmodel = absent.gguf", "line 2: there is no model 'absent.gguf'"),
        ("[*]\nload-on-startup = true", "set for 2 models; raise --models-max"),
    ],
)
def test_mistakes_are_named(offered, preset, complaint):
    with pytest.raises(NinferError, match=complaint):
        offered(preset)


def test_what_may_open_the_gpu_to_choose_a_quant_runs_in_another_process(offered, monkeypatch, tmp_path):
    monkeypatch.setattr(serve_models, "needs_of", lambda options: type("Needs", (), {"measure": min}))
    monkeypatch.setattr(serve_models, "model_file", lambda *arguments: tmp_path / str(os.getpid()))
    assert int(offered("[c]\nmodel = owner/name")[1]()["c"].path.name) != os.getpid()


@given(st.lists(st.sampled_from([*PRESET.splitlines(), "[", "]", "alias=,"]) | st.text(max_size=9), max_size=9))
def test_any_text_is_parsed_or_refused(lines):
    with suppress(NinferError):
        sections = parse_preset("\n".join(lines), "p.ini")
        names = [*sections, *(alias for section in sections.values() for alias in section.aliases)]
        assert len({name.casefold() for name in names}) == len(names)


def test_a_file_that_changes_within_a_second_is_offered_anew(offered, tmp_path):
    """Otherwise what was learnt of a half-copied file would stand."""
    _, find = offered(PRESET)
    os.utime(tmp_path / "models/b.gguf", (0, 5.25))
    before = find()["b"]
    os.utime(tmp_path / "models/b.gguf", (0, 5.75))
    assert find()["b"].modified > before.modified

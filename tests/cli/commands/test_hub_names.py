"""Repositories and folders as MODEL, with `pull`, `list` and `rm`, against a mock of the Hub."""

import hashlib
import io
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import HfApi, constants, hf_hub_download
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ninfer_cli import Engine
from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.gguf.header import EndedError, parse_header
from ninfer_cli.artifact.hub.catalogue import Converted, Published, content_sha256
from ninfer_cli.artifact.hub.download import Repository
from ninfer_cli.artifact.hub.inventory import holdings
from ninfer_cli.artifact.hub.kept import kept_models
from ninfer_cli.artifact.hub.resolve import Needs, find, resolve
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import silent
from tests.artifact.gguf.models import write_gguf
from tests.gpu.machine import remove_driver
from tests.support.checkpoints import LLAMA, write_checkpoint
from tests.support.mock_hub import COMMIT, RENAMED, REPOSITORY, as_the_hub, running

Q4, Q8 = f"{REPOSITORY}:Q4_K_M", f"{REPOSITORY}:Q8_0"
PROMPT = ("--prompt", "Hi", "--max-new", "2", "--greedy")


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    """A model under two quants' names. One is split, in a folder of its own."""
    folder = tmp_path_factory.mktemp("ggufs")
    (folder / "Q8_0").mkdir()
    write_gguf(folder / "tiny-Q4_K_M.gguf", "llama")
    write_gguf(folder / "Q8_0" / "tiny-Q8_0.gguf", "llama", split_max_tensors=8)
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints") / "mine"
    write_checkpoint(folder, LLAMA, shards=2)
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path, ggufs):
    remove_driver(monkeypatch)
    monkeypatch.chdir(tmp_path)
    with as_the_hub(monkeypatch, tmp_path) as hub:
        hub.files = contents(ggufs) | {"README.md": b"Read me"}
        yield hub


@pytest.fixture
def with_sidecars(hub):
    hub.files |= {"mmproj-F16.gguf": b"tower", "mmproj-F32.gguf": b"wider tower", "mtp-tiny-Q8_0.gguf": b"drafter"}


@pytest.fixture
def offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr("ninfer_cli.artifact.hub.resolve.LARGE_BYTES", 0)


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def fetched(hub):
    return [name for name, _ in hub.downloads]


def last_error(ninfer, *arguments):
    code, out, err = ninfer.run(*arguments)
    assert (code, out) == (1, "")
    return err.splitlines()[-1]


def listed(ninfer):
    return {each["name"]: each for each in json.loads(ninfer.succeeds("list", "--json"))["models"]}


def fill_cache(hub, *names):
    """Download with the official client."""
    return [
        Path(hf_hub_download(REPOSITORY, name, endpoint=hub.url, cache_dir=constants.HF_HUB_CACHE)) for name in names
    ]


def test_the_listing_is_what_the_official_client_reads(hub):
    tree = HfApi(endpoint=hub.url).list_repo_tree(REPOSITORY, recursive=True)
    expected = [(each.path, each.size, each.lfs and each.lfs.sha256) for each in tree if hasattr(each, "size")]
    assert [(file.name, file.size, file.sha256) for file in Repository(RENAMED).files("main")] == expected
    assert len(expected) == len(hub.files) > 3


def test_a_next_page_is_asked_of_the_same_host(hub):
    with running() as other:
        hub.storage_url = other.url
        assert len(Repository(REPOSITORY).files("main")) == len(hub.files)
    assert other.requests == []


def test_a_repository_runs_and_then_needs_no_network(ninfer, hub, ggufs):
    code, out, err = ninfer.run(REPOSITORY, *PROMPT)
    assert (code, out) == (0, ninfer.succeeds(ggufs / "tiny-Q4_K_M.gguf", *PROMPT))
    assert f"using {Q4}, the usual one" in err
    assert fetched(hub) == ["tiny-Q4_K_M.gguf"]
    hub.requests.clear()
    url = f"https://huggingface.co/{REPOSITORY}/blob/main/tiny-Q4_K_M.gguf"
    for name in ([REPOSITORY], [f"hf.co/{Q4}"], ["-hf", Q4.upper()], ["run", f"--hf-repo={Q4}"], [url]):
        assert ninfer.succeeds(*name, *PROMPT) == out
    assert hub.requests == []


def test_the_engine_takes_a_split_quant(hub, ggufs):
    with Engine(Q8, "cpu") as split, Engine(ggufs / "tiny-Q4_K_M.gguf", "cpu") as whole:
        np.testing.assert_array_equal(split.logits([1, 2, 3]), whole.logits([1, 2, 3]))
    assert sorted(fetched(hub)) == sorted(name for name in hub.files if name.startswith("Q8_0/"))
    assert len(fetched(hub)) > 1


@pytest.mark.parametrize("command", ["run", "serve", "inspect", "bench", "perplexity", "doctor", "download", "rm"])
def test_every_command_takes_the_flag_of_llama_cpp(ninfer, hub, tmp_path, command):
    (tmp_path / "text").write_text("Some text")
    flags = {"run": PROMPT, "serve": ("--port", "0"), "perplexity": ("--text", "text")}.get(command, ())
    code, _, err = ninfer.run(command, *flags, "-hf", f"{REPOSITORY}:Q9")
    assert code == 1
    assert ("to remove" if command == "rm" else "choose one of Q4_K_M, Q8_0") in err


def test_the_flag_is_text_where_a_value_is_due(ninfer, hub, ggufs):
    ninfer.succeeds(ggufs / "tiny-Q4_K_M.gguf", "--prompt", "-hf", "--max-new", "1")
    assert "-hf needs a repository" in ninfer.fails("-hf", *PROMPT)


def test_inspect_reads_only_the_header(ninfer, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("ninfer_cli.artifact.gguf.files.FIRST_PIECE", 1024)
    command = ("inspect", Q8, "--json", "--gpu-gib", "8")
    before = json.loads(ninfer.succeeds(*command))
    assert hub.sent_bytes < sum(len(data) for name, data in hub.files.items() if name.startswith("Q8_0/")) / 20
    assert not (tmp_path / "models").exists()
    path = ninfer.succeeds("pull", Q8).strip()
    assert (before["downloaded"], before["fit"]["context"] > 0) == (False, True)
    assert json.loads(ninfer.succeeds(*command)) == before | {"downloaded": True, "path": path}


@settings(max_examples=20)
@given(st.integers(1, 999))
def test_a_header_in_pieces_is_the_header(ggufs, size):
    data = (ggufs / "tiny-Q4_K_M.gguf").read_bytes()
    whole, stream = parse_header(data), io.BytesIO(data)
    assert parse_header(b"", lambda: stream.read(size)) == whole
    assert stream.tell() < whole.data_start + size
    cut = io.BytesIO(data[:size])
    with pytest.raises(EndedError):
        parse_header(b"", lambda: cut.read(7))


def test_a_script_is_told_the_command_before_a_large_download(ninfer, hub, all_is_large):
    assert last_error(ninfer, REPOSITORY, *PROMPT).endswith(f"with `ninfer download {Q4}`")
    with pytest.raises(NinferError, match=f"ninfer download {Q8}"):
        Engine(Q8)
    assert listed(ninfer) == {}
    ninfer.succeeds("download", Q4)
    ninfer.succeeds(REPOSITORY, *PROMPT)


@pytest.mark.parametrize(("answer", "agreed"), [("y\n", True), ("n\n", False), ("\n", False), ("", False)])
def test_a_terminal_is_asked(ninfer, hub, all_is_large, monkeypatch, answer, agreed):
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    for stream in (sys.stdin, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True, raising=False)
    code, _, err = ninfer.run(Q4, *PROMPT)
    assert f"MB for {Q4}? [y/N]" in err
    assert (code == 0, Q4 in listed(ninfer)) == (agreed, agreed)


def test_nobody_is_sent_to_fetch_what_cannot_run(ninfer, hub, all_is_large, tmp_path):
    other = write_gguf(tmp_path / "other.gguf", "llama", {"general.architecture": "rwkv7"})
    hub.files = {"other-Q4_0.gguf": other.read_bytes()}
    assert f"hf.co/{REPOSITORY}/other-Q4_0.gguf uses the architecture" in last_error(ninfer, REPOSITORY, *PROMPT)


def test_sidecars_come_when_they_are_asked_for(hub, with_sidecars):
    folder = resolve(Q8).parent
    assert not [*folder.glob("mmproj*"), *folder.glob("mtp*")]
    assert resolve(Q8, needs=Needs(("mmproj",))).parent == folder
    assert [path.read_bytes() for path in (*folder.glob("mmproj*.gguf"), *folder.glob("mtp-*"))] == [b"tower"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--vision", "--spec", "none"], "mmproj-F16.gguf"),
        (["--spec", "mtp"], "mtp-tiny-Q8_0.gguf"),
        ([], "mtp-tiny-Q8_0.gguf"),
    ],
)
def test_the_flags_that_ask_for_a_sidecar(ninfer, hub, with_sidecars, flags, expected):
    ninfer.run(Q4, *PROMPT, *flags)
    assert fetched(hub) == ["tiny-Q4_K_M.gguf", expected]


def test_by_default_a_model_that_is_here_starts_without_its_drafter(ninfer, hub, with_sidecars):
    ninfer.succeeds(Q4, *PROMPT, "--spec", "none")
    ninfer.succeeds(Q4, *PROMPT)
    assert fetched(hub) == ["tiny-Q4_K_M.gguf"]


def test_pull_brings_the_sidecars_and_later_their_new_versions(ninfer, hub, with_sidecars):
    folder = Path(ninfer.succeeds("pull", Q4).strip()).parent
    assert fetched(hub) == ["tiny-Q4_K_M.gguf", "mmproj-F16.gguf", "mtp-tiny-Q8_0.gguf"]
    assert (folder / "mtp-tiny-Q4_K_M.gguf").read_bytes() == b"drafter"
    hub.commit, hub.files["mmproj-BF16.gguf"], hub.downloads = "ab" * 20, b"better tower", []
    ninfer.succeeds("pull", REPOSITORY)
    assert fetched(hub) == ["mmproj-BF16.gguf"]
    assert [path.name for path in folder.glob("mmproj*")] == ["mmproj-BF16.gguf"]


@pytest.mark.parametrize("name", ["mmproj-F16.gguf", "mmproj-BF16.gguf"])
@pytest.mark.parametrize("then", ["pull", "rm"])
def test_a_sidecar_stays_until_its_successor_is_whole(ninfer, hub, with_sidecars, name, then):
    def sidecars():
        return [data for file, data in sorted(contents(folder).items()) if file.startswith("m") and file.endswith("f")]

    folder = Path(ninfer.succeeds("pull", Q4).strip()).parent
    hub.commit, hub.faults = "ab" * 20, [("cut", 3), 404]
    hub.files |= {name: b"better tower", "mtp-tiny-Q8_0.gguf": b"better drafter"}
    assert "HTTP 404" in last_error(ninfer, "pull", Q4)
    assert sidecars() == [b"tower", b"drafter"]
    hub.requests = []
    assert (resolve(Q4, needs=Needs(("mmproj", "mtp"))).parent, hub.requests) == (folder, [])
    ninfer.succeeds(then, Q4)
    assert (sidecars() == [b"better tower", b"better drafter"]) if then == "pull" else not folder.exists()


def test_fetching_one_sidecar_leaves_an_outdated_other_for_pull(ninfer, hub, with_sidecars):
    drafter = resolve(Q4, needs=Needs(("mtp",))).with_name("mtp-tiny-Q4_K_M.gguf")
    hub.commit, hub.files["mtp-tiny-Q8_0.gguf"] = "ab" * 20, b"better drafter"
    find(Q4, newest=True).fetch(["mmproj"], silent)
    assert drafter.read_bytes() == b"drafter"
    del hub.files["mmproj-F16.gguf"], hub.files["mmproj-F32.gguf"]
    ninfer.succeeds("pull", Q4)
    assert (drafter.read_bytes(), list(drafter.parent.glob("mmproj*"))) == (b"better drafter", [])


@pytest.mark.parametrize("arrived", range(3))
def test_an_update_is_not_here_without_its_sidecars(ninfer, hub, with_sidecars, arrived):
    old = Path(ninfer.succeeds("pull", Q4).strip())
    hub.commit, hub.faults = "ab" * 20, [*[None] * arrived, 404]
    hub.files = {name: flipped(data) for name, data in hub.files.items()}
    assert "HTTP 404" in last_error(ninfer, "pull", Q4)
    assert [each.path for each in kept_models() if each.is_here()] == [old]
    new = Path(ninfer.succeeds("pull", Q4).strip())
    assert [each.path for each in kept_models() if each.is_here(("mmproj", "mtp"))] == [new] != [old]


@pytest.mark.slow
def test_the_old_version_runs_until_an_update_is_whole(ninfer, hub):
    old = Path(ninfer.succeeds("pull", Q8).strip())
    before = contents(old.parent)
    hub.commit = "ab" * 20
    hub.files = {name: flipped(data) for name, data in hub.files.items()}
    hub.faults = [None, 503, 503, 503]
    assert "HTTP 503" in last_error(ninfer, "pull", Q8)
    assert (resolve(Q8), contents(old.parent)) == (old, before)
    new = Path(ninfer.succeeds("pull", Q8).strip())
    assert (resolve(Q8), old.parent.exists(), new.read_bytes()) == (new, False, flipped(before[old.name]))


@pytest.mark.slow
def test_a_download_resumes_after_an_unrelated_commit(ninfer, hub):
    hub.faults = [("cut", 1000), 503, 503]
    last_error(ninfer, "pull", Q8)
    assert (listed(ninfer)[Q8]["complete"], listed(ninfer)[Q8]["bytes"]) == (False, 1000)
    hub.commit, hub.downloads = "ab" * 20, []
    ninfer.succeeds("pull", REPOSITORY)
    assert (hub.downloads[0][1], listed(ninfer)[Q8]["complete"]) == (1000, True)


def test_pull_finds_damage_and_force_mends_it(ninfer, hub):
    path = Path(ninfer.succeeds("pull", Q4).strip())
    path.write_bytes(flipped(path.read_bytes()))
    assert f"`ninfer download {Q4} --force`" in ninfer.fails("pull", Q4)
    ninfer.succeeds("pull", Q4, "--force")
    assert path.read_bytes() == hub.files[path.name]


@pytest.mark.slow
def test_rivals_fetch_once(hub):
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(resolve, [Q4] * 3))) == 1
    assert fetched(hub) == ["tiny-Q4_K_M.gguf"]


@pytest.mark.slow
def test_a_revision_is_kept_apart_under_a_name_that_runs_it(ninfer, hub):
    hub.branches.append("refs/pr/1")
    path = resolve(f"https://huggingface.co/{REPOSITORY}/resolve/refs%2Fpr%2F1/tiny-Q4_K_M.gguf?download=true")
    (name,) = listed(ninfer)
    assert resolve(name) == path != resolve(Q4)


@pytest.mark.parametrize("online", [True, False])
def test_the_hugging_face_cache_is_used_and_left_alone(ninfer, hub, all_is_large, offline, tmp_path, online):
    fill_cache(hub, *(name for name in hub.files if name.startswith("Q8_0/")))
    cache, hub.commit, hub.downloads = contents(tmp_path / "hub-cache"), "ab" * 20, []
    if not online:
        offline()
    ninfer.succeeds(REPOSITORY, *PROMPT)
    assert "linked to the Hugging Face cache" in ninfer.succeeds("list")
    assert ninfer.succeeds("rm", REPOSITORY) == f"removed {Q8}, which frees 0 MB\n"
    assert (hub.downloads, contents(tmp_path / "hub-cache")) == ([], cache)


@pytest.mark.slow
def test_a_cache_that_is_damaged_or_cleared_is_made_up_for(hub, tmp_path):
    (cached,) = fill_cache(hub, "tiny-Q4_K_M.gguf")
    sound = cached.read_bytes()
    cached.write_bytes(flipped(sound))
    assert (resolve(Q4).read_bytes(), cached.read_bytes()) == (sound, flipped(sound))
    cached.write_bytes(sound)
    shutil.rmtree(tmp_path / "models")
    assert resolve(Q4).is_symlink()
    shutil.rmtree(tmp_path / "hub-cache")
    assert resolve(Q4).read_bytes() == sound


def test_a_checkpoint_is_converted_once(ninfer, hub, checkpoint, tmp_path):
    hub.files = contents(checkpoint)
    planned = json.loads(ninfer.succeeds("inspect", REPOSITORY, "--json"))
    assert fetched(hub) == ["config.json"]
    ninfer.succeeds("convert", checkpoint, "own.ninfer")
    assert ninfer.succeeds(REPOSITORY, *PROMPT) == ninfer.succeeds("own.ninfer", *PROMPT)
    hub.requests.clear()
    made = json.loads(ninfer.succeeds("inspect", REPOSITORY, "--json"))
    assert (made["formats"], made["path"], made["downloaded"]) == (planned["formats"], planned["path"], True)
    assert (hub.requests, list(listed(ninfer))) == ([], [f"{REPOSITORY}:q8"])
    assert not list((tmp_path / "models").rglob("*.safetensors*"))
    assert "choose one of q4, groupwise-int, q8, bf16" in ninfer.fails("pull", Q4)


def test_a_checkpoint_in_the_hugging_face_cache_needs_no_network(ninfer, hub, checkpoint, all_is_large, offline):
    hub.files = contents(checkpoint)
    fill_cache(hub, *hub.files)
    offline()
    ninfer.succeeds(f"{REPOSITORY}:bf16", *PROMPT)
    assert list(listed(ninfer)) == [f"{REPOSITORY}:bf16"]


def test_an_unsupported_checkpoint_leaves_nothing_to_list(ninfer, hub):
    hub.files = {"config.json": json.dumps(LLAMA | {"architectures": ["Other"]}).encode(), "model.safetensors": b"x"}
    assert "cannot convert" in last_error(ninfer, REPOSITORY, *PROMPT)
    assert (fetched(hub), listed(ninfer)) == (["config.json"], {})


def test_a_checkpoints_folder_is_converted_again_only_when_it_changes(ninfer, hub, checkpoint, tmp_path):
    folder = Path(shutil.copytree(checkpoint, tmp_path / REPOSITORY))
    first = resolve(REPOSITORY)
    stamp = first.stat().st_mtime_ns
    assert (resolve(folder), first.stat().st_mtime_ns, contents(folder)) == (first, stamp, contents(checkpoint))
    os.utime(next(folder.glob("*.safetensors")), (0, 0))
    second = resolve(folder)
    assert (second.exists(), first.exists(), hub.requests) == (True, False, [])
    assert resolve(f"hf.co/{REPOSITORY}").suffix == ".gguf"
    shutil.rmtree(folder)
    assert resolve(f"{folder}:q8") == second
    ninfer.succeeds("rm", folder)
    assert list(listed(ninfer)) == [Q4]


def test_a_folder_of_gguf_files_runs_in_place(ninfer, hub, ggufs, tmp_path):
    assert resolve(ggufs) == ggufs / "tiny-Q4_K_M.gguf"
    assert resolve(f"{ggufs}:q8_0") == min((ggufs / "Q8_0").iterdir())
    assert not (tmp_path / "models").exists()
    for name in ("one-Q4_0.gguf", "another-Q8_0.gguf"):
        (tmp_path / name).touch()
    assert "several models" in ninfer.fails("inspect", tmp_path)


def test_a_blob_in_ollamas_store_opens_by_its_path(ninfer, hub, ggufs, tmp_path):
    blob = shutil.copy(ggufs / "tiny-Q4_K_M.gguf", tmp_path / f"sha256-{'ab' * 32}")
    ninfer.succeeds(blob, *PROMPT)
    assert "`ollama show --modelfile qwen3.5:9b`" in ninfer.fails("qwen3.5:9b", *PROMPT)


@pytest.mark.slow
def test_a_ninfer_file_in_a_repository_comes_with_its_parts(ninfer, hub, checkpoint, tmp_path):
    with Artifact.open(resolve(checkpoint)) as artifact:
        write_artifact(artifact, tmp_path / "split" / "tiny.ninfer", file_limit=1 << 16)
    hub.files = contents(tmp_path / "split")
    assert len(hub.files) > 1
    assert json.loads(ninfer.succeeds("inspect", REPOSITORY, "--json", "--gpu-gib", "8"))["fit"]["context"] > 0
    assert ninfer.succeeds(REPOSITORY, *PROMPT) == ninfer.succeeds(checkpoint, *PROMPT)


@pytest.mark.parametrize(
    ("name", "faults", "words"),
    [
        ("someone/else", [], "absent, private or gated"),
        (REPOSITORY, [(404, {"X-Error-Code": "RepoNotFound"})], "neither a path here nor a repository"),
        (f"hf.co/{REPOSITORY}/tree/v9", [], "has no revision 'v9'"),
        (REPOSITORY, [(429, {"Retry-After": "86400"})], "wait 86,400 s"),
        (REPOSITORY, [(503, {})] * 3, "check the connection"),
        (REPOSITORY, [b"<html>Sign in</html>"], "check HF_ENDPOINT"),
        (REPOSITORY, [None, b"[]"], "has no GGUF or .ninfer model"),
        ("models/absent.gguf", [], "there is no model"),
    ],
)
def test_what_the_hub_cannot_give(ninfer, hub, tmp_path, name, faults, words):
    hub.api_faults = list(faults)
    assert words in ninfer.fails(name, *PROMPT)
    assert not (tmp_path / "models").exists()


def test_a_rate_limit_in_the_middle_of_a_listing_is_waited_out(hub):
    hub.api_faults = [None, None, (429, {"Retry-After": "0"})]
    assert [file.name for file in Repository(REPOSITORY).files("main")] == list(hub.files)


ODD = st.sampled_from(
    [None, -1, 1.5, "", "../x.gguf", "/x.gguf", "a\0.gguf", "C:x.gguf", "x.gguf", [], {}, {"oid": 1}, ["x"]]
)
reusing_fixtures = settings(max_examples=15, suppress_health_check=list(HealthCheck))


@reusing_fixtures
@given(st.dictionaries(st.sampled_from(["type", "path", "size", "oid", "lfs"]), ODD, max_size=2))
def test_an_odd_listing_is_refused_or_stays_inside_the_repository(hub, changes):
    entry = {"type": "file", "path": "m.gguf", "size": 1, "oid": COMMIT} | changes
    hub.api_faults = [None, json.dumps([entry]).encode()]
    try:
        names = [file.name for file in Repository(REPOSITORY).files("main")]
    except NinferError:
        return
    assert set(names) <= {"m.gguf", "x.gguf"}


def test_rm_removes_one_quant_and_only_what_ninfer_put_there(ninfer, hub, with_sidecars, tmp_path):
    folder = Path(ninfer.succeeds("pull", Q8).strip()).parent
    ninfer.succeeds("pull", Q4)
    (folder / "notes.txt").write_text("mine")
    assert f"name one of {Q4}, {Q8}" in ninfer.fails("rm", REPOSITORY)
    assert "`ninfer list`" in ninfer.fails("rm", Q8, "absent")
    assert "no record of fetching" in ninfer.fails("rm", folder / "notes.txt")
    assert {line.split()[0] for line in ninfer.succeeds("ls").splitlines()} == {"Name", Q4, Q8}
    ninfer.succeeds("rm", Q8)
    assert (contents(folder), list(listed(ninfer))) == ({"notes.txt": b"mine"}, [Q4])
    ninfer.succeeds("rm", listed(ninfer)[Q4]["path"])
    assert [data for data in contents(tmp_path / "models").values() if data] == [b"mine"]


@pytest.mark.parametrize("kind", ["gguf", "checkpoint"])
def test_rm_removes_an_unfinished_download(ninfer, hub, checkpoint, tmp_path, kind):
    hub.faults = [("cut", 1000), 503, 503]
    if kind == "checkpoint":
        hub.files = contents(checkpoint)
        hub.faults[:0] = [None] * (len(hub.files) - 1)
    last_error(ninfer, "pull", REPOSITORY)
    assert "unfinished" in ninfer.succeeds("list")
    ninfer.succeeds("rm", REPOSITORY)
    assert not any(contents(tmp_path / "models").values())


def test_a_listed_models_file_is_removed_only_if_ninfer_fetched_it(ninfer, hub, tmp_path, monkeypatch):
    hub.files = {"big.ninfer": b"data"}
    (file,) = Repository(REPOSITORY).files("main")
    entry = Published(REPOSITORY, COMMIT, file.name, file.size, file.sha256)
    monkeypatch.setattr("ninfer_cli.artifact.hub.catalogue.catalogue", lambda: {"big": entry})
    path = tmp_path / "models" / "big.ninfer"
    assert ninfer.succeeds("pull", REPOSITORY) == f"{path}\n"
    assert ninfer.succeeds("rm", "big").startswith("removed big")
    assert not path.exists()
    ninfer.succeeds("pull", "big")
    path.write_bytes(b"the user's own")
    assert "no record of fetching" in ninfer.fails("rm", "big")
    assert (path.read_bytes(), listed(ninfer)["big"]["removable"]) == (b"the user's own", False)


@pytest.mark.parametrize("kind", ["published", "converted"])
def test_a_file_without_a_receipt_is_removed_only_if_it_can_be_fetched_again(
    ninfer, hub, checkpoint, tmp_path, monkeypatch, kind
):
    hub.files, path = contents(checkpoint), tmp_path / "models" / "big.ninfer"
    ninfer.succeeds("convert", REPOSITORY, path)
    data = path.read_bytes()
    with Artifact.open(path) as artifact:
        entries = {
            "published": Published(REPOSITORY, COMMIT, path.name, len(data), hashlib.sha256(data).hexdigest()),
            "converted": Converted(REPOSITORY, COMMIT, path.name, "q8", content_sha256(artifact)),
        }
    monkeypatch.setattr("ninfer_cli.artifact.hub.catalogue.catalogue", lambda: {"big": entries[kind]})
    path.write_bytes(flipped(data))
    assert "no record of fetching" in last_error(ninfer, "rm", "big")
    assert path.read_bytes() == flipped(data)
    path.write_bytes(data)
    assert (listed(ninfer)["big"]["removable"], listed(ninfer)["big"]["freed_bytes"]) == (True, len(data))
    ninfer.succeeds("rm", "big")
    assert not path.exists()


def test_a_quant_does_not_supersede_another_that_had_its_tag(ninfer, hub):
    data = hub.files["tiny-Q4_K_M.gguf"]
    hub.files = {"tiny-UD-Q4_K_XL.gguf": data}
    dynamic = resolve(f"{REPOSITORY}:Q4_K_XL")
    hub.commit, hub.files["tiny-Q4_K_XL.gguf"] = "ab" * 20, flipped(data)
    plain = resolve(f"{REPOSITORY}:tiny-Q4_K_XL.gguf")
    assert (dynamic.read_bytes(), plain.read_bytes()) == (data, flipped(data))
    assert [resolve(name) for name in sorted(listed(ninfer))] == [plain, dynamic]
    ninfer.succeeds("rm", f"{REPOSITORY}:Q4_K_XL")
    assert (dynamic.exists(), plain.exists()) == (True, False)


def test_a_recipe_names_the_checkpoint_beside_gguf_files(ninfer, hub, checkpoint):
    hub.files |= contents(checkpoint)
    assert (resolve(REPOSITORY).suffix, resolve(f"{REPOSITORY}:q4").suffix) == (".gguf", ".ninfer")


def test_an_adapter_is_not_taken_for_a_model(ninfer, hub, tmp_path):
    hub.files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"", "config.json": b"{}"}
    for name, data in hub.files.items():
        (tmp_path / name).write_bytes(data)
    for name in (REPOSITORY, tmp_path):
        assert f"is a LoRA adapter; merge it with `ninfer convert BASE OUT.ninfer --lora {name}`" in ninfer.fails(
            "inspect", name
        )


def test_no_token_is_sent_if_the_user_forbids_that(ninfer, hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    resolve(Q4)
    assert "unset HF_HUB_DISABLE_IMPLICIT_TOKEN" in ninfer.fails("pull", "someone/else")
    assert hub.authorisations == {None}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-8-sig"])
def test_a_token_that_cannot_be_sent_is_not_shown(ninfer, hub, tmp_path, monkeypatch, encoding):
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    (tmp_path / "token").write_text("hf_ZZZZ", encoding=encoding)
    message = ninfer.fails("pull", Q4)
    assert "`hf auth login`" in message
    assert "Z" not in message


RECORD = {
    "schema_version": 1,
    "source": REPOSITORY,
    "revision": "main",
    "tags": ["Q4_K_M", "tiny-Q4_K_M.gguf"],
    "files": [{"name": "tiny-Q4_K_M.gguf", "commit": COMMIT, "size": 4, "sha256": None, "etag": "ab"}],
    "sidecars": {},
    "recipe": None,
}


def keep(tmp_path, record):
    folder = tmp_path / "models" / "kept" / "any"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "record.json").write_text(json.dumps(record))
    (folder / "tiny-Q4_K_M.gguf").write_bytes(b"data")
    return folder / "tiny-Q4_K_M.gguf"


def test_a_record_of_version_1_opens_and_a_later_one_is_left_alone(ninfer, hub, tmp_path):
    assert keep(tmp_path, RECORD) == resolve(Q4)
    path = keep(tmp_path, RECORD | {"schema_version": 2})
    assert "to remove" in ninfer.fails("rm", Q4)
    assert path.exists()


@reusing_fixtures
@given(st.sampled_from(list(RECORD)), st.sampled_from([None, *RECORD["files"][0]]), ODD)
def test_a_damaged_record_never_leads_out_of_its_folder(hub, tmp_path, key, file_key, value):
    change = {"files": [RECORD["files"][0] | {file_key: value}]} if file_key else {key: value}
    folder = keep(tmp_path, RECORD | change).parent
    assert {Path(each.path).parent for each in holdings()} <= {folder}

"""`ninfer download`, and models by name."""

import errno
import hashlib
import os
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.hub.catalogue import Converted, Published, catalogue, content_sha256
from ninfer_cli.artifact.hub.resolve import pull, resolve
from ninfer_cli.base.errors import NinferError
from tests.support.checkpoints import LLAMA, write_checkpoint
from tests.support.mock_hub import COMMIT, REPOSITORY, TOKEN, as_the_hub, running

DATA = random.Random(0).randbytes(300_000)
ENTRIES = {
    "big": Published(REPOSITORY, COMMIT, "big.ninfer", len(DATA), hashlib.sha256(DATA).hexdigest()),
    "small": Converted(REPOSITORY, COMMIT, "small.ninfer", "q8", ""),
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr("ninfer_cli.artifact.hub.catalogue.catalogue", lambda: ENTRIES)
    with as_the_hub(monkeypatch, tmp_path) as hub:
        hub.files["big.ninfer"] = DATA
        yield hub


@pytest.fixture
def path(tmp_path):
    return tmp_path / "models" / "big.ninfer"


def contents(folder):
    """The files in a folder, without the empty ones that serve as locks."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.stat().st_size}


def starts(hub):
    return [first for _, first in hub.downloads]


def test_every_name_is_pinned():
    entries = catalogue()
    assert list(entries)[:4] == ["smollm2-135m", "smollm2-360m", "smollm2-1.7b", "qwen38-27b"]
    assert len({entry.file for entry in entries.values()}) == len(entries)
    assert all(re.fullmatch("[0-9a-f]{40}", entry.revision) for entry in entries.values())
    assert all(re.fullmatch("[0-9a-f]{64}", entry.sha256) for entry in entries.values() if isinstance(entry, Published))


def test_a_download_is_checked_and_not_repeated(ninfer, hub, path):
    for _ in range(2):
        assert ninfer.succeeds("download", "big") == f"{path}\n"
    assert contents(path.parent) == {"big.ninfer": DATA}
    assert starts(hub) == [0]
    assert resolve("big") == path
    assert ninfer.succeeds("download").splitlines()[0].endswith(f"at {path}")


def test_progress_runs_from_nothing_to_all(hub):
    reports = []
    pull("big", lambda *report: reports.append(report))
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == tuple(("Downloading big.ninfer", n, len(DATA), "B") for n in (0, len(DATA)))


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ([("cut", 1000)] * 5, [0, 1000, 2000, 3000, 4000, 5000]),
        ([503, 429], [0, 0, 0]),
        ([("cut", 1000), "ignore range"], [0, 1000]),
    ],
)
def test_passing_faults_are_overcome(ninfer, hub, path, pauses, faults, expected):
    hub.faults = list(faults)
    ninfer.succeeds("download", "big")
    assert starts(hub) == expected
    assert contents(path.parent) == {"big.ninfer": DATA}


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that the downloader has slept, on a clock that stands at the start of 2026."""
    pauses = []
    monkeypatch.setattr(
        "ninfer_cli.artifact.hub.download.time", SimpleNamespace(sleep=pauses.append, time=lambda: 1767225600)
    )
    return pauses


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "40"}, 40),
        (503, {"Retry-After": "Thu, 01 Jan 2026 00:02:00 GMT"}, 120),
        (429, {"RateLimit": '"resolvers";r=0;t=255'}, 255),
        (429, {"Retry-After": "soon"}, 60),
        (429, {}, 60),
        (503, {"RateLimit": '"resolvers";r=2999;t=255'}, 0),
        (503, {"Retry-After": "-5"}, 0),
    ],
)
def test_the_hub_is_left_alone_for_as_long_as_it_asks(ninfer, hub, path, pauses, status, headers, seconds):
    hub.faults = [(status, headers)] * 2
    code, _, err = ninfer.run("download", "big")
    assert (code, pauses, path.read_bytes()) == (0, [seconds] * 2, DATA)
    assert (f"waiting {seconds} s" in err) == bool(seconds)


def test_a_rate_limit_that_does_not_lift_is_named(ninfer, hub, pauses):
    hub.faults = [(429, {"Retry-After": "86400"})]
    assert "86,400 s" in ninfer.fails("download", "big")
    assert pauses == []
    hub.faults = [429] * 3
    code, _, err = ninfer.run("download", "big")
    assert code == 1
    assert "HF_TOKEN" in err.splitlines()[-1]


def test_the_next_run_resumes_after_an_outage(ninfer, hub, path):
    hub.faults = [("cut", 1000), 503, 503]
    assert "HTTP 503; check the connection and run the command again to resume" in ninfer.fails("download", "big")
    assert not path.exists()
    ninfer.succeeds("download", "big")
    assert starts(hub)[-1] == 1000
    assert contents(path.parent) == {"big.ninfer": DATA}


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left on device"), NinferError)],
)
def test_the_next_run_resumes_after_ctrl_c_or_a_full_disk(hub, path, failure, raised):
    def progress(phase, done, total, unit):
        if done:
            raise failure

    with pytest.raises(raised):
        pull("big", progress)
    assert not path.exists()
    pull("big")
    assert starts(hub)[-1] > 0
    assert contents(path.parent) == {"big.ninfer": DATA}


def test_a_file_that_arrived_whole_is_only_checked(ninfer, hub, path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        assert "No space left on device" in ninfer.fails("download", "big")
    ninfer.succeeds("download", "big")
    assert starts(hub) == [0]
    assert contents(path.parent) == {"big.ninfer": DATA}


@pytest.mark.parametrize(
    ("served", "words"),
    [(DATA[::-1], "SHA-256"), (DATA[1:], "does not have 300,000 bytes"), (None, "HTTP 404")],
    ids=["digest", "size", "absent"],
)
def test_a_wrong_file_is_not_kept(ninfer, hub, path, served, words):
    hub.files["big.ninfer"] = served
    assert words in ninfer.fails("download", "big")
    assert contents(path.parent) == {}


def test_too_little_room_is_seen_before_fetching(ninfer, hub, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "needs 300,000 bytes" in ninfer.fails("download", "big")
    assert hub.downloads == []


def test_another_file_of_that_name_is_replaced_only_by_force(ninfer, hub, path):
    path.parent.mkdir()
    path.write_bytes(DATA[::-1])
    assert "--force" in ninfer.fails("download", "big")
    assert path.read_bytes() == DATA[::-1]
    ninfer.succeeds("download", "big", "--force")
    assert path.read_bytes() == DATA


def test_rivals_fetch_once(hub, path):
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(pull, ["big"] * 3)) == {path}
    assert starts(hub) == [0]


def test_the_token_goes_to_the_hub_and_not_to_its_storage(hub):
    with running() as storage:
        storage.files, hub.storage_url = hub.files, storage.url
        pull("big")
    assert (hub.authorisations, storage.authorisations) == ({f"Bearer {TOKEN}"}, {None})


def test_settings_that_rule_a_download_out(ninfer, hub, tmp_path, monkeypatch):
    assert "one of big, small" in ninfer.fails("download", "huge")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in ninfer.fails("download", "big")
    (tmp_path / "file").touch()
    monkeypatch.setenv("NINFER_MODEL_DIR", str(tmp_path / "file" / "models"))
    assert "set NINFER_MODEL_DIR" in ninfer.fails("download", "big")
    assert hub.downloads == []


def test_a_large_model_is_not_fetched_unasked(tmp_path, monkeypatch):
    monkeypatch.setenv("NINFER_MODEL_DIR", str(tmp_path))
    with pytest.raises(NinferError, match=r"20\.4 GB with `ninfer download qwen38-27b`"):
        resolve("qwen38-27b")


def test_a_small_model_is_fetched_and_converted_on_first_use(ninfer, hub, tmp_path, monkeypatch):
    write_checkpoint(tmp_path / "checkpoint", LLAMA)
    hub.files = contents(tmp_path / "checkpoint")
    with Artifact.open(resolve("small")) as artifact:
        assert (artifact.name, artifact.directory.provenance["recipe"]) == ("small", "q8")
        monkeypatch.setitem(ENTRIES, "small", replace(ENTRIES["small"], content_sha256=content_sha256(artifact)))
    ninfer.succeeds("download", "small", "--force")
    hub.files = {}
    assert resolve("small") == tmp_path / "models" / "small.ninfer"
    ninfer.succeeds("download", "small")
    whole = resolve("small").read_bytes()
    zeroed = [whole[:at] + bytes(8) + whole[at + 8 :] for at in (whole.index(b"<|im_end|>"), len(whole) // 2)]
    for damaged in (*zeroed, whole[:-1], b"spoilt"):
        resolve("small").write_bytes(damaged)
        assert "--force" in ninfer.fails("download", "small")


@pytest.mark.download
@pytest.mark.parametrize(("name", "width"), [("smollm2-135m", 576), ("smollm2-360m", 960), ("smollm2-1.7b", 2048)])
def test_smollm2(tmp_path, monkeypatch, name, width):
    monkeypatch.setenv("NINFER_MODEL_DIR", str(tmp_path))
    with Artifact.open(pull(name)) as artifact:
        assert artifact.directory.provenance["revision"] == catalogue()[name].revision
        assert content_sha256(artifact) == catalogue()[name].content_sha256
        assert artifact.parameter("text/output_head", (49_152, width)).parts[0].tensor.format.name == "q8_g32_fp16"
        assert b"<|im_start|>" in artifact.resource("chat_template.jinja")


def test_a_user_without_a_home_folder_is_told_what_to_set(ninfer, monkeypatch):
    for variable in ("NINFER_MODEL_DIR", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(os.path, "expanduser", os.fspath)  # What it does for such a user.
    assert "set XDG_CACHE_HOME" in ninfer.fails("inspect", "smollm2-135m")


def test_a_downloaded_model_is_found_by_its_file_name_from_any_folder(ninfer, hub, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "ninfer download big`" in ninfer.fails("run", "big.ninfer", "--prompt", "Hi")
    ninfer.succeeds("download", "big")
    assert resolve("big.ninfer") == path
    (tmp_path / "big.ninfer").write_bytes(b"the user's own")
    assert resolve("big.ninfer").read_bytes() == b"the user's own"

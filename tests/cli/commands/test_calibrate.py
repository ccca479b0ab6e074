"""`ninfer calibrate`, on a device that only keeps time."""

import json
from functools import partial

import pytest
import typer
from typer.testing import CliRunner

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.commands import calibrate
from ninfer_cli.engine.autotune import full, tuner
from ninfer_cli.gpu import cuda_device
from ninfer_cli.gpu.profile.file import profile_path
from ninfer_cli.ops.cuda.weights.loader import WeightLoader
from tests.engine.autotune.devices import LAUNCH_SECONDS, IdleDevice, Workshop
from tests.engine.autotune.starting import start, uneven
from tests.golden.models import CONFIGS
from tests.ops.cuda.support.devices import H100
from tests.support.random_models import random_artifact

pytestmark = pytest.mark.usefixtures("shipped")

TINY = random_artifact(CONFIGS["qwen35"])


@pytest.fixture(autouse=True)
def workshop(monkeypatch, warnings):
    workshop = Workshop(IdleDevice, H100, uneven)
    monkeypatch.setattr(cuda_device, "CudaDevice", workshop.open)
    monkeypatch.setattr(tuner, "Autotuner", partial(tuner.Autotuner, clock=workshop.clock))
    return workshop


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(full, "official_models", lambda: [TINY])


def run(*arguments):
    application = typer.Typer()
    application.command()(calibrate.command)
    return CliRunner().invoke(application, ["--repeat", "3", *map(str, arguments)], catch_exceptions=False)


def routes(text):
    [entry] = json.loads(text)["devices"]
    return entry["routes"]


@pytest.mark.slow
@pytest.mark.usefixtures("tiny")
def test_what_a_full_run_prints_can_be_shipped_and_covers_every_engine(workshop, shipped):
    result = run("--print", "--detail")
    assert routes(result.stdout) == routes(profile_path().read_text())
    assert all(key in result.stderr for key in routes(result.stdout))
    assert all(text in result.stderr for text in ("Default", "of the pass saved", "no clear gain", "chosen"))
    profile_path().unlink()
    shipped.mkdir()
    (shipped / "card.json").write_text(result.stdout)
    for options in ({}, {"slots": 256}, {"kv_dtype": "int8", "slots": 4}):
        assert not start(workshop, TINY, **options)[1]


@pytest.mark.slow
def test_without_a_model_it_tunes_both_official_heads(workshop, monkeypatch):
    monkeypatch.setattr(WeightLoader, "run", lambda *arguments: None)
    workshop.cost = lambda kernel, grid: LAUNCH_SECONDS
    keys = routes(run("--print", "--only", "project/5120/q").stdout)
    assert {"project/5120/q8:15520", "project/5120/q6:15520"} <= keys.keys()


@pytest.mark.usefixtures("tiny")
def test_switches_select_by_key_and_a_partial_run_keeps_the_rest(tmp_path):
    out = tmp_path / "new" / "profile.json"
    result = run("--out", out, "--no-ternary", "--no-groupwise", "--no-attention", "--quiet")
    assert (result.exit_code, result.stdout, result.stderr) == (0, "", "")
    assert {key.split("/")[0] for key in routes(out.read_text())} == {"delta"}
    run("--out", out, "--no-linear-attention", "--only", "attention/prefill")
    assert {key.split("/")[0] for key in routes(out.read_text())} == {"delta", "attention"}
    assert not profile_path().exists()


@pytest.mark.usefixtures("tiny")
def test_selecting_nothing_is_a_warning():
    result = run("--only", "ternary")
    assert result.exit_code == 0
    assert "nothing was measured" in result.stderr
    assert not profile_path().exists()


def test_a_model_is_tuned_in_its_own_shapes(tmp_path, monkeypatch):
    from ninfer_cli.artifact.artifact import Artifact

    (path := tmp_path / "tiny.ninfer").touch()
    monkeypatch.setattr(Artifact, "open", {path: TINY}.get)
    assert list(routes(run(path, "--only", "delta", "--print").stdout)) == ["delta/prefill/2x4"]


def test_a_file_that_would_be_destroyed_is_refused_before_the_work(workshop, tmp_path):
    (path := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(NinferError, match="left as it is"):
        run("--out", path)
    assert workshop.now == 0


@pytest.mark.parametrize("flags", ["--repeat 2", "--margin 3", "--margin -0.1", "--margin nan", "--fast"])
def test_bad_usage_is_refused(workshop, flags):
    assert run(*flags.split()).exit_code == 2
    assert not workshop.devices

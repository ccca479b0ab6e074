"""`--device-profile`, and the calibration of a first start."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.engine.autotune import startup
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.gpu import cuda_device
from ninfer_cli.gpu.profile.file import profile_path
from ninfer_cli.ops.cuda.attention import configs as attention_routes
from ninfer_cli.ops.cuda.runtime.dispatch import choice
from ninfer_cli.ops.cuda.weights.loader import WeightLoader
from tests.engine.autotune.devices import LAUNCH_SECONDS, IdleDevice, Workshop
from tests.engine.autotune.starting import MODEL, start, uneven
from tests.golden.models import CONFIGS, TOKEN_IDS, VOCABULARY, golden, seeded_artifact
from tests.ops.cuda.support.devices import H100
from tests.support.backends import GPU
from tests.support.random_models import random_artifact

pytestmark = pytest.mark.usefixtures("shipped")


@pytest.fixture
def workshop(monkeypatch):
    monkeypatch.setattr(startup, "_unsaved", {})
    return Workshop(IdleDevice, H100, uneven)


def winners(table):
    return {(key, bucket): name for key, rows in table.items() for bucket, name in rows if name}


def test_a_card_is_calibrated_once_unless_it_is_asked_for_again(workshop, warnings):
    table, measured = start(workshop)
    assert measured
    assert winners(table)
    assert start(workshop) == (table, False)
    assert start(workshop, device_profile="calibrate") == (table, True)
    assert warnings() == []


def test_it_is_remembered_when_every_default_won(workshop):
    workshop.cost = lambda kernel, grid: LAUNCH_SECONDS * (kernel.name != "attention_merge")
    table, _ = start(workshop)
    assert table
    assert not winners(table)
    assert start(workshop) == (table, False)


def test_a_shipped_entry_spares_the_calibration(workshop, shipped):
    table, _ = start(workshop, device_profile_path=shipped / "card.json")
    assert start(workshop) == (table, False)
    assert not profile_path().exists()


def test_more_slots_or_another_model_add_to_the_entry(workshop):
    workshop.card = replace(H100, sm_count=4)  # on a larger card, tiny matrices leave nothing to choose
    narrow, _ = start(workshop)
    workshop.cost = lambda kernel, grid: LAUNCH_SECONDS**2 / uneven(kernel, grid)
    wide, measured = start(workshop, slots=3)
    assert measured
    assert {key: rows[:1] for key, rows in wide.items()} == narrow
    assert {rows[-1][0] for key, rows in wide.items() if "prefill" not in key} == {8}
    assert start(workshop, random_artifact(CONFIGS["qwen35"]))[1]
    assert start(workshop, slots=8) == (wide, False)


def test_changed_candidates_are_measured_again(workshop, monkeypatch, warnings):
    start(workshop)
    catalog = json.loads(profile_path().read_text())["devices"][0]["calibration"]["route_catalog"]
    candidates = attention_routes.AttentionOperation.candidates
    monkeypatch.setattr(
        attention_routes.AttentionOperation, "candidates", lambda *its: dict([*candidates(*its).items()][1:])
    )
    assert start(workshop)[1]
    [warning] = warnings()
    assert "stale route attention/" in warning
    assert json.loads(profile_path().read_text())["devices"][0]["calibration"]["route_catalog"] != catalog
    assert not start(workshop)[1]
    assert warnings() == []


def test_a_file_that_cannot_be_written_is_a_warning_and_the_process_remembers(workshop, tmp_path, warnings):
    (path := tmp_path / "notes.txt").write_text("not a profile")
    table, _ = start(workshop, device_profile_path=path)
    assert winners(table)
    assert "lasts only for this process" in warnings()[-1]
    assert start(workshop, device_profile_path=path) == (table, False)
    assert path.read_text() == "not a profile"


def test_a_failed_calibration_is_a_warning(workshop, warnings):
    def cost(kernel, grid):
        raise RuntimeError("it broke\nwith a long log")

    workshop.cost = cost
    assert start(workshop) == ({}, True)
    [warning] = warnings()
    assert warning.endswith("it broke")
    assert not profile_path().exists()


def test_ctrl_c_frees_the_card_and_keeps_the_buckets_that_were_settled(workshop, tmp_path):
    def impatient(stage, done, total, unit):
        if unit == "candidates" and done > 0.7 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        start(workshop, progress=impatient, slots=8)
    assert workshop.held_bytes == 0
    assert json.loads(profile_path().read_text())["devices"][0]["routes"]
    resumed = start(workshop, slots=8)
    assert resumed == start(workshop, slots=8, device_profile_path=tmp_path / "afresh.json")


def test_a_model_that_will_be_refused_is_not_calibrated(workshop, monkeypatch, warnings):
    assert start(workshop, random_artifact({**CONFIGS["llama"], "head_dim": 24})) == ({}, False)
    monkeypatch.setattr(IdleDevice, "memory", 1000)
    assert start(workshop) == ({}, False)
    assert warnings() == []


def test_the_27b_is_calibrated_in_half_of_a_16_gb_card(workshop, monkeypatch, warnings):
    monkeypatch.setattr(WeightLoader, "run", lambda *arguments: None)
    workshop.cost = lambda kernel, grid: LAUNCH_SECONDS
    table, _ = start(workshop, synthetic_artifact("qwen38-27b"))
    assert warnings() == []
    assert {key.split("/")[0] for key in table} == {"project", "swiglu", "attention", "delta"}
    assert workshop.devices[-1].max_bytes < 8e9


@pytest.mark.parametrize("mode", ["auto", "off"])
def test_the_runtime_takes_the_profiles_configs(workshop, monkeypatch, mode):
    table, _ = start(workshop)
    monkeypatch.setattr(cuda_device, "CudaDevice", workshop.open)
    with closing(Runtime(MODEL, RuntimeOptions(device_profile=mode, max_context=256), VOCABULARY)) as runtime:
        picked = runtime.backend.ops.dispatcher.picked
    assert winners(table).keys() <= {(operation.key, bucket) for operation, bucket in picked}
    for (operation, bucket), candidate in picked.items():
        candidates = operation.candidates(H100, bucket)
        name = choice(table.get(operation.key, ()), bucket) if mode == "auto" else ""
        assert candidate == candidates[name or next(iter(candidates))]


@pytest.mark.gpu
def test_a_first_start_on_the_gpu_calibrates_and_computes_the_same(warnings):
    options = RuntimeOptions.of(backend="cuda", max_context=256)
    saved = []
    for _ in range(2):
        with closing(Runtime(seeded_artifact("qwen35"), options, VOCABULARY)) as runtime:
            GPU.assert_logits(runtime.logits(TOKEN_IDS), golden("qwen35")["logits"])
        saved.append(profile_path().stat().st_ino)
    assert warnings() == []
    assert saved[0] == saved[1], "the second start calibrated again"


def test_numeric_options_are_timed_and_share_the_stored_keys(workshop):
    model = random_artifact(CONFIGS["qwen35"])
    table, _ = start(workshop, model, gdn_state_fp16=True, prefill_a8=True, mlp_a8_decode=True)
    loaded = set().union(*(device.loaded for device in workshop.devices))
    assert {dict(kernel.parameters)["HALF_STATE"] for kernel in loaded if kernel.name == "delta_scan"} == {True}
    assert start(workshop, model) == (table, False)

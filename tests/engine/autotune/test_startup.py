"""`--device-profile`, and the calibration of a first start."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.engine.autotune import first, startup
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.gpu import cuda_device
from ninfer_cli.gpu.profile.file import profile_path
from ninfer_cli.ops.cuda.attention import configs as attention_routes
from ninfer_cli.ops.cuda.gemm.configs.select import GemmOperation
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET, choice
from ninfer_cli.ops.cuda.weights.loader import WeightLoader
from tests.engine.autotune.devices import LAUNCH_SECONDS, IdleDevice, Workshop
from tests.engine.autotune.starting import MODEL, start, uneven
from tests.golden.models import CONFIGS, TOKEN_IDS, VOCABULARY, golden, seeded_artifact
from tests.ops.cuda.support.devices import H100
from tests.support.backends import GPU
from tests.support.random_models import random_artifact

pytestmark = pytest.mark.usefixtures("shipped")

SMALL_CARD = replace(H100, sm_count=4)
"""On a larger card, tiny matrices leave nothing to choose."""


@pytest.fixture
def workshop(monkeypatch):
    monkeypatch.setattr(startup, "_unsaved", {})
    monkeypatch.setattr(first, "usable_cores", lambda: 8)
    return Workshop(IdleDevice, SMALL_CARD, uneven)


def winners(table):
    return {(key, bucket): name for key, rows in table.items() for bucket, name in rows if name}


def test_a_card_is_calibrated_once_unless_it_is_asked_for_again(workshop, warnings):
    table, measured = start(workshop)
    assert measured
    assert winners(table)
    assert start(workshop) == (table, False)
    whole, measured = start(workshop, device_profile="calibrate")
    assert measured
    assert whole.keys() > table.keys()
    assert start(workshop) == (whole, False)
    assert warnings() == []


def test_it_is_remembered_when_every_default_won(workshop):
    workshop.cost = lambda kernel, grid: LAUNCH_SECONDS
    table, _ = start(workshop)
    assert table
    assert not winners(table)
    assert start(workshop) == (table, False)


def test_a_shipped_entry_spares_the_calibration(workshop, shipped):
    table, _ = start(workshop, device_profile_path=shipped / "card.json")
    assert start(workshop) == (table, False)
    assert not profile_path().exists()


def test_another_model_adds_to_the_entry_and_more_slots_need_nothing(workshop):
    table, _ = start(workshop)
    assert start(workshop, random_artifact(CONFIGS["qwen35"]))[1]
    assert start(workshop, slots=32) == (table, False)


def test_a_profile_that_covers_one_token_keeps_its_choices_and_gains_the_next_bucket(workshop):
    narrow, _ = start(workshop, device_profile="calibrate")
    workshop.cost = lambda kernel, grid: LAUNCH_SECONDS**2 / uneven(kernel, grid)
    wide, measured = start(workshop, slots=3)
    assert measured
    assert {key: rows[:1] for key, rows in wide.items()} == narrow
    assert {rows[-1][0] for key, rows in wide.items() if key.startswith("swiglu")} == {8}


@pytest.mark.parametrize("is_shipped", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_stale_key_costs_no_calibration_and_keeps_its_choices_for_decoding(
    workshop, monkeypatch, warnings, shipped, is_shipped
):
    path = shipped / "card.json" if is_shipped else None
    table, _ = start(workshop, device_profile="calibrate", slots=32, device_profile_path=path)
    candidates = GemmOperation.candidates
    monkeypatch.setattr(
        GemmOperation, "candidates", lambda *its: {"new": None} if its[-1] == LAST_BUCKET else candidates(*its)
    )
    kept, measured = start(workshop, slots=32)
    assert not measured
    gemms = {pick: name for pick, name in winners(table).items() if not pick[0].startswith("attention")}
    assert {bucket <= 16 for _, bucket in gemms} == {False, True}
    assert winners(kept) == {pick: name for pick, name in winners(table).items() if pick not in gemms or pick[1] <= 16}
    assert ["stale route" in warning for warning in warnings()] == [True] * (not is_shipped)


def test_calibrating_again_replaces_a_stale_key(workshop, monkeypatch, warnings):
    start(workshop, device_profile="calibrate")
    catalog = json.loads(profile_path().read_text())["devices"][0]["calibration"]["route_catalog"]
    candidates = attention_routes.AttentionOperation.candidates
    monkeypatch.setattr(
        attention_routes.AttentionOperation, "candidates", lambda *its: dict([*candidates(*its).items()][1:])
    )
    assert start(workshop, device_profile="calibrate")[1]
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


def test_a_host_with_few_cores_tunes_nothing(workshop, monkeypatch):
    monkeypatch.setattr(first, "usable_cores", lambda: 4)
    assert start(workshop) == ({}, False)


def test_a_first_start_tunes_only_the_heaviest_decode_gemms(workshop, monkeypatch, warnings):
    monkeypatch.setattr(WeightLoader, "run", lambda *arguments: None)
    workshop.card, workshop.cost = H100, lambda kernel, grid: LAUNCH_SECONDS
    model = synthetic_artifact("qwen38-27b", layers=32)
    table, _ = start(workshop, model, slots=None)
    assert warnings() == []
    assert table.keys() >= {"swiglu/5120/q4:2176", "project/17408/q5:320"}
    assert list(table.values()) == [((1, ""), (8, ""))] * 2
    assert len(workshop.devices[-1].loaded) < 90
    assert workshop.devices[-1].max_bytes < 5e9
    assert start(workshop, model, slots=None) == (table, False)


@pytest.mark.parametrize("mode", ["auto", "off"])
def test_the_runtime_takes_the_profiles_configs(workshop, monkeypatch, mode):
    table, _ = start(workshop)
    monkeypatch.setattr(cuda_device, "CudaDevice", workshop.open)
    with closing(Runtime(MODEL, RuntimeOptions(device_profile=mode, max_context=256), VOCABULARY)) as runtime:
        picked = runtime.backend.ops.dispatcher.picked
    assert winners(table).keys() <= {(operation.key, bucket) for operation, bucket in picked}
    for (operation, bucket), candidate in picked.items():
        candidates = operation.candidates(workshop.card, bucket)
        name = choice(table.get(operation.key, ()), bucket) if mode == "auto" else ""
        assert candidate == candidates[name or next(iter(candidates))]


@pytest.mark.gpu
def test_a_start_on_the_gpu_that_calibrates_computes_the_same(warnings):
    saved = []
    for mode in ("calibrate", "auto"):
        options = RuntimeOptions.of(backend="cuda", max_context=256, device_profile=mode)
        with closing(Runtime(seeded_artifact("qwen35"), options, VOCABULARY)) as runtime:
            GPU.assert_logits(runtime.logits(TOKEN_IDS), golden("qwen35")["logits"])
        saved.append(profile_path().stat().st_ino)
    assert warnings() == []
    assert saved[0] == saved[1], "the second start calibrated again"


@pytest.mark.gpu
def test_a_start_that_waits_for_no_kernel_computes_the_same(monkeypatch, tmp_path):
    monkeypatch.setenv("NINFER_KERNEL_CACHE", str(tmp_path / "empty"))
    options = RuntimeOptions.of(backend="cuda", max_context=256, device_profile="off", kernel_wait=0)
    with closing(Runtime(seeded_artifact("qwen35"), options, VOCABULARY)) as runtime:
        runtime.warm_up()
        GPU.assert_logits(runtime.logits(TOKEN_IDS), golden("qwen35")["logits"])


def test_numeric_options_are_timed_and_share_the_stored_keys(workshop):
    model = random_artifact(CONFIGS["qwen35"])
    table, _ = start(
        workshop, model, device_profile="calibrate", gdn_state_fp16=True, prefill_a8=True, mlp_a8_decode=True
    )
    loaded = set().union(*(device.loaded for device in workshop.devices))
    assert {dict(kernel.parameters)["HALF_STATE"] for kernel in loaded if kernel.name == "delta_scan"} == {True}
    assert start(workshop, model) == (table, False)

"""The commands and the server with experts on the host, in the emulator."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.evaluate.doctor.run import check_model
from ninfer_cli.gpu import cuda_device
from ninfer_cli.ops.offload import Offload
from tests.emulator import EmulatedDevice
from tests.golden.models import MOE_CONFIG
from tests.support import tiny_model
from tests.support.backends import EMULATOR
from tests.support.offloading import offloading
from tests.support.random_models import random_artifact

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_settings")]
SMALL = ("--backend", "cuda", "--device-profile", "off", "--prefill-chunk", "17")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda_device, "CudaDevice", lambda index: EmulatedDevice(memory=2 << 30))
    write_artifact(random_artifact(MOE_CONFIG | {"vocab_size": 512}), tmp_path / "moe.ninfer")
    return tmp_path / "moe.ninfer"


def test_run_gives_the_same_answer_and_says_what_went_where_and_the_hit_rate(ninfer, file):
    command = ("run", file, *SMALL, "--prompt", "Hi", "--greedy", "--max-new", "4", "--max-context", "128")
    (_, plain, plain_log), (code, answer, log) = (
        ninfer.run(*command, *flags) for flags in ((), ("--expert-cache-mib", "0"))
    )
    assert (code, answer) == (0, plain)
    assert "host memory holds the experts" in log
    assert re.search(r"^summary +expert hit rate +0.0%$", log, re.MULTILINE)
    assert "expert" not in plain_log


def test_a_breakdown_is_refused(ninfer, file):
    flags = ("--prompt-tokens", "0", "--new-tokens", "2", "--breakdown", "--expert-residency", "host")
    code, _, log = ninfer.run("bench", file, *SMALL, *flags)
    assert (code, "--breakdown needs all weights on the GPU" in log) == (1, True)


def test_the_doctor_checks_the_cached_kernels(file, monkeypatch):
    monkeypatch.setattr("ninfer_cli.evaluate.doctor.run.PASSAGE_TOKENS", 8)
    monkeypatch.setattr("ninfer_cli.evaluate.doctor.run.PASS_TOKENS", (17, 2, 1))

    with Artifact.open(file) as artifact, offloading(Offload(True, cached_share=0.34, streamed_share=1)):
        findings = check_model(artifact, RuntimeOptions.of(backend="cuda", device_profile="off"), silent)
    kernels = {kernel.name for check in findings.checks for launched in check.kernels for kernel in launched}
    assert (findings.mismatches, {"moe_lookup", "moe_fetch"} <= kernels) == ([], True)


def test_the_server_gives_the_hit_rate(serve):
    with offloading(Offload(cached_share=0.5)):
        server = serve(
            context=128, slots=1, make_backend=EMULATOR.make, config=tiny_model.MOE_CONFIG, runtime={"prefill_chunk": 8}
        )
    assert server.stats()["expert_hit_rate"] is None, "warming up does not count"
    body = {"prompt": "Hello there", "max_tokens": 5, "ignore_eos": True}
    assert server.http.post("/v1/completions", json=body).status_code == 200
    stats = server.stats()
    lookups, misses = (stats["counters"][name] for name in ("expert_lookups", "expert_misses"))
    assert (lookups, stats["expert_hit_rate"]) == (4 * 2 * 3, 1 - misses / lookups), "4 steps, 2 layers, 3 experts"
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    assert (samples["ninfer:expert_misses_total"], samples["ninfer:expert_hit_rate"]) == (misses, 1 - misses / lookups)

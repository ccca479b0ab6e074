import json
from collections import Counter
from functools import partial

import numpy as np
import pytest

from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.autotune.trace import Launch
from ninfer_cli.engine.autotune.workloads import Workload
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.evaluate.bench import run as bench
from ninfer_cli.evaluate.bench.report import as_json, as_text
from ninfer_cli.evaluate.bench.roofline import count_work
from ninfer_cli.evaluate.breakdown import run as breakdown
from ninfer_cli.evaluate.breakdown.report import breakdown_cells
from ninfer_cli.evaluate.breakdown.roofline import work_of
from ninfer_cli.evaluate.breakdown.routing import Routing
from ninfer_cli.gpu.device import Kernel
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.peaks import Peaks
from ninfer_cli.ops.cuda.weights.loader import WeightLoader
from tests.engine.autotune.devices import IdleDevice, Workshop
from tests.golden.models import seeded_artifact
from tests.ops.cuda.support.devices import H100
from tests.support.json_keys import json_keys

CEILINGS = Peaks(read_bytes_per_second=3e12, bf16_flops=7e14)
SECONDS = {
    "gemm_mma": 2e-3,
    "gemm_wgmma": 2e-3,
    "library": 3e-3,
    "attention_flash": 5e-3,
    "attention_flash_decode": 5e-3,
    "attention_flash_wgmma": 5e-3,
}
OTHER_SECONDS = 1e-3
LAYERS = 8


def run_on(monkeypatch, device, artifact, cases, **settings):
    options = RuntimeOptions.of(**settings)
    make_backend = partial(CudaBackend.on, device, graphs=options.cuda_graph)
    monkeypatch.setattr(bench, "Runtime", partial(Runtime, make_backend=make_backend))
    monkeypatch.setattr(bench, "card_peaks", lambda index: CEILINGS)
    return bench.run_bench(artifact, options, cases, random_weights=True)


@pytest.fixture
def idle_27b(monkeypatch):
    """Runs the first layers of the 27B on a device whose launches take `SECONDS`."""
    workshop = Workshop(IdleDevice, H100, lambda kernel, grid: SECONDS.get(kernel.name, OTHER_SECONDS))
    artifact = synthetic_artifact("qwen38-27b", layers=LAYERS)
    monkeypatch.setattr(WeightLoader, "run", lambda *arguments: None)
    monkeypatch.setattr(breakdown, "perf_counter", workshop.clock)
    monkeypatch.setattr(breakdown, "REPLAYS", 1)

    def run(prompt_tokens=(), batches=(1,), depths=(0,), new_tokens=0, **settings):
        cases = bench.Cases(prompt_tokens, batches, depths, new_tokens, repeat=1, breakdown=True)
        return run_on(monkeypatch, workshop.open(), artifact, cases, **settings)

    return run


def total(rows, field, kernel):
    return sum(getattr(row, field) for row in rows if row.key.kernel == kernel)


def test_each_row_gets_the_time_of_its_own_launches(idle_27b):
    report = idle_27b(prompt_tokens=(8300,), batches=(1, 256), depths=(0, 9), new_tokens=2, prefill_chunk=4096)
    assert [
        (each.workload.spans, each.workload.tokens, each.workload.context, each.graph) for each in report.breakdowns
    ] == [
        (1, 4096, 4096, False),
        (1, 1, 11, True),
        (1, 1, 19, True),
        (256, 1, 11, True),
        (256, 1, 19, True),
    ]
    for each in report.breakdowns:
        for row in each.rows:
            kernel = row.key.kernel.replace("cuBLAS", "library")
            assert row.seconds == pytest.approx(row.calls * SECONDS.get(kernel, OTHER_SECONDS)), row
            assert row.bytes > 0, f"nothing says what {row.key} moves"
        assert each.unexplained_seconds == pytest.approx(0, abs=1e-9)
        assert [row.seconds for row in each.rows] == sorted((row.seconds for row in each.rows), reverse=True)


@pytest.mark.parametrize("kv_dtype", ["bf16", "int8"])
def test_the_rows_add_up_to_the_work_that_the_artifact_implies(idle_27b, kv_dtype):
    report = idle_27b(prompt_tokens=(4096,), batches=(2,), depths=(2000,), new_tokens=1, kv_dtype=kv_dtype)
    chunk, step = report.breakdowns
    work = count_work(synthetic_artifact("qwen38-27b", layers=LAYERS), kv_dtype)
    assert total(chunk.rows, "flops", "cuBLAS") == 4096 * work.prompt_flops
    assert total(chunk.rows, "flops", "attention_flash") == 2 * 4 * 24 * 256 * sum(range(4097))
    assert total(chunk.rows, "bytes", "gemm_swiglu") == LAYERS * 4096 * 3 * 17_408 * 2
    assert total(step.rows, "bytes", "gemm_mma") == pytest.approx(work.weight_bytes, rel=0.01)
    assert total(step.rows, "bytes", "delta_step") == pytest.approx(2 * 2 * work.state_bytes, rel=0.01)
    assert total(step.rows, "bytes", "attention_flash") == pytest.approx(2 * 2010 * work.kv_bytes, rel=0.01)


def test_the_workload_is_that_of_the_latest_pass(idle_27b, monkeypatch):
    passes, latest, submit, break_down = [], [], CudaBackend.submit, breakdown.Profiler.break_down
    monkeypatch.setattr(CudaBackend, "submit", lambda self, batch: passes.append(batch) or submit(self, batch))
    monkeypatch.setattr(breakdown.Profiler, "break_down", lambda *each: latest.append(passes[-1]) or break_down(*each))
    report = idle_27b(prompt_tokens=(1, 70), batches=(3,), depths=(40,), new_tokens=2, prefill_chunk=32)
    for batch, each in zip(latest, report.breakdowns, strict=True):
        spans = Counter((len(span.tokens), span.start, span.sample) for span in batch)
        assert spans == {(each.workload.tokens, each.workload.context, True): each.workload.spans}


def test_both_reports_show_the_rows_and_the_whole(idle_27b):
    report = idle_27b(new_tokens=1, cuda_graph=False)
    lines = [" ".join(line.split()) for line in as_text(report).splitlines()]
    assert "one decode step after 10 tokens, launched one by one" in lines
    [step] = report.breakdowns
    assert f"gemm_mma 34816x5120 q4 swiglu 8 16.000 {0.016 / step.seconds:.1%} 2,000.0 758.0 2.9 47 GB/s 2%" in lines
    assert f"whole pass {sum(row.calls for row in step.rows)} {step.seconds * 1e3:.3f} 100.0%" in lines
    keys = json_keys(json.loads(as_json(report)))
    assert keys["/ceilings"] == "bf16_flops read_bytes_per_second"
    assert keys["/breakdowns"] == "batch context graph kind rows seconds tokens unexplained_seconds"
    assert keys["/breakdowns/rows"] == (
        "bound bytes calls epilogue flops formats kernel limit_seconds matrix name seconds share_of_limit"
    )
    [document] = json.loads(as_json(report))["breakdowns"]
    [head] = (row for row in document["rows"] if row["epilogue"] == "logits")
    assert (head["matrix"], head["formats"], head["bound"]) == ([248_320, 5120], "q8", "memory")
    assert head["share_of_limit"] == pytest.approx(head["bytes"] / 3e12 / SECONDS["gemm_mma"])


def test_rows_add_up_to_the_pass_when_timestamps_slow_it(idle_27b, monkeypatch):
    between = IdleDevice.seconds_between
    monkeypatch.setattr(IdleDevice, "seconds_between", lambda *arguments: 1.02 * between(*arguments))
    for each in idle_27b(prompt_tokens=(2048,), new_tokens=1).breakdowns:
        assert sum(row.seconds for row in each.rows) == pytest.approx(each.seconds)


def test_experts_are_counted_as_they_were_chosen(monkeypatch):
    def download(device, target, source):
        """Half of the tokens prefer the first experts, and the others the last."""
        target.fill(0)
        if target.ndim == 2:
            scores = target.view(np.float32)
            scores[::2, :8] = scores[1::2, 248:256] = 1

    workshop, artifact = Workshop(IdleDevice, H100), synthetic_artifact("qwen36-35b-a3b", layers=2)
    monkeypatch.setattr(IdleDevice, "download", download)
    monkeypatch.setattr(WeightLoader, "run", lambda *arguments: None)
    monkeypatch.setattr(breakdown, "perf_counter", workshop.clock)
    cases = bench.Cases((2048,), (1, 2), (0,), new_tokens=1, repeat=1, breakdown=True)
    chunk, one, two = run_on(monkeypatch, workshop.open(), artifact, cases).breakdowns
    work = count_work(artifact)
    multiplied = sum(row.flops for row in chunk.rows if row.key.matrix and row.key.matrix[0] != 248_320)
    assert multiplied == pytest.approx(2048 * work.prompt_flops, rel=0.005)
    for step, used in ((one, 8), (two, 16)):
        experts = sum(layer.bytes for layer in work.experts) * used / 256
        assert sum(row.bytes for row in step.rows if row.key.matrix) == pytest.approx(
            work.weight_bytes + experts, abs=4e6
        )


@pytest.mark.parametrize("path", ["attention/novel", "delta/novel", "moe/novel", "gemm/novel", "novel/kernel"])
def test_an_unknown_kernel_is_timed_and_has_no_rate(path):
    kernel = Kernel.of(path, 32)
    [work] = work_of([Launch(kernel, (1, 1, 1), (), True)], Workload(1, 1, 0), {0: Routing(2, 2)})
    step = breakdown.Breakdown(
        Workload(1, 1, 0), True, 1e-3, [breakdown.Row(work.key, 1, 1e-3, work.bytes, work.flops)]
    )
    assert breakdown_cells(step, CEILINGS)[1] == [kernel.name, "1", "1.000", "100.0%", "1,000.0", "", ""]


def test_an_8_bit_gemm_has_a_rate_but_no_share_of_the_bf16_peak(idle_27b):
    [chunk] = idle_27b(prompt_tokens=(2048,), prefill_a8=True).breakdowns
    cells = [row for row in breakdown_cells(chunk, CEILINGS) if row[0].startswith("cuBLAS")]
    assert {(row[-2].split()[-1], row[-1]) for row in cells} == {("TFLOP/s", "")}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen38-27b", "qwen36-35b-a3b"])
def test_on_the_gpu_every_row_has_a_time_and_they_make_up_the_pass(name):
    cases = bench.Cases((2048,), (1,), (0,), new_tokens=2, repeat=1, breakdown=True)
    options = RuntimeOptions.of(backend="cuda", device_profile="off")
    chunk, step = bench.run_bench(synthetic_artifact(name, layers=2), options, cases, random_weights=True).breakdowns
    assert all(row.seconds > 0 for row in chunk.rows + step.rows)
    assert sum(row.seconds for row in step.rows) == pytest.approx(step.seconds)


def test_the_cpu_has_no_kernels_to_time():
    cases = bench.Cases((8,), (1,), (0,), new_tokens=0, repeat=1, breakdown=True)
    with pytest.raises(NinferError, match="this run is on the CPU"):
        bench.run_bench(seeded_artifact("llama"), RuntimeOptions.of(backend="cpu"), cases, random_weights=True)


@pytest.mark.parametrize(
    ("name", "tasks"),
    [
        ("qwen36-35b-a3b", {"moe_up 1024x2048 q4", "gemm_grouped 2048x512 q5", "gemm_mma 272x2048 bf16 logits"}),
        ("bonsai2-27b", {"inputs_hadamard", "gemm_mma 16480x5120 bf16+t2", "gemm_mma 248320x5120 t2 logits"}),
        ("qwen38-27b-gguf", {"gemm_mma 34816x5120 q4_k swiglu", "weights_dequantise 5120x6144 q5_k"}),
        ("qwen38-27b-nvfp4", {"gemm_mma 34816x5120 nvfp4 swiglu", "gemm_mma 5120x6144 fp8 add"}),
        ("gpt-oss-20b-gguf", {"attention_ring_store", "residual_add_branch", "attention_flash"}),
        ("gemma4-31b-gguf", {"attention_flash_wide", "gemm_mma 43008x5376 q4_0 swiglu", "residual_rescale"}),
        ("glm47-flash-gguf", {"attention_flash_wide", "attention_prepare_latent", "attention_expand_latent"}),
    ],
)
def test_moe_layers_transforms_and_other_formats_have_their_rows(monkeypatch, name, tasks):
    workshop = Workshop(IdleDevice, H100)
    monkeypatch.setattr(WeightLoader, "run", lambda *arguments: None)
    monkeypatch.setattr(breakdown, "perf_counter", workshop.clock)
    cases = bench.Cases((4096,), (1,), (0,), new_tokens=1, repeat=1, breakdown=True)
    report = run_on(monkeypatch, workshop.open(), synthetic_artifact(name, layers=2), cases)
    assert {str(row.key) for each in report.breakdowns for row in each.rows} >= tasks
    assert [each.unexplained_seconds for each in report.breakdowns] == pytest.approx([0, 0], abs=1e-9)

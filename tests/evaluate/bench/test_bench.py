import json
from dataclasses import dataclass

import numpy as np
import pytest

from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.app import dispatch
from ninfer_cli.engine.runtime import RuntimeOptions
from ninfer_cli.evaluate.bench import run as bench
from ninfer_cli.evaluate.bench import timing
from ninfer_cli.evaluate.bench.report import as_json, as_text
from ninfer_cli.evaluate.bench.roofline import count_work
from ninfer_cli.evaluate.perplexity.windows import Windowing
from ninfer_cli.ops.reference import ReferenceBackend
from tests.emulator import EmulatedDevice
from tests.golden.models import CONFIGS, seeded_artifact
from tests.support.random_models import random_artifact

CPU = RuntimeOptions.of(backend="cpu", prefill_chunk=16)
CASES = bench.Cases(prompt_tokens=(10, 40), batches=(1, 3), depths=(0, 70), new_tokens=4, repeat=2)


@dataclass
class Peaks:
    read_bytes_per_second: float
    bf16_flops: float


@pytest.fixture
def pass_clock(monkeypatch):
    """A clock that moves one second whenever the result of a pass is read."""
    now, submit = [0.0], ReferenceBackend.submit

    def counted(backend, batch):
        result = submit(backend, batch)

        def read():
            now[0] += 1
            return result()

        return read

    monkeypatch.setattr(ReferenceBackend, "submit", counted)
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])


@pytest.fixture
def ninfer_bench(monkeypatch, capsys):
    monkeypatch.setattr("ninfer_cli.cli.terminal.console.log.handlers", [])

    def run(*arguments):
        assert dispatch("ninfer", ["bench", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


def test_the_work_of_the_27b_matches_its_published_tensors():
    work = count_work(synthetic_artifact("qwen38-27b"))
    small_parameters = 5_300_224
    assert work.weight_bytes == 15_742_623_744 - small_parameters
    assert (work.state_bytes, work.kv_bytes) == (150_994_944, 65_536)
    # The limits of a card that reads 3,240 GB/s and computes 700 TFLOP/s.
    assert [round(3240e9 / work.step_bytes(1, depth)) for depth in (0, 32_768)] == [202, 178]
    assert work.step_bytes(32, 0) == pytest.approx(15.74e9 + 32 * 0.151e9 * 7 / 6, rel=0.01)
    assert 700e12 / work.prompt_flops == pytest.approx(14_300, rel=0.01)


def test_a_tied_head_is_read_once_a_step_and_is_no_part_of_a_prompt_token():
    artifact = seeded_artifact("llama")
    matrices = [tensor for tensor in artifact.directory.tensors.values() if len(tensor.shape) == 2]
    work = count_work(artifact)
    assert work.weight_bytes == sum(tensor.bytes for tensor in matrices)
    assert work.prompt_flops == 2 * 2 * 192 * (384 + 2 * 128 + 384 + 3 * 256)


@pytest.mark.usefixtures("pass_clock")
def test_each_run_covers_exactly_its_own_passes():
    progress = []
    report = bench.run_bench(seeded_artifact("qwen35"), CPU, CASES, False, lambda *report: progress.append(report))
    assert [(rate.kind, rate.batch, rate.depth, rate.seconds, rate.tokens_per_second) for rate in report.rates] == [
        ("prefill", 1, 0, [1, 1], 10),
        ("prefill", 1, 0, [3, 3], 40 / 3),
        ("decode", 1, 0, [4, 4], 1),
        ("decode", 1, 70, [4, 4], 1),
        ("decode", 3, 0, [4, 4], 3),
        ("decode", 3, 70, [4, 4], 3),
    ]
    assert [done for stage, done, _, _ in progress if stage == "timing"] == list(range(progress[-1][2] + 1))


@pytest.mark.usefixtures("pass_clock")
def test_on_a_gpu_each_rate_stands_beside_its_limit(monkeypatch):
    artifact = seeded_artifact("qwen35")
    work = count_work(artifact)
    middle = 70 + timing.WARM_UP_STEPS + 4
    ceilings = Peaks(4 * work.step_bytes(3, middle), 20 * work.prompt_flops)
    monkeypatch.setattr(bench, "_free_gpu_bytes", lambda runtime: runtime.plan.free - 2**30)
    monkeypatch.setattr(bench, "card_peaks", lambda index: ceilings)
    report = bench.run_bench(artifact, CPU, CASES, random_weights=True)

    lines = [" ".join(line.split()) for line in as_text(report).splitlines()]
    assert lines[0].startswith("qwen35 (random weights) on ")
    assert "prefill of 10 tokens 10.0 10.0 10.0 20.0 50%" in lines
    assert "decode after 70 tokens, 3 sequences in all 3.0 3.0 3.0 12.0 25%" in lines
    assert lines[-1].startswith("GPU memory held, GiB: 1.00 = weights")
    document = json.loads(as_json(report))
    assert document["ceilings"]["bf16_flops"] == ceilings.bf16_flops
    assert document["memory"]["held"] == 2**30


def test_two_stages_are_timed_but_not_broken_down(ninfer, monkeypatch, tmp_path):
    write_artifact(seeded_artifact("llama"), path := tmp_path / "tiny.ninfer")
    monkeypatch.setattr("ninfer_cli.gpu.cuda_device.CudaDevice", lambda index: EmulatedDevice(memory=1 << 30))
    monkeypatch.setattr(bench, "card_peaks", lambda index: Peaks(1e9, 1e9))
    flags = "--devices 0,1 --prompt-tokens 4 --new-tokens 0 --repeat 1 --device-profile off --kv-headroom-mib 0 --json"
    document = json.loads(ninfer.succeeds("bench", path, *flags.split()))
    memory = document["memory"]
    assert document["processor"].count("(1 layers)") == 2
    assert memory["weights"] < memory["held"] < 64 << 20
    assert "one pipeline stage" in ninfer.fails("bench", path, *flags.split(), "--breakdown")


def test_scoring_is_rated_by_the_tokens_of_its_overlapping_windows(monkeypatch):
    monkeypatch.setattr(bench, "Windowing", lambda: Windowing(16, 8))
    passes, score = [], ReferenceBackend.score
    monkeypatch.setattr(ReferenceBackend, "score", lambda *arguments: passes.append(1) or score(*arguments))
    monkeypatch.setattr(timing, "perf_counter", lambda: len(passes))
    cases = bench.Cases(prompt_tokens=(), batches=(1,), depths=(0,), new_tokens=0, repeat=2, score_tokens=30)
    report = bench.run_bench(seeded_artifact("qwen35"), CPU, cases, random_weights=True)
    assert report.rates == [bench.Rate("score", 1, 0, 48, [3, 3], None)]
    assert "scoring of 48 input tokens" in as_text(report)


def test_int8_kv_is_counted_at_its_own_size():
    assert count_work(seeded_artifact("qwen35"), "int8").kv_bytes == 2 * 528


def test_a_model_that_gives_nan_is_not_timed():
    cases = bench.Cases(prompt_tokens=(600,), batches=(1,), depths=(0,), new_tokens=0, repeat=1)
    with pytest.raises(NinferError, match="not finite"):
        bench.run_bench(seeded_artifact("qwen35", poisoned=True), RuntimeOptions.of(backend="cpu"), cases, False)


def test_the_command_on_the_cpu_shows_no_limits(ninfer_bench, tmp_path):
    path = tmp_path / "tiny.ninfer"
    write_artifact(random_artifact({**CONFIGS["llama"], "vocab_size": 512}, "q4", name="tiny"), path)
    arguments = path, "--backend", "cpu", "--prompt-tokens", "8, 16", "--batch", "1,2", "--new-tokens", 2, "--repeat", 1

    text = ninfer_bench(*arguments)
    assert text.startswith("tiny on CPU")
    assert "limit" not in text

    document = json.loads(ninfer_bench(*arguments, "--json"))
    assert (document["schema_version"], document["random_weights"], document["ceilings"]) == (1, False, None)
    assert [(rate["kind"], rate["batch"], rate["tokens"], rate["limit"]) for rate in document["rates"]] == [
        ("prefill", 1, 8, None),
        ("prefill", 1, 16, None),
        ("decode", 1, 2, None),
        ("decode", 2, 2, None),
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "either a MODEL or --synthetic"),
        ("model.ninfer --synthetic qwen38-27b", "either a MODEL or --synthetic"),
        ("--synthetic gpt", "no synthetic model 'gpt'"),
        ("--synthetic qwen38-27b --batch 0", "--batch takes whole numbers from 1 up"),
        ("--synthetic qwen38-27b --batch 100000", "number of sequences"),
        ("--synthetic qwen38-27b --depth 1,,2", "--depth takes"),
        ("--synthetic qwen38-27b --score-tokens 1", "--score-tokens takes 2 or more"),
        ("--synthetic qwen38-27b --prompt-tokens 0 --new-tokens 0 --breakdown", "needs a pass to break down"),
        ("--synthetic qwen38-27b --prompt-tokens 8k", "--prompt-tokens takes"),
        ("--synthetic qwen38-27b --prompt-tokens 0 --new-tokens 0", "nothing to time"),
    ],
)
def test_bad_arguments_get_one_line(ninfer_bench, arguments, words):
    with pytest.raises(NinferError, match=words):
        ninfer_bench(*arguments.split())


def test_a_moe_counts_only_the_experts_that_a_step_reads():
    work = count_work(synthetic_artifact("qwen36-35b-a3b"))
    small_parameters, routed = 2_323_456, 11_408_506_880 + 6_517_948_416 + 629_145_600
    alone = work.step_bytes(1, 0) - 2 * work.state_bytes
    assert alone == pytest.approx(2_522_379_264 - small_parameters, abs=1)
    random = np.random.default_rng(0)
    distinct = np.mean([len(np.unique(random.random((8, 256)).argsort()[:, :8])) for _ in range(300)])
    more = work.step_bytes(8, 0) - 8 * 7 / 6 * work.state_bytes - alone
    assert more == pytest.approx(routed * (distinct - 8) / 256, rel=0.01)
    mixers = 30 * (12_288 + 64 + 4096) + 10 * (9216 + 4096)
    assert work.prompt_flops == 2 * 2048 * (mixers + 40 * (257 + 9 * 3 * 512))


def test_a_deep_context_is_filled_with_copies_of_its_first_pages(monkeypatch):
    monkeypatch.setattr(timing, "REAL_TOKENS", 128)
    spans, copies, submit, copy_pages = [], {}, ReferenceBackend.submit, ReferenceBackend.copy_pages
    monkeypatch.setattr(ReferenceBackend, "submit", lambda self, batch: spans.extend(batch) or submit(self, batch))
    monkeypatch.setattr(
        ReferenceBackend,
        "copy_pages",
        lambda self, old, new: copies.update(zip(new, old, strict=True)) or copy_pages(self, old, new),
    )
    cases = bench.Cases(prompt_tokens=(), batches=(2,), depths=(450,), new_tokens=1, repeat=1)
    bench.run_bench(seeded_artifact("llama"), CPU, cases, random_weights=True)
    for slot in range(2):
        own = [span for span in spans if span.slot == slot]
        assert sum(len(span.tokens) for span in own if not span.sample) < 192
        assert [span.start for span in own if span.sample][:3] == [449, 450, 451]
        first, second, *rest = own[-1].pages.tolist()
        assert [copies[page] for page in rest] == [first, second] * 3

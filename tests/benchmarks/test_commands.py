"""`python -m benchmarks`, with its commands run in this process on a device that computes nothing."""

import json
import os
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import (
    batch_file,
    disk,
    fit,
    kv,
    ngram,
    offload,
    our_kernels,
    sampling,
    server,
    speculation,
    start,
    vision,
    weight_formats,
)
from benchmarks.__main__ import main
from benchmarks.harness import NINFER, Harness
from benchmarks.render import NOT_MEASURED, PLOTS, TABLES
from benchmarks.results import Results
from ninfer_cli.artifact import synthetic
from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.app import dispatch
from ninfer_cli.evaluate.bench import run as bench
from ninfer_cli.ops.config import KV_DTYPES
from ninfer_cli.ops.cuda.peaks import Peaks
from ninfer_cli.ops.cuda.weights.loader import WeightLoader
from tests.engine.autotune.devices import IdleDevice, Workshop
from tests.golden.models import CONFIGS, MOE_CONFIG
from tests.ops.cuda.support.devices import H100
from tests.support.random_models import random_artifact

LIBRARIES = {"processor": "A card", "torch": "2", "seconds": {"prefill attention": {"slow": 0.009, "fast": 0.002}}}
LLAMA_TEST = {"gpu_info": "A card", "build_commit": "abc", "n_depth": 0}
FIRST_TOKEN = "import sys; print('token'); print('summary  backend  A card', file=sys.stderr)"


@pytest.fixture
def benchmarks(tmp_path):
    """Runs the command on a page with every block, and gives its exit code and the blocks."""
    page = tmp_path / "performance.md"
    page.write_text("".join(f"Prose.\n<!-- benchmarks:{name} -->old<!-- /benchmarks -->\n" for name in TABLES | PLOTS))

    def run(*arguments):
        code = main([*arguments, "--results", str(tmp_path / "results.json"), "--page", str(page)])
        return code, dict(re.findall(r"Prose.\n<!-- benchmarks:(\S+) -->\s*(.*?)\s*<!-- /", page.read_text(), re.S))

    return run


@pytest.fixture
def commands(monkeypatch, capsys):
    """Stands in for the processes. Gives a set of words: a command that has one of them fails."""
    monkeypatch.setattr("ninfer_cli.gpu.cuda_device.CudaDevice", Workshop(IdleDevice, H100).open)
    monkeypatch.setattr("ninfer_cli.engine.autotune.startup.startup_configs", lambda *arguments: {})
    monkeypatch.setattr("ninfer_cli.cli.terminal.console.log.handlers", [])
    monkeypatch.setattr(bench, "card_peaks", lambda index: Peaks(3e12, 7e14))
    monkeypatch.setattr(WeightLoader, "run", lambda *arguments: None)
    monkeypatch.setattr(synthetic, "LAYERS_27B", our_kernels.LAYERS)
    monkeypatch.setattr(synthetic, "LAYERS_35B", 1)
    failing = set()

    def run_json(harness, command, variables=None):
        if failing & {*command, *(variables or {}).values()}:
            raise NinferError("the GPU failed")
        if command[0] == "llama-bench":
            decodes = command[command.index("-p") + 1] == "0"
            return [{**LLAMA_TEST, "n_gen": 128 * decodes, "avg_ts": 12.5 if decodes else 1234}]
        if command[-1] == "benchmarks.speculation":
            return json.loads(json.dumps(speculation.measure_speculation()))
        if command[-1] == "benchmarks.kv":
            return json.loads(json.dumps(kv.measure_kv()))
        if command[-1] == "benchmarks.sampling":
            return json.loads(json.dumps(sampling.measure_sampling(harness)))
        if command[-1] == "benchmarks.weight_formats":
            return weight_formats.measure_weight_formats()
        if command[-1] == "benchmarks.vision":
            return json.loads(json.dumps(vision.measure_vision()))
        if command[-1] == "benchmarks.disk":
            return json.loads(json.dumps(disk.measure_disk()))
        if command[-2] == "benchmarks.fit":
            return json.loads(json.dumps(fit.measure_fit(command[-1])))
        if command[-2] == "benchmarks.offload":
            return json.loads(json.dumps(offload.measure_offload(command[-1])))
        if command[-2] == "benchmarks.ngram":
            return json.loads(json.dumps(ngram.measure_ngram(Path(command[-1]))))
        if command[-1].startswith("benchmarks."):
            return our_kernels.measure_our_kernels() if command[-1].endswith("our_kernels") else LIBRARIES
        assert dispatch("ninfer", command[len(NINFER) :]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr(Harness, "run_json", run_json)
    monkeypatch.setattr(Harness, "card_name", lambda harness: "A card")
    monkeypatch.setattr(weight_formats, "CONFIG", synthetic.config_27b(1) | {"vocab_size": 4096})
    return failing


@pytest.fixture
def tiny_file(monkeypatch):
    artifact = random_artifact({**CONFIGS["llama"], "vocab_size": 512})
    monkeypatch.setattr(start, "synthetic_artifact", lambda name: artifact)
    monkeypatch.setattr(server, "BACKEND", "cpu")
    monkeypatch.setattr(server, "DIRECT", "--batch 1 --depth 40 --prompt-tokens 0 --new-tokens 2")
    monkeypatch.setattr(server, "LOAD", "--depth 40 --new-tokens 4 --repeat 1 --cached-turn 100 --long-prompt 100")
    monkeypatch.setattr(batch_file, "PROMPTS", 5)
    monkeypatch.setattr(batch_file, "NEW_TOKENS", 2)
    for name, value in {"SHARED_TOKENS": 60, "TURNS": 1, "TOKENS_IN": 60, "TOKENS_OUT": 2}.items():
        monkeypatch.setattr(f"ninfer_cli.evaluate.serving.agents.{name}", value)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("sys.setswitchinterval", lambda seconds: None)
    monkeypatch.setattr("ninfer_cli.evaluate.serving.run.TURNS", 1)
    monkeypatch.setattr("ninfer_cli.evaluate.serving.run.BYSTANDER_DEPTH", 40)
    monkeypatch.setattr("ninfer_cli.evaluate.serving.run.SETTLING_TOKENS", 4)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


@pytest.fixture
def small_model(monkeypatch, tmp_path):
    """Its file. The sections on speculation run it on the CPU, since they need tokens that are really sampled."""

    def artifact(name, layers=None, **components):
        return random_artifact({**CONFIGS["qwen35"], "vocab_size": 512}, **components)

    for name, value in {"BACKEND": "cpu", "DECODES": ((1, 9), (2, 9)), "TOKENS": 2, "REPEAT": 1}.items():
        monkeypatch.setattr(speculation, name, value)
    for name, value in {"BACKEND": "cpu", "PROMPTS": {"Digits": ("1 2 3", 0)}, "MAX_NEW": 4, "RUNS": 1}.items():
        monkeypatch.setattr(ngram, name, value)
    for name, value in {"BACKEND": "cpu", "DEPTH": 200, "PREFILL_CHUNK": 32, "TOKENS": 1, "REPEAT": 1}.items():
        monkeypatch.setattr(kv, name, value)
    monkeypatch.setattr("ninfer_cli.evaluate.bench.timing.REAL_TOKENS", 64)
    for name, value in {"BACKEND": "cpu", "SIDE_PIXELS": 64, "REPEAT": 1}.items():
        monkeypatch.setattr(vision, name, value)
    for name, value in {"BACKEND": "cpu", "TOKENS": 100, "ANSWER_TOKENS": 2}.items():
        monkeypatch.setattr(disk, name, value)
    for section in (speculation, kv, vision, disk):
        monkeypatch.setattr(section, "synthetic_artifact", artifact)
    write_artifact(artifact("small"), tmp_path / "small.ninfer")
    for name, value in {"WARM_UP_TOKENS": 1, "NEW_TOKENS": 24}.items():
        monkeypatch.setattr(sampling, name, value)
    monkeypatch.setattr(sampling, "CASES", {"small": ("Small", [sampling.SCHEMA_CASE._replace(streams=1)])})
    monkeypatch.setattr(
        sampling, "serving", lambda harness, _, *flags: server.serving(harness, tmp_path / "small.ninfer", *flags)
    )
    return str(tmp_path / "small.ninfer")


@pytest.mark.slow
@pytest.mark.usefixtures("commands", "tiny_file")
def test_one_command_fills_every_block_and_marks_what_it_quotes(benchmarks, small_model, monkeypatch, tmp_path):
    monkeypatch.setattr(start, "NINFER", (sys.executable, "-c", FIRST_TOKEN))
    monkeypatch.setattr(start, "FIRST_MODELS", {small_model: "Small"})
    monkeypatch.setattr(start, "FIRST_SOURCE", "{}")
    monkeypatch.setattr(start, "FEW_CORES", 1)
    code, blocks = benchmarks("--llama-bench", "llama-bench", "--gguf", "27b.gguf", "--smollm2", small_model)
    assert (code, list(blocks)) == (0, [*TABLES, *PLOTS])
    assert not [name for name, text in blocks.items() if text in ("old", NOT_MEASURED)]
    assert re.findall(r"% \| ([^|]+) \| [\d.]+x", blocks["speed"]) == ["12.5", "82.9 †", "574 †", "869 †", "1,234"]
    assert re.findall(r"\| ([\d.]+(?: †)?) \| \S+x \|", blocks["kernels"]) == ["2.000", "0.205 †", "0.920 †"]
    assert re.search(r"\| 1 stream after 40 tokens \| [\d.,]+ \| [\d.]+% of [\d.,]+ \| 90.3 † \|", blocks["server"])
    assert re.findall(r"\| `ninfer (\w+)`[^|]* \| 10 \|", blocks["batch-file"]) == ["serve", "batch"]
    assert re.findall(r"\| Small, \d+ (\w+) cores \| \S+ s \| \S+ s \|", blocks["first-start"]) == ["idle", "busy"]
    assert re.search(r"a server with \d+ slots is ready after \d+\.\d s", blocks["start"])
    assert re.search(r"\| A swap back \| \d+\.\d \|", blocks["swap"])
    assert re.search(r"\| 8 \| [\d,]+ \| 16 \|", blocks["agents"])
    assert re.search(r"\| `q4` \| [\d,]+ \| 100% \|", blocks["weight-formats"])
    assert re.search(r"JSON schema \| [\d,]+ \| [\d,]+ \| \d+\.\d\d \|", blocks["sampling"])
    rounds = re.findall(r"\| (\w+), (\d) drafts, .* of (\S+) \| \S+ at (\S+) a round", blocks["speculation"])
    assert rounds == [*[("MTP", "3", "3.0", "2.75")] * 2, *[("DFlash2", "7", "7.0", "3.5")] * 2]
    assert re.search(r"\| Digits, .* \| 4 \| .*x \| 0 of 0 \| yes \|", blocks["copies"])
    peers = ["223.0 †", "986 †", "-", "-", "12,014 †", "80.4 †", *"-" * 16]
    assert re.findall(r"% \| ([^|]+) \|", blocks["models"]) == peers
    assert re.search(r"\| 32 / 33 \|( [\d.]+ / [\d.]+ \|){3}\n", blocks["widths"])
    assert re.findall(r"\| `(\S+)` \| [\d,]+ \|", blocks["kv"]) == list(KV_DTYPES)
    assert "| `int8` | 1,056 |" in blocks["kv"]
    assert re.findall(r"\| `(\w+)` \| [\d.]+ \|", blocks["vision"]) == ["resident", "overlay"]
    assert re.findall(r"\| ([a-z ]+) \| [\d.]+ \|", blocks["disk"]) == ["prefill", "page cache", "cold disk"]
    assert "The answers are the same." in blocks["disk"]
    titles = [blocks[f"breakdown-{name}"].split(" | ")[0] for name in ("prefill", "decode", "long", "8", "32")]
    assert titles[0].startswith("| Chunk of ")
    assert titles[1:] == [
        "| Decode step after 393 tokens",
        "| Decode step after 33,160 tokens",
        "| Decode step of 8 sequences after 649 tokens",
        "| Decode step of 32 sequences after 649 tokens",
    ]
    for name in PLOTS:
        [file] = re.findall(r"\]\((.+)\)", blocks[name])
        assert ElementTree.parse(tmp_path / file).getroot().tag.endswith("svg")
    assert benchmarks("render") == (0, blocks)


@pytest.mark.usefixtures("commands")
def test_the_whole_27b_fits_the_small_cards(benchmarks, monkeypatch):
    monkeypatch.setattr(synthetic, "LAYERS_27B", 64)
    monkeypatch.setattr(IdleDevice, "memory", 80 << 30)
    code, blocks = benchmarks("--only", "fit")
    rows = re.findall(r"--max-context (\d+)` \| (\S+) \| (\S+) \| (\S+) \|", blocks["fit"])
    assert (code, [(context, free, prompt) for context, free, _, prompt in rows]) == (
        0,
        [("4096", "15.40", "4,032"), ("262208", "23.00", "262,144")],
    )
    assert all(14 < float(held) < float(free) for _, free, held, _ in rows)


@pytest.mark.slow
@pytest.mark.usefixtures("commands")
def test_whole_models_are_offloaded_on_cards_that_are_too_small(benchmarks, monkeypatch):
    for name, layers in (("LAYERS_27B", 64), ("LAYERS_35B", 40)):
        monkeypatch.setattr(synthetic, name, layers)
    monkeypatch.setattr(IdleDevice, "memory", 80 << 30)
    monkeypatch.setattr("ninfer_cli.engine.load.backends.free_host_bytes", lambda: 32 << 30)
    monkeypatch.setattr(offload, "REPEAT", 2)
    code, blocks = benchmarks("--only", "offload-7,offload-dense")
    assert code == 0
    assert re.search(r"\| 35B-A3B \| 7.2 \| 18% of the experts \|", blocks["offload"])
    assert re.search(r"\| 27B \| 11.2 \| all but 6.\d GiB \|", blocks["offload"])


def test_the_skewed_store_zeros_only_the_rows_of_the_other_experts():
    artifact = random_artifact(MOE_CONFIG)
    skewed = Artifact(artifact.path, artifact.directory, offload.SkewedStore(artifact, 4))
    for name, rows, kept in (("router", 6, 4), ("shared_score", 1, 1)):
        plain, changed = (
            each.parameter(f"text/layers/1/moe/{name}", (rows, 128)).decode() for each in (artifact, skewed)
        )
        assert (changed[:kept] == plain[:kept]).all()
        assert not changed[kept:].any()


def test_a_failing_section_loses_neither_the_others_nor_its_earlier_figures(benchmarks, commands, tmp_path):
    assert benchmarks("measure", "--only", "tier86")[0] == 0
    commands.add("86")
    code, blocks = benchmarks("--only", "tier86,tier75")
    results = Results.read(tmp_path / "results.json")
    assert (code, list(results.sections), results.failures) == (1, ["tier86", "tier75"], {"tier86": "the GPU failed"})
    assert [name for name, text in blocks.items() if text != NOT_MEASURED] == ["tiers"]
    commands.clear()
    assert benchmarks("measure", "--only", "tier86")[0] == 0
    assert not Results.read(tmp_path / "results.json").failures


@pytest.mark.usefixtures("tiny_file")
def test_a_start_that_fails_is_reported_with_its_error_and_leaves_no_file(benchmarks, monkeypatch, tmp_path):
    monkeypatch.setattr(start, "NINFER", (sys.executable, "-c", "raise SystemExit('no driver')"))
    assert benchmarks("measure", "--only", "start", "--folder", str(tmp_path))[0] == 1
    assert Results.read(tmp_path / "results.json").failures["start"].endswith("exited with 1:\nno driver")
    assert sorted(os.listdir(tmp_path)) == ["performance.md", "results.json"]


@pytest.mark.usefixtures("commands", "tiny_file")
def test_a_server_that_fails_is_reported_with_the_end_of_its_log(benchmarks, monkeypatch, tmp_path):
    monkeypatch.setattr(Harness, "run_json", lambda *arguments: {})
    monkeypatch.setattr(server, "NINFER", (sys.executable, "-c", "raise SystemExit('no driver')"))
    assert benchmarks("measure", "--only", "server")[0] == 1
    assert re.search(r"exited with 1\n.*\nno driver$", Results.read(tmp_path / "results.json").failures["server"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("No markers.", "needs pairs of markers"),
        ("<!-- benchmarks:speed --> Prose. <!-- benchmarks:start --><!-- /benchmarks -->", "needs pairs of markers"),
        ("<!-- benchmarks:sped --><!-- /benchmarks -->", "asks for the block 'sped'"),
    ],
)
def test_a_page_with_bad_markers_is_left_alone(benchmarks, tmp_path, capsys, text, words):
    Results().write(tmp_path / "results.json")
    (tmp_path / "performance.md").write_text(text)
    assert benchmarks("render")[0] == 1
    assert words in capsys.readouterr().err
    assert (tmp_path / "performance.md").read_text() == text

"""`ninfer bench --spec`, by a clock that counts passes."""

import json
from functools import partial

import pytest

from ninfer_cli.artifact import synthetic
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.evaluate.bench import run as bench
from ninfer_cli.evaluate.bench import timing
from tests.golden.models import CONFIGS
from tests.support.json_keys import json_keys
from tests.support.random_models import random_artifact
from tests.support.scripted import ScriptedBackend
from tests.support.terminal import Terminal

STEP_SECONDS, ROUND_SECONDS = 0.004, 0.005
CASES = "--synthetic tiny --prompt-tokens 20 --depth 60 --new-tokens 8 --repeat 2 --ngram-draft-tokens 0"


@pytest.fixture
def ninfer_bench(monkeypatch, capsys):
    now, terminal = [0.0], Terminal(monkeypatch, capsys)

    class Timed(ScriptedBackend):
        def submit(self, batch):
            now[0] += STEP_SECONDS
            return super().submit(batch)

        def verify(self, batch):
            now[0] += ROUND_SECONDS
            return super().verify(batch)

    def tiny(name, drafters):
        return random_artifact({**CONFIGS["qwen35"], "vocab_size": 512}, drafters=drafters)

    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    monkeypatch.setattr(bench, "Runtime", partial(Runtime, make_backend=Timed))
    monkeypatch.setattr(synthetic, "synthetic_artifact", tiny)

    def run(flags, accuracy):
        Timed.accuracy = accuracy
        code, out, err = terminal.run("bench", *CASES.split(), *flags.split())
        assert code == 0, err
        return out

    return run


@pytest.mark.parametrize("accuracy", [0, 1])
@pytest.mark.parametrize(("spec", "drafts", "published"), [("mtp", 3, 2.75), ("dflash2", 7, 3.5)])
def test_a_round_costs_the_same_whatever_is_accepted(ninfer_bench, spec, drafts, published, accuracy):
    report = json.loads(ninfer_bench(f"--spec {spec} --batch 1,8 --json", accuracy))
    plain = [rate["tokens_per_second"] for rate in report["rates"][1:]]
    assert plain == pytest.approx([1 / STEP_SECONDS, 8 / STEP_SECONDS])
    speculation = report["speculation"]
    assert (speculation["method"]["drafter"], speculation["method"]["proposal_head"]) == (spec, True)
    assert speculation["memory"]["weights"] > report["memory"]["weights"] or not report["memory"]["weights"]
    assert speculation["prefills"][0]["tokens_per_second"] == pytest.approx(20 / STEP_SECONDS)
    for batch, cost in zip((1, 8), speculation["rounds"], strict=True):
        assert [cost["seconds"], cost["plain_steps"]] == pytest.approx([ROUND_SECONDS, 1.25])
        assert (cost["drafted_per_round"], cost["accepted_per_round"]) == (drafts, drafts * accuracy)
        assert cost["tokens_per_second"] == pytest.approx(batch * (1 + drafts * accuracy) / ROUND_SECONDS)
        assert cost["speedup"] == pytest.approx((1 + drafts * accuracy) / 1.25)
        assert cost["projection"]["tokens_per_second"] == pytest.approx(batch * published / ROUND_SECONDS)


def test_an_assumed_acceptance_is_labelled_a_projection(ninfer_bench):
    lines = [" ".join(line.split()) for line in ninfer_bench("--spec mtp", 0).splitlines()]
    assert "with mtp: 3 drafts, the proposal head" in lines
    assert "decode after 60 tokens 5.00 4.00 1.25 3.00 0.00 200.0 80.0%" in lines
    [line] = (line for line in lines if "550.0" in line)
    assert line.startswith("projection, not measured")


@pytest.mark.parametrize("flags", ["--spec mtp --draft-tokens 4", "--spec dflash2 --batch 16", "--spec dflash"])
def test_rounds_unlike_the_published_ones_get_no_projection(ninfer_bench, flags):
    assert "projection" not in ninfer_bench(flags, 0)


def test_the_report_keeps_its_keys(ninfer_bench):
    rate, memory = "batch depth kind limit seconds tokens tokens_per_second", "held kv state weights"
    assert json_keys(json.loads(ninfer_bench("--spec mtp --json", 1))) == {
        "": "breakdowns ceilings kv_dtype load_seconds memory model prefill_chunk processor random_weights rates "
        "schema_version speculation",
        "/memory": memory,
        "/rates": rate,
        "/speculation": "memory method prefills rounds",
        "/speculation/memory": memory,
        "/speculation/method": "adaptive automatic copies drafter drafts min_match proposal_head",
        "/speculation/prefills": rate,
        "/speculation/rounds": "accepted_per_round batch depth drafted_per_round plain_seconds plain_steps projection "
        "runs seconds speedup tokens_per_second",
        "/speculation/rounds/projection": "assumed_tokens_per_round tokens_per_second",
        "/speculation/rounds/runs": "accepted drafted rounds seconds tokens",
    }

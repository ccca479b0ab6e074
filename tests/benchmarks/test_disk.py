"""`python -m benchmarks measure --only disk`, on the CPU and a small model."""

import json
import os

import pytest

from benchmarks import disk
from benchmarks.__main__ import main
from benchmarks.harness import Harness
from tests.golden.models import seeded_artifact


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's counts of what a process reads")
@pytest.mark.usefixtures("folder")
def test_it_times_a_prefill_and_two_restores_of_one_answer(tmp_path, monkeypatch, capsys):
    for name, value in {"BACKEND": "cpu", "TOKENS": 128, "ANSWER_TOKENS": 4}.items():
        monkeypatch.setattr(disk, name, value)
    monkeypatch.setattr(disk, "synthetic_artifact", lambda name: seeded_artifact("qwen35"))
    monkeypatch.setattr(Harness, "run_json", lambda *arguments: disk.measure_disk())
    assert main(["measure", "--only", "disk", "--results", str(tmp_path / "results.json")]) == 0
    section = json.loads((tmp_path / "results.json").read_text())["sections"]["disk"]
    assert (list(section["first_tokens"]), section["same_answer"]) == (["prefill", "page cache", "cold disk"], True)
    assert section["stored_bytes"] > 128 * 2 * 2 * 256 * 4
    assert "cold disk" in capsys.readouterr().err

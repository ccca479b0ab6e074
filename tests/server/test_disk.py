"""`ninfer serve --disk-kv-path`: its flags, and processes that are stopped or killed."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import silent
from ninfer_cli.cli.app import dispatch
from ninfer_cli.cli.commands import serve_process
from ninfer_cli.engine.options import DiskOptions
from tests.engine.cache.disk.runtimes import files
from tests.engine.cache.prompts import text
from tests.golden.models import CONFIGS
from tests.support.random_models import random_artifact
from tests.support.waiting import PATIENCE_SECONDS, eventually

PATIENT = """
from ninfer_cli.engine.cache.disk import backlog
from ninfer_cli.engine.cache.disk import tier
backlog.DELAY_SECONDS, tier.RESTORE_SECONDS = 0, 60
"""
HANG_IN_THE_SECOND_WRITE = """
import sys, threading
from ninfer_cli.engine.cache.disk import writer
real, blocks = writer.write_page, set()
def write_page(file, pieces):
    blocks.add(file.name)
    if len(blocks) == 3 and file.tell() > 1000:
        print("hanging", file=sys.stderr, flush=True)
        threading.Event().wait()
    return real(file, pieces)
writer.write_page = write_page
"""


@pytest.fixture
def chosen(monkeypatch):
    def chosen(line):
        given = []
        monkeypatch.setattr(serve_process, "serve", given.append)
        assert dispatch("ninfer-serve", ["model", *line.split()]) == 0
        return given[0].runtime.disk

    return chosen


def test_the_flags_and_the_notice_that_nothing_is_read(chosen, capsys):
    assert chosen("") is None
    assert chosen("--disk-kv-path ~/kv --disk-kv-gib 0.5 --disk-kv-restore") == DiskOptions(
        Path.home() / "kv", 0.5, True
    )
    assert capsys.readouterr().err == ""
    assert chosen("--disk-kv-path kv") == DiskOptions(Path("kv"), 64, False)
    assert "add --disk-kv-restore" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--disk-kv-restore", "need --disk-kv-path"),
        ("--disk-kv-gib 1", "need --disk-kv-path"),
        ("--disk-kv-path kv --no-prefix-reuse", "contradicts"),
        *((f"--disk-kv-path kv --disk-kv-gib {gib}", "must be a number above 0") for gib in ("0", "-1", "nan", "inf")),
    ],
)
def test_mistakes_are_named(chosen, line, complaint):
    with pytest.raises(NinferError, match=complaint):
        chosen(line)


@contextmanager
def serving(model, folder, prelude=""):
    program = f"{PATIENT}{prelude}\nfrom ninfer_cli.cli import main\nmain()"
    flags = "--port 0 --backend cpu --max-context 1024 --kv-headroom-mib 0 --host-cache-mib 0 --disk-kv-restore"
    command = [sys.executable, "-c", program, "serve", str(model), *flags.split(), "--disk-kv-path", str(folder)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NINFER_")}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2] / "src")
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            [url] = re.findall(r"http://[\d.:]+\d", next(line for line in process.stderr if "serving" in line))
            with httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False, verify=False) as client:
                yield process, client
        finally:
            process.kill()


def complete(client, prompt):
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    reply = client.post("/v1/completions", json=body).json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["text"]


@pytest.mark.slow
def test_a_kill_during_a_write_costs_only_that_entry_and_a_stop_costs_nothing(tmp_path):
    model, folder = tmp_path / "model.ninfer", tmp_path / "kv"
    write_artifact(
        random_artifact(CONFIGS["qwen35"] | {"vocab_size": 512, "max_position_embeddings": 1024}), model, silent
    )
    safe, lost = text(600, 0), text(600, 1)
    with serving(model, folder, HANG_IN_THE_SECOND_WRITE) as (process, client):
        _, expected = complete(client, safe)
        eventually(lambda: list(folder.glob("*/*.entry")))  # No request wakes the engine meanwhile.
        whole = set(files(folder))
        _, expected_lost = complete(client, lost)
        assert any("hanging" in line for line in process.stderr)
        assert complete(client, safe) == (599, expected)
        process.send_signal(signal.SIGKILL)
    rubbish = set(files(folder)) - whole
    assert rubbish

    with serving(model, folder) as (process, client):
        assert [complete(client, prompt) for prompt in (safe, lost)] == [(599, expected), (0, expected_lost)]
        assert "ninfer:disk_restored_tokens_total 599.0" in client.get("/metrics").text
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 0
    assert not rubbish & set(files(folder))

    with serving(model, folder) as (process, client):
        assert complete(client, lost) == (599, expected_lost)
        assert client.get("/stats").json()["occupancy"]["disk_failures"] == 0

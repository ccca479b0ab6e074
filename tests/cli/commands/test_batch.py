"""`ninfer batch` on a small random model."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse

from ninfer_cli import Engine
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.server.options import ServerOptions
from tests.support.embedders import write_embedder
from tests.support.waiting import PATIENCE_SECONDS, eventually
from tests.text.samples import endless_model

FLAGS = ["--backend", "cpu", "--max-context", "256", "--greedy", "--no-thinking", "--default-max-tokens", "4"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "endless.ninfer"
    write_artifact(endless_model(), path)
    return path


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("sys.setswitchinterval", lambda seconds: None)
    return tmp_path


def write_requests(folder, count):
    bodies = [{"messages": [{"role": "user", "content": f"Count to {number}"}]} for number in range(count)]
    lines = ({"custom_id": str(at), "url": "/v1/chat/completions", "body": body} for at, body in enumerate(bodies))
    (folder / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return bodies


def test_flags_are_defaults_and_only_the_same_setup_resumes(ninfer, folder, path):
    bodies = write_requests(folder, 3)
    summary = json.loads(ninfer.succeeds("batch", path, "in.jsonl", "out.jsonl", *FLAGS, "--json"))
    assert (summary["succeeded"], summary["completion_tokens"]) == (3, 12)
    output = (folder / "out.jsonl").read_text()
    texts = [json.loads(line)["response"]["body"]["choices"][0]["message"]["content"] for line in output.splitlines()]
    with Engine(path, "cpu", max_context=256) as engine:
        assert texts == [
            engine.generate(body["messages"], greedy=True, thinking=False, max_new=4).read() for body in bodies
        ]

    copy = shutil.copy(path, folder / "copy.ninfer")
    code, _, log = ninfer.run("batch", copy, "in.jsonl", "out.jsonl", *FLAGS, "--max-concurrency", 2)
    assert (code, log.splitlines()[-1]) == (0, "ninfer: 3 of 3 lines succeeded")
    assert "another model" in ninfer.fails("batch", path, "in.jsonl", "out.jsonl", *FLAGS, "--seed", 0)
    data = path.read_bytes()
    copy.write_bytes(data[: len(data) // 2] + bytes(len(data) // 20) + data[len(data) // 2 + len(data) // 20 :])
    assert "another model" in ninfer.fails("batch", copy, "in.jsonl", "out.jsonl", *FLAGS)
    assert (folder / "out.jsonl").read_text() == output

    with (folder / "in.jsonl").open("a") as file:
        file.write("oops\n")
    code, _, log = ninfer.run("batch", path, "in.jsonl", "out.jsonl", *FLAGS)
    assert code == 3
    assert "warning: line 4 is not valid JSON" in log


def test_embeddings_that_overfill_the_queue_are_those_of_single_inputs(ninfer, folder, monkeypatch):
    monkeypatch.setenv("NINFER_MODEL_DIR", str(folder / "models"))
    monkeypatch.setattr("ninfer_cli.cli.commands.batch.ServerOptions", partial(ServerOptions, max_pending_requests=2))
    write_embedder(folder / "embedder")
    texts = ["A cat.", "Köln", "one two three", "?"]
    inputs = [*texts, *[texts] * 6]
    lines = ({"custom_id": str(at), "url": "/v1/embeddings", "body": {"input": one}} for at, one in enumerate(inputs))
    (folder / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    ninfer.succeeds("batch", "./embedder:bf16", "in.jsonl", "out.jsonl", "--backend", "cpu", "--max-concurrency", 2)
    bodies = [json.loads(line)["response"]["body"] for line in (folder / "out.jsonl").read_text().splitlines()]
    vectors = [[entry.embedding for entry in CreateEmbeddingResponse.model_validate(body).data] for body in bodies]
    assert np.shape(vectors[4:]) == (6, 4, 128)
    assert np.abs(np.subtract(vectors[4:], np.concatenate(vectors[:4]))).max() <= 1e-5


def test_a_mistake_leaves_no_output(ninfer, folder, path):
    assert "there is no file in.jsonl" in ninfer.fails("batch", path, "in.jsonl", "out.jsonl")
    write_requests(folder, 1)
    assert "absent.ninfer" in ninfer.fails("batch", "absent.ninfer", "in.jsonl", "out.jsonl")
    assert "not a regular file" in ninfer.fails("batch", path, "in.jsonl", "-")
    assert "cannot write no/out.jsonl" in ninfer.fails("batch", path, "in.jsonl", "no/out.jsonl")
    assert os.listdir(folder) == ["in.jsonl"]


@pytest.mark.slow
def test_a_process_resumes_after_ctrl_c_and_after_a_kill(folder, path):
    write_requests(folder, 300)
    command = [sys.executable, "-m", "ninfer_cli", "batch", path, "in.jsonl", "out.jsonl", *FLAGS]
    options = {"stderr": subprocess.PIPE, "text": True, "env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}}
    output, kept = folder / "out.jsonl", set()
    output.touch()
    for number, code in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        with subprocess.Popen(
            command, preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL), **options
        ) as process:
            eventually(lambda: output.read_bytes().count(b"\n") > len(kept) + 5)
            process.send_signal(number)
            log = process.communicate(timeout=PATIENCE_SECONDS)[1]
        assert (process.returncode, "Traceback" in log) == (code, False), log
        kept.update(output.read_text().split("\n")[:-1])
    subprocess.run(command, check=True, **options)
    lines = output.read_text().splitlines()
    assert kept < set(lines)
    assert [(one["custom_id"], one["error"]) for one in map(json.loads, lines)] == [(str(n), None) for n in range(300)]

"""The image's entry point, run without an image."""

import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest

import ninfer_cli
from ninfer_cli.artifact.hub.catalogue import Published
from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli import UsageError
from ninfer_cli.cli.commands import serve_process
from ninfer_cli.cli.docker_entry import start
from tests.server.support.served import HELLO
from tests.support.mock_hub import COMMIT, REPOSITORY, as_the_hub
from tests.support.waiting import PATIENCE_SECONDS

pytestmark = pytest.mark.usefixtures("own_surroundings")

DOCKERFILE = Path(__file__).parents[2] / "Dockerfile"


def from_dockerfile(instruction):
    """Its command, with this Python and without tini."""
    words = json.loads(re.search(rf"^{instruction} .*?(\[.*\])$", DOCKERFILE.read_text(), re.MULTILINE)[1])
    return [sys.executable, *words[words.index("python") + 1 :]]


@pytest.mark.parametrize(
    ("line", "environment", "expected"),
    [
        ("", {}, {"model": "qwen38-27b", "host": "0.0.0.0", "port": 8080, "kv_dtype": "rk4v4"}),
        ("run --port 9", {}, {"model": "qwen38-27b", "port": 9, "gdn_state_fp16": True}),
        ("run qwen38-27b c8 --max-concurrency 2", {}, {"max_context": 8192, "slots": 2}),
        ("run /models/qwen3_6_35b_a3b.ninfer", {}, {"mtp_experts_q4": True}),
        ("run qwen38-27b", {"MODEL": "my.ninfer", "VISION": "off"}, {"model": "my.ninfer", "vision": None}),
        ("run qwen36-27b", {"CONTEXT": "999"}, {"model": "qwen36-27b", "kv_dtype": "bf16", "max_context": 999}),
        ("serve m", {"PORT": "tcp://10.0.0.1:8080"}, {"host": "0.0.0.0", "port": 8080, "kv_dtype": "bf16"}),
        ("serve m", {"HOST": "::", "PORT": "9"}, {"host": "::", "port": 9}),
        ("serve m --host localhost", {"HOST": "::"}, {"host": "localhost"}),
        ("ninfer serve m", {}, {"host": "0.0.0.0"}),
    ],
)
def test_what_is_served(monkeypatch, line, environment, expected):
    found = {}

    def serve(setup):
        model, runtime, server = setup.model, setup.runtime, setup.options
        found.update({"model": model, **vars(runtime), **vars(runtime.numerics), **vars(server)})

    monkeypatch.setattr(serve_process, "serve", serve)
    for name, value in environment.items():
        monkeypatch.setenv(f"NINFER_{name}", value)
    assert start(line.split()) == 0
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "kind", "complaint"),
    [
        ("bash", UsageError, "no command 'bash'"),
        ("run a b c", UsageError, "unexpected argument 'c'"),
        ("run qwen38-27b fast", NinferError, "choose one of tuned, int8, c8"),
        ("run qwen36-27b --host 127.0.0.1 --port 0", NinferError, "ninfer download qwen36-27b"),
        ("calibrate --repeat 1", UsageError, "--repeat"),
    ],
)
def test_mistakes_are_named(line, kind, complaint):
    with pytest.raises(kind, match=complaint):
        start(line.split())


def test_the_commands_that_do_not_serve(tmp_path, capsys):
    (tmp_path / "text").write_text("A few words to score.")
    for line, output in (
        ("--help", "run [MODEL [PROFILE]]"),
        ("--version", ninfer_cli.__version__),
        ("ninfer qwen38-27b --prompt Hi --max-new 2 --max-context 64 --backend cpu", "generated tokens"),
        ("perplexity qwen38-27b --text text --backend cpu", "overall"),
        ("calibrate --help", "--margin"),
    ):
        assert start(line.split()) == 0
        assert output in "".join(capsys.readouterr())
    assert start(["health"]) == 0


def test_download_fills_the_model_folder(monkeypatch, tmp_path):
    entry = Published(REPOSITORY, COMMIT, "a.ninfer", 4, hashlib.sha256(b"data").hexdigest())
    monkeypatch.setattr("ninfer_cli.artifact.hub.catalogue.catalogue", lambda: {"a": entry})
    with as_the_hub(monkeypatch, tmp_path) as hub:
        hub.files["a.ninfer"] = b"data"
        assert start(["download", "a"]) == 0
    assert Path(os.environ["NINFER_MODEL_DIR"], "a.ninfer").read_bytes() == b"data"


def test_a_server_that_is_loading_is_not_healthy(monkeypatch):
    class Loading(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503, "model_loading")

    monkeypatch.setattr(serve_process, "serve", lambda *arguments: None)
    with HTTPServer(("127.0.0.1", 0), Loading) as server:
        start(["serve", "m", "--port", str(server.server_port)])
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(NinferError, match=r"(?s)not ready.*model_loading"):
            start(["health"])


def test_run_serves_is_healthy_and_stops_at_sigterm():
    with socket.socket() as reserved:  # Bound but not listening, it keeps the port for the server.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        environment = os.environ | {
            "PYTHONPATH": str(Path(ninfer_cli.__file__).parents[1]),
            "NINFER_HOST": "127.0.0.1",
            "NINFER_API_KEY": "key",
            "NINFER_CONTEXT": "256",
            "NINFER_CONCURRENCY": "1",
        }
        flags = f"--port {port} --backend cpu --kv-capacity 256 --host-cache-mib 0".split()
        command = [*from_dockerfile("ENTRYPOINT"), "run", "qwen38-27b", *flags]
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert any("serving" in line for line in process.stderr)
                assert subprocess.run(from_dockerfile("HEALTHCHECK"), env=environment).returncode == 0
                response = httpx.post(
                    f"http://127.0.0.1:{port}/v1/chat/completions",
                    json={"messages": HELLO, "max_tokens": 3, "ignore_eos": True},
                    headers={"x-api-key": "key"},
                    timeout=PATIENCE_SECONDS,
                    trust_env=False,
                )
                assert response.json()["usage"]["completion_tokens"] == 3
                process.terminate()
                assert process.stderr.read().endswith("ninfer: stopped\n")
                assert process.wait(PATIENCE_SECONDS) == 0
            finally:
                process.kill()
        with pytest.raises(NinferError, match=f"no server answers at 127.0.0.1:{port}"):
            start(["health"])

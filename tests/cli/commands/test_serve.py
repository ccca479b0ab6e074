"""`ninfer serve`: its flags and profiles, and the process from its start to its exit code."""

# ruff: noqa: F811

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from ninfer_cli.artifact.hub.catalogue import Published, catalogue
from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.app import dispatch
from ninfer_cli.cli.commands import serve_process
from ninfer_cli.cli.config import ninfer_compat
from ninfer_cli.cli.terminal.console import log
from ninfer_cli.engine.spec.config import Speculation
from tests.server.support.model_file import model  # noqa: F401
from tests.server.support.served import HELLO, events
from tests.support.waiting import PATIENCE_SECONDS, eventually

CHAT = "/v1/chat/completions"
STREAM = {"messages": HELLO, "stream": True, "ignore_eos": True}
LOSE_THE_GPU = """
from ninfer_cli.base.errors import GpuError
from ninfer_cli.engine.request.reply import Reply
def take(*arguments):
    raise GpuError("the GPU is lost")
Reply.take = take
"""
LOAD_FOR_EVER = """
import time
from ninfer_cli.engine.load import model
def load(artifact, options, tokenizer_size, progress):
    while True:
        progress("loading weights", 1, 2, "B")
        time.sleep(0.01)
model.Runtime = load
"""


@pytest.fixture(autouse=True)
def _own_surroundings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("NINFER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NINFER_MODEL_DIR", str(tmp_path))
    monkeypatch.setattr(log, "handlers", [])
    level = log.level
    yield
    log.setLevel(level)


@pytest.fixture
def flags(monkeypatch):
    """All the settings that a command line and an environment would start a server with."""

    def flags(line, **environment):
        found = {}

        def serve(setup):
            model, runtime, server = setup.model, setup.runtime, setup.options
            found.update({"model": model, **vars(runtime), **vars(runtime.numerics), **vars(server), **server.defaults})

        monkeypatch.setattr(serve_process, "serve", serve)
        for name, value in environment.items():
            monkeypatch.setenv(f"NINFER_{name}", value)
        assert dispatch("ninfer-serve", line.split()) == 0
        return found

    return flags


@pytest.mark.parametrize(
    ("line", "environment", "expected"),
    [
        ("m", {}, {"host": "127.0.0.1", "port": 8080, "slots": None, "prefix_cache": True, "seed": None}),
        ("m", {"PORT": "tcp://service", "MODEL": "other"}, {"port": 8080, "model": "m"}),
        ("", {"MODEL": "m", "API_KEY": "k"}, {"model": "m", "api_key": "k"}),
        ("m --no-prefix-reuse --no-webui --max-concurrency 9", {}, {"prefix_cache": False, "webui": False, "slots": 9}),
        ("m --allow-host A.example:80 --allow-host b.x,c.x", {}, {"allowed_hosts": ("a.example", "b.x", "c.x")}),
        ("qwen38-27b --profile c8", {"ALLOW_HOST": "a.x, b.x"}, {"allowed_hosts": ("a.x", "b.x")}),
        ("m --host-kv-mib 100 --host-state-slots 2", {}, {"host_cache_mib": 394}),
        ("m --default-max-tokens 5 --top-k 99 --no-thinking", {}, {"max_new": 5, "top_k": 99, "thinking": False}),
        ("m --preserve-thinking", {}, {"template_variables": {"preserve_thinking": True}}),
        ("m --spec none --models-max 1", {"DEVICE_STALL_SECONDS": "0"}, {"stall_seconds": 0}),
        ("qwen38-27b --profile tuned", {"SPEC": "none"}, {"kv_dtype": "rk4v4", "max_context": None, "slots": None}),
        ("qwen38-27b --profile tuned", {}, {"gdn_state_fp16": True, "embedding_bits": 4, "lm_head_bits": None}),
        ("qwen38-27b --profile tuned --embedding-q6 --lm-head-q4", {}, {"embedding_bits": 6, "lm_head_bits": 4}),
        (
            "qwen36-35b-a3b --profile tuned",
            {},
            {"mtp_experts_q4": True, "speculation": Speculation("mtp", adaptive=True)},
        ),
        ("m --kv-dtype rk4v4-e8 --rope-yarn", {}, {"kv_dtype": "rk4v4", "rope_yarn": True, "rope_yarn_factor": 1}),
        ("m --kv-dtype bf16p --rope-yarn-factor 2.5", {}, {"kv_dtype": "bf16", "rope_yarn_factor": 2.5}),
        ("qwen38-27b --profile tuned", {"SPEC": "none"}, {"speculation": None}),
        ("qwen38-27b --profile tuned", {}, {"speculation": Speculation("dflash2", adaptive=True)}),
        ("qwen38-27b --profile tuned", {"SPEC": "mtp"}, {"speculation": Speculation("mtp", adaptive=True)}),
        ("qwen38-27b --profile c8", {"DRAFT_TOKENS": "5"}, {"speculation": Speculation("mtp", 5)}),
        ("qwen38-27b --profile int8 --spec none", {"DRAFT_TOKENS": "5"}, {"speculation": None}),
        ("some/qwen3_8_27b.ninfer --profile c8", {}, {"slots": 8, "max_context": 8192}),
        (
            "qwen38-27b --profile int8 --port 2",
            {"MODEL": "mine.ninfer", "PORT": "1", "CONTEXT": "99999", "VISION": "off"},
            {"model": "mine.ninfer", "port": 2, "max_context": 99_999, "slots": 1},
        ),
    ],
)
def test_flags_profiles_and_overrides(flags, line, environment, expected):
    found = flags(line, **environment)
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "environment", "complaint"),
    [
        ("m --synthetic qwen38-27b", {}, "give either a MODEL"),
        ("--synthetic=", {}, "name is empty"),
        ("m --temperature 3", {}, "temperature must be"),
        ("m --port 70000", {}, "--port"),
        ("m --max-concurrency 0", {}, "from 1 to"),
        ("m --allow-host https://a.example", {}, "--allow-host takes names"),
        ("m --allow-host *", {}, "--allow-host takes names"),
        ("m --api-key=", {}, "must not be empty"),
        ("m --no-prefix-reuse --host-cache-mib 1", {}, "contradicts"),
        ("m --host-cache-mib 1 --host-kv-mib 1", {}, "contradicts"),
        ("m --slot-save-path x", {}, "--slot-save-path x needs saving slots by name"),
        ("m --models-dir x", {}, "--models-dir is for several models"),
        ("m --models-max 2", {}, "--models-max is for several models"),
        ("--models-dir absent", {}, "absent is no folder"),
        ("--model-id x", {}, "--model-id needs a MODEL"),
        ("--replicas 2", {}, "--replicas needs a MODEL"),
        ("m --replicas 2 --unload-idle-seconds 9", {}, "contradicts"),
        ("--unload-idle-seconds nan", {}, "--unload-idle-seconds must be"),
        ("--sleep-idle-seconds 9", {}, "needs suspending a model"),
        ("m", {"DEVICE_STALL_SECONDS": "nan"}, "NINFER_DEVICE_STALL_SECONDS must be"),
        ("m --profile tuned", {}, "--profile is for qwen38-27b"),
        ("qwen38-27b --profile fast", {}, "choose one of tuned, int8, c8"),
        ("qwen38-27b --profile tuned", {"SPEC": "eagle"}, "NINFER_SPEC: .*'mtp', 'dflash'"),
        ("m --replicas 0", {}, "--replicas"),
        ("m --ray-address auto", {}, "--ray-address needs --replicas"),
        ("m --spec none --adaptive-mtp", {}, "--spec none contradicts --adaptive-mtp"),
        ("qwen38-27b --profile tuned", {"CONTEXT": "big"}, "NINFER_CONTEXT: .*--max-context"),
    ],
)
def test_mistakes_are_named(flags, line, environment, complaint):
    with pytest.raises(NinferError, match=complaint):
        flags(line, **environment)


def test_a_config_file_stands_between_the_profile_and_the_command_line(flags, tmp_path):
    (tmp_path / "a.conf").write_text("model = qwen38-27b\nprofile = c8\nmax-concurrency = 3\nport = 1\ncors = true")
    found = flags(f"--config {tmp_path / 'a.conf'} --port 2")
    assert [found[name] for name in ("slots", "port", "cors", "prefill_chunk")] == [3, 2, True, 512]


def test_a_config_file_lists_hosts(flags, tmp_path):
    (tmp_path / "a.conf").write_text("allow-host = a.example\nallow-host = b.example")
    assert flags(f"m --config {tmp_path / 'a.conf'}")["allowed_hosts"] == ("a.example", "b.example")


def test_profiles_need_no_notice_and_tuning_flags_get_one_each(flags, capsys):
    for name, entry in catalogue().items():
        for profile in entry.profiles if isinstance(entry, Published) else ():
            flags(f"{name} --profile {profile}")
    assert capsys.readouterr().err == ""
    tuning = {name: flag for name, flag in ninfer_compat.SERVER_FLAGS.items() if not flag.missing}
    flags(" ".join(["m", *(f"--{name}{' 1' * flag.takes_value}" for name, flag in tuning.items())]))
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == [f"--{name}" for name in tuning]


def test_a_start_that_cannot_work_says_why(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for arguments, complaint in (
            (f"--port {port}", f"port {port} is in use"),
            (f"--port 0 --webui-dir {tmp_path}", "no index.html"),
            (f"--port 0 --request-log-jsonl {tmp_path}", "cannot write the request log"),
            ("--port 0", "there is no model 'absent'"),
        ):
            with pytest.raises(NinferError, match=complaint):
                dispatch("ninfer", ["serve", "absent", *arguments.split()])


@pytest.fixture
def start(model):
    """Starts a process after running `prelude` in it. Gives the process and a client."""
    with ExitStack() as started:

        def start(prelude="", until="serving"):
            program = f"{prelude}\nfrom ninfer_cli.cli import main\nmain()"
            arguments = f"serve {model} --port 0 --backend cpu --max-concurrency 2 --kv-headroom-mib 0".split()
            environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3] / "src")}
            command = [sys.executable, "-c", program, *arguments, "--host-cache-mib", "0"]
            process = started.enter_context(subprocess.Popen(command, env=environment, stderr=-1, text=True))
            started.callback(process.kill)
            [url] = re.findall(r"http://[\d.:]+\d", read_until(process, until))
            client = httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False, verify=False)
            return process, started.enter_context(client)

        yield start


def read_until(process, words):
    read = []
    for line in process.stderr:
        if words in line:
            return line
        read.append(line)
    raise AssertionError("".join(read))


def ending(process):
    lines = process.stderr.read().splitlines()
    assert all(line.startswith("ninfer: ") for line in lines), lines
    return process.wait(PATIENCE_SECONDS), lines[-1]


def test_one_ctrl_c_spares_open_requests_and_sigterm_ends_them_cleanly(start):
    process, client = start()
    with client.stream("POST", CHAT, json=STREAM) as response:
        process.send_signal(signal.SIGINT)
        read_until(process, "Ctrl-C again")
        assert client.get("/health").json()["status"] == "ok"
        process.terminate()
        assert events(response.read().decode())[-1][1]["error"]["code"] == "server_shutting_down"
    assert ending(process) == (0, "ninfer: stopped")


def test_ctrl_c_stops_a_load(start):
    process, client = start(LOAD_FOR_EVER, until="listening")
    eventually(lambda: "loading weights" in client.get("/health").text)
    process.send_signal(signal.SIGINT)
    assert ending(process) == (0, "ninfer: stopped")


def test_a_lost_gpu_is_exit_2(start):
    process, client = start(LOSE_THE_GPU)
    response = client.post(CHAT, content=json.dumps({"messages": HELLO}))
    assert (response.status_code, response.json()["error"]["code"]) == (503, "engine_failed")
    assert ending(process) == (2, "ninfer: error: the GPU is lost")


@pytest.mark.parametrize(
    "prelude", ["", "import os\nheld = [os.dup(2) for _ in range(200)]"], ids=["connections", "other files"]
)
def test_more_silent_connections_than_files_lock_nobody_out(start, prelude):
    process, client = start(f"import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))\n{prelude}")
    beginnings = b"", b"GET /he", b"POST /tokenize HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n{"
    with ExitStack() as held:
        for index in range(60 if prelude else 300):
            connection = held.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port)))
            connection.sendall(beginnings[index % 3])
        assert client.post(CHAT, json={"messages": HELLO, "max_tokens": 1}).status_code == 200
        process.terminate()
        lines = process.stderr.read().splitlines()
    assert [line for line in lines if not line.startswith("ninfer: ")] == []
    assert sum("ulimit -n" in line for line in lines) == 1

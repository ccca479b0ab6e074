"""`ninfer serve --replicas` on Ray clusters that these tests start, on this machine's CPU."""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
import pytest

from ninfer_cli.server.http.access import is_loopback
from tests.server.support.model_file import model  # noqa: F401
from tests.server.support.served import HELLO, events
from tests.support import waiting

pytestmark = pytest.mark.ray

PATIENCE_SECONDS = 180
ROOT = Path(__file__).parents[3]
CHAT = "/v1/chat/completions"
SYSTEM = "Answer with care. " * 30
SERVE = "from ninfer_cli.cli import main; main()"
SERVE_FRAGILE = f"""
from ninfer_cli.cli.commands import serve_process
from tests.server.support.replicas import fragile_load
serve_process.load_for_server = fragile_load
{SERVE}
"""
CLUSTER = """
import sys
from ninfer_cli.server.replicas.cluster import connected
with connected(None, 2, False, print):
    import ray
    from ray import serve
    serve.start(proxy_location="Disabled")
    serve.run(serve.deployment(lambda: 0, name="other", ray_actor_options={"num_cpus": 0}).bind(), name="other")
    print(ray.get_runtime_context().gcs_address, flush=True)
    for _ in sys.stdin:
        print(*sorted(serve.status().applications), flush=True)
"""


def eventually(probe):
    return waiting.eventually(probe, lambda: time.sleep(0.1), PATIENCE_SECONDS)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Program:
    """A Python process of ours. Closing it ends all that it started."""

    def __init__(self, program, arguments=(), **environment):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NINFER_", "RAY_"))}
        environment |= {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "src"), str(ROOT), os.getenv("PYTHONPATH")]))
        }
        command, pipes = [sys.executable, "-c", program, *map(str, arguments)], subprocess.PIPE
        self.process = psutil.Popen(
            command, env=inherited | environment, stdin=pipes, stdout=pipes, stderr=pipes, text=True
        )
        self.lines, self._family = [], set()
        self._reader = threading.Thread(target=lambda: self.lines.extend(self.process.stderr), daemon=True)
        self._reader.start()

    def family(self):
        with suppress(psutil.NoSuchProcess):
            self._family |= set(self.process.children(recursive=True))
        return self._family

    def descendant(self, pid):
        [found] = [process for process in self.family() if process.pid == pid and alive(process)]
        return found

    def ending(self):
        code = self.process.wait(PATIENCE_SECONDS)
        self._reader.join(PATIENCE_SECONDS)
        assert all(line.startswith("ninfer: ") for line in self.lines), self.lines
        return code, self.lines[-1].strip()

    def folder(self):
        """That of the cluster that it runs, if any."""
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                for word in process.cmdline():
                    if word.startswith("--temp_dir="):
                        return Path(word.partition("=")[2])
        return None

    def close(self):
        folder = self.folder()
        for process in (self.process, *self.family()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        eventually(lambda: not any(map(alive, self._family)))
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


class Serving(Program):
    def __init__(self, model, *flags, program=SERVE, **environment):  # noqa: F811
        sizes = ["--max-concurrency", 4, "--kv-headroom-mib", 0, "--host-cache-mib", 0]
        super().__init__(program, ["serve", model, "--port", 0, "--backend", "cpu", *sizes, *flags], **environment)
        self.http = httpx.Client(timeout=PATIENCE_SECONDS, trust_env=False, headers={"x-api-key": "key"})

    def stats(self):
        return self.http.get("/stats").json()

    def ready(self, count):
        """The replicas, once so many are ready."""

        def probe():
            assert self.process.poll() is None, self.lines
            if not (found := re.search(r"listening on (.*)", "".join(self.lines))):
                return None
            self.url = self.http.base_url = found[1]
            replicas = self.stats().get("replicas", [])
            return [each["state"] for each in replicas if "capacity" in each] == ["ready"] * count and replicas

        return eventually(probe)

    @contextmanager
    def endless(self, text):
        body = {"messages": [{"role": "user", "content": text}], "stream": True, "ignore_eos": True}
        with self.http.stream("POST", CHAT, json=body) as response:
            yield response.raise_for_status()

    def clients(self):
        def client(library, kind, url):
            return kind(
                base_url=url, api_key="key", max_retries=0, http_client=library.DefaultHttpxClient(trust_env=False)
            )

        return client(openai, openai.OpenAI, f"{self.url}/v1"), client(anthropic, anthropic.Anthropic, self.url)

    def close(self):
        self.http.close()
        super().close()


@pytest.fixture
def started():
    with ExitStack() as stack:
        yield lambda program: stack.enter_context(closing(program))


def test_two_replicas_on_a_cluster_of_our_own(started, model, tmp_path):  # noqa: F811
    log, disk = tmp_path / "requests.jsonl", tmp_path / "disk"
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        flags = ["--replicas", 2, "--api-key", "key", "--request-log-jsonl", log, "--disk-kv-path", disk]
        served = started(Serving(model, *flags, RAY_ADDRESS=f"127.0.0.1:{decoy.getsockname()[1]}"))
        replicas = served.ready(2)
        decoy.setblocking(False)
        with pytest.raises(BlockingIOError):
            decoy.accept()
    check_privacy(served, replicas)
    check_second_turns(served)
    check_a_kill(served)

    family, folder = served.family(), served.folder()
    with served.endless("Until the end") as response:
        served.process.terminate()
        assert events(response.read().decode())[-1][1]["error"]["code"] == "server_shutting_down"
    assert served.ending() == (0, "ninfer: stopped")
    eventually(lambda: not any(map(alive, family)))
    assert not folder.exists()
    assert any(path.is_file() and path.stat().st_size > 4096 for path in disk.rglob("*"))
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert len({record["id"] for record in records}) == len(records)
    assert {record["error"] for record in records} >= {None, "replica_lost", "server_shutting_down"}


def check_privacy(served, replicas):
    import grpc

    exposed, commands = [], []
    for process in (served.process, *served.family()):
        with suppress(psutil.NoSuchProcess):
            commands += process.cmdline()
            for connection in process.net_connections():
                assert not connection.raddr or is_loopback(connection.raddr.ip)
                if connection.status == psutil.CONN_LISTEN and not is_loopback(connection.laddr.ip):
                    exposed.append((process.pid, connection.laddr.port))
    assert not any(word.endswith("dashboard.py") for word in commands)
    logs = {path.name for path in served.folder().glob("session_latest/logs/*")}
    assert logs & {"raylet.out", "dashboard.log"} == {"raylet.out"}
    for pid, port in exposed:
        assert pid in [each["pid"] for each in replicas]
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=PATIENCE_SECONDS)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def check_second_turns(served):
    client, claude = served.clients()

    def chat(turns):
        messages = [{"role": "system", "content": SYSTEM}, *turns]
        usage = client.chat.completions.create(model="m", messages=messages, max_tokens=4).usage
        return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens

    def message(turns):
        with claude.messages.stream(model="m", system=SYSTEM, messages=turns, max_tokens=4) as stream:
            usage = stream.get_final_message().usage
        cached = usage.cache_read_input_tokens
        return usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0), cached

    def question():
        return [{"role": "user", "content": secrets.token_hex(100)}]

    # The second turns come in the opposite order, so that taking turns would miss.
    firsts = [(ask, turns := question(), ask(turns)[0]) for ask in (chat, chat, message, message)]
    for ask, turns, length in reversed(firsts):
        assert ask([*turns, {"role": "assistant", "content": "Yes."}, *HELLO])[1] > length - 32
    for first in reversed([client.responses.create(input=question(), max_output_tokens=16) for _ in range(2)]):
        second = client.responses.create(input="More", previous_response_id=first.id, max_output_tokens=16)
        assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 32
        assert client.responses.retrieve(first.id).id == first.id
    eventually(lambda: [each["counters"]["requests"] for each in served.ready(2)] == [6, 6])
    eventually(lambda: not served.stats()["requests"]["running"])


def check_a_kill(served):
    client, _ = served.clients()
    doomed = client.chat.completions.create(model="m", messages=HELLO, stream=True, extra_body={"ignore_eos": True})
    pids = {each["pid"] for each in served.ready(2)}
    victim = eventually(lambda: next((each for each in served.ready(2) if each["requests"]["running"]), None))
    with served.endless("Spare me"):
        served.descendant(victim["pid"]).kill()
        with pytest.raises(openai.APIError) as failure:
            list(doomed)
        assert failure.value.code == "replica_lost"
        assert client.chat.completions.create(model="m", messages=HELLO, max_tokens=2).usage.completion_tokens
        eventually(lambda: served.stats()["requests"]["running"] == 1)
        before = served.stats()["counters"]
        eventually(lambda: served.stats()["counters"]["generated_tokens"] > before["generated_tokens"])
        assert (before["requests_failed"], before["requests_cancelled"]) == (1, 0)

    assert len(pids & {each["pid"] for each in served.ready(2)}) == 1
    for text in ("One", "Two"):
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}], max_tokens=2)
    assert all(each["counters"]["generated_tokens"] for each in served.ready(2))


def test_on_a_cluster_that_runs_already(started, model, tmp_path):  # noqa: F811
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    cluster = started(Program(CLUSTER, **token))
    address = cluster.process.stdout.readline().strip()
    assert address, cluster.lines
    flags = ["--replicas", 1, "--ray-address", address]

    def applications():
        print(file=cluster.process.stdin, flush=True)
        return cluster.process.stdout.readline().split()

    (tmp_path / "bad.ninfer").write_text("This is no model.")
    code, line = started(Serving(tmp_path / "bad.ninfer", *flags, **token)).ending()
    assert code == 1
    assert re.match(r"ninfer: error: replica 0 could not load: .*bad\.ninfer", line)
    assert applications() == ["other"]

    served = started(Serving(model, *flags, program=SERVE_FRAGILE, **token))
    [first] = served.ready(1)
    assert served.http.post(CHAT, json={"messages": HELLO}).json()["error"]["code"] == "engine_failed"
    second = eventually(lambda: (found := served.ready(1)[-1])["pid"] != first["pid"] and found)
    eventually(lambda: "is down, and Ray will replace it: the GPU is lost" in "".join(served.lines))

    orphan = cluster.descendant(second["pid"])
    served.process.kill()
    eventually(lambda: applications() == ["other"] and not alive(orphan))
    cluster.process.stdin.close()
    assert cluster.process.wait(PATIENCE_SECONDS) == 0


def test_an_address_with_no_cluster_is_one_line(started, model):  # noqa: F811
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        code, line = started(Serving(model, "--replicas", 2, "--ray-address", address)).ending()
    assert code == 1
    assert line.startswith(f"ninfer: error: there is no Ray cluster at {address}")

"""`ninfer serve` as a router of models, in a process of its own, and three tiny models for it."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from ninfer_cli.artifact.convert.recipes import RECIPES
from ninfer_cli.artifact.convert.run import convert
from ninfer_cli.artifact.hub.sources import checkpoint_files
from ninfer_cli.base.progress import silent
from tests.support.checkpoints import LLAMA, random_tensors, write_checkpoint
from tests.support.waiting import PATIENCE_SECONDS, eventually

NAMES = ("ant", "bee", "cow")
CHAT = "/v1/chat/completions"
SMALL = "--backend cpu --max-concurrency 4 --kv-headroom-mib 0 --host-cache-mib 0"
KEY = "the-key"


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """A folder with a model of each of `NAMES`. Their weights differ."""
    folder, config = tmp_path_factory.mktemp("the zoo"), LLAMA | {"max_position_embeddings": 65_536}
    for seed, name in enumerate(NAMES):
        checkpoint = tmp_path_factory.mktemp("checkpoint")
        write_checkpoint(checkpoint, config, random_tensors(config, seed))
        with checkpoint_files(str(checkpoint), None, checkpoint, silent) as files:
            convert(files, folder / f"{name}.ninfer", RECIPES["bf16"], name=name)
    return folder


def asking(model, text="Hello", tokens=4, **more):
    messages = [{"role": "user", "content": text}]
    return {"model": model, "messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, **more}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class RouterProcess:
    def __init__(self, folder, *arguments, key=KEY):
        self.folder = folder
        own = {name: value for name, value in os.environ.items() if not name.startswith("NINFER_")}
        own |= {"PYTHONPATH": str(Path(__file__).parents[3] / "src"), "NINFER_MODEL_DIR": str(folder / "held")}
        own |= {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(folder), **({"NINFER_API_KEY": key} if key else {})}
        command = [sys.executable, "-m", "ninfer_cli", "serve", "--port", "0", *SMALL.split(), *map(str, arguments)]
        with (folder / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(command, env=own, stderr=stderr, stdin=subprocess.DEVNULL)
        eventually(lambda: "ninfer: serving" in self.log or self.process.poll() is not None)
        self.url = (re.findall(r"http://[\d.:]+\d", self.log) or [""])[0]
        self.http = httpx.Client(
            base_url=self.url, headers={"x-api-key": key or ""}, timeout=PATIENCE_SECONDS, trust_env=False, verify=False
        )

    @property
    def log(self):
        return (self.folder / "stderr").read_text()

    def chat(self, model, **more):
        return self.http.post(CHAT, json=asking(model, **more))

    def statuses(self):
        return {each["id"]: each["status"]["value"] for each in self.http.get("/models").json()["data"]}

    def loaded(self):
        return [id for id, status in self.statuses().items() if status != "unloaded"]

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def servers(self):
        """The children that have a model, oldest first."""
        found = []
        for child in self.children():
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                found += [child] * any(each.status == psutil.CONN_LISTEN for each in child.net_connections())
        return sorted(found, key=psutil.Process.create_time)

    def close(self):
        self.http.close()
        self.process.kill()
        self.process.wait()


@pytest.fixture
def start_router(tmp_path):
    with ExitStack() as started:
        yield lambda *arguments, **more: started.enter_context(closing(RouterProcess(tmp_path, *arguments, **more)))

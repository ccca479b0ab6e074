"""A real server on a thread, on a free port of 127.0.0.1."""

import json
import socket
import threading
from contextlib import closing, contextmanager
from functools import partial

import httpx

from ninfer_cli.cli.flags.speculation import synthetic_drafters
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.served_model import Loaded
from ninfer_cli.server.server import Server
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.support.scripted import ScriptedBackend
from tests.support.tiny_model import CONFIG, tiny_model, tokenizer
from tests.support.waiting import PATIENCE_SECONDS, eventually

THOUGHT = "Hm.\n</think>\n\n"
HELLO = [{"role": "user", "content": "Hello"}]


GENERATING = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/responses": lambda text: {"input": text},
    "/v1/completions": lambda text: {"prompt": text},
    "/completion": lambda text: {"prompt": text},
}
"""Each route that generates, with the body that asks it about a text."""


class Served:
    """Its model writes what `say` gives it, unless `make_backend` is a real one."""

    def __init__(
        self,
        context=4096,
        slots=4,
        *,
        runtime=None,
        make_backend=None,
        before_load=None,
        config=CONFIG,
        files=None,
        artifact=None,
        **options,
    ):
        self._config, self._files, self._artifact = config, files, artifact
        self._vision = "vision" in (runtime or {})
        resources = artifact.resource if artifact else files and files.get
        self.tokenizer = Tokenizer(resources) if resources else tokenizer(self._vision)
        self.failure = None
        """What `run_until_stopped` raised."""
        self.say("Hm.\n</think>\n\nHello.")
        sizes = {
            "max_context": context,
            "slots": slots,
            "prefill_chunk": 256,
            "kv_headroom_mib": 0,
            "host_cache_mib": 16,
        }
        self._runtime_options = RuntimeOptions.of(**{**sizes, "prefix_cache": True, **(runtime or {})})
        self._make_backend = make_backend or self._scripted_backend
        self._before_load = before_load
        self._steps_allowed = None
        self.server = Server(ServerOptions(**{"port": 0, **options}), self._load)
        self.url = self.server.url
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False, verify=False)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        if before_load is None:
            eventually(lambda: self.server.ready.wait(0.05) or not self._thread.is_alive())
            if self.failure is not None:
                raise self.failure

    def say(self, *replies):
        """Set the replies to the next prompts; the last one repeats. Each is a text, or a list of texts and ids."""
        self.prompts = []
        """The text of each prompt that has been answered since."""
        self._replies = [self._ids([reply] if isinstance(reply, str) else reply) for reply in replies]

    @contextmanager
    def paused(self):
        """The engine takes requests but no steps, except as many as are allowed by calling what this gives."""
        eventually(lambda: not self.runtime.busy)  # A pass queued for an earlier request would use a step up.
        self._steps_allowed = allowed = threading.Semaphore(0)
        try:
            yield allowed.release
        finally:
            self._steps_allowed = None

    def stats(self):
        key = self.server.readiness.serving.options.api_key
        return self.http.get("/stats", headers={"x-api-key": key or ""}).raise_for_status().json()

    def wait_until(self, condition):
        """Poll `/stats` until they satisfy `condition`, and return them."""
        return eventually(lambda: condition(stats := self.stats()) and stats)

    def connect(self):
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), PATIENCE_SECONDS)

    def post_and_hold(self, path, body):
        """Send a request and read nothing. Closing the socket that this returns hangs up."""
        data, connection = json.dumps(body).encode(), self.connect()
        connection.sendall(f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(data)}\r\n\r\n".encode() + data)
        return connection

    def wait_for_exit(self):
        self._thread.join(PATIENCE_SECONDS)
        assert not self._thread.is_alive()

    def close(self):
        self.http.close()
        self.server.stop()

    def _run(self):
        try:
            self.server.run_until_stopped()
        except BaseException as error:
            self.failure = error

    @contextmanager
    def _load(self, progress):
        if self._before_load is not None:
            self._before_load(progress)
        drafters = synthetic_drafters("qwen38-27b", self._runtime_options.speculation)
        artifact = self._artifact or tiny_model(drafters, self._vision, self._config, self._files)
        public = self.tokenizer.tokenizer_size
        frontend = Frontend.of(artifact, None, self._runtime_options)
        with closing(Runtime(artifact, self._runtime_options, public, make_backend=self._make_backend)) as runtime:
            self.runtime = runtime
            runtime.step = partial(self._step, runtime.step)
            yield Loaded(artifact, frontend, runtime, on_gpu=True)

    def _step(self, step):
        allowed = self._steps_allowed
        return step() if allowed is None or allowed.acquire(timeout=0.005) else []

    def _ids(self, parts):
        ids = [id for part in parts for id in (self.tokenizer.encode(part) if isinstance(part, str) else [part])]
        return [*ids, *self.tokenizer.encode("<|im_end|>")]

    def _scripted_backend(self, limits):
        backend = ScriptedBackend(limits)
        backend.script = self._script
        return backend

    def _script(self, prompt_ids):
        self.prompts.append(self.tokenizer.decode(prompt_ids))
        return self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]


def events(text):
    """Server-sent events as (name or None, data), with JSON parsed. Comments are left out."""
    found = []
    for block in text.split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n") if line and not line.startswith(":"))
        if fields:
            found.append((fields.get("event"), "[DONE]" if fields["data"] == "[DONE]" else json.loads(fields["data"])))
    return found

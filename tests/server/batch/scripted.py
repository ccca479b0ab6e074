"""Batches on a scripted model, which repeats the number that follows a # in its prompt."""

import json
import re
from contextlib import closing, contextmanager
from functools import cache

from ninfer_cli.base.progress import silent
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.server.batch.run import open_batch
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.served_model import Loaded
from tests.support.scripted import ScriptedBackend
from tests.support.tiny_model import tiny_model

CHAT = "/v1/chat/completions"


def answer(number):
    """Lengths differ, so that results come out of order."""
    return f"{number}," * (1 + 5 * number % 7)


def request(number, url=CHAT, **body):
    asked = {"messages": [{"role": "user", "content": f"#{number}"}]} if url == CHAT else {}
    return {"custom_id": f"id-{number}", "method": "POST", "url": url, "body": asked | body}


@cache
def _model():
    artifact = tiny_model()
    return artifact, Frontend.of(artifact, None, RuntimeOptions())


class Files:
    def __init__(self, folder):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"
        self.asked = []
        """The numbers that reached the model in the latest run."""
        self.backend = None
        """That run's, or None if it loaded no model."""
        self.before_answer = lambda number: None

    def write(self, *lines):
        """Each line is a number, a document, or bytes."""
        documents = (request(line) if isinstance(line, int) else line for line in lines)
        self.source.write_bytes(b"".join((one if isinstance(one, bytes) else _dump(one)) + b"\n" for one in documents))

    def run(self, *, retry_failed=False, fingerprint="abc", progress=silent, slots=4, **options):
        self.asked, self.backend = [], None
        options = ServerOptions(defaults={"thinking": False}, **options)
        with open_batch(self.source, self.target, progress) as batch:
            return batch.run(fingerprint, lambda: self._load(slots), options, retry_failed=retry_failed)

    def results(self):
        return [json.loads(line) for line in self.target.read_text().splitlines()]

    def answers(self):
        """Each result's text, or its error's code."""
        return [
            one["error"]["code"] if one["error"] else one["response"]["body"]["choices"][0]["message"]["content"]
            for one in self.results()
        ]

    @contextmanager
    def _load(self, slots):
        artifact, frontend = _model()
        tokenizer = frontend.tokenizer

        def script(prompt):
            number = int(re.search(r"#(\d+)", tokenizer.decode(prompt))[1])
            self.asked.append(number)
            self.before_answer(number)
            return tokenizer.encode(answer(number) + "<|im_end|>")

        options = RuntimeOptions(max_context=256, slots=slots, kv_headroom_mib=0)
        with closing(Runtime(artifact, options, tokenizer.tokenizer_size, make_backend=ScriptedBackend)) as runtime:
            self.backend, runtime.backend.script = runtime.backend, script
            yield Loaded(artifact, frontend, runtime, on_gpu=False)


def _dump(document):
    return json.dumps(document).encode()

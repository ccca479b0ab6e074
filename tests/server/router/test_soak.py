"""Seeded traffic across three models with room for one. NINFER_SOAK_REQUESTS=2000 makes it long."""

# ruff: noqa: F811

import json
import os
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from ninfer_cli import Engine
from tests.server.support.router import CHAT, NAMES, asking, is_alive, start_router, zoo  # noqa: F401
from tests.server.support.served import events
from tests.support.waiting import PATIENCE_SECONDS

REQUESTS = int(os.environ.get("NINFER_SOAK_REQUESTS", 64))
CLIENTS = 16
PROMPTS = ("Hello", "One two three", "The end")
TOKENS = 6
KINDS = ("whole", "whole", "stream", "ollama", "stored", "stored", "hang up", "unknown", "unload")


def lone_answers(zoo):
    """What each model says to each prompt, with no server."""
    with ExitStack() as opened:
        sizes = {"backend": "cpu", "max_context": 256}
        engines = {name: opened.enter_context(Engine(zoo / f"{name}.ninfer", **sizes)) for name in NAMES}
        return {
            (name, prompt): engine.complete(prompt, max_new=TOKENS, greedy=True).read()
            for name, engine in engines.items()
            for prompt in PROMPTS
        }


class Client:
    def __init__(self, http, seed, expected):
        self.http, self.chance, self.expected = http, random.Random(seed), expected
        self.ids, self.previous, self.turns = [], None, 0

    def run(self):
        for _ in range(REQUESTS // CLIENTS):
            self.ask(*map(self.chance.choice, (KINDS, NAMES, PROMPTS)))
        return self.ids

    def post(self, path, body, status=200):
        reply = self.http.post(path, json=body)
        assert reply.status_code == status, reply.text
        self.ids.append(reply.headers["x-request-id"])
        return reply

    def ask(self, kind, model, prompt):
        raw, expected = {"model": model, "prompt": prompt}, self.expected[model, prompt]
        greedy = raw | {"max_tokens": TOKENS, "temperature": 0}
        if kind == "whole":
            assert self.post("/v1/completions", greedy).json()["choices"][0]["text"] == expected
        elif kind == "stream":
            *chunks, last = [data for _, data in events(self.post("/v1/completions", greedy | {"stream": True}).text)]
            assert ("".join(c["text"] for chunk in chunks for c in chunk["choices"]), last) == (expected, "[DONE]")
        elif kind == "ollama":
            wishes = {"raw": True, "keep_alive": self.chance.choice((0, -1, "5m"))}
            reply = self.post("/api/generate", raw | wishes | {"options": {"num_predict": TOKENS, "temperature": 0}})
            assert "".join(json.loads(line)["response"] for line in reply.content.splitlines()) == expected
        elif kind == "stored":
            body = {"model": model, "input": prompt, "max_output_tokens": 16, "previous_response_id": self.previous}
            self.previous, self.turns = self.post("/v1/responses", body).json()["id"], self.turns + 1
            items = self.http.get(f"/v1/responses/{self.previous}/input_items?limit=100").json()["data"]
            assert sum(item.get("role") == "user" for item in items) == self.turns
            if self.turns == 8:
                self.previous, self.turns = None, 0
        elif kind == "hang up":
            with self.http.stream("POST", CHAT, json=asking(model, tokens=60_000, stream=True)) as reply:
                assert reply.status_code == 200
                self.ids.append(reply.headers["x-request-id"])
        elif kind == "unknown":
            self.post(CHAT, asking("yak"), 404)
        else:
            self.post("/models/unload", {"model": model})


@pytest.mark.slow
def test_no_request_is_lost_and_no_process_is_left(start_router, zoo, tmp_path):
    expected = lone_answers(zoo)
    assert len(set(expected.values())) == len(expected)
    router = start_router("--models-dir", zoo, "--request-log-jsonl", tmp_path / "log")
    seen, most_loaded, over = set(), Counter(), threading.Event()

    def watch():
        while not over.wait(0.1):
            seen.update(router.children())
            most_loaded[list(router.statuses().values()).count("loaded")] += 1

    with ThreadPoolExecutor(CLIENTS + 1) as threads:
        watching = threads.submit(watch)
        try:
            runs = [threads.submit(Client(router.http, seed, expected).run) for seed in range(CLIENTS)]
            ids = [id for run in runs for id in run.result()]
        finally:
            over.set()
        watching.result()
    seen.update(router.children())
    router.process.terminate()
    assert router.process.wait(PATIENCE_SECONDS) == 0
    assert (max(most_loaded), list(filter(is_alive, seen))) == (1, [])
    assert len(seen) > len(NAMES)
    assert sorted(json.loads(line)["id"] for line in (tmp_path / "log").read_text().splitlines()) == sorted(ids)
    assert [line for line in router.log.splitlines() if not line.startswith("ninfer: ") or "warning" in line] == []

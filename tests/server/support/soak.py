"""Seeded clients that chat, hang up and make mistakes, in every protocol."""

import json
import random
import time
from collections import Counter
from dataclasses import dataclass

from tests.server.support.served import events

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COMPLETIONS, LLAMA = "/v1/completions", "/completion"
PATHS = (CHAT, MESSAGES, RESPONSES, COMPLETIONS, LLAMA)
KINDS = {"greedy": 50, "repeating": 10, "sampled": 10, "hang-up": 14, "bad": 10, "overflow": 6}
OVERLOADED = (429, 529)
BAD_BODIES = (
    b'{"messages": [',
    b'{"prompt": "\xff"}',
    b"[" * 5000,
    b'{"temperature": NaN}',
    b'{"messages": 1, "prompt": {}, "input": 1}',
)
MAX_HISTORY_CHARACTERS = 260


@dataclass(frozen=True)
class Answered:
    id: str
    path: str
    body: dict
    text: str


class Client:
    def __init__(self, server, seed):
        self.answered = []
        """Its greedy requests."""
        self.counts = Counter()
        self._server = server
        self._random = random.Random(seed)
        self._history = []

    def run(self, requests):
        for kind in self._random.choices(list(KINDS), list(KINDS.values()), k=requests):
            self.counts[kind] += 1
            path = self._random.choice(PATHS)
            if kind == "bad":
                self._expect(400, path, self._random.choice(BAD_BODIES))
            elif kind == "overflow":
                self._expect(400, path, json.dumps(self._body(path, [{"role": "user", "content": "7" * 2000}])))
            elif kind == "repeating":  # A choice of two tokens gives copies that are sometimes right.
                self._complete(20, n_predict=40, logit_bias=dict.fromkeys(self._server.tokenizer.encode("01"), 50))
            else:
                self._converse(kind, path)

    def outgrow(self):
        """A greedy request that starts in one page and ends in three. The penalty keeps copies from hurrying it."""
        self._complete(62 - self._server.runtime.spec.margin, n_predict=72, presence_penalty=1.5)

    def _complete(self, digits, **fields):
        prompt = "".join(self._random.choices("0123456789", k=digits))
        body = {"prompt": prompt, "temperature": 0, "ignore_eos": True, **fields}
        response = self._expect(200, LLAMA, json.dumps(body))
        self.answered.append(Answered(response.headers["x-request-id"], LLAMA, body, text_of(LLAMA, response)))

    def _converse(self, kind, path):
        if not 0 < sum(len(message["content"]) + 12 for message in self._history) < MAX_HISTORY_CHARACTERS:
            self._history = [{"role": "system", "content": self._random.choice(("Be brief. " * 7, "Be kind."))}]
        asked = [*self._history, {"role": "user", "content": self._words()}]
        body = self._body(path, asked)
        if kind == "hang-up":
            with self._server.post_and_hold(path, body) as connection:
                for _ in range(self._random.randrange(4) if body["stream"] else 0):
                    if b"error" in (data := connection.recv(4096)) or data.endswith(b"0\r\n\r\n"):
                        break
            return
        if kind == "sampled":
            body |= {"temperature": 0.9, **({"n": 2} if path in (CHAT, COMPLETIONS) else {})}
        response = self._expect(200, path, json.dumps(body))
        text = text_of(path, response)
        if kind == "greedy":
            self.answered.append(Answered(response.headers["x-request-id"], path, body, text))
        self._history = [*asked, {"role": "assistant", "content": text[:20] or "Yes."}]

    def _expect(self, status, path, content):
        while (response := self._server.http.post(path, content=content)).status_code in OVERLOADED:
            self.counts["overloaded"] += 1
            time.sleep(0.03)
        assert response.status_code == status, (path, response.text)
        return response

    def _words(self):
        return " ".join("".join(self._random.choices("abcdefgh", k=3)) for _ in range(self._random.randint(1, 12)))

    def _body(self, path, messages):
        limit, thinks = self._random.choice((1, 4, 8, 16, 32)), self._random.random() < 0.5
        transcript = "".join(f"{message['role']}: {message['content']}\n" for message in messages)
        fields = {
            CHAT: {"messages": messages, "max_tokens": limit, "enable_thinking": thinks},
            MESSAGES: {"messages": messages, "max_tokens": limit, "thinking": {"type": "disabled"}},
            RESPONSES: {"input": messages, "max_output_tokens": limit, "store": False},
            COMPLETIONS: {"prompt": transcript, "max_tokens": limit},
            LLAMA: {"prompt": transcript, "n_predict": limit},
        }
        return {"model": "m", "temperature": 0, "stream": self._random.random() < 0.5, **fields[path]}


def text_of(path, response):
    """The reasoning and the answer together, of a reply that has ended properly."""
    if response.headers["content-type"].startswith("application/json"):
        return _whole_text(path, response.json())
    data = [item for _, item in events(response.text)]
    if path == RESPONSES:
        assert data[-1]["type"] in ("response.completed", "response.incomplete"), data[-1]
        return "".join(item["delta"] for item in data if item["type"].endswith("_text.delta"))
    if path == MESSAGES:
        assert data[-1]["type"] == "message_stop", data[-1]
        return "".join(item["delta"].get("text", "") for item in data if "delta" in item)
    assert data[-1]["stop"] if path == LLAMA else data.pop() == "[DONE]", data[-1]
    return "".join(_whole_text(path, item) for item in data)


def _whole_text(path, reply):
    if path == LLAMA:
        return reply["content"]
    if path == MESSAGES:
        return "".join(block["text"] for block in reply["content"])
    if path == RESPONSES:
        return "".join(part["text"] for item in reply["output"] for part in item["content"])
    parts = [choice.get("message", choice.get("delta", choice)) for choice in reply["choices"]]
    return "".join(part.get(key) or "" for part in parts for key in ("reasoning_content", "content", "text"))

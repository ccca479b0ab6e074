"""Seeded random traffic of every kind at once. Each token is checked against one plain, cold pass over its text."""

from dataclasses import dataclass, replace
from random import Random

import numpy as np
import pytest

from ninfer_cli.engine.runtime import Sequence
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.cuda.runtime.deferral import MIN_SPANS
from ninfer_cli.ops.readout import Readout
from tests.golden.models import seeded_artifact
from tests.support.backends import BF16_TIE, EMULATOR, FP32_MAX_ERROR, GPU, REFERENCE

PUBLIC = 4
"""So few that random and n-gram drafts are often right."""
CONTEXT = 256
MAX_STEPS = 20_000
CROWDED = {"slots": MIN_SPANS + 2, "kv_capacity": 896, "prefill_chunk": 24, "prefix_cache": True, "host_cache_mib": 16}


def forbidden_after(tokens):
    return (len(tokens) + tokens[-1]) % PUBLIC


class Alternating:
    """A matcher whose masks depend on the last token and on its place, so that a late or repeated one shows."""

    def __init__(self, prompt):
        self.tokens, self.expected = list(prompt), []

    def expect(self, token_id):
        assert not self.expected
        self.expected = [token_id]

    def take(self, token_id):
        assert self.expected in ([], [token_id])
        self.tokens, self.expected = [*self.tokens, token_id], []

    def masks(self, drafts):
        tokens = self.tokens + self.expected
        for draft in [*drafts, None]:
            yield np.array([2**PUBLIC - 1 - 2 ** forbidden_after(tokens)], np.uint32)
            if draft == forbidden_after(tokens):
                return
            tokens.append(draft)

    def masks_of(self, requests):
        return [list(matcher.masks(drafts)) for matcher, drafts in requests]


@dataclass
class Client:
    """Takes a sequence's tokens as a `Reply` does."""

    sequence: Sequence
    end: int
    """The length at which it meets a stop token."""
    tokens: list
    sampled: list
    """The index and the logprob of each token that was not forced."""

    def take(self, runtime, token, random):
        sequence = self.sequence
        self.sampled.append((len(self.tokens), sequence.logprobs.popleft().log_probability))
        self._append([token])
        if len(self.tokens) >= self.end:
            runtime.release(sequence, len(self.tokens))
        elif token in sequence.pause_after or (not sequence.remaining and self.tokens == sequence.tokens):
            forced = [random.randrange(PUBLIC) for _ in range(random.choice([0, 0, 1, 3]))]
            forced = forced[: self.end - len(self.tokens) - 1]
            self._append(forced)
            runtime.resample(sequence, replace(sequence.sampling, seed=len(self.tokens)))
            runtime.extend(sequence, forced, random.randint(1, 30))
            sequence.pause_after = frozenset(random.choice([(), (), (1,)]))

    def _append(self, tokens):
        self.tokens += tokens
        for token in tokens if self.sequence.matcher else ():
            self.sequence.matcher.take(token)


def arrive(runtime, random, texts):
    known = random.choice([text for text in texts if len(text) < CONTEXT - 72])
    prompt = known + [random.randrange(PUBLIC) for _ in range(random.choice([1, 1, 1, 2, 12, 70]))]
    sequence = runtime.add(
        prompt,
        Sampling(random.choice([0.0, 1.0]), seed=random.randrange(99), top_logprobs=1),
        random.choice([5, 60, 60]),
        breakpoints=[len(known)],
        matcher=Alternating(prompt) if random.random() < 0.3 else None,
        pause_after=random.choice([()] * 7 + [(2,)]),
        readout=Readout(range(len(prompt) - 1)) if random.random() < 0.1 and len(prompt) > 1 else None,
    )
    sequence.repeatable = random.random() < 0.1
    answer = random.randint(1, random.choice([20, 20, 90]))
    return Client(sequence, min(len(prompt) + answer, CONTEXT), list(prompt), [])


def serve(runtime, random, requests):
    """Requests come in bursts, some are cancelled, and most continue an earlier text."""
    texts, clients, done = [[], [random.randrange(PUBLIC) for _ in range(40)]], {}, []
    for _ in range(MAX_STEPS):
        if len(done) == requests:
            return done
        if len(clients) < 2 or random.random() < 0.1:
            for _ in range(min(random.choice([1, 2, runtime.slots]), requests - len(clients) - len(done))):
                client = arrive(runtime, random, texts)
                clients[client.sequence] = client
        ended = [random.choice(list(clients))] if random.random() < 0.02 else []
        for sequence in ended:
            runtime.release(sequence)
        for sequence, token in runtime.step():
            if sequence not in ended:
                clients[sequence].take(runtime, token, random)
                if len(clients[sequence].tokens) >= clients[sequence].end:
                    ended.append(sequence)
        for sequence in ended:
            done.append(clients.pop(sequence))
            texts.append(done[-1].tokens)
    raise AssertionError(f"the requests never finished: {runtime.occupancy()}")


def errors(runtime, client):
    """Those of the logprobs of the prompt, if they were read, and of the answer."""
    tokens, sequence = client.tokens, client.sequence
    logits = runtime.logits(tokens)[:, :PUBLIC]
    for at, _ in client.sampled if sequence.matcher else ():
        logits[at - 1, forbidden_after(tokens[:at])] = -np.inf
    logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    scored = enumerate((each.log_probability for each in sequence.readout_result.logprobs), 1)
    return [abs(found - logs[at - 1, tokens[at]]) for at, found in (*scored, *client.sampled)]


def assert_traffic_is_right(backend, drafter, seed, requests):
    artifact = seeded_artifact("qwen35", drafters=[drafter])
    options = {"max_context": CONTEXT, "speculation": Speculation("auto", 3, ngram_draft_tokens=7, ngram_min_match=4)}
    with backend.runtime(artifact, PUBLIC, **CROWDED, **options) as runtime:
        done = serve(runtime, Random(seed), requests)
        assert runtime.occupancy().pages_running == 0
        found = np.concatenate([errors(runtime, client) for client in done])
    assert any(client.sequence.reused for client in done)
    assert any(client.sequence.acceptance.accepted for client in done)
    assert found.max() <= (FP32_MAX_ERROR if backend.fp32 else BF16_TIE)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("drafter", ["mtp", "dflash2"])
def test_on_the_reference(drafter, seed):
    assert_traffic_is_right(REFERENCE, drafter, seed, requests=20)


@pytest.mark.slow
def test_on_the_emulator():
    assert_traffic_is_right(EMULATOR, "mtp", 0, requests=12)


@pytest.mark.gpu
@pytest.mark.parametrize("drafter", ["mtp", "dflash2"])
def test_on_the_gpu(drafter):
    assert_traffic_is_right(GPU, drafter, 0, requests=60)

"""Mixed traffic at a server that is short of everything. NINFER_SOAK_REQUESTS=2000 makes it long; -s shows figures."""

import gc
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import psutil
import pytest

from ninfer_cli.engine.request.reply import Reply
from ninfer_cli.engine.runtime import Runtime, Sequence
from ninfer_cli.engine.service.job import Job
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.offload import Offload
from ninfer_cli.server.http.request_log import RequestLog
from ninfer_cli.server.response_stream import ResponseStream
from tests.server.support.soak import Client, text_of
from tests.support.backends import BF16_TIE, GPU, REFERENCE
from tests.support.offloading import offloading
from tests.support.tiny_model import MOE_CONFIG, tiny_model, tokenizer
from tests.support.waiting import eventually

REQUESTS = int(os.environ.get("NINFER_SOAK_REQUESTS", 64))
CLIENTS = 8
TURNS = 8
"""Requests of each client in one round."""
CONTEXT = 512
SMALL_POOL = {"kv_capacity": 640, "prefill_chunk": 128, "host_cache_mib": 4}
MTP_AND_COPIES = Speculation("mtp", 2, ngram_min_match=4)
GROWTH_MIB = 24
"""Allowed over the second half: the allocator's slack, and this test's own records."""


@pytest.fixture
def runs(monkeypatch):
    """By request id: the prompt's length, all the tokens, and the sampling."""
    found = {}

    def record(request_log, context, real=RequestLog.record):
        if context.error is None and context.jobs:
            request, sequence = context.jobs[0].request, context.jobs[0].reply.sequence
            tokens = np.array(sequence.tokens, np.int16)
            found[context.id] = len(request.prompt.token_ids), tokens, request.sampling
        real(request_log, context)

    monkeypatch.setattr(RequestLog, "record", record)
    return found


def resident_mib():
    return psutil.Process().memory_info().rss >> 20


def leftovers():
    """How many of each kind of a request's objects are alive."""
    gc.collect()
    return Counter(type(thing) for thing in gc.get_objects() if type(thing) in (ResponseStream, Job, Reply, Sequence))


def assert_near_tie(one, other):
    """Where two runs of a prompt part, the reference scores both tokens as the best to within rounding."""
    (start, first, sampling), (_, second, _) = one, other
    at = next(at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    with REFERENCE.runtime(tiny_model(), max_context=CONTEXT) as runtime:
        scores = runtime.logits(first[:at])[-1, : tokenizer().tokenizer_size]
    scores[np.unique(first[start:at])] -= sampling.presence_penalty
    for token_id, bias in sampling.biases:
        scores[token_id] += bias
    assert at >= start
    assert scores.max() - min(scores[first[at]], scores[second[at]]) <= BF16_TIE


def soak(serve, speculation, **model):
    """Run the traffic and stop the server. Returns the clients and its last stats."""
    others = leftovers()
    runtime = SMALL_POOL | {"speculation": speculation}
    server = serve(context=CONTEXT, slots=4, max_pending_requests=3, runtime=runtime, **model)
    clients, memory, spilled = [Client(server, seed) for seed in range(CLIENTS)], [], 0
    with ThreadPoolExecutor(CLIENTS) as pool:
        for _ in range(-(-REQUESTS // (CLIENTS * TURNS))):
            with server.paused():  # Four that start together cannot all end in ten pages, however the rest is timed.
                crowd = pool.map(Client.outgrow, clients[:4])
                server.wait_until(lambda stats: stats["requests"]["waiting"] == 4)
            list(crowd)
            memory.append(resident_mib())
            list(pool.map(lambda client: client.run(TURNS), clients))
            stats = server.wait_until(lambda stats: stats["requests"] == {"running": 0, "waiting": 0})
            spilled = max(spilled, stats["occupancy"]["host_pages_cached"])
    eventually(lambda: not leftovers() - others)
    stats = server.stats()
    occupancy, counters = stats["occupancy"], stats["counters"]
    print(f"\n{sum((client.counts for client in clients), Counter())}\n{counters}\n{occupancy}\nMiB: {memory}")
    assert (occupancy["running"], occupancy["pages_running"], counters["requests_failed"]) == (0, 0, 0)
    assert min(counters["cached_tokens"], counters["requests_cancelled"], occupancy["preemptions"], spilled) > 0
    assert (0 < counters["accepted_tokens"] < counters["drafted_tokens"]) == bool(speculation)
    assert resident_mib() - memory[len(memory) // 2] <= GROWTH_MIB
    server.close()
    server.wait_for_exit()
    assert server.failure is None
    return clients, stats


@pytest.mark.slow
@pytest.mark.parametrize("speculation", [None, MTP_AND_COPIES], ids=["plain", "speculating"])
@pytest.mark.parametrize("kind", [REFERENCE, pytest.param(GPU, marks=pytest.mark.gpu)], ids=lambda kind: kind.name)
def test_soak(serve, runs, kind, speculation):
    clients, _ = soak(serve, speculation, make_backend=kind.make)
    cold = serve(context=CONTEXT, slots=1, make_backend=kind.make, runtime={"prefix_cache": False})
    answered, parted = [answer for client in clients for answer in client.answered], 0
    for answer in answered:
        response = cold.http.post(answer.path, json=answer.body | {"stream": False})
        if text_of(answer.path, response) != answer.text:
            assert not kind.fp32, answer
            assert_near_tie(runs[answer.id], eventually(lambda id=response.headers["x-request-id"]: runs.get(id)))
            parted += 1
    print(f"{len(answered)} greedy answers, of which {parted} part from a cold run at a near-tie")


@pytest.mark.slow
@pytest.mark.gpu
def test_soak_with_a_small_expert_cache_that_then_gives_the_resident_bits(serve):
    """Routing magnifies rounding, so the answers are not compared. What the cache holds after them is."""
    found = []

    def logits(runtime):
        found.append(np.concatenate([runtime.logits(range(first, first + 7)) for first in range(0, 700, 7)]))

    def close(runtime, real=Runtime.close):
        if runtime.offloaded.experts:  # An earlier test's server may still be stopping.
            logits(runtime)
        real(runtime)

    offload = Offload(embedding=True, cached_share=0.2, streamed_share=0.5, stream_experts_from=100)
    with offloading(offload), patch.object(Runtime, "close", close):
        _, stats = soak(serve, MTP_AND_COPIES, make_backend=GPU.make, config=MOE_CONFIG)
    assert 0 < stats["expert_hit_rate"] < 1
    with GPU.runtime(tiny_model(config=MOE_CONFIG), tokenizer().tokenizer_size) as runtime:
        logits(runtime)
    offloaded, resident = found
    assert np.isfinite(offloaded).all()
    np.testing.assert_array_equal(offloaded, resident)

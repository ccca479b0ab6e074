"""When passes are captured, and that replays change nothing."""

from types import SimpleNamespace

import numpy as np

from ninfer_cli.base.progress import silent
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.model import build_model
from ninfer_cli.ops.batch import LAST_SAMPLED, Sampling, Span
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.runtime import graphs
from tests.golden.models import TOKEN_IDS, VOCABULARY, seeded_artifact
from tests.ops.cuda.support.probe import LIBRARY_TOKENS, prompt
from tests.ops.cuda.support.weights import bf16_matrix

SLOTS = 3


def passes_of(device):
    """A function that runs a pass of some tokens, and says how."""
    backend = CudaBackend.on(device, BackendConfig(LIBRARY_TOKENS, 1, 16))
    ops = backend.ops
    table, norm = ops.matrix(bf16_matrix(np.eye(16))), ops.norm(np.ones(16, np.float32), 1e-6)

    def forward(batch):
        hidden = ops.embed(batch, table, norm)
        ops.linear(hidden, table)
        return hidden

    backend.plan(SimpleNamespace(forward=lambda batch, _: forward(batch), head=table))
    backend.start(pages_for(LIBRARY_TOKENS), silent)

    def run(tokens):
        captures, replays = device.captures, device.replays
        backend.submit(prompt([0] * tokens))()
        ways = {(0, 0): "eager", (1, 1): "captured", (0, 1): "replayed"}
        return ways[device.captures - captures, device.replays - replays]

    return run


def test_a_shape_is_captured_once_it_has_run_twice_and_so_is_the_next(hardware):
    run = passes_of(hardware.open())
    for tokens in (2, 3):
        assert [run(tokens) for _ in range(4)] == ["eager", "eager", "captured", "replayed"]
    assert run(2) == "replayed"


def test_changing_shapes_run_eagerly_and_a_forgotten_one_is_captured_again(hardware, monkeypatch):
    monkeypatch.setattr(graphs, "REMEMBERED_SHAPES", 3)
    run = passes_of(hardware.open())
    assert [run(2) for _ in range(3)] == ["eager", "eager", "captured"]
    assert {run(tokens) for tokens in [3, 4, 5, 6] * 3} == {"eager"}
    assert [run(2) for _ in range(3)] == ["eager", "eager", "captured"]


def test_passes_that_call_cublas_are_never_captured(hardware):
    run = passes_of(hardware.open())
    assert [run(LIBRARY_TOKENS) for _ in range(4)] == ["eager"] * 4
    assert [run(2) for _ in range(3)] == ["eager", "eager", "captured"]


def generate(device, captured):
    """Tokens, and the logits that follow them. Contexts cross a page, and a shape's slots change between replays."""
    backend = CudaBackend.on(device, BackendConfig(64, SLOTS, VOCABULARY), graphs=captured)
    backend.plan(build_model(seeded_artifact("qwen35"), backend.ops))
    backend.start(2 * SLOTS, silent)
    tables, done = np.arange(2 * SLOTS, dtype=np.int32)[::-1].reshape(SLOTS, 2), [0] * SLOTS

    def span(slot, tokens, sample=True):
        done[slot] += len(tokens)
        return Span(tokens, done[slot] - len(tokens), slot, tables[slot, : pages_for(done[slot])], sample)

    tokens = []
    for slot in range(SLOTS):
        backend.open_slot(slot, Sampling(1, 20, 0.9, presence_penalty=1, seed=slot))
        tokens.append(backend.submit([span(slot, TOKEN_IDS[slot : slot + 60])])())
    for step in range(9):
        tokens.append(backend.submit([span((step + i) % SLOTS, [LAST_SAMPLED]) for i in range(2)])())
    return tokens, backend.logits([span(slot, [1], sample=False) for slot in range(SLOTS)])


def test_replays_give_the_eager_bits(hardware):
    plain, capturing = hardware.open(), hardware.open()
    (tokens, logits), (replayed_tokens, replayed_logits) = generate(plain, False), generate(capturing, True)
    assert (plain.captures, capturing.captures, capturing.replays) == (0, 2, 8)
    assert replayed_tokens == tokens
    assert np.isfinite(logits).all()
    assert replayed_logits.tobytes() == logits.tobytes()

"""`plan` foresees all the memory and every kernel that a pass can need."""

import numpy as np
import pytest

from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.ops.batch import Sampling, Span
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.gemm.configs.select import M_SUB_BUCKETS
from ninfer_cli.ops.readout import Readout
from tests.emulator.device import MAX_GRID
from tests.ops.cuda.support.devices import DryDevice, card
from tests.ops.cuda.support.dry_models import qwen_27b, smollm2, start_dry

TOKENIZER_SIZE = 49_000
CARDS = [card(4, 99), card(36, 99, 86), card(132, 227, 90)]
RAGGED_PASSES = 60

each_model = pytest.mark.parametrize("model", [qwen_27b, smollm2])


def pass_lengths(config, edges):
    """Single spans and decode steps around each edge, the most lopsided batches, and random ones."""
    near = {edge + step for edge in edges for step in (-1, 0, 1)}
    for tokens in sorted(near & set(range(1, config.pass_tokens + 1))):
        yield [tokens]
        spans = min(tokens, config.slots)
        yield [tokens - spans + 1] + [1] * (spans - 1)
        yield [tokens // spans] * spans
    random = np.random.default_rng(0)
    for _ in range(RAGGED_PASSES):
        tokens = round(config.pass_tokens ** random.random())
        cuts = random.permutation(np.arange(1, tokens))[: random.integers(config.slots)]
        yield np.diff([0, *sorted(cuts), tokens]).tolist()


@each_model
@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"{card.sm_count} SMs")
@pytest.mark.parametrize(("pass_tokens", "slots"), [(1, 1), (5, 3), (100, 1), (300, 260), (2048, 12)])
def test_no_pass_needs_what_the_dry_run_missed(model, card, pass_tokens, slots):
    device, config = DryDevice(card), BackendConfig(pass_tokens, slots, TOKENIZER_SIZE)
    pages = np.zeros(pages_for(pass_tokens), np.int32)
    backend, _ = start_dry(device, model(), config, len(pages))
    loaded, allocated = set(device.loaded), device.allocated
    for slot in range(slots):
        backend.open_slot(slot, Sampling())

    random = np.random.default_rng(1)
    for lengths in pass_lengths(config, (*M_SUB_BUCKETS, slots, pass_tokens)):
        for samples in {len(lengths), int(random.integers(len(lengths)))}:
            batch = [Span([0] * length, 0, slot, pages, slot < samples) for slot, length in enumerate(lengths)]
            assert len(backend.submit(batch)()) == samples
        if sum(lengths) <= 130:
            backend.logits([Span([0] * length, 0, slot, pages) for slot, length in enumerate(lengths)])
        assert device.launched.keys() <= loaded, f"spans of {lengths}"
    assert device.allocated == allocated
    assert np.all(np.array(list(device.launched.values())) <= MAX_GRID)


@pytest.mark.parametrize(("card", "pass_tokens"), [(CARDS[0], 5), (CARDS[1], 4096), (CARDS[2], 300)])
def test_no_readout_needs_what_the_dry_run_missed(card, pass_tokens):
    device, pages = DryDevice(card), np.zeros(pages_for(pass_tokens), np.int32)
    backend, _ = start_dry(device, qwen_27b(), BackendConfig(pass_tokens, 1, 248_077), len(pages))
    loaded = set(device.loaded)
    near = {edge + step for edge in (*M_SUB_BUCKETS, backend.score_rows, pass_tokens) for step in (0, 1)}
    for rows in (range(count) for count in near if count <= pass_tokens):
        backend.submit([Span([0] * len(rows), 0, 0, pages, following=0, readout=Readout(rows, 20, rows))])
        [result] = backend.readouts()()
        assert len(result.logprobs) == len(rows)
        assert device.launched.keys() <= loaded, f"{len(rows)} rows"


@pytest.mark.parametrize("drafter", ["mtp", "dflash2"])
@pytest.mark.parametrize(("slots", "drafts"), [(3, 15), (64, 3)])
def test_no_drafting_needs_what_the_dry_run_missed(drafter, slots, drafts):
    device, config = DryDevice(CARDS[1]), BackendConfig(256, slots, TOKENIZER_SIZE, drafts=drafts)
    backend, _ = start_dry(device, qwen_27b(drafters=[drafter]), config, drafter=drafter)
    loaded, pages = set(device.loaded), np.zeros(1, np.int32)
    for spans in range(1, slots + 1):
        backend.submit([Span([0], 0, slot, pages, sample=True) for slot in range(spans)])
        for count in range(min(1 + drafts, config.verified_tokens // spans)):
            backend.draft(count)
            assert device.launched.keys() <= loaded, f"{count} drafts for {spans} spans"


@each_model
@pytest.mark.parametrize(("pass_tokens", "slots", "pages"), [(1, 1, 1), (256, 3, 50), (8192, 8, 4096)])
def test_planned_memory_is_what_is_allocated(model, pass_tokens, slots, pages):
    device = DryDevice(CARDS[-1])
    _, plan = start_dry(device, model(), BackendConfig(pass_tokens, slots, TOKENIZER_SIZE), pages)
    planned = plan.weights + plan.state + plan.scratch + pages * plan.page
    assert device.allocated == planned

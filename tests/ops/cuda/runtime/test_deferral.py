"""Whatever reads DeltaNet's stored state finds the pending updates in it."""

import numpy as np
import pytest

from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.cuda.runtime.deferral import MIN_SPANS, PERIOD
from tests.golden.models import TOKEN_IDS, seeded_artifact
from tests.support.backends import EMULATOR, GPU, Driver

SLOTS = range(MIN_SPANS)
PROMPT = 5

on_devices = pytest.mark.parametrize(
    "backend",
    [pytest.param(EMULATOR, marks=pytest.mark.slow), pytest.param(GPU, marks=pytest.mark.gpu)],
    ids=lambda kind: kind.name,
)


def decode(driver, end, together):
    """Take every slot to `end` tokens, by steps that defer or by steps of one sequence, which do not."""
    for slot in SLOTS:
        driver.backend.open_slot(slot, Sampling(top_logprobs=3))
        driver.logits(TOKEN_IDS[slot : slot + PROMPT], [PROMPT], slot=slot)
    for at in range(PROMPT, end):
        spans = [driver.span(TOKEN_IDS[slot:], at, at + 1, slot) for slot in SLOTS]
        for batch in [spans] if together else [[span] for span in spans]:
            driver.backend.submit(batch)()


def snapshot(runtime, slot, length):
    """The bytes that the disk cache would store."""
    backend, first = runtime.backend, runtime.kv_pages
    pages = range(first, first + runtime.plan.snapshot_pages(runtime.slots))
    backend.save_state(slot, pages)
    backend.mark()()
    for index, page in enumerate(pages):
        backend.clear_stale_state(page, index, length)
    return pages, np.concatenate([piece for page in pages for piece in backend.host_page(page)])


@on_devices
def test_snapshots_rounds_and_restored_slots_are_as_if_every_step_had_stored(backend):
    options = {
        "slots": MIN_SPANS,
        "max_context": 64,
        "kv_capacity": 64 * MIN_SPANS,
        "speculation": Speculation("ngram"),
    }
    with backend.runtime(seeded_artifact("qwen35"), prefix_cache=True, host_cache_mib=8, **options) as runtime:
        driver, end, results = Driver(runtime), 2 * PERIOD + 2, []  # Slot n is left with n + 1 pending updates.
        for together in (False, True):
            decode(driver, end, together)
            pages, saved = snapshot(runtime, 0, end)
            runtime.backend.load_state(1, pages)
            restored = driver.logits(TOKEN_IDS[: end + 1], [1], end, slot=1)
            runtime.backend.verify([driver.span(TOKEN_IDS[2:], end, end + 3, 2)])()
            verified, *_ = runtime.backend.logprobs()()
            runtime.backend.commit({2: 2})
            committed, bystander = snapshot(runtime, 2, end + 2)[1], snapshot(runtime, 3, end)[1]
            results.append((saved, restored, verified.log_probability, committed, bystander))
    for stored, deferred in zip(*results, strict=True):
        assert np.array_equal(stored, deferred)

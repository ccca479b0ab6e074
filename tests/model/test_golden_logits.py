"""Both architectures give the logits of transformers, on models that need no file."""

import numpy as np
import pytest

from tests.golden.models import CONFIGS, MROPE_POSITIONS, TOKEN_IDS, golden, seeded_artifact
from tests.support.backends import BF16_RMS_ERROR, REFERENCE, Driver, rms


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("chunks", [[80], [2, 19, 1, 41, 8], [1]], ids=["one-pass", "chunks", "token-by-token"])
def test_logits(backend, name, chunks):
    with backend.runtime(seeded_artifact(name)) as runtime:
        backend.assert_logits(Driver(runtime).logits(TOKEN_IDS, chunks), golden(name)["logits"])


def test_logits_at_image_positions(backend):
    plain, expected = golden("qwen35")["logits"], golden("qwen35")["mrope_logits"]
    assert rms(expected - plain[: len(expected)]) > 2 * BF16_RMS_ERROR, "ignoring the positions would pass"
    with backend.runtime(seeded_artifact("qwen35")) as runtime:
        logits = Driver(runtime).logits(TOKEN_IDS[: len(expected)], [20, 1, 7], positions=MROPE_POSITIONS)
    backend.assert_logits(logits, expected)


@pytest.mark.parametrize("name", CONFIGS)
def test_sequences_in_ragged_passes_match_their_solo_runs(backend, name):
    passes = [{2: 30, 0: 1}, {0: 5, 1: 17, 2: 36}, {1: 1, 2: 1, 0: 1}, {0: 1, 2: 1}, {2: 3, 1: 2}]  # slot: tokens
    artifact, texts = seeded_artifact(name), np.random.default_rng(0).choice(TOKEN_IDS, (3, 80))
    with REFERENCE.runtime(artifact) as runtime:
        solo = [runtime.logits(text) for text in texts]

    done, actual, expected = [0, 0, 0], [], []
    with backend.runtime(artifact, slots=3) as runtime:
        driver = Driver(runtime)
        for sizes in passes:
            batch = []
            for slot, size in sizes.items():
                start, done[slot] = done[slot], done[slot] + size
                batch.append(driver.span(texts[slot], start, done[slot], slot))
                expected.append(solo[slot][start : done[slot]])
            actual.append(runtime.backend.logits(batch))
    backend.assert_logits(np.concatenate(actual), np.concatenate(expected))

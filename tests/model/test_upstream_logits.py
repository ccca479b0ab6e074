"""Files in NInfer's own packing give the logits of transformers."""

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from tests.model.drafters.drafting import on_every_backend
from tests.support.backends import BF16_RMS_ERROR, BF16_SAME_ARGMAX, BF16_TIE, FP32_MAX_ERROR, Driver, rms
from tests.support.fixtures import upstream


def check_tiny_dense(backend, chunks):
    path, expected = upstream("tiny-dense")
    with Artifact.open(path) as artifact, backend.runtime(artifact) as runtime:
        backend.assert_logits(Driver(runtime).logits(expected["token_ids"], chunks), expected["logits"])


@on_every_backend
def test_tiny_dense(backend):
    check_tiny_dense(backend, [37, 70, 2, 9])


@pytest.mark.parametrize("chunks", [[150], [1]], ids=["one-pass", "token-by-token"])
@on_every_backend
def test_tiny_dense_at_the_extreme_widths(backend, chunks):
    check_tiny_dense(backend, chunks)


@pytest.mark.parametrize("chunks", [[28], [13, 1]], ids=["one-pass", "chunks"])
def test_tiny_dense_at_image_positions(backend, chunks):
    path, expected = upstream("tiny-dense")
    with Artifact.open(path) as artifact, backend.runtime(artifact) as runtime:
        logits = Driver(runtime).logits(expected["token_ids"][:28], chunks, positions=expected["mrope_positions"])
    backend.assert_logits(logits[-1:], expected["mrope_last_logits"][None])


@pytest.mark.parametrize("name", ["tiny-sharded", "tiny-nvfp4"])
@on_every_backend
def test_other_packings(backend, name):
    path, expected = upstream(name)
    with Artifact.open(path) as artifact, backend.runtime(artifact) as runtime:
        backend.assert_logits(Driver(runtime).logits(expected["token_ids"], [5, 1]), expected["logits"])


@pytest.mark.parametrize("chunks", [[150], [1]], ids=["one-pass", "token-by-token"])
@on_every_backend
def test_tiny_moe(backend, chunks):
    path, expected = upstream("tiny-moe")
    with Artifact.open(path) as artifact, backend.runtime(artifact) as runtime:
        logits = Driver(runtime).logits(expected["token_ids"], chunks)
    # Under bf16 a token near a tie may get another expert, so no single row is bounded.
    errors = np.abs(logits - expected["logits"]).max(axis=-1)
    assert errors.max() <= FP32_MAX_ERROR if backend.fp32 else np.quantile(errors, 0.9) <= BF16_TIE
    assert rms(logits - expected["logits"]) <= BF16_RMS_ERROR
    assert np.mean(logits.argmax(-1) == expected["logits"].argmax(-1)) >= BF16_SAME_ARGMAX

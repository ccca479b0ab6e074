"""Files in NInfer's own packing give the logits of transformers."""

import pytest

from ninfer_cli.artifact.container import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.model import read_config
from tests.support.backends import REFERENCE, Driver
from tests.support.fixtures import upstream


@pytest.mark.parametrize("chunks", [[150], [37, 70, 2, 9], [1]], ids=["one-pass", "chunks", "token-by-token"])
def test_tiny_dense(backend, chunks):
    path, expected = upstream("tiny-dense")
    with Artifact.open(path) as artifact, backend.runtime(artifact) as runtime:
        backend.assert_logits(Driver(runtime).logits(expected["token_ids"], chunks), expected["logits"])


@pytest.mark.parametrize("chunks", [[28], [13, 1]], ids=["one-pass", "chunks"])
def test_tiny_dense_at_image_positions(backend, chunks):
    path, expected = upstream("tiny-dense")
    with Artifact.open(path) as artifact, backend.runtime(artifact) as runtime:
        logits = Driver(runtime).logits(expected["token_ids"][:28], chunks, positions=expected["mrope_positions"])
    backend.assert_logits(logits[-1:], expected["mrope_last_logits"][None])


@pytest.mark.parametrize("name", ["tiny-sharded", "tiny-nvfp4"])
def test_other_packings_on_the_reference(name):
    path, expected = upstream(name)
    with Artifact.open(path) as artifact, REFERENCE.runtime(artifact, prefill_chunk=5) as runtime:
        REFERENCE.assert_logits(runtime.logits(expected["token_ids"]), expected["logits"])


def test_experts_are_refused_by_name():
    path, _ = upstream("tiny-moe")
    with Artifact.open(path) as artifact, pytest.raises(NinferError, match="Qwen3_5MoeForCausalLM"):
        read_config(artifact)

"""DFlash and DFlash2 against the code of their authors."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.artifact.ninfer.directory import Component
from ninfer_cli.artifact.quant.formats import Q4
from ninfer_cli.ops.config import Yarn
from tests.golden.drafters import ANCHOR, CASES, COUNT, DRAFTERS, drafted
from tests.golden.models import DRAFTER_CONFIGS, TOKEN_IDS, golden
from tests.gpu.cards import emulated
from tests.model.drafters.drafting import on_every_backend, started
from tests.support.backends import GPU, REFERENCE

MAX_FP16 = 65_504


def assert_as_the_authors(backend, name, artifact):
    expected, kind = golden(DRAFTERS), CASES[name].kind
    with started(backend, artifact, kind) as harness:
        logits, drafts = drafted(harness)
    backend.assert_logits(logits, expected[f"{name}_logits"])
    # DFlash2's scores hold for the authors' chain, which a tie may leave.
    scores = expected[f"{name}_scores"]
    end = next((i + 1 for i in range(COUNT) if kind == "dflash2" and drafts[i] != scores[i].argmax()), COUNT)
    backend.assert_greedy(drafts[:end], scores[:end])


def silence_attention(artifact):
    """Make the model's attention add zeros, so that the drafter's features depend on no positions and no cache."""
    artifact.store.begin("text")
    for name in "layers/0/attention/output", "layers/1/attention/output":
        artifact.store.matrix(name, Q4, *artifact.store.records[name].shape, gain=0)


@pytest.mark.parametrize("name", CASES)
@on_every_backend
def test_drafts_are_those_of_the_authors(backend, name):
    assert_as_the_authors(backend, name, CASES[name].artifact())


@pytest.mark.parametrize("name", ["dflash", "dflash2_not_causal"])
def test_a_file_that_names_no_causal_layers_runs_as_the_published_checkpoints_do(name):
    """Neither NInfer's converter nor our earlier one kept `is_causal`."""
    artifact, kind = CASES[name].artifact(), CASES[name].kind
    assert "causal_layers" not in artifact.config(kind)["dflash_config"]
    artifact.directory.components[kind] = Component(DRAFTER_CONFIGS[kind], target="text")
    assert_as_the_authors(REFERENCE, name, artifact)


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(emulated(70), id="70", marks=pytest.mark.slow),
        pytest.param(emulated(75), id="75", marks=pytest.mark.slow),
        pytest.param(GPU, id="gpu", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("name", ["dflash_beyond_fp16", "dflash2_beyond_fp16"])
def test_activations_beyond_the_range_of_fp16(backend, name):
    assert golden(DRAFTERS)[f"{name}_peaks"].min() > 2 * MAX_FP16
    assert_as_the_authors(backend, name, CASES[name].artifact())


@on_every_backend
def test_a_causal_drafter_takes_neither_yarn_nor_the_kv_format(backend):
    artifact, kind, results = CASES["dflash_causal"].artifact(), "dflash", []
    silence_attention(artifact)
    for limits in {}, {"yarn": Yarn(4, 32), "kv_dtype": "int8"}:
        with started(backend, artifact, kind, **limits) as harness:
            results.append(drafted(harness)[0])
    assert np.array_equal(*results)


@pytest.mark.parametrize("name", ["dflash_causal", "dflash_not_causal"])
@on_every_backend
def test_a_drafter_rotates_by_index_whatever_the_positions_of_images(backend, name):
    artifact, results = CASES[name].artifact(), []
    silence_attention(artifact)
    for positions in None, np.tile(np.arange(ANCHOR, dtype=np.int32) // 4, (3, 1)):
        with started(backend, artifact, "dflash") as harness:
            harness.backend.submit([replace(harness.forced(TOKEN_IDS, 0, ANCHOR), positions=positions)])()
            results.append(harness.draft(COUNT)[0])
    assert np.array_equal(*results)

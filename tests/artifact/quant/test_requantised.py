"""Matrices that are given fewer bits as they load."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.artifact import requantise
from ninfer_cli.artifact.artifact import EMBEDDING, HEAD
from ninfer_cli.artifact.convert.recipes import RECIPES, Recipe
from ninfer_cli.artifact.quant.formats import Q4, Q6, Q8, T2
from ninfer_cli.artifact.quant.quantise import QUICK_SEARCH, encode
from ninfer_cli.artifact.requantise import requantised
from ninfer_cli.artifact.synthetic import config_35b, synthetic_artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.model import build_model
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.reference import ReferenceBackend
from tests.engine.autotune.devices import IdleDevice, Workshop
from tests.golden.models import CONFIGS
from tests.ops.cuda.support.devices import H100
from tests.ops.cuda.support.weights import bf16_matrix
from tests.support.random_models import random_artifact

TIED = CONFIGS["llama"] | {"tie_word_embeddings": True}
SHAPE = TIED["vocab_size"], TIED["hidden_size"]


def format_of(artifact, name, shape=SHAPE):
    [part] = artifact.parameter(name, shape).parts
    return part.tensor.format


@pytest.mark.parametrize(("bits", "format"), [(4, Q4), (6, Q6)])
def test_any_rows_are_the_quantiser_s_bytes(monkeypatch, bits, format):
    monkeypatch.setattr(requantise, "ENCODE_BLOCK", 7 * SHAPE[1])
    artifact = random_artifact(TIED)
    planes = encode(format, artifact.parameter(HEAD, SHAPE).decode(), QUICK_SEARCH)
    head = requantised(artifact, head_bits=bits).parameter(HEAD, SHAPE)
    [run] = head.row_runs()
    out = np.empty(run.tensor.rows_bytes(30), np.uint8)
    for start, plane in zip(run.tensor.read_rows(5, 30, out), planes, strict=True):
        assert out[start:].tobytes().startswith(plane[5:35].tobytes())
    assert np.array_equal(head.decode(), format.decode(planes, SHAPE[1]))


def test_no_matrix_grows():
    artifact = random_artifact(TIED, replace(RECIPES["groupwise-int"], vocabulary=Q4))
    assert requantised(artifact, 6, 4).parameter(HEAD, SHAPE) == artifact.parameter(HEAD, SHAPE)
    assert format_of(requantised(artifact, 6), EMBEDDING) == Q4
    assert format_of(requantised(random_artifact(TIED, Recipe("ternary", T2, T2, T2)), 4), EMBEDDING) == T2


@pytest.mark.parametrize(
    "make", [ReferenceBackend, lambda limits: CudaBackend.on(Workshop(IdleDevice, H100).open(), limits)]
)
def test_a_tied_table_is_kept_twice_only_if_its_formats_differ(make):
    def weights(*bits):
        backend = make(BackendConfig(1, 1, 1))
        return backend.plan(build_model(requantised(random_artifact(TIED), *bits), backend.ops)).weights

    assert weights(4, 4) <= weights(None, None) < weights(4, None)


def test_of_the_experts_only_mtp_s_routed_ones_change():
    artifact = random_artifact(config_35b(4) | {"num_experts": 8, "vocab_size": 512}, drafters=["mtp"])
    view = requantised(artifact, mtp_expert_bits=4)
    names = ("mtp/layers/0/moe/experts/7/down", "mtp/layers/0/moe/shared/down", "text/layers/0/moe/experts/7/down")
    before, after = ([format_of(each, name, (2048, 512)) for name in names] for each in (artifact, view))
    assert (before[0], after) == (Q8, [Q4, *before[1:]])


def test_memory_does_not_grow_with_the_rows_that_are_read():
    view = requantised(synthetic_artifact("qwen38-27b", layers=1), embedding_bits=4)
    [run] = view.parameter(EMBEDDING, (248_320, 5120)).row_runs()
    out = np.empty(run.tensor.rows_bytes(3000), np.uint8)
    run.tensor.read_rows(0, 1, out)
    tracemalloc.start()
    run.tensor.read_rows(1000, 3000, out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 << 20


def test_a_value_that_is_not_finite_is_refused():
    with pytest.raises(NinferError, match="weights has a value that is not finite, or too large for q4_g64_fp16"):
        requantise.recoded(bf16_matrix([[np.inf] * 8]), Q4, None).decode()

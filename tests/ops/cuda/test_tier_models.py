"""Whole models on the tiers whose operands are fp16."""

import numpy as np
import pytest

from ninfer_cli.artifact.quant.formats import FP32
from ninfer_cli.ops.reference import ReferenceBackend
from tests.golden.models import CONFIGS, TOKEN_IDS, golden, seeded_artifact
from tests.gpu.cards import emulated
from tests.support.backends import GPU, REFERENCE, Driver

pytestmark = pytest.mark.usefixtures("own_settings")

CHUNKS = [2, 60, 1, 1, 8, 8]
"""Decode, and the small-M and large-M GEMMs."""
CUBLAS_CHUNKS = [len(TOKEN_IDS)]
FAR_BEYOND_FP16 = 1e7
OLD_TIERS = [pytest.param(emulated(70), id="70", marks=pytest.mark.slow), pytest.param(emulated(75), id="75")]
"""Volta differs from Turing only in its primitives, which `test_tier_primitives.py` covers in less time."""


@pytest.mark.slow
@pytest.mark.parametrize("kind", OLD_TIERS)
@pytest.mark.parametrize("name", CONFIGS)
def test_logits(kind, name):
    with kind.runtime(seeded_artifact(name)) as runtime:
        kind.assert_logits(Driver(runtime).logits(TOKEN_IDS, CHUNKS), golden(name)["logits"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*OLD_TIERS, pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)])
def test_activations_far_beyond_the_range_of_fp16(kind, monkeypatch):
    artifact = seeded_artifact("llama")
    artifact.store.normal("layers/0/ffn_norm", FP32, 1e4, 2e3, CONFIGS["llama"]["hidden_size"])
    add_linear, peaks = ReferenceBackend.add_linear, []

    def note_peaks(backend, hidden, rows, *others):
        peaks.append((np.abs(hidden.residual).max(), np.abs(rows).max()))
        return add_linear(backend, hidden, rows, *others)

    monkeypatch.setattr(ReferenceBackend, "add_linear", note_peaks)
    with REFERENCE.runtime(artifact) as runtime:
        expected = runtime.logits(TOKEN_IDS)
    stream_peak, swiglu_peak = np.max(peaks, axis=0)
    assert min(stream_peak, swiglu_peak) > FAR_BEYOND_FP16

    with kind.runtime(artifact) as runtime:
        for chunks in (CHUNKS, CUBLAS_CHUNKS):
            kind.assert_logits(Driver(runtime).logits(TOKEN_IDS, chunks), expected)

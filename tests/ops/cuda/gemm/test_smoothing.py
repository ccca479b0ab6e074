"""The kernels of INT8 prefill equal a model of them in NumPy, and that model keeps SmolLM2's predictions."""

from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.quant.formats import Q4
from ninfer_cli.ops.cuda.gemm.configs.select import CUBLAS_ABOVE
from ninfer_cli.ops.cuda.gemm.smoothing import sample_span
from ninfer_cli.ops.reference.functions import silu
from ninfer_cli.ops.reference.ops import ReferenceOps
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.golden.smollm2 import converted
from tests.ops.cuda.support.int8_model import int8_product, smoothing_factors
from tests.ops.cuda.support.layer import matrices
from tests.ops.cuda.support.probe import Probe, prompt
from tests.ops.cuda.support.rounding import to_bf16
from tests.ops.cuda.support.weights import bf16_matrix
from tests.support.backends import REFERENCE, backend_config, rms
from tests.support.scores import divergences

VOCABULARY, COLUMNS, TOKENS = 200, 208, CUBLAS_ABOVE + 1
WINDOW = 2048
SMOLLM2_PROJECTIONS = 30 * 7
MAX_MEAN_KL = 0.003


@pytest.fixture
def device(hardware):
    device = hardware.open()
    if device.card.tier == 70:
        pytest.skip("this card has no INT8 GEMM")
    device.card = replace(device.card, tier=min(device.card.tier, 89))
    return device


def projection(device, table, weights):
    """Returns a function from ids to their normalised embeddings and the product of those with the weights."""
    probe = Probe(device, TOKENS, tokenizer_size=VOCABULARY, prefill_a8=True)
    ops = probe.ops
    table, matrix = ops.matrix(bf16_matrix(table)), ops.matrix(weights)
    norm = ops.norm(np.ones(COLUMNS, np.float32), 1e-6)

    def forward(batch):
        hidden = ops.embed(batch, table, norm)
        probe.keep(hidden.normed, *ops.linear(hidden, matrix))
        return hidden

    probe.start(forward, table)
    return lambda ids: probe.run(prompt(ids))


def table_with_outliers():
    table = np.random.default_rng(0).standard_normal((VOCABULARY, COLUMNS))
    table[:, [3, 100, 207]] *= 30
    return table


def test_the_kernels_equal_the_model(device):
    [weights] = matrices(COLUMNS, (Q4, 40))
    project = projection(device, table_with_outliers(), weights)
    sample, _ = project(sample_span(backend_config(TOKENS, 1, VOCABULARY)).tokens)
    inputs, actual = project(np.arange(TOKENS) % VOCABULARY)
    exact, factors = inputs @ weights.decode().T, smoothing_factors(sample)
    smoothed, plain = (int8_product(inputs, weights.decode(), each) for each in (factors, np.float32(1)))
    assert np.mean(actual == to_bf16(smoothed)) > 0.98, "only a value on a tie may round the other way"
    assert rms(actual - to_bf16(smoothed)) < 0.1 * rms(smoothed - exact)
    assert rms(smoothed - exact) < 0.7 * rms(plain - exact)


@pytest.mark.slow
def test_a_token_does_not_depend_on_the_others_even_if_the_sample_is_not_finite(device):
    table = table_with_outliers()
    nan_id, zero_id, *_ = sample = sample_span(backend_config(TOKENS, 1, VOCABULARY)).tokens
    table[nan_id], table[zero_id] = np.nan, 0
    project = projection(device, table, *matrices(COLUMNS, (Q4, 40)))
    _, among_others = project(ids := np.resize(sample, TOKENS))
    _, among_its_like = project([ids[2]] * TOKENS)
    assert np.array_equal(np.isfinite(among_others).all(axis=1), ids != nan_id)
    assert not among_others[1].any()
    assert among_others[2].tobytes() == among_its_like[2].tobytes()


class Gemms:
    """Stands in for the reference's GEMMs, with inputs and results in bf16 as on a GPU."""

    def __init__(self, monkeypatch):
        self.mode, self.factors = "bf16", {}

        def linear(_, hidden, matrix):
            return [to_bf16(self._multiply(hidden.normed, weight)) for weight in matrix]

        def swiglu(ops, hidden, matrix):
            gate, up = linear(ops, hidden, matrix)
            return silu(gate) * up

        def add(_, hidden, rows, matrix, norm):
            return hidden.of(hidden.residual + self._multiply(rows, matrix[0]), norm)

        monkeypatch.setattr(ReferenceOps, "linear", linear)
        monkeypatch.setattr(ReferenceOps, "swiglu", swiglu)
        monkeypatch.setattr(ReferenceOps, "add_linear", add)

    def _multiply(self, rows, weight):
        rows = to_bf16(rows)
        if self.mode == "observe":
            self.factors[weight] = smoothing_factors(rows)
        if self.mode == "int8":
            return int8_product(rows, weight.values, self.factors[weight])
        return rows @ to_bf16(weight.values).T


@pytest.mark.download
def test_the_model_keeps_the_predictions_of_smollm2(tmp_path, monkeypatch):
    gemms = Gemms(monkeypatch)
    with Artifact.open(converted("q4", tmp_path)) as artifact:
        tokenizer = Tokenizer(artifact.resource)
        ids, logits = tokenizer.encode(topics["types"])[:WINDOW], {}
        sample = sample_span(backend_config(WINDOW, 1, tokenizer.tokenizer_size)).tokens
        with REFERENCE.runtime(artifact, max_context=WINDOW) as runtime:
            for gemms.mode, tokens in (("observe", sample), ("bf16", ids), ("int8", ids)):
                logits[gemms.mode] = runtime.logits(tokens)
    assert len(gemms.factors) == SMOLLM2_PROJECTIONS
    mean = divergences(logits["bf16"], logits["int8"]).mean()
    print(f"{WINDOW} tokens: mean KL divergence {mean:.5f}")
    assert mean <= MAX_MEAN_KL

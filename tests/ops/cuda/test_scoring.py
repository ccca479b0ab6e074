"""The scoring kernels on logits that are given, and the memory and kernels that scoring is planned with."""

from types import SimpleNamespace

import numpy as np
import pytest

from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.engine.load.backends import GPU_PREFILL_CHUNK
from ninfer_cli.gpu.device import NULL
from ninfer_cli.ops.backend import Baseline
from ninfer_cli.ops.batch import Span
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.gemm.configs.select import CUBLAS_ABOVE
from ninfer_cli.ops.cuda.gemm.launch import Hidden
from ninfer_cli.ops.cuda.runtime.staging import ROW_SCORE
from ninfer_cli.ops.cuda.runtime.workspace import Rows, Workspace
from ninfer_cli.ops.cuda.scoring import ScoredRows, Scorer, read_scores
from tests.ops.cuda.support.devices import H100, DryDevice
from tests.ops.cuda.support.dry_models import qwen_27b, smollm2, start_dry
from tests.support.scores import divergences, log_softmax

PUBLIC = 9001
"""More than two steps of a block, and not a whole number of vectors."""
STRIDE = 9008
SLICE_ROWS = 2


class GivenLogits:
    """A scorer whose head gives these logits. The ids that are not public hold NaN."""

    def __init__(self, device, logits, targets, stride=STRIDE):
        padded = np.full((len(logits), stride), np.nan, np.float32)
        padded[:, :PUBLIC] = logits
        workspace = Workspace(device, BackendConfig(len(logits), 1, PUBLIC))
        stored, ids = workspace.constant(padded), workspace.constant(np.array(targets, np.int32))
        head = SimpleNamespace(shape=SimpleNamespace(rows=stride))
        projections = SimpleNamespace(logits=lambda hidden, head, first, count: stored.pointer + first * stride * 4)
        hidden = Hidden(NULL, None, Rows(NULL, len(logits), 0, 0))
        self.scorer = Scorer(workspace, projections, head, SLICE_ROWS * stride * 4)
        with workspace.dry_run():
            self.scorer.dry_run(hidden)
        workspace.allocate(0)
        self.rows = ScoredRows(hidden, ids.pointer)
        self._device = device

    def results(self):
        host = self._device.pinned(self.rows.hidden.normed.tokens * ROW_SCORE.itemsize)
        self._device.download(host, self.scorer.results)
        self.scorer.wait()
        return host


def random_logits(rows, seed=0):
    return np.random.default_rng(seed).normal(0, 3, (rows, PUBLIC)).astype(np.float32)


def test_log_probabilities_and_best_ids(hardware):
    logits, targets = random_logits(5), [0, PUBLIC - 1, 4096, 7, 8]
    logits[0] += 1000
    logits[1] -= 1000
    logits[2, PUBLIC - 1] = 200
    logits[3] = 0
    logits[4, [5000, 40]] = 30
    given = GivenLogits(hardware.open(), logits, targets)
    given.scorer.score(given.rows)
    results = given.results()
    expected = log_softmax(logits)[np.arange(5), targets]
    assert np.all(np.abs(read_scores(results).log_probabilities - expected) <= 1e-6 * np.maximum(-expected, 1))
    assert results.view(ROW_SCORE)["best_id"].tolist() == logits.argmax(-1).tolist()


def test_one_logit_that_is_not_finite_spoils_its_row_alone(hardware):
    logits = random_logits(4)
    logits[[0, 1, 2], [3, PUBLIC - 1, 5000]] = np.nan, np.inf, -np.inf
    given = GivenLogits(hardware.open(), logits, [1] * 4)
    given.scorer.score(given.rows)
    assert np.isnan(read_scores(given.results()).log_probabilities).tolist() == [True, True, True, False]


def test_divergences_from_none_to_large(hardware):
    baseline = random_logits(5) + 20
    logits = baseline + random_logits(5, seed=1) * np.float32([0, 1e-3, 1e-2, 1, 30])[:, None]
    own = GivenLogits(hardware.open(), logits, range(5))
    theirs = GivenLogits(hardware.open(), baseline, range(5), STRIDE + 16)
    own.scorer.compare(own.rows, theirs.scorer, theirs.rows)
    scores, expected = read_scores(own.results(), theirs.results()), divergences(baseline, logits)
    assert scores.divergences[0] == 0
    assert np.all(np.abs(scores.divergences - expected) <= 1e-7 + 1e-5 * expected)
    assert scores.same_best.tolist() == (logits.argmax(-1) == baseline.argmax(-1)).tolist()


@pytest.mark.parametrize(("model", "pass_tokens"), [(qwen_27b, 4096), (qwen_27b, 300), (smollm2, 4096), (smollm2, 1)])
def test_scoring_needs_nothing_that_the_dry_run_missed(model, pass_tokens):
    device, limits = DryDevice(H100), BackendConfig(pass_tokens, 1, 49_000)
    pages = np.zeros(pages_for(pass_tokens), np.int32)
    backend, _ = start_dry(device, model(), limits, len(pages))
    other, _ = start_dry(DryDevice(H100), model(), limits, len(pages))
    allocated, span = device.allocated, Span([0] * pass_tokens, 0, 0, pages)
    for targets in {min(count, pass_tokens) for count in (0, 1, 8, 9, 17, 33, 65, 129, 193, 257, 287, 288, 4096)}:
        assert len(backend.score(span, [0] * targets)().log_probabilities) == targets
        assert len(backend.score(span, [0] * targets, Baseline(other, span))().divergences) == targets
    assert device.launched.keys() <= device.loaded.keys()
    assert device.allocated == allocated


def test_the_27b_scores_large_slices_in_the_memory_that_it_has_anyway(monkeypatch):
    limits = BackendConfig(GPU_PREFILL_CHUNK, 1, 248_077)
    backend, plan = start_dry(DryDevice(H100), qwen_27b(), limits)
    monkeypatch.setattr(Scorer, "dry_run", lambda scorer, hidden: None)
    _, without = start_dry(DryDevice(H100), qwen_27b(), limits)
    assert backend.score_rows >= CUBLAS_ABOVE
    assert plan.scratch <= 1.01 * without.scratch


def test_the_27b_scores_large_slices_in_the_default_window():
    backend, _ = start_dry(DryDevice(H100), qwen_27b(), BackendConfig(4096, 1, 248_077))
    assert backend.score_rows >= CUBLAS_ABOVE

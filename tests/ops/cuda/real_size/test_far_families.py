"""Two layers of each far family at its real widths, against the reference on the same weights.

The vocabulary and the experts are fewer, so that the reference can hold them in fp32.
"""

from types import SimpleNamespace

import numpy as np
import pytest

from ninfer_cli.artifact.synthetic import SYNTHETIC, with_random_weights
from ninfer_cli.model.decoder import Weights
from tests.ops.cuda.far_families.margins import logits_and_margins
from tests.ops.cuda.real_size.tolerances import MAX_GREEDY_SHORTFALL, MAX_RMS_ERROR
from tests.support.backends import GPU, rms
from tests.support.long_runs import LongRun

pytestmark = pytest.mark.gpu

PROMPT_TOKENS = 1300
SCORED_PROMPT_TOKENS = 150
DECODE_STEPS = 40
CLEAR_MARGIN = 0.05
MIN_CLEAR_ROWS = 10
CHANGES = {
    "gpt-oss-20b-gguf": {"num_experts": 6},
    "glm47-flash-gguf": {"num_experts": 8},
    "gemma4-26b-a4b-gguf": {"num_experts": 16},
    "gemma4-31b-gguf": {},
}


@pytest.fixture(autouse=True)
def scores_that_deviate_by_one(monkeypatch):
    """Gemma's scores have no scale but that of its norms. Random ones near 1 would make each softmax an argmax."""
    values = Weights.values

    def scaled(weights, name, *shape):
        return values(weights, name, *shape) * np.float32(shape[0] ** -0.5 if name == "key_norm" else 1)

    monkeypatch.setattr(Weights, "values", scaled)


@pytest.mark.parametrize("name", CHANGES)
def test_prefill_and_decode_agree_with_the_reference(name):
    config = SYNTHETIC[name].config(2) | {"vocab_size": 4096} | CHANGES[name]
    artifact = with_random_weights(name, config, SYNTHETIC[name].recipe, 0, {}, 0, None)
    run = LongRun.of(GPU, artifact, PROMPT_TOKENS, SCORED_PROMPT_TOKENS, DECODE_STEPS)
    expected, margins = logits_and_margins(artifact, run.token_ids)
    errors, shortfall = run.against(SimpleNamespace(logits=lambda _, last: expected[-last:]))
    clear = margins[-len(errors) :] >= CLEAR_MARGIN
    for stage, rows in {"prefill": slice(SCORED_PROMPT_TOKENS), "decode": slice(SCORED_PROMPT_TOKENS, None)}.items():
        own = errors[rows][clear[rows]]
        print(f"{name} {stage}: RMS error {rms(own):.2%} and at worst {own.max():.2%} in {len(own)} clear rows")
        assert len(own) >= MIN_CLEAR_ROWS
        assert own.max() <= MAX_RMS_ERROR
    assert np.isfinite(errors).all()
    assert shortfall[clear[-DECODE_STEPS - 1 : -1]].max() <= MAX_GREEDY_SHORTFALL

"""An MoE model gives the logits of transformers, and so does its MTP layer."""

import numpy as np
import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.model import read_config
from ninfer_cli.ops.batch import LAST_SAMPLED
from ninfer_cli.ops.reference.moe import route
from tests.golden.models import MOE, TOKEN_IDS, UNUSED_TOKEN, golden, seeded_artifact
from tests.model.drafters.drafting import on_every_backend, started
from tests.support.backends import REFERENCE, Driver


@pytest.mark.parametrize("chunks", [[80], [2, 19, 1, 41, 8], [1]], ids=["one-pass", "chunks", "token-by-token"])
def test_logits(backend, chunks):
    with backend.runtime(seeded_artifact(MOE)) as runtime:
        logits = Driver(runtime).logits(TOKEN_IDS, chunks)
    backend.assert_logits(logits, golden(MOE)["logits"])


def test_a_nan_reaches_only_its_own_sequence(backend):
    with backend.runtime(seeded_artifact(MOE, poisoned=True), slots=2) as runtime:
        driver = Driver(runtime)
        logits = runtime.backend.logits([driver.span([UNUSED_TOKEN], 0, 1, slot=1), driver.span(TOKEN_IDS, 0, 40)])
    assert np.isnan(logits[0]).all()
    backend.assert_logits(logits[1:], golden(MOE)["logits"][:40])


@on_every_backend
def test_mtp(backend):
    with started(backend, seeded_artifact(MOE, drafters=["mtp"]), "mtp") as harness:
        harness.backend.submit([harness.forced(TOKEN_IDS, 0, len(TOKEN_IDS) - 1)])()
        harness.draft(1)
    backend.assert_logits(harness.watched.whole, golden(MOE)["mtp_logits"])


@pytest.mark.parametrize("kind", ["mtp", "dflash"])
def test_drafts_are_verified_into_the_models_own_tokens(kind):
    artifact, prompt = seeded_artifact(MOE, drafters=[kind]), TOKEN_IDS[:20]
    with started(REFERENCE, artifact, kind) as harness:
        text = [*prompt, *harness.backend.submit([harness.span(prompt, 0, sample=True)])()]
        for _ in range(3):
            assert np.isfinite(harness.draft(3)).all()
            drafts = harness.backend.read_drafts(0)[:3]
            [sampled] = harness.backend.verify(
                [harness.span([LAST_SAMPLED, *drafts], len(text) - 1, sample=True, usable=3)]
            )()
            harness.backend.commit({0: len(sampled)})
            text += sampled
    with REFERENCE.runtime(artifact) as runtime:
        REFERENCE.assert_greedy(text[len(prompt) :], runtime.logits(text)[len(prompt) - 1 : -1])


def test_a_tie_goes_to_the_lower_id_and_a_nan_spoils_its_token():
    scores = np.zeros((2, 288), np.float32)
    scores[0, 287], scores[1, 200] = np.log(2), np.nan
    chosen, weights = route(scores, 3)
    assert chosen[0].tolist() == [287, 0, 1]
    assert weights[0] == pytest.approx([0.5, 0.25, 0.25])
    assert np.isnan(weights[1]).all()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_experts_per_tok": 7}, "num_experts_per_tok must be an integer from 1 to 6, not 7"),
        ({"num_experts": 0}, "num_experts must be an integer from 1 to"),
        ({"shared_expert_intermediate_size": None}, "shared_expert_intermediate_size is missing"),
    ],
)
def test_a_bad_config_is_refused(changes, words):
    with pytest.raises(NinferError, match=words):
        read_config(seeded_artifact(MOE, **changes))

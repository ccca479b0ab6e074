"""Sequences that decode inside prefill passes, beside every kind of prompt."""

import numpy as np
import pytest

from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.cuda.runtime.deferral import MIN_SPANS
from ninfer_cli.ops.readout import Readout
from tests.golden.models import TOKEN_IDS, VOCABULARY, seeded_artifact
from tests.golden.scenes import SCENES
from tests.model.drafters.drafting import on_every_backend
from tests.model.vision.scenes import SMALL
from tests.support.backends import finish
from tests.support.matchers import RuleMatcher

GREEDY = Sampling()
EVEN = np.packbits(np.arange(VOCABULARY) % 2 == 0, bitorder="little").view(np.uint32)


@on_every_backend
def test_riders_with_a_drafter_and_a_grammar_beside_an_image_and_a_readout(backend):
    artifact, scene = seeded_artifact("qwen35", drafters=["mtp"], vision=True), SCENES["several"]
    options = {"slots": MIN_SPANS + 2, "prefill_chunk": 24, "vision": SMALL, "speculation": Speculation("mtp", 2)}
    with backend.runtime(artifact, **options) as runtime:

        def add_prompts():
            picture = runtime.add(scene.token_ids, Sampling(top_logprobs=3), 1, images=scene.images)
            return picture, runtime.add(TOKEN_IDS[:30], GREEDY, 1, readout=Readout(range(29)))

        def logprobs(picture, scored):
            finish(runtime, picture, scored)
            runtime.release(picture)
            runtime.release(scored)
            return [log for _, log in picture.logprobs[0].best] + [each[0] for each in scored.readout_result.logprobs]

        alone = logprobs(*add_prompts())
        matchers = [RuleMatcher(lambda drafts: [EVEN]), *[None] * (MIN_SPANS - 1)]
        riders = [runtime.add(TOKEN_IDS[at : at + 3], GREEDY, 12, matcher=each) for at, each in enumerate(matchers)]
        runtime.step()
        assert logprobs(*add_prompts()) == pytest.approx(alone, abs=1e-3 if backend.fp32 else 0.25)
        assert all(len(rider.sampled) == 1 + 4 for rider in riders), "80 tokens of prompts make four chunks"
        finish(runtime, *riders)
        for rider in riders:
            runtime.release(rider)
            logits = runtime.logits(rider.tokens[:-1])[2:]
            if rider.matcher:
                logits[:, 1::2] = -np.inf
            backend.assert_greedy(rider.sampled, logits)

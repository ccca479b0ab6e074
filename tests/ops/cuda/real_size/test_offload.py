"""At the real widths, weights on the host change no bit of a result."""

from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest

from ninfer_cli.artifact.synthetic import SYNTHETIC, config_27b, config_35b
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.offload import Offload
from tests.ops.cuda.support.answers import answers
from tests.support.backends import gpu
from tests.support.offloading import offloading
from tests.support.random_models import random_artifact

pytestmark = pytest.mark.gpu

VOCABULARY = 8192
PROMPT = np.random.default_rng(0).integers(VOCABULARY, size=1300).tolist()
BATCH = 20
MODELS = {
    "experts": (config_35b(layers=4), "groupwise-int", None),
    "drafts": (config_35b(layers=4), "groupwise-int", Speculation("mtp", 3)),
    "gguf": (config_35b(layers=2), SYNTHETIC["qwen38-27b-gguf"].recipe, None),
    "dense": (config_27b(layers=4), "groupwise-int", None),
}


@cache
def run(model, offload=None, graphs=True, pdl=True):
    """A wide pass and a narrow one, and then decode steps of one sequence, of a few, and of enough to be grouped."""
    config, recipe, speculation = MODELS[model]
    artifact = random_artifact(config | {"vocab_size": VOCABULARY}, recipe, drafters=("mtp",) if speculation else ())
    options = {"max_context": 1536, "prefill_chunk": 1200, "slots": BATCH, "speculation": speculation}
    with pytest.MonkeyPatch.context() as patch, offloading(offload) if offload else nullcontext():
        patch.setenv("NINFER_PDL", str(int(pdl)))
        with gpu(graphs).runtime(artifact, **options) as runtime:
            results = [answers(runtime, PROMPT, samples=200)]
            results += [answers(runtime, *(PROMPT[n : n + 9] for n in range(size)), samples=40) for size in (3, BATCH)]
            logits = runtime.logits(PROMPT[:150])
            assert np.isfinite(logits).all()
            return (results, logits.view(np.uint32)), runtime.expert_counts()


@pytest.mark.parametrize(
    ("model", "cached", "streamed", "graphs", "pdl"),
    [
        *(("experts", cached, 0, True, True) for cached in (0, 9, 128)),
        *(("experts", 24, 0.5, graphs, pdl) for graphs in (True, False) for pdl in (True, False)),
        ("drafts", 24, 0, True, True),
        ("gguf", 24, 0, True, True),
        *(("dense", 0, 0.6, graphs, True) for graphs in (True, False)),
    ],
)
def test_the_bits_are_the_resident_models(model, cached, streamed, graphs, pdl):
    offload = Offload(embedding=True, cached_share=cached / 256, streamed_share=streamed)
    actual, counts = run(model, offload, graphs, pdl)
    print(counts)
    np.testing.assert_equal(actual, run(model)[0])
    assert model == "dense" or (counts.misses > 0 and (counts.hit_rate > 0) == (cached > 0))

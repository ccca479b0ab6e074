"""The 27B's widths and vocabulary behind a long prompt, against transformers in fp32 on the same weights."""

import numpy as np
import pytest

from ninfer_cli.artifact.synthetic import synthetic_artifact
from tests.golden.models import VOCABULARY, seeded_artifact
from tests.ops.cuda.real_size.tolerances import MAX_GREEDY_SHORTFALL, MAX_RMS_ERROR
from tests.support.backends import GPU, REFERENCE, Driver, rms
from tests.support.long_runs import LongRun

pytestmark = pytest.mark.gpu

PROMPT_TOKENS = 5000
SCORED_PROMPT_TOKENS = 200
DECODE_STEPS = 32


def test_prefill_and_decode_agree_with_transformers():
    torch = pytest.importorskip("torch")
    from tests.support.transformers_oracle import Oracle

    artifact = synthetic_artifact("qwen38-27b", layers=4)
    run = LongRun.of(GPU, artifact, PROMPT_TOKENS, SCORED_PROMPT_TOKENS, DECODE_STEPS)
    errors, shortfall = run.against(Oracle(artifact, "cuda"))
    torch.cuda.empty_cache()
    prefill_error, decode_error = map(rms, np.split(errors, [SCORED_PROMPT_TOKENS]))
    print(
        f"as shares of the logits' deviation: RMS error {prefill_error:.2%} in prefill, "
        f"{decode_error:.2%} in decode, {errors.max():.2%} in the worst row; {np.sum(shortfall == 0)} of "
        f"{DECODE_STEPS} greedy tokens are the same, and none is more than {shortfall.max():.2%} behind"
    )
    assert prefill_error <= MAX_RMS_ERROR
    assert decode_error <= MAX_RMS_ERROR
    assert errors.max() <= 2 * MAX_RMS_ERROR
    assert shortfall.max() <= MAX_GREEDY_SHORTFALL


def test_sharp_attention_behind_a_long_prompt_agrees_with_the_reference():
    """The synthetic 27B spreads its attention so evenly that a long context's errors average out. This one does not."""
    artifact = seeded_artifact("qwen35", max_position_embeddings=2 * PROMPT_TOKENS)
    ids = np.random.default_rng(0).integers(VOCABULARY, size=PROMPT_TOKENS + DECODE_STEPS).tolist()
    with REFERENCE.runtime(artifact, max_context=len(ids)) as runtime:
        expected = runtime.logits(ids)
    with GPU.runtime(artifact, max_context=len(ids)) as runtime:
        driver = Driver(runtime)
        prefill = driver.logits(ids[:PROMPT_TOKENS], [runtime.prefill_chunk])
        decode = driver.logits(ids, [1], start=PROMPT_TOKENS)
    for stage, actual, wanted in zip(
        ("prefill", "decode"), (prefill, decode), np.split(expected, [PROMPT_TOKENS]), strict=True
    ):
        print(f"{stage}: RMS error {rms(actual - wanted):.3f} in logits that deviate by {wanted.std():.2f}")
        GPU.assert_logits(actual, wanted)

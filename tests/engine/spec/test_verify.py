"""Rounds on real backends, against plain decoding. Random weights accept little, so most drafts come from an oracle."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.batch import Sampling
from tests.engine.judging import logits_before
from tests.engine.spec.runs import PROMPT, SEEDED, assert_same, run
from tests.engine.toys import Oracle, drafting_artifact
from tests.golden.models import TOKEN_IDS, seeded_artifact
from tests.model.drafters.drafting import on_every_backend
from tests.support.backends import EMULATOR, FP32_MAX_ERROR, finish

GREEDY = Sampling(top_logprobs=5)
CACHE = {"prefix_cache": True, "host_cache_mib": 0, "max_context": 128}


@pytest.mark.parametrize(
    ("name", "sampling"), [("qwen35", GREEDY), ("qwen35", SEEDED), ("llama", SEEDED)], ids=["greedy", "seeded", "llama"]
)
def test_a_draft_spoiled_at_each_position_leaves_plain_decoding_as_it_is(backend, name, sampling):
    with backend.runtime(seeded_artifact(name), speculation=Speculation("ngram"), **CACHE) as runtime:
        run(runtime, sampling, 1)  # All that follow resume at the same breakpoint.
        for width in (3,) if backend is EMULATOR else (3, 7, 15):
            plain = run(runtime, sampling, width + 3)
            for accepted in range(width + 1):
                sequence = run(runtime, sampling, width + 3, Oracle(plain.tokens, width, [accepted]))
                assert sequence.acceptance.by_position == [1] * accepted + [0] * (width - accepted)
                assert_same(backend, sequence, plain)


@on_every_backend
def test_rounds_follow_one_another_without_drift(backend):
    lengths = [2, 0, 3, 1] if backend is EMULATOR else [5, 0, 7, 7, 1, 3, 6, 2, 4]
    limit = 2 + sum(lengths) + len(lengths)
    with backend.runtime(seeded_artifact("qwen35"), speculation=Speculation("ngram"), kv_dtype="int8") as runtime:
        plain = run(runtime, SEEDED, limit)
        sequence = run(runtime, SEEDED, limit, Oracle(plain.tokens, max(lengths), lengths))
    assert (sequence.acceptance.rounds, sequence.acceptance.accepted) == (len(lengths), sum(lengths))
    assert sequence.tokens == plain.tokens
    if not backend.fp32:  # Rounding to int8 can enlarge NumPy's differences.
        assert_same(backend, sequence, plain)


@on_every_backend
def test_members_of_a_batch_accept_different_lengths(backend):
    artifact, prompts, limit = seeded_artifact("qwen35"), [PROMPT, TOKEN_IDS[7:9], TOKEN_IDS[20:41], TOKEN_IDS[3:8]], 7
    samplings = [GREEDY, SEEDED, replace(SEEDED, seed=8), GREEDY]
    with backend.runtime(artifact, speculation=Speculation("ngram"), slots=4) as runtime:
        plain = [run(runtime, own, limit, prompt=prompt) for own, prompt in zip(samplings, prompts, strict=True)]
        batch = [runtime.add(prompt, own, limit) for own, prompt in zip(samplings, prompts, strict=True)]
        for accepted, (sequence, alone) in enumerate(zip(batch, plain, strict=True)):
            sequence.ngram = Oracle(alone.tokens, 3, [accepted, 1])
        answers = finish(runtime, *batch)
    same = [sequence.tokens == alone.tokens for sequence, alone in zip(batch, plain, strict=True)]
    assert sum(same) >= (4 if backend.fp32 else 2)
    for accepted, (sequence, alone) in enumerate(zip(batch, plain, strict=True)):
        if same[accepted]:
            assert sequence.acceptance.accepted == accepted + 1
            logs = [[logprobs.log_probability for logprobs in each.logprobs] for each in (sequence, alone)]
            np.testing.assert_allclose(*logs, atol=FP32_MAX_ERROR if backend.fp32 else 0.3)
        if sequence.sampling is GREEDY:
            backend.assert_greedy(answers[accepted], logits_before(artifact, prompts[accepted], answers[accepted]))


def test_the_state_that_is_saved_ends_where_the_output_did(backend):
    with backend.runtime(seeded_artifact("qwen35"), speculation=Speculation("ngram"), **CACHE) as runtime:
        plain = runtime.add(PROMPT, GREEDY, 6, reuse=False)
        finish(runtime, plain)
        runtime.release(plain)
        sequence, length = runtime.add(PROMPT, GREEDY, 20), len(PROMPT) + 3
        sequence.ngram = Oracle(plain.tokens, 3, [3])
        runtime.step()
        assert len(runtime.step()) == 4
        runtime.release(sequence, length)
        resumed = run(runtime, GREEDY, 2, prompt=plain.tokens[: length + 1])
    assert (resumed.reused, resumed.tokens) == (length, plain.tokens)
    logs = [[log for _, log in logprobs.best] for logprobs in (resumed.logprobs[-1], plain.logprobs[-1])]
    np.testing.assert_allclose(*logs, atol=FP32_MAX_ERROR if backend.fp32 else 0.1)


@pytest.mark.parametrize("kind", ["mtp", "dflash", "dflash2"])
@on_every_backend
def test_each_drafter_gives_what_plain_decoding_does(backend, kind):
    """With a few public ids, random drafts are often right. DFlash2 samples other tokens from the same distribution."""
    public, limit = 4, 8 if backend is EMULATOR else 40
    samplings = [replace(each, top_logprobs=2) for each in ([GREEDY] if kind == "dflash2" else [GREEDY, SEEDED])]
    samplings[0] = replace(samplings[0], frequency_penalty=2)
    with backend.runtime(drafting_artifact(), public) as runtime:
        plain = [run(runtime, sampling, limit) for sampling in samplings]
    with backend.runtime(drafting_artifact(), public, speculation=Speculation(kind, 3, False)) as runtime:
        drafted = [run(runtime, sampling, limit) for sampling in samplings]
    for actual, expected in zip(drafted, plain, strict=True):
        assert_same(backend, actual, expected)
        assert actual.acceptance.rounds >= 2
        assert actual.acceptance.accepted > 0 or backend is EMULATOR


@on_every_backend
def test_a_drafter_runs_beside_ngram_drafts_other_sequences_and_the_end_of_the_context(backend):
    artifact, prompts = drafting_artifact(), [TOKEN_IDS[:54], TOKEN_IDS[20:23]]
    options = {"max_context": 64, "kv_capacity": 256, "slots": 2, "prefill_chunk": 32}
    with backend.runtime(artifact, **options) as runtime:
        plain = run(runtime, GREEDY, 10, prompt=prompts[0])
    with backend.runtime(artifact, speculation=Speculation("mtp", 1), **options) as runtime:
        batch = [runtime.add(prompt, GREEDY, 10) for prompt in prompts]
        batch[0].ngram = Oracle(plain.tokens, 3, [2])
        answers = finish(runtime, *batch)
    assert all(sequence.acceptance.rounds for sequence in batch)
    for prompt, answer in zip(prompts, answers, strict=True):
        backend.assert_greedy(answer, logits_before(artifact, prompt, answer))

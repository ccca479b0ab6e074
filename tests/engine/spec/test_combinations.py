"""Drafters beside everything else that touches a sequence's state, under random traffic in a pool that is too small."""

from random import Random

import numpy as np
import pytest

from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.batch import Sampling
from tests.golden.models import MOE, TOKEN_IDS, seeded_artifact
from tests.model.drafters.drafting import on_every_backend
from tests.support.backends import FP32_MAX_ERROR
from tests.support.matchers import RuleMatcher

PUBLIC = 4
"""So few that random and n-gram drafts are often right."""
CONTEXT = 128
REQUESTS = 7
FORBIDDEN = 1
MASK = np.array([2**PUBLIC - 1 - 2**FORBIDDEN], np.uint32)
ROUNDED_MEAN_ERROR = 0.06
"""A mean, since rounding sends the odd token to another expert."""

CROWDED = {"slots": 3, "kv_capacity": 192, "prefill_chunk": 48, "prefix_cache": True, "host_cache_mib": 8}
CASES = {
    "mtp": ("qwen35", {"rope_yarn_factor": 2, "lm_head_bits": 4}),
    "dflash": (MOE, {"kv_dtype": "int8"}),
    "dflash2": ("qwen35", {"kv_dtype": "rk8v4", "gdn_state_fp16": True, "embedding_bits": 4}),
}


def grammar_masks(drafts):
    return [MASK] * (1 + [*drafts, FORBIDDEN].index(FORBIDDEN))


def serve(runtime, random):
    """Prompts repeat or continue earlier ones, and some answers end inside a step."""
    texts, ends, done = [TOKEN_IDS[:50], TOKEN_IDS[20:72]], {}, []
    while len(done) < REQUESTS:
        while len(ends) < runtime.slots and len(ends) + len(done) < REQUESTS:
            prompt = random.choice([text for text in texts if len(text) < CONTEXT - 32]) + [2] * random.randrange(2)
            sampling = Sampling(random.choice([0.0, 1.0]), seed=len(texts), top_logprobs=PUBLIC)
            sequence = runtime.add(
                prompt, sampling, 30, breakpoints=[36], matcher=random.choice([None, None, RuleMatcher(grammar_masks)])
            )
            ends[sequence] = len(prompt) + random.randint(15, 30)
        runtime.step()
        for sequence in [each for each, end in ends.items() if len(each.tokens) >= end]:
            runtime.release(sequence, ends.pop(sequence))
            texts.append(sequence.tokens)
            done.append(sequence)
    return done


def errors(runtime, sequence):
    """Of each token's log probability, against one plain pass over the whole text."""
    logits = runtime.logits(sequence.tokens[:-1])[sequence.prompt_length - 1 :, :PUBLIC]
    if sequence.matcher:
        logits[:, FORBIDDEN] = -np.inf
    logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    answer = sequence.tokens[sequence.prompt_length :]
    return [
        abs(logprobs.log_probability - row[id])
        for row, id, logprobs in zip(logs, answer, sequence.logprobs, strict=False)
    ]


@pytest.mark.parametrize("kind", CASES)
@on_every_backend
def test_every_token_has_the_logprobs_of_a_plain_cold_pass(backend, kind):
    name, options = CASES[kind]
    artifact = seeded_artifact(name, drafters=[kind])
    speculation = Speculation(kind, 3, ngram_draft_tokens=7, ngram_min_match=4)
    with backend.runtime(
        artifact, PUBLIC, max_context=CONTEXT, speculation=speculation, **CROWDED, **options
    ) as runtime:
        done, occupancy = serve(runtime, Random(0)), runtime.occupancy()
        found = np.concatenate([errors(runtime, sequence) for sequence in done])
    assert min(occupancy.preemptions, occupancy.host_pages_cached) > occupancy.pages_running == 0
    assert any(each.reused and each.acceptance.accepted for each in done)
    exact = backend.fp32 and "kv_dtype" not in options
    assert found.max() <= FP32_MAX_ERROR if exact else found.mean() <= ROUNDED_MEAN_ERROR

"""A long random prompt, answered and then scored, for comparisons with transformers."""

from typing import NamedTuple

import numpy as np

from ninfer_cli.ops.batch import Sampling
from tests.support.backends import Driver, finish, rms


class LongRun(NamedTuple):
    token_ids: list[int]
    answer: list[int]
    logits: np.ndarray
    """Of the prompt's last tokens and of the answer's."""

    @classmethod
    def of(cls, kind, artifact, prompt_tokens, scored_tokens, steps):
        prompt = np.random.default_rng(0).integers(artifact.config()["vocab_size"], size=prompt_tokens).tolist()
        first_scored = prompt_tokens - scored_tokens
        with kind.runtime(artifact, max_context=prompt_tokens + steps) as runtime:
            # First as users run it, with graphs and sampling; then the same tokens again, for their logits.
            sequence = runtime.add(prompt, Sampling(), steps)
            [answer] = finish(runtime, sequence)
            runtime.release(sequence)
            assert min(answer) >= 0

            driver = Driver(runtime)
            for start in range(0, first_scored, runtime.prefill_chunk):
                end = min(start + runtime.prefill_chunk, first_scored)
                runtime.backend.submit([driver.span(prompt, start, end)])()
            prefill = driver.logits(prompt, [scored_tokens], start=first_scored)
            decode = driver.logits(prompt + answer, [1], start=prompt_tokens)
        return cls(prompt + answer, answer, np.concatenate([prefill, decode]))

    def against(self, oracle):
        """As shares of the logits' deviation: each row's RMS error, and how far each greedy token is from best."""
        expected, steps = oracle.logits(self.token_ids, last=len(self.logits)), len(self.answer)
        drawn_from = expected[-steps - 1 : -1]
        shortfall = drawn_from.max(-1) - drawn_from[np.arange(steps), self.answer]
        return rms(self.logits - expected, axis=-1) / expected.std(), shortfall / expected.std()

"""What a slot remembers of its draws and drafts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.ops.batch import LAST_SAMPLED, MAX_DRAFTS, NOT_FINITE, Logprobs, Mask, Sampling, Span, drafted
from ninfer_cli.ops.protocol import Floats
from ninfer_cli.ops.reference.sampling import Draft, logprobs, sample


class Sampler:
    def __init__(self, sampling: Sampling, tokenizer_size: int, sampled: Sequence[int]) -> None:
        self.sampling = sampling
        self.drafts = {drafted(number): Draft(0) for number in range(1, MAX_DRAFTS + 1)}
        """By the input that stands for each."""
        self._counts = np.bincount(np.array(sampled, int), minlength=tokenizer_size)
        self._last = 0

    def held(self, token: int) -> int:
        """The id of `LAST_SAMPLED` or of a draft."""
        return self._last if token == LAST_SAMPLED else self.drafts[token].token

    def sample(self, logits: Floats, span: Span) -> tuple[int, Logprobs | None]:
        """After a span's last token."""
        mask = span.masks[0] if span.masks else None
        token, own = self._sample(logits, self._counts, span.start + len(span.tokens), mask, None)
        self._keep([token])
        return token, own

    def verify(self, logits: Floats, span: Span, ids: Sequence[int]) -> tuple[list[int], list[Logprobs | None]]:
        """Draw after each of a span's tokens, which are `ids`. Returns the draws that count, and the odds of all."""
        counts, samples = self._counts.copy(), []
        for index, (row, following) in enumerate(zip(logits, [*span.tokens[1:], LAST_SAMPLED], strict=True)):
            if index and ids[index] < len(counts):
                counts[ids[index]] += 1
            mask = span.masks[index] if index < len(span.masks) else None
            samples.append(self._sample(row, counts, span.start + index + 1, mask, self.drafts.get(following)))
        accepted = 0
        while accepted < span.usable and samples[accepted][0] == ids[accepted + 1]:
            accepted += 1
        tokens = [token for token, _ in samples[: accepted + 1]]
        self._keep(tokens)
        return tokens, [own for _, own in samples]

    def _sample(
        self, logits: Floats, counts: NDArray[np.integer], position: int, mask: Mask | None, judged: Draft | None
    ) -> tuple[int, Logprobs | None]:
        token = sample(logits, counts, self.sampling, position, mask, judged)
        if token == NOT_FINITE or self.sampling.top_logprobs is None:
            return token, None
        return token, logprobs(logits, counts, self.sampling, token, mask)

    def _keep(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if token != NOT_FINITE:
                self._counts[token] += 1
                self._last = token

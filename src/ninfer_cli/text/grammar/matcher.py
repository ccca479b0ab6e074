"""Keeps a model's output within a grammar, with llguidance."""

import os
import re
import time
from collections import deque
from collections.abc import Generator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.text.grammar.schemas import GrammarError
from ninfer_cli.text.tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

Mask = NDArray[np.uint32]
"""Bit `id % 32` of word `id // 32` allows an id."""

_MAX_REASON_CHARACTERS = 200
_POSITION = re.compile(r"^at \d+\(\d+\): ")
_QUOTED_REGEX = re.compile(r'invalid regex ".*" \(in regex\): (?:regex parse error:(?s:.*)\nerror: )?')
_REASONS = {"NoExtensionBias": "no text fits from here on"}
MAX_MASK_SECONDS = 0.25
"""The processor time for a mask of a client's grammar. llguidance's counts miss the work of a very ambiguous one."""
MAX_MASK_THREADS = 8
SCHEMA = "the JSON schema or tool choice"
"""The name of every grammar that a client did not write itself."""


class MaskPool:
    """Threads that compute several masks at once, without the GIL. They start at their first use."""

    def __init__(self, tokenizer_size: int) -> None:
        self._words = tokenizer_size // 32 + 1

    def compute(self, matchers: Sequence["LLMatcher"]) -> list[Mask]:
        masks = np.empty((len(matchers), self._words), np.uint32)
        rows = [(matcher, row) for row, matcher in enumerate(matchers)]
        self._executor.unsafe_compute_mask_ptr(rows, masks.ctypes.data, masks.strides[0], len(rows))
        return list(masks)

    @cached_property
    def _executor(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(min(os.cpu_count() or 1, MAX_MASK_THREADS))


class GrammarMatcher:
    """One reply's position in a grammar. A mask is computed when it is first asked for.

    All state is in llguidance's matcher, reasoning included. Drafts are tried on a copy of it: after a rollback, it
    would reuse the last draft's mask on any other path that reaches the same lexer state in the same row.
    """

    def __init__(
        self, start: "LLMatcher", tokenizer: Tokenizer, name: str, pool: MaskPool, mask: Mask | None = None
    ) -> None:
        """`name` is what messages call the grammar."""
        self._name = name
        self._start = start
        self._inner = start.deep_copy()
        self._tokenizer = tokenizer
        self._pool = pool
        self._mask: Mask | GrammarError | None = mask
        self._draft_masks: deque[tuple[int, Mask]] = deque()
        """The latest drafts, each with the mask that follows it."""
        self._satisfied_before: bool | None = None
        """Between `expect` and `take`, whether the output could end before that token."""

    def fresh(self) -> "GrammarMatcher":
        """Copy a matcher that has taken no token."""
        return GrammarMatcher(self._start, self._tokenizer, self._name, self._pool, self.mask())

    def mask(self) -> Mask:
        """The mask for the next token. It raises `GrammarError` if the grammar has failed."""
        if isinstance(mask := self._settled(), GrammarError):
            raise mask
        return mask

    def masks(self, drafts: list[int]) -> list[Mask]:
        """The masks for the next token and after each draft, up to the first that is forbidden or ends the output.

        The matcher stays where it is. This cannot fail: a draft that leads to an error counts as forbidden, and a
        grammar that has failed or ended has no mask at all.
        """
        return self.masks_of([(self, drafts)])[0]

    @staticmethod
    def masks_of(requests: Sequence[tuple["GrammarMatcher", list[int]]]) -> list[list[Mask]]:
        """`masks` for several matchers of one compiler, in parallel. A client's own grammar is timed, so runs alone."""
        results: dict[GrammarMatcher, list[Mask]] = {}
        walks = {matcher: matcher._walk(drafts) for matcher, drafts in requests}
        answers: dict[GrammarMatcher, Any] = dict.fromkeys(walks)
        while answers:
            asked = {}
            for matcher, answer in answers.items():
                try:
                    asked[matcher] = walks[matcher].send(answer)
                except StopIteration as end:
                    results[matcher] = end.value
            answers = GrammarMatcher._compute_together(asked)
        return [results[matcher] for matcher, _ in requests]

    @property
    def satisfied(self) -> bool:
        """Whether the output may end here."""
        if self._satisfied_before is not None:
            return self._satisfied_before
        return not isinstance(self._mask, GrammarError) and self._inner.is_accepting()

    @property
    def exhausted(self) -> bool:
        """Whether nothing can follow, which happens only with a model that has no stop token."""
        return not self._tokenizer.stop_ids and not self.mask().any()

    def expect(self, token_id: int) -> None:
        """Have `masks` start after a token that has been sampled, and that `take` will be given next, if any is."""
        self._satisfied_before = self.satisfied
        self._advance(token_id)

    def take(self, token_id: int) -> None:
        """Go past a token. It raises `GrammarError` if the grammar failed before it, or is known to fail after it."""
        if self._satisfied_before is None:
            self._advance(token_id)
        self._satisfied_before = None
        if isinstance(self._mask, GrammarError):
            raise self._mask

    def close_reasoning(self) -> None:
        """Go to the answer's start. Forced tokens are not matched, as they may follow half a character."""
        self._inner, self._mask = self._start.deep_copy(), None
        self._inner.consume_tokens(self._tokenizer.encode(self._tokenizer.syntax.ending))
        self._draft_masks.clear()
        self.mask()

    def _settled(self) -> Mask | GrammarError:
        if self._mask is None:
            self._mask = self._compute(self._inner)
        return self._mask

    def _advance(self, token_id: int) -> None:
        if isinstance(self._settled(), GrammarError):
            return
        if not self._inner.consume_token(token_id):
            self._mask = failure(self._name, self._inner.get_error())
        elif self._draft_masks and self._draft_masks[0][0] == token_id:
            self._mask = self._draft_masks.popleft()[1]
        else:
            self._draft_masks.clear()
            self._mask = None

    def _walk(self, drafts: list[int]) -> Generator["LLMatcher", Mask | GrammarError, list[Mask]]:
        """Return `masks(drafts)`. It yields each of llguidance's matchers whose mask it needs, and is sent that."""
        if self._mask is None:
            self._mask = yield self._inner
        masks, mask, ahead = [], self._mask, None
        for token_id in (*drafts, None):
            if isinstance(mask, GrammarError) or not mask.any():
                break
            masks.append(mask)
            if token_id is None or token_id in self._tokenizer.stop_ids or not allows(mask, token_id):
                break
            ahead = ahead or self._inner.deep_copy()
            ahead.consume_token(token_id)
            mask = yield ahead
        self._draft_masks = deque(zip(drafts, masks[1:], strict=False))
        return masks

    @staticmethod
    def _compute_together(asked: dict["GrammarMatcher", "LLMatcher"]) -> dict["GrammarMatcher", Mask | GrammarError]:
        pooled = [matcher for matcher in asked if matcher._name == SCHEMA]
        masks = pooled[0]._pool.compute([asked[matcher] for matcher in pooled]) if len(pooled) > 1 else []
        answers = {
            matcher: matcher._checked(asked[matcher], mask) for matcher, mask in zip(pooled, masks, strict=False)
        }
        return answers | {matcher: matcher._compute(asked[matcher]) for matcher in asked if matcher not in answers}

    def _compute(self, inner: "LLMatcher") -> Mask | GrammarError:
        started = time.thread_time()
        mask = np.frombuffer(inner.compute_bitmask(), np.uint32).copy()
        if self._name != SCHEMA and time.thread_time() - started > MAX_MASK_SECONDS and not inner.is_error():
            return failure(self._name, f"it is so ambiguous that one token takes more than {MAX_MASK_SECONDS} s")
        return self._checked(inner, mask)

    def _checked(self, inner: "LLMatcher", mask: Mask) -> Mask | GrammarError:
        """Turn the mask that `inner` has just given into one over the model's ids, or into its error."""
        if inner.is_error():
            return failure(self._name, inner.get_error())
        word, bit = divmod(self._tokenizer.tokenizer_size, 32)
        if int(mask[word]) >> bit & 1:
            if not inner.is_accepting():
                return failure(self._name, "no token can go on from here")
            mask[word] ^= 1 << bit
            for token_id in self._tokenizer.stop_ids:
                mask[token_id // 32] |= 1 << token_id % 32
        return mask


def allows(mask: Mask, token_id: int) -> bool:
    return token_id // 32 < len(mask) and bool(int(mask[token_id // 32]) >> token_id % 32 & 1)


def failure(name: str, reason: str) -> GrammarError:
    """An error with the library's reason, less its position in, and quotes of, a grammar that the client never saw."""
    reason = _POSITION.sub("", reason.strip())
    if name != SCHEMA and (quote := _QUOTED_REGEX.match(reason)):
        reason = reason[quote.end() :].partition(" in regex /")[0]
    line = reason.partition("\n")[0][:_MAX_REASON_CHARACTERS].rstrip(": ")
    line = _REASONS.get(line, line)
    return GrammarError(f"{name} cannot be enforced ({line}); simplify {'the schema' if name == SCHEMA else 'it'}")

"""Keeps a model's output within a grammar, with llguidance."""

import re
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.text.grammar.pool import MaskPool
from ninfer_cli.text.grammar.schemas import GrammarError
from ninfer_cli.text.tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.uint32]
"""Bit `id % 32` of word `id // 32` allows an id."""

_MAX_REASON_CHARACTERS = 200
_POSITION = re.compile(r"^at \d+\(\d+\): ")
_QUOTED_REGEX = re.compile(r'invalid regex ".*" \(in regex\): (?:regex parse error:(?s:.*)\nerror: )?')
_REASONS = {"NoExtensionBias": "no text fits from here on"}
MAX_MASK_SECONDS = 0.25
"""The processor time for a mask of a client's grammar. llguidance's counts miss the work of a very ambiguous one."""
SCHEMA = "the JSON schema or tool choice"
"""The name of every grammar that a client did not write itself."""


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
        pool = requests[0][0]._pool
        pooled = {matcher: drafts for matcher, drafts in requests if matcher._name == SCHEMA}
        unsettled = [matcher for matcher in pooled if matcher._mask is None]
        for matcher, mask in zip(unsettled, pool.next_masks([each._inner for each in unsettled]), strict=True):
            matcher._mask = matcher._checked(matcher._inner, mask)
        ahead = {matcher: copy for matcher, drafts in requests if (copy := matcher._after_first(drafts))}
        paths = {matcher: (ahead[matcher], drafts[1:]) for matcher, drafts in pooled.items() if matcher in ahead}
        computed = dict(zip(paths, pool.masks_along(list(paths.values())), strict=True))
        return [matcher._follow(drafts, ahead.get(matcher), computed.get(matcher)) for matcher, drafts in requests]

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

    def _goes_on(self, mask: Mask, draft: int) -> bool:
        return draft not in self._tokenizer.stop_ids and allows(mask, draft)

    def _after_first(self, drafts: list[int]) -> "LLMatcher | None":
        """A copy of llguidance's matcher that has consumed the first draft, if the output can go on after it."""
        if isinstance(mask := self._settled(), GrammarError) or not drafts or not self._goes_on(mask, drafts[0]):
            return None
        ahead = self._inner.deep_copy()
        ahead.consume_token(drafts[0])
        return ahead

    def _follow(self, drafts: list[int], ahead: "LLMatcher | None", computed: NDArray[np.uint32] | None) -> list[Mask]:
        """Return `masks(drafts)`. `ahead` is from `_after_first`, and `computed` has any masks from the pool."""
        masks: list[Mask] = []
        mask = self._settled()
        while not isinstance(mask, GrammarError) and mask.any():
            masks.append(mask)
            at = len(masks) - 1
            if ahead is None or at == len(drafts) or not self._goes_on(mask, drafts[at]):
                break
            if at:
                ahead.consume_token(drafts[at])
            mask = self._compute(ahead) if computed is None else self._checked(ahead, computed[at])
        self._draft_masks = deque(zip(drafts, masks[1:], strict=False))
        return masks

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

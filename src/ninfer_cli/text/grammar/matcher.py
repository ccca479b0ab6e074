"""Keeps a model's output within a grammar, with llguidance."""

import re
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.errors import NinferError
from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.lark import write_given_after_reasoning, write_given_grammar, write_grammar
from ninfer_cli.text.grammar.normalise import answer_schema, without_inert_keywords
from ninfer_cli.text.grammar.notations.grammar import Grammar
from ninfer_cli.text.grammar.schemas import GrammarError
from ninfer_cli.text.grammar.trial import MAX_SECONDS, compiles_safely
from ninfer_cli.text.output.syntax import ANSWER_GAP
from ninfer_cli.text.tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Mask = NDArray[np.uint32]
"""Bit `id % 32` of word `id // 32` allows an id."""

_MAX_REASON_CHARACTERS = 200
_POSITION = re.compile(r"^at \d+\(\d+\): ")
_QUOTED_REGEX = re.compile(r'invalid regex ".*" \(in regex\): (?:regex parse error:(?s:.*)\nerror: )?')
_REASONS = {"NoExtensionBias": "no text fits from here on"}
_SPECIAL = b"\xff"
"""llguidance matches no text against a token that starts with this."""
_PARSER_LIMITS: dict[str, Any] = {
    "max_items_in_row": 1 << 20,
    "step_max_items": 1 << 26,
    "step_lexer_fuel": 1 << 24,
    "max_lexer_states": 1 << 21,
}
"""Running out of these fails a reply midway, so they are sized for the largest schemas that `check_schemas` lets
through. They stay finite because a mask is computed on the thread that serves every request."""
_GIVEN_LIMITS = _PARSER_LIMITS | {"max_items_in_row": 2000, "step_max_items": 1 << 16, "step_lexer_fuel": 1 << 21}
"""A client's grammar can be made ambiguous at will, so each of its masks gets less."""
MAX_MASK_SECONDS = 0.25
"""The processor time for a mask of a client's grammar. llguidance's counts miss the work of a very ambiguous one."""
_SCHEMA = "the JSON schema or tool choice"


class GrammarMatcher:
    """One reply's position in a grammar.

    All state is in llguidance's matcher, reasoning included, and no rule uses what would disable its rollback.
    """

    def __init__(self, start: "LLMatcher", tokenizer: Tokenizer, name: str, mask: Mask | None = None) -> None:
        """`name` is what messages call the grammar."""
        self._name = name
        self._start = start
        self._inner = start.deep_copy()
        self._tokenizer = tokenizer
        self._taken: list[int] = []
        self._draft_masks: deque[tuple[int, Mask]] = deque()
        """The latest drafts, each with the mask that follows it."""
        self._mask = self._next_mask() if mask is None else mask

    def fresh(self) -> "GrammarMatcher":
        """Copy a matcher that has taken no token."""
        return GrammarMatcher(self._start, self._tokenizer, self._name, self._mask)

    def masks(self, drafts: list[int]) -> list[Mask]:
        """The masks for the next token and after each draft, up to the first that is forbidden or ends the output.

        The matcher stays where it is. This cannot fail: a draft that leads to an error counts as forbidden.
        """
        masks, consumed = [self._mask], 0
        with suppress(GrammarError):
            for token_id in drafts:
                if token_id in self._tokenizer.stop_ids or not _allows(masks[-1], token_id):
                    break
                self._inner.consume_token(token_id)
                consumed += 1
                if not (mask := self._next_mask()).any():
                    break
                masks.append(mask)
        if consumed and (self._inner.is_error() or not self._inner.rollback(consumed)):
            self._replay()
        self._draft_masks = deque(zip(drafts, masks[1:], strict=False))
        return masks

    @property
    def satisfied(self) -> bool:
        """Whether the output may end here."""
        return self._inner.is_accepting()

    @property
    def exhausted(self) -> bool:
        """Whether nothing can follow, which happens only with a model that has no stop token."""
        return not self._tokenizer.stop_ids and not self._mask.any()

    def take(self, token_id: int) -> None:
        self._inner.consume_token(token_id)
        self._taken.append(token_id)
        if self._draft_masks and self._draft_masks[0][0] == token_id:
            self._mask = self._draft_masks.popleft()[1]
        else:
            self._draft_masks.clear()
            self._mask = self._next_mask()

    def close_reasoning(self) -> None:
        """Go to the answer's start. Forced tokens are not matched, as they may follow half a character."""
        self._taken = self._tokenizer.encode(self._tokenizer.syntax.think_close + ANSWER_GAP)
        self._draft_masks.clear()
        self._replay()
        self._mask = self._next_mask()

    def _replay(self) -> None:
        self._inner = self._start.deep_copy()
        self._inner.consume_tokens(self._taken)

    def _next_mask(self) -> Mask:
        started = time.thread_time()
        mask = np.frombuffer(self._inner.compute_bitmask(), np.uint32).copy()
        if self._inner.is_error():
            raise _failure(self._name, self._inner.get_error())
        if self._name != _SCHEMA and time.thread_time() - started > MAX_MASK_SECONDS:
            raise _failure(self._name, f"it is so ambiguous that one token takes more than {MAX_MASK_SECONDS} s")
        word, bit = divmod(self._tokenizer.tokenizer_size, 32)
        if int(mask[word]) >> bit & 1:
            if not self.satisfied:
                raise _failure(self._name, "no token can go on from here")
            mask[word] ^= 1 << bit
            for token_id in self._tokenizer.stop_ids:
                mask[token_id // 32] |= 1 << token_id % 32
        return mask


def _allows(mask: Mask, token_id: int) -> bool:
    return token_id // 32 < len(mask) and bool(int(mask[token_id // 32]) >> token_id % 32 & 1)


class GrammarCompiler:
    """Compiles grammars for one tokenizer. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._built: LLTokenizer | None = None
        self._lock = threading.Lock()

    def warm_up(self) -> "LLTokenizer":
        """Index the vocabulary, once. That takes a second or two for Qwen's."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._built is None:
                self._built = LLTokenizer(TokenizerWrapper(_Vocabulary(self._tokenizer)))
            return self._built

    def compile(self, constraints: Constraints) -> GrammarMatcher:
        """Tools that are not strict follow their schemas too if a call is forced and all of those can be enforced."""
        if constraints.grammar is not None:
            return self._compile_given(constraints.grammar, in_reasoning=constraints.in_reasoning)
        constraints = _enforceable(constraints)
        if constraints.must_call and not all(tool.strict for tool in constraints.tools.values()):
            with suppress(GrammarError):
                return self._compile(constraints, all_arguments=True)
        return self._compile(constraints, all_arguments=False)

    def _compile(self, constraints: Constraints, *, all_arguments: bool) -> GrammarMatcher:
        padded = not self._tokenizer.byte_level
        grammar = write_grammar(constraints, self._tokenizer.syntax, all_arguments=all_arguments, padded=padded)
        matcher = self._matcher(grammar, _SCHEMA, _PARSER_LIMITS)
        if constraints.in_reasoning and not padded:  # What is wrong at the answer's start should show now.
            trial = matcher.fresh()
            trial.close_reasoning()
            for token_id in self._tokenizer.encode(ANSWER_GAP):  # The most whitespace that may come before it.
                trial.take(token_id)
        return matcher

    def _compile_given(self, grammar: Grammar, *, in_reasoning: bool) -> GrammarMatcher:
        """A padded tokenizer drops the output's first space, so an answer that may start with one needs it."""
        answer = _safe_rules(grammar)
        if in_reasoning:
            rules = write_given_after_reasoning(answer, self._tokenizer.syntax)
            matcher = self._matcher(rules, grammar.name, _GIVEN_LIMITS)
            matcher.fresh().close_reasoning()  # What is wrong at the answer's start should show now.
            return matcher
        matcher = self._matcher(write_given_grammar(answer), grammar.name, _GIVEN_LIMITS)
        if self._tokenizer.byte_level:
            return matcher
        spaced = any(_allows(matcher.masks([])[0], space) for space in self.warm_up().tokenize_bytes(b" "))
        return self._matcher(write_given_grammar(answer, '" "' if spaced else '" "?'), grammar.name, _GIVEN_LIMITS)

    def _matcher(self, grammar: str, name: str, limits: dict[str, Any]) -> GrammarMatcher:
        from llguidance import LLMatcher, LLParserLimits

        inner = LLMatcher(self.warm_up(), grammar, log_level=0, limits=LLParserLimits(**limits, verbose_errors=False))
        if inner.is_error():
            raise _failure(name, inner.get_error())
        return GrammarMatcher(inner, self._tokenizer, name)


def _safe_rules(grammar: Grammar) -> str:
    """A grammar's rules, unless they would crash or stall llguidance."""
    answer = grammar.rules()
    if grammar.notation != "choice" and not compiles_safely(write_given_grammar(answer)):
        raise _failure(grammar.name, f"it nests too deeply, or takes more than {MAX_SECONDS} s to compile")
    return answer


def _enforceable(constraints: Constraints) -> Constraints:
    """Return the same constraints, with schemas in the form that llguidance takes."""
    schema = None if constraints.schema is None else without_inert_keywords(answer_schema(constraints.schema))
    tools = {
        name: replace(tool, parameters=without_inert_keywords(tool.parameters))
        for name, tool in constraints.tools.items()
    }
    return replace(constraints, schema=schema, tools=tools)


class _Vocabulary:
    """A tokenizer as llguidance asks for it. Tags are text to it, whether or not they are tokens of their own.

    Its end token is one past the tokenizer's ids, and stands for all of the model's stop tokens.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = tokenizer.tokenizer_size
        self.special_token_ids = sorted(tokenizer.hidden_ids | tokenizer.stop_ids | {self.eos_token_id})
        self.tokens = [*map(tokenizer.token_bytes, range(tokenizer.tokenizer_size)), b""]
        for token_id in self.special_token_ids:
            self.tokens[token_id] = _SPECIAL + b"<[%d]>" % token_id
        self._byte_ids = {data[0]: token_id for token_id, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: Any) -> list[int]:
        """Tokens for text that a grammar forces, which must spell exactly that."""
        data = text if isinstance(text, bytes) else text.encode()
        with suppress(UnicodeDecodeError, NinferError):
            token_ids = self._tokenizer.encode(data.decode())
            if b"".join(self.tokens[token_id] for token_id in token_ids) == data:
                return token_ids
        return [self._byte_ids[byte] for byte in data if byte in self._byte_ids]


def _failure(name: str, reason: str) -> GrammarError:
    """An error with the library's reason, less its position in, and quotes of, a grammar that the client never saw."""
    reason = _POSITION.sub("", reason.strip())
    if name != _SCHEMA and (quote := _QUOTED_REGEX.match(reason)):
        reason = reason[quote.end() :].partition(" in regex /")[0]
    line = reason.partition("\n")[0][:_MAX_REASON_CHARACTERS].rstrip(": ")
    line = _REASONS.get(line, line)
    return GrammarError(f"{name} cannot be enforced ({line}); simplify {'the schema' if name == _SCHEMA else 'it'}")

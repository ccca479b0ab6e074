"""Compiles a reply's constraints into a matcher, with llguidance."""

import threading
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.lark import write_given_after_reasoning, write_given_grammar, write_grammar
from ninfer_cli.text.grammar.matcher import SCHEMA, GrammarMatcher, allows, failure
from ninfer_cli.text.grammar.normalise import answer_schema, arguments_schema, without_inert_keywords
from ninfer_cli.text.grammar.notations.grammar import Grammar
from ninfer_cli.text.grammar.pool import MaskPool
from ninfer_cli.text.grammar.schemas import GrammarError
from ninfer_cli.text.grammar.trial import MAX_SECONDS, compiles_safely
from ninfer_cli.text.output.syntax import ANSWER_GAP
from ninfer_cli.text.tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_SPECIAL = b"\xff"
"""llguidance matches no text against a token that starts with this."""
_PARSER_LIMITS: dict[str, Any] = {
    "max_items_in_row": 1 << 20,
    "step_max_items": 1 << 26,
    "step_lexer_fuel": 1 << 24,
    "max_lexer_states": 1 << 21,
}
"""Running out of these fails a reply midway, so they are sized for the largest schemas that `check_schemas` lets
through. They stay finite because every request waits for the step's masks."""
_GIVEN_LIMITS = _PARSER_LIMITS | {"max_items_in_row": 2000, "step_max_items": 1 << 16, "step_lexer_fuel": 1 << 21}
"""A client's grammar can be made ambiguous at will, so each of its masks gets less."""


class GrammarCompiler:
    """Compiles grammars for one tokenizer. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._built: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._pool = MaskPool(tokenizer.tokenizer_size)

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
        padded = self._tokenizer.padded
        grammar = write_grammar(constraints, self._tokenizer.syntax, all_arguments=all_arguments, padded=padded)
        matcher = self._matcher(grammar, SCHEMA, _PARSER_LIMITS)
        if constraints.in_reasoning and not padded:  # What is wrong at the answer's start should show now.
            trial = matcher.fresh()
            trial.close_reasoning()
            for token_id in self._tokenizer.encode(ANSWER_GAP):  # The most whitespace that may come before it.
                trial.take(token_id)
            trial.mask()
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
        if not self._tokenizer.padded:
            return matcher
        spaced = any(allows(matcher.mask(), space) for space in self.warm_up().tokenize_bytes(b" "))
        return self._matcher(write_given_grammar(answer, '" "' if spaced else '" "?'), grammar.name, _GIVEN_LIMITS)

    def _matcher(self, grammar: str, name: str, limits: dict[str, Any]) -> GrammarMatcher:
        from llguidance import LLMatcher, LLParserLimits

        inner = LLMatcher(self.warm_up(), grammar, log_level=0, limits=LLParserLimits(**limits, verbose_errors=False))
        if inner.is_error():
            raise failure(name, inner.get_error())
        matcher = GrammarMatcher(inner, self._tokenizer, name, self._pool)
        matcher.mask()
        return matcher


def _safe_rules(grammar: Grammar) -> str:
    """A grammar's rules, unless they would crash or stall llguidance."""
    answer = grammar.rules()
    if grammar.notation != "choice" and not compiles_safely(write_given_grammar(answer)):
        raise failure(grammar.name, f"it nests too deeply, or takes more than {MAX_SECONDS} s to compile")
    return answer


def _enforceable(constraints: Constraints) -> Constraints:
    """Return the same constraints, with schemas in the form that llguidance takes."""
    schema = None if constraints.schema is None else without_inert_keywords(answer_schema(constraints.schema))
    tools = {
        name: replace(tool, parameters=arguments_schema(tool.parameters)) for name, tool in constraints.tools.items()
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

"""Checks a prompt's length against the context, and token ids against the vocabulary."""

from collections.abc import Collection

from ninfer_cli.base.errors import NinferError
from ninfer_cli.text.tokens.tokenizer import Tokenizer

MIN_CHARACTERS = 1 << 18
"""A text up to this length is always counted exactly."""
_SAMPLES = 32
_SAMPLE_CHARACTERS = 128
_SLICE_CHARACTERS = 1 << 15
_CUT_TOKENS = 256
"""An upper bound on the tokens that a cut through a word or a control token adds to a count."""


class ContextOverflowError(NinferError):
    """A prompt of `tokens` does not fit in `context`."""

    def __init__(self, tokens: int, context: int) -> None:
        problem = "more than" if tokens > context else "which leaves no room to answer in"
        super().__init__(
            f"the prompt has {tokens:,} tokens, {problem} the context of {context:,}; shorten it or raise --max-context"
        )
        self.tokens = tokens
        self.context = context


def check_length(length: int, context: int, *, spare: int) -> None:
    """Refuse a prompt of `length` tokens that is empty, or leaves fewer than `spare` of the context for output."""
    if not length:
        raise NinferError("the prompt is empty; give at least one token")
    if length + spare > context:
        raise ContextOverflowError(length, context)


def check_ids(what: str, token_ids: Collection[int], size: int, whose: str = "model") -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < size:
            raise NinferError(f"{what} {token_id} is outside the {whose}'s vocabulary, 0 to {size - 1}")


class FarTooLongError(NinferError):
    """The prompt cannot fit in `context`. `tokens` is an estimate."""

    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(f"the prompt has about {tokens:,} tokens, more than the context of {context:,}; shorten it")
        self.tokens = tokens
        self.context = context


def check_length_early(text: str, tokenizer: Tokenizer, context: int) -> None:
    """Refuse a text far over the context without tokenising it all, which takes 1 s a million characters."""
    if len(text) <= max(MIN_CHARACTERS, context):
        return
    starts = (index * len(text) // _SAMPLES for index in range(_SAMPLES))
    sampled = tokenizer.encode_many([text[start : start + _SAMPLE_CHARACTERS] for start in starts])
    rate = sum(map(len, sampled)) / (_SAMPLES * _SAMPLE_CHARACTERS)
    if rate * len(text) <= 2 * context:
        return
    counted = 0
    for slices, start in enumerate(range(0, len(text), _SLICE_CHARACTERS), 1):
        end = min(start + _SLICE_CHARACTERS, len(text))
        counted += len(tokenizer.encode(text[start:end]))
        if counted - slices * _CUT_TOKENS > context:
            raise FarTooLongError(counted + round(rate * (len(text) - end)), context)

"""The one check, and wording, for a prompt against a context."""

from ninfer_cli.base.errors import NinferError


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

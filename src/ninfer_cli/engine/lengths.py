"""The one check, and wording, for a prompt against a context."""

from ninfer_cli.base.errors import NinferError


def check_length(length: int, context: int, *, spare: int) -> None:
    """Refuse a prompt of `length` tokens that is empty, or leaves fewer than `spare` of the context for output."""
    if not length:
        raise NinferError("the prompt is empty; give at least one token")
    if length + spare > context:
        problem = "more than" if length > context else "which leaves no room to answer in"
        raise NinferError(
            f"the prompt has {length:,} tokens, {problem} the context of {context:,}; shorten it or raise --max-context"
        )

"""Cuts code into the runs that the page colours."""

from functools import cache
from itertools import groupby

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Literal, Name, Operator, String
from pygments.util import ClassNotFound

_KINDS = {
    "keyword": (Keyword, Operator.Word, Comment.Preproc, Name.Tag, Generic.Heading, Generic.Subheading),
    "string": (String, Comment.PreprocFile, Literal.Scalar),
    "comment": (Comment, Generic.Prompt),
    "constant": (Literal, Name.Constant, Name.Builtin, Name.Attribute),
    "name": (Name.Function, Name.Class, Name.Decorator, Name.Exception),
    "inserted": (Generic.Inserted,),
    "deleted": (Generic.Deleted,),
}
"""A token has the first kind that holds its type."""


def highlight(code: str, language: str) -> list[tuple[str, str]] | None:
    """Give each run's kind, or "", and its text. The texts add up to the code. None if the language is unknown."""
    try:
        lexer = get_lexer_by_name(language, startinline=True)  # PHP comes without its opening tag.
    except ClassNotFound:
        return None
    tokens = lexer.get_tokens_unprocessed(code + "\n")  # Lexers count on that, and `get_tokens` changes line ends.
    runs, start = [], 0
    for kind, group in groupby(tokens, lambda token: _kind(token[1])):
        text = "".join(token[2] for token in group)[: len(code) - start]
        if not code.startswith(text, start):
            break
        runs.append((kind, text))
        start += len(text)
    return [run for run in (*runs, ("", code[start:])) if run[1]]


@cache
def _kind(token_type: tuple[str, ...]) -> str:
    return next((kind for kind, types in _KINDS.items() if any(token_type[: len(one)] == one for one in types)), "")

"""Highlights a block of code line by line."""

from contextlib import suppress

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, is_token_subtype
from pygments.util import ClassNotFound
from rich.text import Text

MAX_LINE_CHARACTERS = 1000
MAX_OPEN_CHARACTERS = 8000
STYLES = {
    Comment.Preproc: "magenta",
    Comment: "dim",
    Keyword: "magenta",
    Operator.Word: "magenta",
    String: "green",
    Number: "red",
    Name.Builtin: "cyan",
    Name.Tag: "cyan",
    Name.Decorator: "cyan",
    Name.Function: "bold",
    Name.Class: "bold",
    Generic.Inserted: "green",
    Generic.Deleted: "red",
}
"""The first that holds a token styles it. The colours are the terminal's own, so they suit its background."""


class CodeBlock:
    def __init__(self, language: str) -> None:
        self._lexer = None
        with suppress(ClassNotFound):
            self._lexer = get_lexer_by_name(language)
        self._open = ""
        """The earlier lines of a string or a comment that has not ended."""

    def highlight(self, line: str, *, finished: bool) -> Text:
        text = Text(line)
        if self._lexer is None or len(line) > MAX_LINE_CHARACTERS:
            return text
        source, before, is_open = f"{self._open}{line}\n", len(self._open), False
        for index, kind, value in self._lexer.get_tokens_unprocessed(source):
            start, end = max(index - before, 0), index + len(value) - before
            if end > start and (style := next((STYLES[each] for each in STYLES if is_token_subtype(kind, each)), None)):
                text.stylize(style, start, end)
            if value:
                is_open = is_token_subtype(kind, String) or kind is Comment.Multiline
        if finished:
            self._open = source if is_open and len(source) <= MAX_OPEN_CHARACTERS else ""
        return text

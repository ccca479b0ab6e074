"""Keeps the parsers from acting on a marker that the model only quotes."""

from dataclasses import replace

from ninfer_cli.text.output.turn import TurnPart
from ninfer_cli.text.tokens.tokenizer import Tokenizer

_END, _QUOTED_END = ">", "\ufdd0"
"""A marker's last character, and the Unicode noncharacter that stands for it on the way through the parsers."""


class Quotations:
    """A marker that has a token of its own is a quotation where ordinary tokens spell it, as they do in a prompt."""

    def __init__(self, tokenizer: Tokenizer, markers: tuple[str, ...]) -> None:
        self._added = tokenizer.added_tokens
        self._markers = [marker for marker in markers if tokenizer.token_id(marker) in self._added]
        self._longest = max(map(len, self._markers), default=0)
        self._before = ""
        """The end of the ordinary text since the last added token."""
        self._met = False

    def hide(self, token_id: int, text: str) -> str:
        """The text of the next token, as the parsers are to see it."""
        if not self._markers or token_id in self._added:
            self._before = ""
            return text
        whole = self._before + text
        for marker in self._markers:
            whole = whole.replace(marker, marker.removesuffix(_END) + _QUOTED_END)
        hidden, self._before = whole[len(self._before) :], whole[-self._longest :]
        self._met |= hidden != text
        return hidden

    def restore(self, part: TurnPart) -> TurnPart:
        if not self._met:
            return part
        calls = tuple(replace(call, arguments=_restored(call.arguments)) for call in part.calls)
        return TurnPart(_restored(part.reasoning), _restored(part.text), calls)


def _restored(text: str) -> str:
    return text.replace(_QUOTED_END, _END)

"""Conversations of a chosen length in the server's own tokens, no two of which begin alike."""

import random
from collections.abc import Sequence
from itertools import cycle

from ninfer_cli.evaluate.serving.client import Message, ServerClient

WORDS = (
    "the of and to in is that for it as was with be by on not this are or from at which but have an they you were "
    "one all we can there when will more if no out so what up its about into than them only other new some time "
    "these two may then first any now such like over even most made after also many before must through back years "
    "where much way well down should because each just those people how too little state good very make world still "
    "own see work long here between both life under never day same another know while last might great old river"
)
MESSAGE_TOKENS = 256
"""The usual length of a message in a long conversation."""
REPLY_SHARE = 4
"""The assistant's message is one part in this many of a turn."""


class Prompts:
    """The words are not seeded: a second run against the same server must miss its cache too."""

    def __init__(self, server: ServerClient) -> None:
        self._server, self._random, self._words = server, random.Random(), WORDS.split()
        self._frame = self.length([_user("a")]) - 1
        self._turn_frame = self.length([_user("a"), _assistant("a"), _user("a")]) - self._frame - 3
        sample = self._text(1000)
        self._word_tokens = len(self._tokenize(sample)) / 1000

    def question(self, tokens: int) -> list[Message]:
        """One message, which with the template's text makes that many tokens, or as few as can be."""
        return [_user(self._exact_text(tokens - self._frame))]

    def conversation(self, tokens: int) -> list[Message]:
        """A conversation of `tokens` tokens that starts and ends with a user's message."""
        turn_tokens = 2 * MESSAGE_TOKENS + self._turn_frame
        earlier = 2 * max(0, int(0.95 * tokens / turn_tokens) - 1)
        words = round(MESSAGE_TOKENS / self._word_tokens)
        messages = [say(self._text(words)) for say, _ in zip(cycle((_user, _assistant)), range(earlier))]
        missing = tokens - self.length([*messages, _user("a")]) + 1
        return [*messages, _user(self._exact_text(missing))]

    def turn(self, tokens: int) -> list[Message]:
        """A reply and the user's next message, which lengthen a conversation by that many tokens."""
        reply = max(1, tokens // REPLY_SHARE)
        return [_assistant(self._exact_text(reply)), _user(self._exact_text(tokens - self._turn_frame - reply))]

    def length(self, messages: Sequence[Message]) -> int:
        return len(self._tokenize(self._server.ask("/apply-template", "prompt", str, {"messages": messages})))

    def _text(self, words: int) -> str:
        return " ".join(self._random.choices(self._words, k=words))

    def _exact_text(self, tokens: int) -> str:
        tokens = max(1, tokens)
        ids = self._tokenize(self._text(min(tokens, round(1.2 * tokens / self._word_tokens) + 16)))[:tokens]
        text: str = self._server.ask("/detokenize", "content", str, {"tokens": ids})
        return f"{text[:-1]}." if text.endswith(" ") else text  # A template may trim a space.

    def _tokenize(self, text: str) -> list[int]:
        ids: list[int] = self._server.ask("/tokenize", "tokens", list, {"content": text})
        if not ids:
            raise self._server.foreign("/tokenize gave no tokens")
        return ids


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}

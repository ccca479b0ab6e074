"""The places in a reply at which its sampling changes or its reasoning is cut short.

The runtime samples ahead, so it is told of each place before it comes: as a limit, or as a token to pause after.
A request that has none runs to its end in one stretch.
"""

from dataclasses import replace
from typing import Literal

from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.request.settings import MAX_BIAS
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.text.output.loops import LoopDetector
from ninfer_cli.text.output.reasoning import OutputParser
from ninfer_cli.text.output.syntax import ANSWER_GAP
from ninfer_cli.text.tokens.tokenizer import Detokenizer

LOOP_CHECK_TOKENS = 512


class Checkpoints:
    """Call `reach` at each pause of the sequence, and then read how it goes on. Lengths leave the prompt out."""

    def __init__(self, request: Request, output: OutputParser, stop_ids: set[int], longest: int) -> None:
        """`output` is the reply's parser, and `longest` its limit."""
        settings, self._tokenizer = request.settings, request.tokenizer
        self._request = request
        self._output = output
        self._stop_ids = stop_ids
        self._longest = longest
        self._length = 0
        self._answers = False
        """Whether reasoning has come and gone."""
        self._budget = None
        if settings.thinking_budget and output.may_reason:
            most = longest - len(self.closing_ids()) - 1  # Leaves one token of answer.
            self._budget = min(settings.thinking_budget, most) if most > 0 else None
        self._loops = LoopDetector() if settings.reasoning_loop != "off" else None
        self._characters = Detokenizer(self._tokenizer, keep_special=False)
        self._checked = 0
        """The length that the loop detector has read."""

    @property
    def may_stop(self) -> bool:
        return self._length >= self._request.settings.min_tokens

    @property
    def sampling(self) -> Sampling:
        """Stop tokens are held off by a finite bias, so they still win where a grammar allows nothing else."""
        sampling = (self._answers and self._request.answer_sampling) or self._request.sampling
        if self.may_stop:
            return sampling
        biases = dict(sampling.biases) | dict.fromkeys(sorted(self._stop_ids), -float(MAX_BIAS))
        return replace(sampling, biases=tuple(biases.items()))

    @property
    def pause_after(self) -> frozenset[int]:
        """The tokens of the closing marker, while the sampling waits for it."""
        waits = self._request.answer_sampling is not None and self._output.may_reason
        return frozenset(self._tokenizer.encode(self._tokenizer.syntax.think_close) if waits else ())

    @property
    def allowance(self) -> int:
        """How many tokens may be sampled before the next pause."""
        places = [self._longest, self._request.settings.min_tokens]
        if self._output.may_reason:
            places.append(self._budget or 0)
            if self._loops is not None:
                places.append(self._checked + LOOP_CHECK_TOKENS)
            if self._request.answer_sampling is not None and self._output.undecided:
                places.append(self._length + 1)
        return min((place - self._length for place in places if place > self._length), default=1)

    def reach(self, length: int, *, reasoned: bool) -> None:
        self._length, self._answers = length, reasoned and not self._output.in_reasoning

    def verdict(self, token_ids: list[int]) -> Literal["close", "stop"] | None:
        """What must be done about the reasoning here. `token_ids` end with the reply so far."""
        if not self._output.in_reasoning:
            return None
        if self._length == self._budget:
            return "close"
        if self._loops is None or self._length < self._checked + LOOP_CHECK_TOKENS:
            return None
        self._loops.feed("".join(map(self._characters.feed, token_ids[self._checked - self._length :])))
        self._checked = self._length
        if not self._loops.loops:
            return None
        fits = self._length + len(self.closing_ids()) < self._longest
        return "close" if fits and self._request.settings.reasoning_loop == "conclude" else "stop"

    def closing_ids(self) -> list[int]:
        """The tokens that close the reasoning from here."""
        message = self._request.settings.thinking_budget_message
        return self._tokenizer.encode(ANSWER_GAP if self._output.closing else self._tokenizer.syntax.closing(message))

"""One request's way from sampled tokens to text: stops, limits and the thinking budget."""

from dataclasses import dataclass
from typing import Literal

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.frontend import Request
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.ops.batch import NOT_FINITE
from ninfer_cli.text.calls import CallDelta
from ninfer_cli.text.output import OutputParser
from ninfer_cli.text.thinking import ANSWER_GAP, BUDGET_SPENT
from ninfer_cli.text.tokenizer import Detokenizer

FinishReason = Literal["stop-token", "stop-string", "output-limit", "context-capacity", "cancelled"]


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    log_probability: float
    best: tuple[tuple[int, float], ...]
    """The likeliest ids with their log probabilities, best first."""


@dataclass(frozen=True)
class Piece:
    """New tokens, and what they made certain: first reasoning, then text, then calls."""

    reasoning: str = ""
    text: str = ""
    calls: tuple[CallDelta, ...] = ()
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    """Of the answer's tokens, if the settings ask for them."""


class Reply:
    """Adds a request to a runtime. Whoever steps that runtime passes each token of `sequence` to `take`."""

    def __init__(self, runtime: Runtime, request: Request) -> None:
        settings, tokenizer, prompt = request.settings, request.tokenizer, request.prompt
        self.finish_reason: FinishReason | None = None
        self.reasoning_tokens = 0
        self.made_calls = False
        """Whether the reply ended of its own accord, with at least one complete call."""
        self._runtime = runtime
        self._tokenizer = tokenizer
        self._raw = settings.raw_output
        self._stop_ids = tokenizer.stop_ids | set(settings.stop_token_ids)
        self._characters = Detokenizer(tokenizer, keep_special=self._raw)
        self._parser = OutputParser(
            in_reasoning=prompt.in_reasoning, stop=settings.stop, reasoning_stop=settings.reasoning_stop, raw=self._raw
        )

        room = runtime.max_context - len(prompt.token_ids)
        self._left = min(settings.max_new or room, room)
        self._at_limit: FinishReason = "output-limit" if self._left == settings.max_new else "context-capacity"
        self._draws = self._left
        """What the runtime may still draw before it needs to be told more."""
        if settings.thinking_budget and prompt.in_reasoning:
            most = self._left - len(tokenizer.encode(BUDGET_SPENT)) - 1  # Leaves one token of answer.
            if most > 0:
                self._draws = min(settings.thinking_budget, most)
        self.sequence = runtime.add(prompt.token_ids, request.sampling, self._draws)

    @property
    def stop_string(self) -> str | None:
        return self._parser.matched_stop

    def take(self, token_id: int) -> list[Piece]:
        """Accept the next sampled token. The sequence is released as soon as the reply is finished."""
        if token_id == NOT_FINITE:
            raise NinferError(
                "the model's scores are not finite numbers; its file may be damaged, so download or convert it again"
            )
        self._draws -= 1
        chunks = [self._append([token_id], stops=token_id in self._stop_ids)]
        if self.finish_reason is None and not self._draws:
            forced = self._reasoning_end()
            if forced:
                chunks.append(self._append(forced, stops=False))
            if self.finish_reason is None:
                self._draws = self._left
                self._runtime.extend(self.sequence, forced, self._draws)
        if self.finish_reason is not None:
            self._runtime.release(self.sequence)
        return chunks

    def cancel(self) -> Piece:
        """End an unfinished reply here, and give up the text that was held back."""
        self.finish_reason = "cancelled"
        self._runtime.release(self.sequence)
        delta = self._parser.feed("", last=True)
        return Piece(text=delta.answer, reasoning=delta.reasoning, token_ids=())

    def _reasoning_end(self) -> list[int]:
        if not self._parser.in_reasoning:
            return []
        return self._tokenizer.encode(ANSWER_GAP if self._parser.closing else BUDGET_SPENT)

    def _append(self, token_ids: list[int], *, stops: bool) -> Piece:
        self._left -= len(token_ids)
        last = stops or not self._left
        text = "" if stops else "".join(map(self._characters.feed, token_ids))
        reasoning, answer = self._parser.feed(text + self._characters.finish() if last else text, last=last)
        if self._parser.matched_stop is not None:
            self.finish_reason = "stop-string"
        elif stops:
            self.finish_reason = "stop-token"
            if self._raw:
                answer += self._tokenizer.decode(token_ids)
        elif last:
            self.finish_reason = self._at_limit
        return Piece(text=answer, reasoning=reasoning, token_ids=tuple(token_ids))

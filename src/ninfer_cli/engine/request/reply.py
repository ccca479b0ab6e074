"""Turns a request's sampled tokens into text, applying its stops, limits, grammar and checkpoints."""

from dataclasses import dataclass
from typing import Literal

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.checkpoints import Checkpoints
from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.engine.spec.ngram import Sources
from ninfer_cli.ops.batch import NOT_FINITE
from ninfer_cli.ops.readout import ReadoutResult
from ninfer_cli.text.output.quotations import Quotations
from ninfer_cli.text.output.turn import TurnParser, TurnPart
from ninfer_cli.text.tokens.tokenizer import Detokenizer
from ninfer_cli.text.tools.calls import CallDelta

FinishReason = Literal["stop-token", "stop-string", "output-limit", "context-capacity", "cancelled"]


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    log_probability: float
    best: tuple[tuple[int, float], ...]
    """The likeliest ids with their log probabilities, best first."""


@dataclass(frozen=True)
class ReplyDelta:
    """New tokens, and what they made certain: first reasoning, then text, then calls."""

    reasoning: str = ""
    text: str = ""
    calls: tuple[CallDelta, ...] = ()
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    """The logprobs of the answer's tokens, if the settings ask for them."""
    readout: ReadoutResult | None = None
    """If the request has a readout, a `Service` publishes its result in a first delta of its own."""


class Reply:
    """Adds a request to a runtime. Whoever steps that runtime passes each token of `sequence` to `take`."""

    def __init__(self, runtime: Runtime, request: Request) -> None:
        settings, tokenizer, prompt = request.settings, request.tokenizer, request.prompt
        self.finish_reason: FinishReason | None = None
        self.reasoning_tokens = self._generated = 0
        self._runtime = runtime
        self._tokenizer = tokenizer
        self._raw = settings.raw_output
        self._all_logprobs = request.all_logprobs
        self._matcher = request.matcher and request.matcher.fresh()
        ignores_eos = settings.ignore_eos and self._matcher is None  # After a grammar's end there is nothing else.
        self._stop_ids = {*settings.stop_token_ids, *(() if ignores_eos else tokenizer.stop_ids)}
        continues = not prompt.may_open and self._matcher is None  # A grammar describes a text of its own.
        self._characters = Detokenizer(tokenizer, keep_special=self._raw, continues=continues)
        # A grammar and a stop string follow the text, whatever its tokens.
        stops = (*settings.stop, *settings.reasoning_stop)
        quotable = (one for one in tokenizer.syntax.quotable if not any(stop in one or one in stop for stop in stops))
        self._quotations = Quotations(tokenizer, () if self._matcher else tuple(quotable))
        self._parser = TurnParser(
            tokenizer.syntax,
            request.calling,
            in_reasoning=prompt.in_reasoning,
            may_open=prompt.may_open,
            stop=settings.stop,
            reasoning_stop=settings.reasoning_stop,
            raw=self._raw,
            exact_gap=settings.grammar is not None,
        )
        self._logprobs: list[TokenLogprob] = []
        """The logprobs of the tokens whose text is still held back."""

        space = runtime.max_context - len(prompt.token_ids)
        self._left = space if settings.max_new is None else min(settings.max_new, space)
        self._longest = len(prompt.token_ids) + self._left
        self._at_limit: FinishReason = "output-limit" if self._left == settings.max_new else "context-capacity"
        self._checkpoints = checkpoints = Checkpoints(request, self._parser.output, self._stop_ids, self._left)
        self._parser.arm_stops(checkpoints.may_stop)
        self._allowance = checkpoints.allowance
        """How many tokens the runtime may still sample before the sequence must be extended."""
        self.sequence = runtime.add(
            prompt.token_ids,
            checkpoints.sampling,
            self._allowance,
            breakpoints=prompt.breakpoints,
            images=prompt.images,
            matcher=self._matcher,
            reuse=settings.cache_prompt,
            salt=settings.cache_salt,
            sources=Sources(request.listings, tokenizer.hidden_ids),
            readout=request.readout,
            pause_after=checkpoints.pause_after,
        )
        self.sequence.repeatable = settings.seed is not None

    @property
    def stop_string(self) -> str | None:
        return self._parser.matched_stop

    @property
    def made_calls(self) -> bool:
        """Whether the reply ended of its own accord, with at least one complete call."""
        return self.finish_reason in ("stop-token", "stop-string") and self._parser.complete_calls > 0

    def take(self, token_id: int) -> list[ReplyDelta]:
        """Accept the next sampled token. The sequence is released as soon as the reply is finished, or has failed.

        Later tokens of the same step are passed over.
        """
        if self.finish_reason is not None:
            return []
        try:
            return self._take(token_id)
        except NinferError:
            self.finish_reason = "cancelled"
            raise
        finally:
            if self.finish_reason is not None:
                self._release()

    def cancel(self) -> ReplyDelta:
        """End an unfinished reply here, and return the text that was held back."""
        self.finish_reason = "cancelled"
        self._release()
        parts = list(map(self._quotations.restore, self._parser.feed("", last=True)))
        return ReplyDelta("".join(part.reasoning for part in parts), "".join(part.text for part in parts))

    def _release(self) -> None:
        self._runtime.release(self.sequence, self._longest - self._left)

    def _take(self, token_id: int) -> list[ReplyDelta]:
        if token_id == NOT_FINITE:
            raise NinferError(
                "the model's scores are not finite numbers; its file may be damaged, so download or convert it again"
            )
        if not self._left:  # Only the prompt was wanted.
            self.finish_reason = self._at_limit
            return [ReplyDelta()]
        self._allowance -= 1
        stops = token_id in self._stop_ids and (self._matcher is None or self._matcher.satisfied)
        if self._matcher is not None and not stops:
            self._matcher.take(token_id)
        pieces = self._append([token_id], stops=stops)
        if self.finish_reason is None and (not self._allowance or token_id in self.sequence.pause_after):
            pieces += self._go_on()
        return pieces

    def _go_on(self) -> list[ReplyDelta]:
        """Act on a pause of the sequence, and let it run to the next."""
        checkpoints, sequence, forced, pieces = self._checkpoints, self.sequence, [], []
        checkpoints.reach(self._generated, reasoned=self.reasoning_tokens > 0)
        verdict = checkpoints.verdict(sequence.tokens)
        if verdict == "stop":
            self.finish_reason = "output-limit"
            return [self._piece(part, ()) for part in self._parser.feed(self._characters.finish(), last=True)]
        if verdict == "close":
            forced = checkpoints.closing_ids()
            if self._matcher is not None:
                self._matcher.close_reasoning()
            pieces = self._append(forced, stops=False)
            checkpoints.reach(self._generated, reasoned=True)
        if self.finish_reason is None:
            if (sampling := checkpoints.sampling) != sequence.sampling:
                self._runtime.resample(sequence, sampling)
            self._parser.arm_stops(checkpoints.may_stop)
            self._allowance = checkpoints.allowance
            self._runtime.extend(sequence, forced, self._allowance)
            sequence.pause_after = checkpoints.pause_after
        return pieces

    def _append(self, token_ids: list[int], *, stops: bool) -> list[ReplyDelta]:
        self._left -= len(token_ids)
        finished = stops or (self._matcher is not None and self._matcher.exhausted)
        last = finished or not self._left
        text = "" if stops else "".join(self._quotations.hide(one, self._characters.feed(one)) for one in token_ids)
        reasons, in_header = self._parser.output.in_reasoning, self._parser.in_header
        parts = self._parser.feed(text + self._characters.finish() if last else text, last=last, finished=finished)
        self._generated += len(token_ids)
        reasons = reasons or self._parser.output.in_reasoning
        if reasons:  # All that came before is reasoning too, or its opening tag.
            self.reasoning_tokens = self._generated
            self._logprobs.clear()
        if in_header := in_header or self._parser.in_header:
            self._logprobs.clear()
        framing = in_header or (reasons and self._parser.output.in_gap)
        self._note_logprob(token_ids[-1], visible=not stops and not framing)
        if self._parser.matched_stop is not None:
            self.finish_reason = "stop-string"
        elif last and self._parser.cut_in_call:  # Clients know not to run a call that a limit cut off.
            self.finish_reason = "output-limit" if finished else self._at_limit
        elif finished or self._parser.full:
            self.finish_reason = "stop-token"
            if self._raw and stops:
                parts[-1].text += self._tokenizer.decode(token_ids)
        elif last:
            self.finish_reason = self._at_limit
        return [self._piece(part, () if at else tuple(token_ids)) for at, part in enumerate(parts)]

    def _note_logprob(self, token_id: int, *, visible: bool) -> None:
        if not self.sequence.logprobs:
            return
        sampled = self.sequence.logprobs.popleft()
        framing = self._parser.output.in_gap and self._tokenizer.token_bytes(token_id).isspace()
        has_text = visible and not framing and (self._raw or token_id not in self._tokenizer.hidden_ids)
        if has_text or self._all_logprobs:
            self._logprobs.append(TokenLogprob(token_id, sampled.log_probability, sampled.best))

    def _piece(self, part: TurnPart, token_ids: tuple[int, ...]) -> ReplyDelta:
        """Logprobs go out with their text. The tokens of a call have none."""
        part = self._quotations.restore(part)
        logprobs = tuple(self._logprobs) if part.text or self._all_logprobs else ()
        if logprobs or part.calls:
            self._logprobs.clear()
        return ReplyDelta(part.reasoning, part.text, part.calls, token_ids, logprobs)

"""Parses an assistant's turn into reasoning, text and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from ninfer_cli.text.forms import form_of
from ninfer_cli.text.output.reasoning import OutputParser, StopMatcher
from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.tools.calls import MALFORMED_CALL, CallDelta, Calling
from ninfer_cli.text.tools.parser import Event


@dataclass
class TurnPart:
    """Output that is now certain: first reasoning, then text, then calls."""

    reasoning: str = ""
    text: str = ""
    calls: tuple[CallDelta, ...] = ()


class _EarlyCalls:
    """Holds back calls made in the reasoning. They count only if the turn ends with no answer."""

    def __init__(self, syntax: Syntax, calling: Calling) -> None:
        self._parser = form_of(syntax).parser(syntax, calling)
        self._held: list[str] = []
        self._released = 0
        self._latest: list[CallDelta] = []
        """The last run of calls with no text between them."""
        self._superseded = False

    def feed(self, text: str, *, last: bool, finished: bool) -> str:
        self._held.append(text)
        for event in self._parser.feed(text, last=last, finished=finished):
            if isinstance(event, CallDelta):
                if self._superseded:
                    self._latest = []
                self._latest.append(event)
            self._superseded = isinstance(event, str)
        if not (length := self._parser.text_end - self._released):
            return ""
        held = "".join(self._held)
        self._held, self._released = [held[length:]], self._parser.text_end
        return held[:length]

    def calls(self) -> list[Event]:
        whole = [call for call in _joined(self._latest) if call.done and call.name != MALFORMED_CALL]
        return [replace(call, index=index) for index, call in enumerate(whole)]

    def release(self) -> str:
        held, self._held = "".join(self._held), []
        return held


class TurnParser:
    """Stop strings watch the answer's text, and never the inside of a call."""

    def __init__(
        self,
        syntax: Syntax,
        calling: Calling,
        *,
        in_reasoning: bool,
        may_open: bool = False,
        stop: Sequence[str],
        reasoning_stop: Sequence[str],
        raw: bool,
        exact_gap: bool = False,
    ) -> None:
        self.complete_calls = 0
        parsed = not raw and bool(calling.tools or calling.framed)
        self.output = OutputParser(
            syntax,
            in_reasoning=in_reasoning,
            may_open=may_open,
            stop=() if parsed else stop,
            reasoning_stop=reasoning_stop,
            raw=raw,
            exact_gap=exact_gap,
        )
        self._calling = calling
        self._stops = StopMatcher(stop if parsed else ())
        self._calls = form_of(syntax).parser(syntax, calling) if parsed else None
        may_call_early = parsed and (in_reasoning or may_open) and not (calling.constrained or syntax.answer_open)
        self._early = _EarlyCalls(syntax, calling) if may_call_early else None

    @property
    def matched_stop(self) -> str | None:
        return self.output.matched_stop or self._stops.matched

    @property
    def cut_in_call(self) -> bool:
        """Whether the output, once it has ended, leaves a call unfinished."""
        return self._calls is not None and self._calls.unfinished and not self.full

    @property
    def in_header(self) -> bool:
        return self._calls is not None and self._calls.in_header

    @property
    def full(self) -> bool:
        """Whether the one call that is allowed has been made. What follows it is dropped."""
        return self.complete_calls > 0 and not self._calling.parallel

    def arm_stops(self, armed: bool) -> None:
        """Say whether stop strings end the output from here on. At the start they do."""
        self._stops.armed = armed
        self.output.arm_stops(armed)

    def feed(self, text: str, *, last: bool = False, finished: bool = False) -> list[TurnPart]:
        """Take more text, and return at least one part. `finished` says that the model ended its turn itself."""
        reasoning, answer = self.output.feed(text, last=last)
        last = last or self.output.matched_stop is not None
        events: list[Event] = []
        if self._early is not None:
            over = last or bool(answer)
            finished_early = finished and not answer
            reasoning = self._early.feed(reasoning, last=over, finished=finished_early)
            if over:
                events = self._early.calls() if finished_early else []
                reasoning += "" if events else self._early.release()
                self._early = None
        events += [answer] if self._calls is None else self._calls.feed(answer, last=last, finished=finished)
        if self._calls is not None and self._calls.reasoning:
            reasoning, self._calls.reasoning = reasoning + "".join(self._calls.reasoning), []
        return self._parts(reasoning, events, last)

    def _parts(self, reasoning: str, events: list[Event], last: bool) -> list[TurnPart]:
        parts: list[tuple[list[str], list[CallDelta]]] = [([], [])]
        for event in [*events, None] if last else events:
            if self.full or self._stops.matched is not None:
                break
            is_text = isinstance(event, str)
            if text := self._stops.feed(event if isinstance(event, str) else "", last=not is_text):
                if parts[-1][1]:
                    parts.append(([], []))
                parts[-1][0].append(text)
            if isinstance(event, CallDelta):
                parts[-1][1].append(event)
                self.complete_calls += event.done
        return [
            TurnPart("" if at else reasoning, "".join(texts), _joined(calls)) for at, (texts, calls) in enumerate(parts)
        ]


def _joined(deltas: list[CallDelta]) -> tuple[CallDelta, ...]:
    """One delta for each call."""
    runs = [list(run) for _, run in groupby(deltas, lambda delta: delta.index)]
    return tuple(
        CallDelta(run[0].index, run[0].name, "".join(delta.arguments for delta in run), run[-1].done) for run in runs
    )

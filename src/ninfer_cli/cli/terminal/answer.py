"""Streams one generation, and reports on it."""

import json
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.terminal.console import log
from ninfer_cli.cli.terminal.display.plain import PlainDisplay
from ninfer_cli.engine.request.generation import Generation
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.engine.spec.config import Acceptance
from ninfer_cli.ops.batch import Sampling

_CUT_SHORT = {"cancelled": "stopped", "output-limit": "cut at --max-new", "context-capacity": "the context is full"}


@dataclass(frozen=True)
class Report:
    """What follows an answer."""

    token_ids: bool = False
    quiet: bool = False

    def after_answer(self, generation: Generation, model: str, runtime: Runtime, sampling: Sampling) -> None:
        self._print_token_ids(generation)
        if not self.quiet:
            _print_summary(model, runtime, sampling, generation)
        elif generation.finish_reason == "context-capacity":
            log.warning("the answer is cut short, as the context is full; raise --max-context")

    def after_turn(self, generation: Generation, context: int, display: PlainDisplay) -> None:
        """Show one line of figures. Even a quiet one says why an answer was cut short."""
        self._print_token_ids(generation)
        tokens = len(generation.token_ids)
        used = len(generation.prompt_token_ids) + tokens
        speed = _decode_speed(generation) if tokens > 1 else None
        figures = f"{tokens:,} token{'s' * (tokens != 1)}", speed, f"context {used / context:.0%}"
        parts = _CUT_SHORT.get(generation.finish_reason or ""), *(() if self.quiet else figures)
        if line := ", ".join(filter(None, parts)):
            display.note(f"\n{line}")

    def _print_token_ids(self, generation: Generation) -> None:
        if self.token_ids:
            print("generated ids", *generation.token_ids, file=sys.stderr)


def stream_answer(generation: Generation, display: PlainDisplay, *, patient: bool = False) -> None:
    """Show a generation as it comes. Ctrl-C cancels it after the current step, so the runtime can take another turn.

    A second Ctrl-C does not wait, unless the caller is `patient`.
    """
    previous = signal.getsignal(signal.SIGINT)

    def cancel(number: int, frame: FrameType | None) -> None:
        if not patient:
            signal.signal(signal.SIGINT, previous)
        generation.cancel()

    if previous is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, cancel)
    try:
        with generation, display.reply():
            for chunk in generation.chunks():
                display.write(chunk.reasoning, chunk.text)
    finally:
        signal.signal(signal.SIGINT, previous)


def require_whole_json(generation: Generation) -> None:
    """Fail if a limit cut a JSON answer short. A bare number at a limit may have had more digits to come."""
    if generation.finish_reason == "stop-token":
        return
    with suppress(ValueError, RecursionError):
        if type(json.loads(generation.text)) not in (int, float):
            return
    flag = "--max-new" if generation.finish_reason == "output-limit" else "--max-context"
    raise NinferError(f"the JSON answer is incomplete, as it reached the token limit; ask for less, or raise {flag}")


def _print_summary(model: str, runtime: Runtime, sampling: Sampling, generation: Generation) -> None:
    prompt_tokens = len(generation.prompt_token_ids)
    rows = {
        "model": model,
        "backend": runtime.description,
        "max context": runtime.max_context,
        "kv cache dtype": runtime.kv_storage,
        "sampling": _describe(sampling),
        "finish reason": generation.finish_reason,
        "prompt tokens": prompt_tokens,
        "generated tokens": len(generation.token_ids),
        "prefill speed": _speed(prompt_tokens, generation.prefill_seconds),
        "decode speed": _decode_speed(generation),
    }
    if (hit_rate := runtime.expert_counts().hit_rate) is not None:
        rows["expert hit rate"] = f"{hit_rate:.1%}"
    if runtime.drafter:
        rows |= {f"{runtime.drafter} {label}": value for label, value in _drafts(generation._acceptance).items()}
    width = max(map(len, rows))
    for label, value in rows.items():
        print(f"summary  {label:<{width}}  {value}", file=sys.stderr)


def _drafts(acceptance: Acceptance) -> dict[str, int | str]:
    rounds, drafted, accepted = acceptance.rounds, acceptance.drafted, acceptance.accepted
    return {
        "rounds": rounds,
        "drafted tokens": drafted,
        "accepted tokens": accepted,
        "acceptance rate": f"{accepted / drafted:.1%}" if drafted else "n/a",
        "acceptance length": f"{1 + accepted / rounds:.2f} tok/round" if rounds else "n/a",
        "accepted by pos": ",".join(map(str, acceptance.by_position)) or "n/a",
    }


def _decode_speed(generation: Generation) -> str:
    """The first token belongs to the prefill."""
    return _speed(len(generation.token_ids) - 1, generation.decode_seconds)


def _speed(tokens: int, seconds: float) -> str:
    return f"{tokens / seconds:.1f} tok/s" if seconds > 0 else "n/a"


def _describe(sampling: Sampling) -> str:
    penalties = f"presence-penalty={sampling.presence_penalty:g} frequency-penalty={sampling.frequency_penalty:g}"
    if sampling.repetition_penalty != 1:
        penalties += f" repetition-penalty={sampling.repetition_penalty:g} repeat-last-n={sampling.repeat_last_n}"
    if not sampling.temperature:
        return f"greedy {penalties}"
    cuts = f"top-p={sampling.top_p:g} top-k={sampling.top_k} min-p={sampling.min_p:g}"
    return f"temperature={sampling.temperature:g} {cuts} {penalties} seed={sampling.seed}"

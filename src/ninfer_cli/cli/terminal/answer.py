"""Shows one generation: the answer on stdout, and the reasoning and summary on stderr."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TextIO

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.generation import Generation
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.engine.spec.config import Acceptance
from ninfer_cli.ops.batch import Sampling


class _LineWriter:
    """Writes unbuffered, and tracks whether the last line has ended."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.last = ""

    def write(self, text: str) -> None:
        if text:
            print(text, end="", file=self._file, flush=True)
            self.last = text[-1]

    def end_line(self) -> None:
        if self.last not in ("", "\n"):
            self.write("\n")


def stream_answer(generation: Generation) -> None:
    """Print a generation as it comes. Ctrl-C cancels it; stdout ends in a newline."""
    answer, reasoning = _LineWriter(sys.stdout), _LineWriter(sys.stderr)
    try:
        with generation, _cancel_on_interrupt(generation):
            for chunk in generation.chunks():
                reasoning.write(chunk.reasoning)
                if chunk.text:
                    reasoning.end_line()
                    answer.write(chunk.text)
    finally:
        reasoning.end_line()
        answer.end_line()
    if not answer.last:
        answer.write("\n")


@contextmanager
def _cancel_on_interrupt(generation: Generation) -> Iterator[None]:
    """The first Ctrl-C waits for the current step, so the runtime can take another turn. A second does not."""
    previous = signal.getsignal(signal.SIGINT)

    def cancel(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, previous)
        generation.cancel()

    if previous is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, cancel)
    try:
        yield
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


def print_token_ids(generation: Generation) -> None:
    print("generated ids", *generation.token_ids, file=sys.stderr)


def print_summary(model: str, runtime: Runtime, sampling: Sampling, generation: Generation) -> None:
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
        "decode speed": decode_speed(generation),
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


def decode_speed(generation: Generation) -> str:
    """The first token belongs to the prefill."""
    return _speed(len(generation.token_ids) - 1, generation.decode_seconds)


def _speed(tokens: int, seconds: float) -> str:
    return f"{tokens / seconds:.1f} tok/s" if seconds > 0 else "n/a"


def _describe(sampling: Sampling) -> str:
    penalties = f"presence-penalty={sampling.presence_penalty:g} frequency-penalty={sampling.frequency_penalty:g}"
    if not sampling.temperature:
        return f"greedy {penalties}"
    cuts = f"top-p={sampling.top_p:g} top-k={sampling.top_k} min-p={sampling.min_p:g}"
    return f"temperature={sampling.temperature:g} {cuts} {penalties} seed={sampling.seed}"

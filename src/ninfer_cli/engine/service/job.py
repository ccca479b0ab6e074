"""One request in a `Service`, and the events that the service publishes for it."""

import time
from dataclasses import dataclass

from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.request.reply import FinishReason, Reply, ReplyDelta


@dataclass(frozen=True)
class PromptProgress:
    """The progress of prefill. The first comes when the job is admitted, always before its first `ReplyDelta`."""

    total: int
    cached: int
    processed: int
    """Prompt tokens that are done, the cached ones included."""
    seconds: float


@dataclass(frozen=True)
class Outcome:
    """A job's last event. The request log writes these fields. An unfinished job has the reason "cancelled"."""

    finish_reason: FinishReason
    stop_string: str | None
    made_calls: bool
    prompt_tokens: int
    """All prompt tokens, the cached ones included."""
    cached_tokens: int
    completion_tokens: int
    """All generated tokens, the reasoning and the stop token included."""
    reasoning_tokens: int
    drafted_tokens: int
    """Drafts that were verified, n-gram drafts included."""
    accepted_tokens: int
    queue_seconds: float
    prompt_seconds: float
    decode_seconds: float
    """The time from the first token to the last."""

    @property
    def timings(self) -> dict[str, float]:
        """The `timings` object of llama.cpp's server. The first token counts towards the prompt's time."""
        fresh = self.prompt_tokens - self.cached_tokens
        return {
            "cache_n": self.cached_tokens,
            "prompt_n": fresh,
            **_rates("prompt", fresh, self.prompt_seconds),
            "predicted_n": self.completion_tokens,
            **_rates("predicted", max(self.completion_tokens - 1, 0), self.decode_seconds),
            "draft_n": self.drafted_tokens,
            "draft_n_accepted": self.accepted_tokens,
        }


Event = PromptProgress | ReplyDelta | Outcome


class Job:
    """Only the service's thread changes a job. Any thread may ask for its `outcome`."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.reply: Reply | None = None
        self.cached = 0
        self.processed = 0
        self.generated = 0
        self.draft_rounds = self.drafted = self.accepted = 0
        self.submitted = time.perf_counter()
        self.started: float | None = None
        self.first_token: float | None = None
        self.last_token = 0.0

    def outcome(self) -> Outcome:
        reply, started, first_token, now = self.reply, self.started, self.first_token, time.perf_counter()
        return Outcome(
            finish_reason=(reply and reply.finish_reason) or "cancelled",
            stop_string=reply.stop_string if reply else None,
            made_calls=reply is not None and reply.made_calls,
            prompt_tokens=len(self.request.prompt.token_ids),
            cached_tokens=self.cached,
            completion_tokens=self.generated,
            reasoning_tokens=reply.reasoning_tokens if reply else 0,
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
            queue_seconds=(started or now) - self.submitted,
            prompt_seconds=(first_token or now) - started if started else 0.0,
            decode_seconds=self.last_token - first_token if first_token else 0.0,
        )


def _rates(name: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{name}_ms": round(1000 * seconds, 3),
        f"{name}_per_token_ms": round(1000 * seconds / tokens, 4) if tokens else 0.0,
        f"{name}_per_second": round(tokens / seconds, 2) if seconds > 0 else 0.0,
    }

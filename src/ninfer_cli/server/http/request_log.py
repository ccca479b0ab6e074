"""Counts finished requests and logs them. Nothing that a client wrote gets here, but for the path."""

import json
import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from urllib.parse import quote

from prometheus_client import Histogram

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.service.job import Outcome
from ninfer_cli.server.http.connections import REQUEST_TIMEOUT
from ninfer_cli.server.http.context import RequestContext
from ninfer_cli.server.response_stream import CLIENT_GONE

SCHEMA_VERSION = 1
"""The request log's version, which rises when a key changes its meaning or goes away."""
COUNTS = ("requests", "requests_failed", "requests_rejected", "requests_cancelled")
_MAX_PATH_CHARACTERS = 100
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

log = logging.getLogger("ninfer")


class RequestLog:
    def __init__(self, request_log: Path | None) -> None:
        self.counts = Counter(dict.fromkeys(COUNTS, 0))
        self.prompt_seconds = self.decode_seconds = 0.0
        self.first_token_seconds = Histogram(
            "ninfer:time_to_first_token_seconds", "From arrival to the first token.", buckets=_SECONDS, registry=None
        )
        self._began = time.monotonic()
        self._path = request_log
        self._warned = False
        try:
            self._append("")
        except OSError as error:
            raise NinferError(f"cannot write the request log {request_log}: {error.strerror}") from None

    @property
    def uptime(self) -> float:
        return time.monotonic() - self._began

    def record(self, context: RequestContext) -> None:
        """Count and log a request. GETs and timeouts come in floods, so they are logged at the debug level."""
        outcomes = [job.outcome() for job in context.jobs]
        is_read = context.method in ("GET", "HEAD", "OPTIONS")
        path = quote(context.path[:_MAX_PATH_CHARACTERS], errors="replace")
        seconds = time.perf_counter() - context.began
        if not is_read:
            self._count(context, outcomes)
            self._write(context, path, seconds, outcomes)
        ending = f"{context.status} {context.error.code}" if context.error else context.status
        line = f"{context.id} {context.method} {path} {ending} in {seconds:.2f} s{_summary(outcomes)}"
        quiet = is_read or context.status == REQUEST_TIMEOUT
        with suppress(OSError):  # Nobody reads stderr any more.
            log.log(logging.DEBUG if quiet else logging.INFO, "%s", line)

    def _count(self, context: RequestContext, outcomes: list[Outcome]) -> None:
        self.counts["requests"] += bool(outcomes)
        if context.error is not None:
            unfinished = "requests_cancelled" if context.error.status == CLIENT_GONE else "requests_failed"
            self.counts[unfinished if outcomes else "requests_rejected"] += 1
        for job, outcome in zip(context.jobs, outcomes, strict=True):
            self.prompt_seconds += outcome.prompt_seconds
            self.decode_seconds += outcome.decode_seconds
            if job.first_token is not None:
                self.first_token_seconds.observe(job.first_token - context.began)

    def _write(self, context: RequestContext, path: str, seconds: float, outcomes: list[Outcome]) -> None:
        if self._path is None:
            return
        event = {
            "schema_version": SCHEMA_VERSION,
            "time": round(time.time(), 3),
            "id": context.id,
            "method": context.method,
            "path": path,
            "status": context.status,
            "error": context.error and context.error.code,
            "seconds": round(seconds, 4),
            "choices": [
                {key: value for key, value in asdict(each).items() if key != "stop_string"} for each in outcomes
            ],
        }
        self.write_line(json.dumps(event) + "\n")

    def write_line(self, line: str) -> None:
        """Append to the log's file. A failure gives one warning, and never fails a request."""
        try:
            self._append(line)
        except OSError as error:
            if not self._warned:
                log.warning("cannot write the request log %s: %s", self._path, error.strerror)
            self._warned = True

    def _append(self, text: str) -> None:
        """The file is opened each time, so that it can be rotated."""
        if self._path is not None:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(text)


def _summary(outcomes: list[Outcome]) -> str:
    if not outcomes:
        return ""
    first, timings = outcomes[0], outcomes[0].timings
    prompt_rate = f" at {timings['prompt_per_second']:,.0f} tok/s" if first.completion_tokens else ""
    drafts = f"{first.accepted_tokens:,} of {first.drafted_tokens:,} drafts accepted, " if first.drafted_tokens else ""
    return (
        f": prompt {first.prompt_tokens:,} ({first.cached_tokens:,} cached){prompt_rate}, "
        f"output {first.completion_tokens:,} at {timings['predicted_per_second']:,.1f} tok/s, {drafts}"
        + first.finish_reason
        + (f" (the first of {len(outcomes)} choices)" if len(outcomes) > 1 else "")
    )

"""llama.cpp's two limits that end a suggestion between lines: on its indentation and on its time."""

import re
from collections.abc import AsyncIterator
from dataclasses import replace

from ninfer_cli.engine.service.worker import Service
from ninfer_cli.server.response_stream import Event, Outcome, ReplyDelta, ResponseStream


class LineLimits:
    """Follows the text of one choice. A limit of 0 or less is none."""

    def __init__(self, indent: int, milliseconds: float) -> None:
        self._shallow = re.compile(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t])") if indent > 0 else None
        self._milliseconds = milliseconds
        self._line = ""
        """The text from the last line break on, if there has been one."""

    def end_in(self, text: str, milliseconds: float) -> int | None:
        """How much of the next `text`, written after so long, belongs to the choice. None if the choice goes on."""
        if 0 < self._milliseconds < milliseconds and "\n" in text:
            late = text.index("\n") + 1
            return min(late, early) if (early := self._shallow_line_in(text)) is not None else late
        return self._shallow_line_in(text)

    def _shallow_line_in(self, text: str) -> int | None:
        if self._shallow is None:
            return None
        joined = self._line + text
        if found := self._shallow.search(joined):
            return found.end() - len(self._line)
        self._line = joined[joined.rindex("\n") :] if "\n" in joined else ""
        return None


async def within_limits(
    stream: ResponseStream, service: Service, indent: int, milliseconds: float
) -> AsyncIterator[tuple[int, Event]]:
    """The events of `stream`, in which a choice that reaches a limit ends there."""
    running = {index: LineLimits(indent, milliseconds) for index in range(len(stream.jobs))}
    counts = [0] * len(stream.jobs)
    while running:
        index, event = await anext(stream)
        if index not in running:
            continue
        job = stream.jobs[index]
        if isinstance(event, ReplyDelta):
            counts[index] += len(event.token_ids)
            so_far = job.outcome()
            if (end := running[index].end_in(event.text, 1000 * so_far.decode_seconds)) is not None:
                service.cancel(job)
                yield index, replace(event, text=event.text[:end])
                event = replace(so_far, finish_reason="output-limit", stop_string=None, completion_tokens=counts[index])
        if isinstance(event, Outcome):
            del running[index]
        yield index, event

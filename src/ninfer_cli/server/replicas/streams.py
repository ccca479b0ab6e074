"""A replica's stream of events on its way through the front, which must be able to end it at any moment."""

import json

from ninfer_cli.server.http.context import Visit
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.http.sse import frame, openai_error
from ninfer_cli.server.replicas.affinity import RESPONSES

_GAP = b"\n\n"
_DATA = b"\ndata: "


class Events:
    def __init__(self) -> None:
        self._rest = b""
        self._first = self._last = b""
        """Pieces that were passed on, and that hold the first and the last named event."""

    def whole(self, data: bytes) -> bytes:
        """The events that `data` completes."""
        events, gap, self._rest = (self._rest + data).rpartition(_GAP)
        if _DATA in events:
            self._first, self._last = self._first or events, events
        return events + gap

    def ending(self, visit: Visit, error: ApiError) -> bytes:
        """What the stream's protocol would have sent for `error`."""
        if visit.path == "/v1/messages":
            return frame(error.anthropic_body(visit.id), "error").encode()
        if visit.path != RESPONSES:
            return openai_error(error).encode()
        members = {"code": error.code, "message": error.message, "param": error.param, **error.openai_body()}
        if not self._first:
            return frame({"type": "error", "sequence_number": 0, **members}, "error").encode()
        response = json.loads(self._first.partition(_DATA)[2].partition(_GAP)[0])["response"]
        response.update(status="failed", error={"code": "server_error", "message": error.message})
        number = json.loads(self._last.rpartition(_DATA)[2].partition(_GAP)[0])["sequence_number"]
        events = (
            {"type": "error", "sequence_number": number + 1, **members},
            {"type": "response.failed", "sequence_number": number + 2, "response": response},
        )
        return "".join(frame(event, event["type"]) for event in events).encode()

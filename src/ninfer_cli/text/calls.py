"""Tool calls, as they leave the parser."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CallDelta:
    """A part of the call numbered `index`. Calls come one after another, counted from 0."""

    index: int
    name: str | None
    """Set in the first delta of a call, and only there."""
    arguments: str
    """A fragment of JSON. Those of a call that is `done` join to one object."""
    done: bool
    """Set in the last delta of a call. A call that the output's end cut off is never done."""

"""Ollama's `keep_alive`: how long a model stays loaded after a request."""

import math
import re

from ninfer_cli.server.api.common.fields import invalid

MAX_CHARACTERS = 64
FOREVER_SECONDS = 100 * 365 * 86_400
"""A longer time means for ever, so that every finite one can be added to a date."""
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS)})")


def parse_keep_alive(value: object) -> float | None:
    """Seconds, from a number or one of Go's durations such as "1h30m". Negative gives infinity, and null None."""
    if value is None or value == "":
        return None
    seconds = _duration(value) if isinstance(value, str) and len(value) <= MAX_CHARACTERS else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise invalid(
            "keep_alive", 'must be a number of seconds or a duration such as "5m"; a negative one is for ever'
        )
    return float(seconds) if 0 <= seconds <= FOREVER_SECONDS else math.inf


def _duration(text: str) -> float | None:
    if re.fullmatch(f"[+-]?{_NUMBER}", text):
        return float(text)
    if not re.fullmatch(f"[+-]?(?:{_TERM.pattern})+", text):
        return None
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _TERM.findall(text))
    return -seconds if text.startswith("-") else seconds

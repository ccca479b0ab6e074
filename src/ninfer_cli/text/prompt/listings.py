"""Agents read files with line numbers and write them back without. This recovers the text that they will copy."""

import re

from ninfer_cli.text.prompt.messages import Message

MIN_LINES = 3
MAX_CHARACTERS = 1 << 20
"""How much of the tool results is searched, the latest first."""

_NUMBER = re.compile(r"[ \t]{0,16}L?([0-9]{1,9})(?:\t|→|: ?| ?\| ?)")


def listings(messages: list[Message]) -> list[str]:
    """Each run of consecutively numbered lines in the tool results, without its numbers, in order."""
    found: list[str] = []
    left = MAX_CHARACTERS
    for message in reversed(messages):
        if message["role"] == "tool" and left > 0:
            found[:0] = _runs(message["content"][:left])
            left -= len(message["content"])
    return found


def _runs(text: str) -> list[str]:
    runs: list[list[str]] = []
    expected = None
    for line in text.split("\n"):
        if match := _NUMBER.match(line):
            if int(match[1]) != expected:
                runs.append([])
            runs[-1].append(line[match.end() :])
        expected = int(match[1]) + 1 if match else None
    return ["\n".join(run) for run in runs if len(run) >= MIN_LINES]

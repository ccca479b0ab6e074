"""The input of a freeform tool, which the model writes as the one parameter of a function."""

import json
import re

_STRING_BODY = r'(?:[^"\\]|\\[^u]|\\u[0-9a-fA-F]{4})*+'
_FIRST_VALUE = re.compile(rf'\{{\s*"{_STRING_BODY}"\s*:\s*"')
_WHOLE_ESCAPES = re.compile(_STRING_BODY)


class FreeformInput:
    """Reads a freeform tool's text out of its call's JSON as that arrives, whatever the parameter was called."""

    def __init__(self) -> None:
        self._unread = ""
        self._inside = self._ended = False

    def feed(self, fragment: str) -> str:
        if self._ended:
            return ""
        self._unread += fragment
        if not self._inside:
            if not (opening := _FIRST_VALUE.match(self._unread)):
                return ""
            self._unread, self._inside = self._unread[opening.end() :], True
        end = whole.end() if (whole := _WHOLE_ESCAPES.match(self._unread)) else 0
        text, self._unread = self._unread[:end], self._unread[end:]
        self._ended = self._unread.startswith('"')
        return str(json.loads(f'"{text}"'))

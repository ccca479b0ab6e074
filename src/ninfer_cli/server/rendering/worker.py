"""The program that renders. It reads a list of items in a line of JSON, and writes a line for each item."""

import json
import os
import sys
from typing import Any

from ninfer_cli.server.rendering.code import highlight
from ninfer_cli.server.rendering.formulas import typeset


def _result(item: dict[str, Any]) -> str:
    try:
        if item["kind"] == "code":
            return json.dumps(highlight(item["text"], item["language"]))
        return json.dumps(typeset(item["text"], display=item["display"]))
    except Exception:  # A library's fault on one item must not cost the others their results.
        return "null"


if __name__ == "__main__":
    os.nice(5)
    for line in sys.stdin:
        for item in json.loads(line):
            print(_result(item), flush=True)

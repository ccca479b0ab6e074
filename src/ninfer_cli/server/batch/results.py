"""The output of a batch: a result in each line, in OpenAI's format.

A result's `id` names the version of this format, the setup that made it and its input line. So the output is all that a
later run needs to resume.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ninfer_cli.base.files import read_text
from ninfer_cli.server.batch.requests import BadLineError

VERSION = 1
LINE_START = b'{"id":"batch_req_v'
"""How every line of every version begins."""
ID_PATTERN = re.compile(re.escape(LINE_START) + rb'(\d{1,9})_(?:([0-9a-f]+)_([0-9a-f]+)")?')
"""Its groups are the version, the setup's fingerprint and the line's key."""
MODEL_SAMPLES, SAMPLE_BYTES = 256, 1024
MAX_TEMPLATE_BYTES = 64 << 20


@dataclass(frozen=True)
class Result:
    custom_id: str | None
    response: dict[str, Any] | None
    error: dict[str, str] | None
    """None exactly if the request succeeded."""

    @classmethod
    def of_bad_line(cls, problem: BadLineError) -> Self:
        return cls(problem.custom_id, None, {"code": problem.code, "message": str(problem)})

    def line(self, fingerprint: str, key: bytes) -> bytes:
        """It is all ASCII, so that no reader takes a character of the model's for the end of a line."""
        document = {"id": f"batch_req_v{VERSION}_{fingerprint}_{key.hex()}", **vars(self)}
        return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def fingerprint_of(model: Path, template: Path | None, defaults: Mapping[str, Any]) -> str:
    """Hash what decides the answers: samples of the model's file, the chat template and the flags that were given.

    Paths and times do not count, so a batch can resume on another machine.
    """
    with model.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        facts = size, template and read_text(template, MAX_TEMPLATE_BYTES), defaults
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
        for sample in range(MODEL_SAMPLES):
            file.seek(sample * size // MODEL_SAMPLES)
            digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:12]

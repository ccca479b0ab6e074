"""The file between measuring and rendering."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.harness import Document
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import replacing


@dataclass
class Results:
    sections: dict[str, Document] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    """Why a section's latest run failed. What it measured before stays in `sections`."""

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise NinferError(f"{path} holds no benchmark results; name another file with --results") from None

    def write(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(f"{json.dumps(asdict(self), indent=1)}\n".encode())

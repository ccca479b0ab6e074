"""What the sections share: a folder, the peer's files, and the way that commands are run."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.driver import describe_card, find_handle, open_driver

Document: TypeAlias = dict[str, Any]

MODEL, MOE_MODEL = "qwen38-27b", "qwen36-35b-a3b"
NINFER = (sys.executable, "-m", "ninfer_cli")
WITH_ALL_KERNELS = {"NINFER_KERNEL_WAIT": "3600"}
"""A start with these variables leaves nothing to compile while it is timed."""


@dataclass(frozen=True)
class Harness:
    folder: Path
    """A temporary folder, which is removed at the end."""
    timeout: float
    llama_bench: Path | None = None
    gguf: Path | None = None
    smollm2: Path | None = None

    def run_json(self, command: Sequence[str], variables: Mapping[str, str] | None = None) -> Any:
        """A process of its own gives back all its GPU memory, and cannot take the other sections down."""
        try:
            done = subprocess.run(
                command,
                env={**os.environ, **WITH_ALL_KERNELS, **(variables or {})},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=self.timeout,
            )
        except subprocess.TimeoutExpired:
            raise self.too_slow(command) from None
        check_exit(command, done.returncode, done.stderr)
        return json.loads(done.stdout)

    def card_name(self) -> str:
        driver = open_driver()
        return describe_card(driver, find_handle(driver, 0)).name

    def too_slow(self, command: Sequence[str]) -> NinferError:
        return NinferError(f"{shlex.join(command)} took over {self.timeout:g} s; raise --timeout")


def check_exit(command: Sequence[str], code: int, errors: str) -> None:
    if code:
        raise NinferError(f"{shlex.join(command)} exited with {code}:\n{last_lines(errors)}")


def last_lines(log: str) -> str:
    return "\n".join(log.strip().splitlines()[-12:])

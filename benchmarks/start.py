"""The time from the command to its first token, and the host memory that it takes."""

import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter, sleep
from typing import IO

import psutil

from benchmarks.harness import MODEL, NINFER, Document, Harness, check_exit
from benchmarks.offload import leaving_free
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.base.memory import GIB

FLAGS = ("--prompt", "Hello", "--no-thinking", "--max-new", "1")
CACHE_VARIABLES = ("NINFER_KERNEL_CACHE", "NINFER_DEVICE_PROFILES")
WARM_RUNS = 2
POLL_SECONDS = 0.02
SMALL_CARD_GIB, CONTEXT_GIB = 7.2, 0.5
"""What is free on an 8 GB card once a process has its CUDA context, and about what that takes on a large card."""


@contextmanager
def model_file(folder: Path, model: str = MODEL) -> Iterator[Future[Path]]:
    """Writes the synthetic model while other sections have the GPU."""
    path, unwanted = folder / f"{model}.ninfer", threading.Event()

    def stop_if_unwanted(stage: str, done: int, total: int, unit: str) -> None:
        if unwanted.is_set():
            raise InterruptedError

    def write() -> Path:
        write_artifact(synthetic_artifact(model), path, stop_if_unwanted)
        return path

    with ThreadPoolExecutor(1) as writer:
        try:
            yield writer.submit(write)
        finally:
            unwanted.set()


def measure_start(harness: Harness, file: Future[Path]) -> Document:
    """The first run fills the kernel cache and the device profile that the others find."""
    path = file.result()
    variables = {name: value for name, value in os.environ.items() if name not in CACHE_VARIABLES}
    variables["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=harness.folder)
    command = [*NINFER, "run", str(path), *FLAGS, "--backend", "cuda"]
    (processor, empty), *warm = (_run(harness, command, variables) for _ in range(1 + WARM_RUNS))
    return {
        "commands": [f"ninfer run {path.name} {' '.join(FLAGS)}"],
        "processor": processor,
        "file_bytes": path.stat().st_size,
        "cores": len(psutil.Process().cpu_affinity()),
        "empty": [empty],
        "warm": [run for _, run in warm],
    }


def measure_offloaded_start(harness: Harness, file: Future[Path]) -> Document:
    """The start on a small card. The first run fills the kernel cache, and the second is the figure."""
    path = file.result()
    command = [*NINFER, "run", str(path), *FLAGS, "--backend", "cuda"]
    with leaving_free(int((SMALL_CARD_GIB + CONTEXT_GIB) * GIB)):
        _, (processor, warm) = (_run(harness, command, dict(os.environ)) for _ in range(2))
    commands = [f"ninfer run {path.name} {' '.join(FLAGS)}"]
    return {"commands": commands, "processor": processor, "free_gib": SMALL_CARD_GIB, **warm}


def _run(harness: Harness, command: list[str], variables: dict[str, str]) -> tuple[str, Document]:
    """The GPU's name, and the figures."""
    with tempfile.TemporaryFile("w+", errors="replace") as errors, ThreadPoolExecutor(1) as reader:
        began, peak = perf_counter(), 0
        with subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as process:
            try:
                assert process.stdout is not None
                first_byte = reader.submit(_time_of_first_byte, process.stdout)
                while process.poll() is None:
                    if perf_counter() - began > harness.timeout:
                        raise harness.too_slow(command)
                    peak = max(peak, _private_bytes(process.pid))
                    sleep(POLL_SECONDS)
                seconds = first_byte.result() - began
            finally:
                process.kill()
        errors.seek(0)
        summary = errors.read()
    check_exit(command, process.returncode, summary)
    [processor] = re.findall(r"^summary +backend +(.+)$", summary, re.MULTILINE)
    return processor, {"seconds": seconds, "private_bytes": peak}


def _time_of_first_byte(output: IO[bytes]) -> float:
    output.read(1)
    return perf_counter()


def _private_bytes(pid: int) -> int:
    """Resident pages that neither a file nor a shared mapping backs."""
    with suppress(psutil.NoSuchProcess):
        memory = psutil.Process(pid).memory_info()
        return memory.rss - memory.shared
    return 0

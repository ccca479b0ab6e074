"""The time from the command to its first token, and the host memory that it takes."""

import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import perf_counter, sleep
from typing import IO

import httpx
import psutil

from benchmarks.harness import MODEL, NINFER, WITH_ALL_KERNELS, Document, Harness, check_exit
from benchmarks.offload import leaving_free
from benchmarks.results import Results
from benchmarks.server import serving, slots_of
from benchmarks.tables import sources, table
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.base.memory import GIB

FLAGS = ("--prompt", "Hello", "--no-thinking", "--max-new", "1")
CACHE_VARIABLES = ("NINFER_KERNEL_CACHE", "NINFER_DEVICE_PROFILES", "NINFER_KERNEL_WAIT")
WARM_RUNS = 2
POLL_SECONDS = 0.02
SMALL_CARD_GIB, CONTEXT_GIB = 7.2, 0.5
"""What is free on an 8 GB card once a process has its CUDA context, and about what that takes on a large card."""
FIRST_MODELS = {MODEL: "27B", f"{MODEL}-gguf": "27B as Q4_K/Q5_K"}
FIRST_SOURCE = "--synthetic={}"
MANY_CORES, FEW_CORES = 16, 4
FIRST_REQUEST = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
WITHOUT_SHIPPED = """
import os
os.sched_setaffinity(0, {cores})
from ninfer_cli.cli import main
from ninfer_cli.gpu.profile import lookup
lookup.SHIPPED_FOLDER /= "absent"
main()
"""
"""`ninfer` on some cores, as on a card that the package has no profile for."""
SPIN = "import os\nos.sched_setaffinity(0, [{core}])\nwhile True: pass"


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
    """The first run finds no kernel cache and no profile of the user's.

    The second run and the first server complete the caches, and are not timed.
    """
    path = file.result()
    variables = _with_empty_caches(harness)
    command = [*NINFER, "run", str(path), *FLAGS, "--backend", "cuda"]
    processor, empty = _run(harness, command, variables)
    _, *warm = (_run(harness, command, variables | WITH_ALL_KERNELS) for _ in range(1 + WARM_RUNS))
    _, server = (_start_server(harness, path, variables | WITH_ALL_KERNELS) for _ in range(2))
    return {
        "commands": [f"ninfer run {path.name} {' '.join(FLAGS)}", f"ninfer serve {path.name}"],
        "processor": processor,
        "file_bytes": path.stat().st_size,
        "cores": len(psutil.Process().cpu_affinity()),
        "empty": [empty],
        "warm": [run for _, run in warm],
        **server,
    }


def measure_offloaded_start(harness: Harness, file: Future[Path]) -> Document:
    """The start on a small card. The first run fills the kernel cache, and the second is the figure."""
    path = file.result()
    command = [*NINFER, "run", str(path), *FLAGS, "--backend", "cuda"]
    with leaving_free(int((SMALL_CARD_GIB + CONTEXT_GIB) * GIB)):
        _, (processor, warm) = (_run(harness, command, os.environ | WITH_ALL_KERNELS) for _ in range(2))
    commands = [f"ninfer run {path.name} {' '.join(FLAGS)}"]
    return {"commands": commands, "processor": processor, "free_gib": SMALL_CARD_GIB, **warm}


def measure_first_start(harness: Harness) -> Document:
    """A server's first start on a card that has no built-in profile, on idle cores and on a few busy ones."""
    cores = psutil.Process().cpu_affinity()
    hosts = ((cores[:MANY_CORES], False), (cores[-FEW_CORES:], True))
    return {
        "commands": [f"ninfer serve {FIRST_SOURCE.format(model)}" for model in FIRST_MODELS],
        "processor": harness.card_name(),
        "starts": [first_start(harness, model, *host) for model in FIRST_MODELS for host in hosts],
    }


def first_start(harness: Harness, model: str, cores: Sequence[int], busy: bool) -> Document:
    """The seconds from the command to a served token. If `busy`, a process spins on each of the cores."""
    ninfer = (sys.executable, "-c", WITHOUT_SHIPPED.format(cores=list(cores)))
    source, variables = FIRST_SOURCE.format(model), _with_empty_caches(harness)
    with ExitStack() as stack:
        for core in cores if busy else ():
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", SPIN.format(core=core)]))
            stack.callback(spinner.kill)
        client = stack.enter_context(httpx.Client(trust_env=False, timeout=harness.timeout))
        url, ready = stack.enter_context(serving(harness, source, ninfer=ninfer, variables=variables))
        began = perf_counter()
        client.post(f"{url}/v1/chat/completions", json=FIRST_REQUEST).raise_for_status()
        seconds = ready + perf_counter() - began
    return {"model": model, "cores": len(cores), "busy": busy, "ready_seconds": ready, "seconds": seconds}


def first_start_table(results: Results) -> list[str]:
    if not (section := results.sections.get("first-start")):
        return []
    rows = [
        [
            f"{FIRST_MODELS[each['model']]}, {each['cores']} {'busy' if each['busy'] else 'idle'} cores",
            f"{each['ready_seconds']:.1f} s",
            f"{each['seconds']:.1f} s",
        ]
        for each in section["starts"]
    ]
    figures = table(["No kernel cache and no profile", "Ready", "First token served"], rows)
    return [figures, "A busy core is shared with a process that spins.", *sources(results, "first-start")]


def _start_server(harness: Harness, path: Path, variables: dict[str, str]) -> Document:
    with serving(harness, path, variables=variables) as (url, seconds):
        return {"ready_seconds": seconds, "slots": slots_of(url)}


def _with_empty_caches(harness: Harness) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name not in CACHE_VARIABLES}
    return variables | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=harness.folder)}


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

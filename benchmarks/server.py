"""`ninfer serve` under load over HTTP, beside `ninfer bench` on the same file."""

import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter, sleep

import httpx

from benchmarks.harness import NINFER, WITH_ALL_KERNELS, Document, Harness, last_lines
from ninfer_cli.base.errors import NinferError

HOST = "127.0.0.1"
BACKEND = "cuda"
STREAMS = "--batch 1,8,32 --depth 512"
DIRECT = f"{STREAMS} --prompt-tokens 0 --new-tokens 43"
"""The flags of the direct benchmark, whose three runs together cover the context of one run over HTTP."""
LOAD = f"{STREAMS} --cached-turn 32768 --long-prompt 32768"
POLL_SECONDS = 0.05
STOP_SECONDS = 10


def measure_server(harness: Harness, file: Future[Path]) -> Document:
    path = file.result()
    direct = harness.run_json([*NINFER, "bench", str(path), *DIRECT.split(), "--backend", BACKEND, "--json"])
    with serving(harness, path) as (url, _):
        load = harness.run_json([*NINFER, "bench", "--url", url, *LOAD.split(), "--json"])
    return {
        "commands": [
            f"ninfer serve {path.name}",
            f"ninfer bench --url URL {LOAD}",
            f"ninfer bench {path.name} {DIRECT}",
        ],
        "processor": direct["processor"],
        "direct": direct["rates"],
        **{key: value for key, value in load.items() if key != "url"},
    }


@contextmanager
def serving(
    harness: Harness,
    models: Path | str,
    *flags: str,
    ninfer: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
) -> Iterator[tuple[str, float]]:
    """The server's address, and the seconds that it took to be ready. `models` is a file, or a flag that names some.

    A failure shows the end of its log.
    """
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://{HOST}:{port}"
    command = [
        *(ninfer or NINFER),
        "serve",
        str(models),
        *flags,
        "--host",
        HOST,
        "--port",
        str(port),
        "--backend",
        BACKEND,
    ]
    variables = variables or os.environ | WITH_ALL_KERNELS
    with tempfile.TemporaryFile("w+", errors="replace") as log, httpx.Client(trust_env=False) as client:
        began = perf_counter()
        process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while not _is_ready(client, url):
                if process.poll() is not None:
                    raise NinferError(f"ninfer serve exited with {process.returncode}")
                if perf_counter() - began > harness.timeout:
                    raise harness.too_slow(command)
                sleep(POLL_SECONDS)
            yield url, perf_counter() - began
        except NinferError as error:
            _stop(process)
            log.seek(0)
            raise NinferError(f"{error}\nthe server's log ends:\n{last_lines(log.read())}") from None
        finally:
            _stop(process)


def slots_of(url: str) -> int:
    return int(httpx.get(f"{url}/props", trust_env=False).json()["total_slots"])


def _is_ready(client: httpx.Client, url: str) -> bool:
    with suppress(httpx.TransportError):
        return client.get(f"{url}/health").status_code == httpx.codes.OK
    return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()

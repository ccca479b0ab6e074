"""NVIDIA's compute-sanitizer finds nothing. Run with `pytest -m sanitizer`."""

import os
import shutil
import signal
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

import ninfer_cli
from ninfer_cli.ops.cuda import backend
from ninfer_cli.ops.cuda.weights.loader import WeightLoader
from tests.kernels.names import FILES, FP4_ROUTE
from tests.kernels.workloads import FINISHED, WORKLOADS
from tests.ops.cuda.support.devices import H100, DryDevice

OURS = [word for name in FILES for word in ("--kernel-name", f"kne={name}")]
REAL = tuple(name for name in WORKLOADS if name.startswith("real-"))
"""In parts that run side by side, as nearly all their time goes into compiling."""
TINY = ("tiny", "tiny-split-k", "tiny-integers", "tiny-drafters", "tiny-experts", "tiny-offload", "tiny-families")
"""In parts, as racecheck is slow."""
RUNS = [
    *product(["memcheck"], REAL),
    # The quantised rings copy scales that were never written, and do not use them.
    ("initcheck", "tiny-unquantised"),
    *product(("memcheck", "initcheck"), ["tiny-offload"]),
    *product(("synccheck", "racecheck"), TINY),
]
# The bindings and CuPy probe for entry points that a driver may lack. The errors that matter are raised.
COMMON = ("--error-exitcode", "1", "--print-limit", "20", "--report-api-errors", "no")
COMMON += ("--target-processes", "application-only")  # The compiler's processes use no GPU.
IMPORT_PATH = Path(ninfer_cli.__file__).parents[1], Path(__file__).parents[2]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each tool's process and log. They all run at once."""
    program = shutil.which("compute-sanitizer")
    if program is None:
        pytest.skip("compute-sanitizer is not on PATH")
    folder, runs = tmp_path_factory.mktemp("sanitizer"), {}
    paths = filter(None, [*map(str, IMPORT_PATH), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    try:
        for tool, workload in RUNS:
            flags = [] if tool == "initcheck" else OURS
            command = [
                program,
                "--tool",
                tool,
                *COMMON,
                *flags,
                sys.executable,
                "-m",
                "tests.kernels.workloads",
                workload,
            ]
            log = folder / f"{tool}-{workload}.txt"
            with log.open("w") as out:
                process = subprocess.Popen(command, stdout=out, stderr=out, env=environment, start_new_session=True)
            runs[tool, workload] = process, log
        yield runs
    finally:
        for process, _ in runs.values():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


@pytest.mark.sanitizer
@pytest.mark.parametrize(("tool", "workload"), RUNS)
def test_the_tool_finds_nothing(runs, tool, workload):
    process, log = runs[tool, workload]
    status, text = process.wait(), log.read_text(errors="replace")
    print(text)
    assert status == 0
    assert FINISHED in text
    assert ("(0 errors, 0 warnings)" if tool == "racecheck" else "ERROR SUMMARY: 0 errors") in text


@pytest.mark.parametrize(
    ("names", "left_out", "large_blocks"),
    [(REAL, {"inputs_permute"}, {72, 96}), (TINY, {"inputs_hadamard", "inputs_permute", "gemm_splitk_reduce"}, set())],
)
def test_a_workload_reaches_every_kernel_and_route(names, left_out, large_blocks, monkeypatch):
    monkeypatch.setattr(WeightLoader, "run", lambda *arguments: None)
    monkeypatch.setattr(backend, "read_accepted", lambda results, width: [[0]] * (len(results) // width))
    devices = [device for name in names for device in WORKLOADS[name].run(lambda: DryDevice(H100))]
    kernels = {kernel for device in devices for kernel in device.launched}
    assert {kernel.name for kernel in kernels} == set(FILES) - {"weights_pack", "memory_read"} - FP4_ROUTE - left_out
    projections = [dict(kernel.parameters) for kernel in kernels if kernel.name == "gemm_mma"]
    assert {each["TILE_M"] for each in projections} == {1, 8, 16, 24, 32, 40, 48, 56, 64, *large_blocks}
    assert any(each["SPLIT_K"] > 1 for each in projections)
    assert len({dict(kernel.parameters)["KV"] for kernel in kernels if "attention_flash" in kernel.name}) == 3
    assert all((device.gemms or "gemm_wgmma" in device.names) and device.replays for device in devices[:2])
    assert any(device.gemms for device in devices)

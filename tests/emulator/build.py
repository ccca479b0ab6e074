"""Builds the runtime and the kernels as shared libraries, in a cache that test processes share."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import pytest

from ninfer_cli.gpu.compile.nvrtc import SourceTree
from ninfer_cli.gpu.device import Kernel
from tests.emulator.errors import EmulatorError

FOLDER = Path(__file__).parent
CACHE = Path(os.environ.get("NINFER_EMULATOR_CACHE") or FOLDER.parents[1] / ".pytest_cache" / "emulator").absolute()
COMPILER = shlex.split(os.environ.get("CXX") or "c++")

_COMMON_FLAGS = (
    *("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-plt", "-fno-exceptions", "-fno-rtti"),
    *("-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off"),
    # Hardening that distributions turn on aborts on a switch of stacks.
    *("-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-stack-protector"),
)
_RUNTIME_FLAGS = ("-O3", "-Wall", "-Wextra", "-fno-semantic-interposition")
_KERNEL_FLAGS = (
    *("-O1", "-nostdlib", "-fvisibility=hidden", "-fwrapv", "-fno-asynchronous-unwind-tables"),
    *("-Werror=return-type", "-fsanitize=alignment,bounds,shift-exponent", "-fno-sanitize-recover=all"),
    "-Werror=pedantic",  # NVRTC refuses the host compiler's extensions, such as arrays of no elements
)


def build_runtime() -> Path:
    source = "".join(f'#include "{path.name}"\n' for path in sorted((FOLDER / "runtime").glob("*.cpp")))
    return _build("runtime", source, [FOLDER / "runtime", FOLDER / "include"], _RUNTIME_FLAGS)


def build_kernel(kernel: Kernel, folders: Sequence[Path]) -> Path:
    source = f'{kernel.source()}#include "entry.h"\nEMULATOR_ENTRY({kernel.name})\n'
    return _build(kernel.name, source, [FOLDER / "include", *folders], _KERNEL_FLAGS)


@cache
def _compiler_version() -> str:
    if not os.environ.get("CXX") and shutil.which(COMPILER[0]) is None:
        pytest.skip("the kernel emulator needs a C++ compiler; install g++ or set CXX")
    try:
        return subprocess.run([*COMPILER, "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise EmulatorError(f"the emulator needs a C++ compiler; install g++ or set CXX ({error})") from None


def _build(name: str, source: str, folders: Sequence[Path], flags: Sequence[str]) -> Path:
    command = [*COMPILER, *_COMMON_FLAGS, *flags, "-x", "c++", "-", "-lgcc"]
    inputs = repr((SourceTree(folders).digest(source), command, _compiler_version(), os.uname().machine))
    library = CACHE / f"{name}-{hashlib.sha256(inputs.encode()).hexdigest()[:24]}.so"
    if library.exists():
        return library
    CACHE.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")
            command += [f"-I{folder.absolute()}" for folder in folders]
            command += ["-o", str(partial)]
            result = subprocess.run(command, input=source, capture_output=True, text=True, cwd=CACHE)
            if result.returncode != 0:
                raise EmulatorError(f"{name} does not compile:\n{result.stderr}\n{source}")
            partial.replace(library)
    return library

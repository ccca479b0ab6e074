"""Compiles a kernel to a cubin with NVRTC, which needs no GPU."""

import ctypes
import hashlib
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ninfer_cli.base.errors import NoGpuError
from ninfer_cli.gpu.compile.toolchain import INSTALL_HINT, check_compiler
from ninfer_cli.gpu.device import KERNEL_FOLDER, Kernel
from ninfer_cli.gpu.tiers import TIERS, architecture, nearest_tier

if TYPE_CHECKING:
    from importlib.metadata import Distribution

INCLUDE_PATH = (KERNEL_FOLDER,)
"""The folders that are searched for sources. That of the tier's primitives is added."""

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)"', re.MULTILINE)
_LIBRARY = re.compile(r"libnvrtc(-builtins)?\.so[.\d]+|nvrtc(-builtins)?64[_\d]+\.dll")


class CompileError(Exception):
    """A kernel did not compile, which is a bug and not the user's doing. The message holds the compiler's log."""


class Compiled(NamedTuple):
    cubin: bytes
    log: str
    """The compiler's messages, with ptxas' counts of registers and spills."""


def primitives_folder(tier: int) -> Path:
    return KERNEL_FOLDER / "arch" / TIERS[tier].primitives


def compiler_options(capability: int, tier: int) -> tuple[str, ...]:
    """Return all options but the include path. Arithmetic is IEEE: no flush-to-zero and no fast-math."""
    return (
        f"--gpu-architecture={architecture(capability)}",
        f"-DTIER_PDL={int(TIERS[tier].pdl)}",
        "-std=c++17",
        "-default-device",
        "--ftz=false",
        "--ptxas-options=--verbose",
        "--no-cache",  # a hit in the driver's cache has no log of registers
    )


@cache
def compiler_version() -> str:
    """Return the version of NVRTC's wheel. The library is loaded and asked only if there is no wheel."""
    wheel = _wheel()
    return wheel.version if wheel else ".".join(map(str, _checked(_nvrtc().nvrtcVersion())))


def check_target(capability: int) -> None:
    """Raise `NoGpuError` unless kernels can be compiled for this compute capability."""
    nearest_tier(capability)
    check_compiler(capability, compiler_version())
    (targets,) = _checked(_nvrtc().nvrtcGetSupportedArchs())
    if capability not in targets:
        raise NoGpuError(f"NVRTC {compiler_version()} cannot compile for sm_{capability}; install a newer one")


def compile_kernel(
    kernel: Kernel,
    capability: int,
    include_path: Sequence[Path] = INCLUDE_PATH,
    tier: int | None = None,
) -> Compiled:
    """Compile a kernel. `tier` picks the primitives, and is by default the nearest to `capability`."""
    check_target(capability)
    nvrtc = _nvrtc()
    tier = tier or nearest_tier(capability)
    folders = (*include_path, primitives_folder(tier))
    options = [*compiler_options(capability, tier), *(f"--include-path={folder}" for folder in folders)]
    # Headers are first sought beside the source, which for a bare name would be in the working folder.
    name = os.fsencode(include_path[0] / "parameters.cu")
    (program,) = _checked(nvrtc.nvrtcCreateProgram(kernel.source().encode(), name, 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [os.fsencode(option) for option in options])
        log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"{kernel} does not compile for sm_{capability} ({status.name}):\n{text}")
        if f"Compiling entry function '{kernel.name}'" not in text:
            raise CompileError(f'the source defines no extern "C" kernel called {kernel.name}:\n{text}')
        return Compiled(_output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _wheel() -> "Distribution | None":
    """NVRTC's wheel for the version of CUDA that cuda-bindings is for."""
    from importlib.metadata import PackageNotFoundError, distribution, version

    try:
        return distribution(
            "nvidia-cuda-nvrtc-cu12" if version("cuda-bindings").startswith("12.") else "nvidia-cuda-nvrtc"
        )
    except PackageNotFoundError:
        return None


@cache
def _load_from_wheel() -> None:
    """Load the matching wheel's NVRTC first. The bindings would otherwise pick the newest of any wheel."""
    wheel = _wheel()
    for file in (wheel and wheel.files) or ():
        if _LIBRARY.fullmatch(file.name):
            ctypes.CDLL(str(file.locate()))


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        _load_from_wheel()
        nvrtc.nvrtcVersion()  # fails if there is no library
    except (ImportError, OSError, RuntimeError) as error:
        raise NoGpuError(f"the CUDA compiler NVRTC is missing; {INSTALL_HINT}") from error
    return nvrtc


def _checked(result: Sequence[Any]) -> list[Any]:
    """Check the status in a binding's result, and return the values after it."""
    status, *values = result
    if status != 0:
        raise CompileError(f"NVRTC failed with {status.name}")
    return values


def _output(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    (size,) = _checked(get_size(program))
    buffer = bytearray(size)
    _checked(get_bytes(program, buffer))
    return bytes(buffer)


class SourceTree:
    """Hashes sources with all that they include. Each file is read once, so later edits are not seen."""

    def __init__(self, include_path: Sequence[Path]) -> None:
        self._include_path = tuple(str(folder) for folder in include_path)
        self._files: dict[str, tuple[bytes, list[str]]] = {}
        self._found: dict[tuple[str, tuple[str, ...]], str | None] = {}

    def digest(self, source: str) -> str:
        """Hash a source and its includes by their contents, so that the install path does not matter."""
        digest = hashlib.sha256(source.encode())
        paths = self._includes(source.encode(), self._include_path)
        for path in paths:  # grows as it is walked
            file_digest, includes = self._read(path)
            digest.update(file_digest)
            paths.extend(include for include in includes if include not in paths)
        return digest.hexdigest()

    def _read(self, path: str) -> tuple[bytes, list[str]]:
        if path not in self._files:
            text = Path(path).read_bytes()
            folders = (os.path.dirname(path), *self._include_path)
            self._files[path] = hashlib.sha256(text).digest(), self._includes(text, folders)
        return self._files[path]

    def _includes(self, text: bytes, folders: tuple[str, ...]) -> list[str]:
        """Find the included files, even under a false `#if`. Missing ones are left for the compiler to report."""
        paths = (self._find(os.fsdecode(name), folders) for name in _INCLUDE.findall(text))
        return [path for path in paths if path is not None]

    def _find(self, name: str, folders: tuple[str, ...]) -> str | None:
        if (name, folders) not in self._found:
            candidates = (os.path.normpath(os.path.join(folder, name)) for folder in folders)
            self._found[name, folders] = next(filter(os.path.isfile, candidates), None)
        return self._found[name, folders]

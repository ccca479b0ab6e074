"""Loads a built kernel and runs it."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ninfer_cli.gpu.device import Argument, Grid, Kernel, Pointer
from tests.emulator.build import build_kernel, build_runtime
from tests.emulator.errors import EmulatorError

_KIND_NAMES = {"P": "a Pointer", "i": "an int", "f": "a float"}
_SLOT_FORMATS = {"P": "Q", "i": "i4x", "f": "f4x"}
_INT_RANGE = range(-(1 << 31), 1 << 31)

# The runtime keeps the running block in global variables.
_RUNNING = threading.Lock()


class _Launch(ctypes.Structure):
    """`Launch` of runtime/block.h."""

    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        ("shared", ctypes.c_void_p),
        ("shared_bytes", ctypes.c_uint32),
        ("threads", ctypes.c_uint32),
        ("grid", ctypes.c_uint32 * 3),
        ("backwards", ctypes.c_uint32),
    )


@cache
def runtime() -> ctypes.CDLL:
    """The runtime library. Its symbols are global, which is how kernels find them."""
    library = ctypes.CDLL(str(build_runtime()), ctypes.RTLD_GLOBAL)
    library.emulator_launch.restype = ctypes.c_char_p
    library.emulator_find_overwritten.restype = ctypes.c_void_p
    library.emulator_find_overwritten.argtypes = (ctypes.c_void_p, ctypes.c_int)
    return library


def _kind(argument: object) -> str | None:
    if isinstance(argument, Pointer):
        return "P"
    if isinstance(argument, int):
        return "i" if int(argument) in _INT_RANGE else None
    return "f" if isinstance(argument, float) else None


class Program:
    """One specialisation of a kernel."""

    def __init__(self, kernel: Kernel, folders: Sequence[Path]) -> None:
        path = build_kernel(kernel, folders)
        self._kernel = kernel
        self._runtime = runtime()
        library = ctypes.CDLL(str(path))
        library.emulator_signature.restype = ctypes.c_char_p
        self._kinds = library.emulator_signature().decode()
        self._slots = struct.Struct("=" + "".join(_SLOT_FORMATS[kind] for kind in self._kinds))
        self._entry = ctypes.cast(library.emulator_entry, ctypes.c_void_p)

    def pack(self, arguments: Sequence[Argument]) -> bytes:
        """The arguments as the kernel takes them, if they are what it declares."""
        name = self._kernel.name
        if len(arguments) != len(self._kinds):
            raise EmulatorError(f"{name} takes {len(self._kinds)} arguments, not {len(arguments)}")
        for index, (kind, argument) in enumerate(zip(self._kinds, arguments, strict=True)):
            if _kind(argument) != kind:
                given = f"{type(argument).__name__} {argument}"
                raise EmulatorError(f"argument {index} of {name} must be {_KIND_NAMES[kind]}, not {given}")
        return self._slots.pack(*arguments)

    def run(self, grid: Grid, arguments: bytes, shared: Pointer, backwards: bool) -> str | None:
        """Run a whole grid. The result describes the first mistake, if there is one."""
        kernel = self._kernel
        launch = _Launch(self._entry, arguments, shared, kernel.shared_bytes, kernel.threads, tuple(grid), backwards)
        with _RUNNING:
            mistake = self._runtime.emulator_launch(ctypes.byref(launch))
        return None if mistake is None else mistake.decode(errors="replace")


@cache
def load_program(kernel: Kernel, folders: tuple[Path, ...]) -> Program:
    """A process reads a kernel's sources once, however many devices run it."""
    return Program(kernel, folders)

"""Device memory on the host, laid out so that stray accesses show."""

import ctypes
import mmap

import numpy as np

from ninfer_cli.gpu.device import Bytes, Pointer
from tests.emulator.errors import EmulatorError
from tests.emulator.program import runtime

POISON = 0xFF
ALIGNMENT = 256
GUARD_BYTES = 1 << 20
_NO_ACCESS = 0

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Region:
    """Poisoned memory between two guards, as close to the second as its alignment allows.

    Touching a guard faults. The margins that are left between the guards and the data read as poison.
    """

    def __init__(self, name: str, size: int) -> None:
        padded = round_up(size, ALIGNMENT)
        pages = round_up(padded, mmap.PAGESIZE)
        mapping = np.frombuffer(mmap.mmap(-1, pages + 2 * GUARD_BYTES, flags=mmap.MAP_PRIVATE), np.uint8)
        for guard in (0, GUARD_BYTES + pages):
            if _mprotect(mapping.ctypes.data + guard, GUARD_BYTES, _NO_ACCESS) != 0:
                raise OSError(ctypes.get_errno(), "cannot protect a guard page")
        body = mapping[GUARD_BYTES:-GUARD_BYTES]
        body.fill(POISON)
        self.name = name
        self.data: Bytes = body[pages - padded :][:size]
        self.start = Pointer(mapping.ctypes.data + GUARD_BYTES + pages - padded)
        before = min(pages - padded, ALIGNMENT)
        self.margins = [(self.start - before, before), (self.start + size, padded - size)]


class Memory:
    """The regions of one device."""

    def __init__(self) -> None:
        self._regions: list[Region] = []
        self._margins = np.empty((0, 2), np.uint64)

    def add(self, name: str, size: int) -> Pointer:
        region = Region(name, size)
        self._regions.append(region)
        self._margins = np.concatenate([self._margins, np.array(region.margins, np.uint64)])
        return region.start

    def view(self, start: Pointer, size: int) -> Bytes:
        """The bytes of a range, which must lie within one region."""
        for region in self._regions:
            offset = start - region.start
            if 0 <= offset <= offset + size <= region.data.size:
                return region.data[offset : offset + size]
        raise EmulatorError(f"the {size} bytes at {self.describe(start)} are not within one allocation")

    def describe(self, address: int) -> str:
        """An address, and its place in the region that it is in or next to."""
        for region in self._regions:
            offset = address - region.start
            if -GUARD_BYTES <= offset < region.data.size + GUARD_BYTES:
                return f"{address:#x} (offset {offset} of {region.name}, which has {region.data.size} bytes)"
        return f"{address:#x}"

    def find_stray_write(self) -> int | None:
        """An address in a margin that has been written to."""
        return runtime().emulator_find_overwritten(self._margins.ctypes.data, len(self._margins))

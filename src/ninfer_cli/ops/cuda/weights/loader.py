"""Brings matrices to the GPU: threads read rows into host memory while the GPU copies and repacks earlier ones."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

from ninfer_cli.artifact.quant.formats import round_up
from ninfer_cli.base.progress import Progress
from ninfer_cli.gpu.device import Bytes, Device, Kernel, Pointer, host_buffer, host_bytes
from ninfer_cli.ops.cuda.runtime.workspace import ALIGNMENT, WARP, ceil_div
from ninfer_cli.ops.cuda.weights.decoders import DECODERS, HEADER_BYTES
from ninfer_cli.ops.cuda.weights.layout import SIDE_ROWS, Matrix, PackedRows, staged_bytes

BLOCK_BYTES = 8 << 20
"""The bytes that one thread reads at a time."""
BLOCK_STRIPS = 1 << 15
"""This keeps the grid within CUDA's limit when rows are short."""
READERS = 8
COPIES_IN_FLIGHT = 4
PACK_WARPS = 8
PLANES = 3
PHASE = "Loading weights"


@dataclass(frozen=True)
class _Block:
    """Whole strips of a matrix that are read, copied and repacked together."""

    matrix: Matrix
    offset: int
    piece: PackedRows
    first_row: int
    rows: int

    @property
    def strips(self) -> int:
        return ceil_div(self.rows, self.piece.strip_rows)

    @property
    def source_bytes(self) -> int:
        return round_up(staged_bytes(self.piece.format, self.rows, self.matrix.shape.columns), ALIGNMENT)

    @property
    def size(self) -> int:
        return len(self.piece.sources) * self.source_bytes

    @property
    def packed_bytes(self) -> int:
        return self.strips * self.matrix.shape.strip_bytes(self.piece.format)

    @property
    def kernel(self) -> Kernel:
        return Kernel.of(
            "weights/pack",
            PACK_WARPS * WARP,
            Format=DECODERS[self.piece.format],
            STRIP_BYTES=self.matrix.shape.strip_bytes(self.piece.format),
            HEADER_BYTES=HEADER_BYTES.get(self.piece.format, 0),
            COLUMNS=self.matrix.shape.columns,
            SIDE_RUN=0 if len(self.piece.sources) == 2 else self.piece.side_run,
        )

    def read(self, out: Bytes) -> list[int]:
        """Returns the offsets of the planes of a tile's top, then of its bottom."""
        sides = []
        for index, source in enumerate(self.piece.sources):
            start = index * self.source_bytes
            planes = source.read(self.first_row, self.rows, out[start : start + self.source_bytes])
            sides.append([start + offset for offset in (*planes, 0, 0)[:PLANES]])
        return sides[0] + sides[-1]


class WeightLoader:
    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self._blocks = [block for matrix in matrices for block in _blocks(matrix)]
        self._read_bytes = max(block.size for block in self._blocks)
        self.staging_bytes = max(block.size + block.packed_bytes for block in self._blocks)

    @cached_property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(block.kernel for block in self._blocks))

    def run(self, device: Device, staging: Pointer, progress: Progress) -> None:
        """`staging` is device memory of `staging_bytes`, free to be overwritten."""
        total, done = sum(block.size for block in self._blocks), 0
        progress(PHASE, 0, total, "B")
        count = min(READERS + COPIES_IN_FLIGHT, len(self._blocks))
        idle = deque(host_buffer(device, count * self._read_bytes).reshape(count, -1))
        unread = deque(self._blocks)
        reading: deque[tuple[_Block, Bytes, Future[list[int]]]] = deque()
        copying: deque[tuple[Bytes, Callable[[], None]]] = deque()
        try:
            with ThreadPoolExecutor(READERS, "reader") as readers:
                while unread or reading:
                    while unread and idle:
                        block, host = unread.popleft(), idle.popleft()
                        reading.append((block, host, readers.submit(block.read, host)))
                    block, host, planes = reading.popleft()
                    _pack(device, block, host, staging, planes.result())
                    copying.append((host, device.mark()))
                    if len(copying) >= COPIES_IN_FLIGHT:
                        host, wait = copying.popleft()
                        wait()
                        idle.append(host)
                    done += block.size
                    progress(PHASE, done, total, "B")
        finally:
            device.mark()()  # the host memory must outlive the copies


def _pack(device: Device, block: _Block, host: Bytes, staging: Pointer, planes: list[int]) -> None:
    device.upload(staging, host[: block.size])
    grid = (ceil_div(block.matrix.shape.strip_tiles, PACK_WARPS), block.strips, 1)
    target, mapped = block.matrix.buffer.pointer + block.offset, block.matrix.buffer.mapped
    packed = staging + block.size if mapped else target  # The kernel's small stores would use the link badly.
    device.launch(block.kernel, grid, (packed, block.rows, *(staging + plane for plane in planes)), pdl=False)
    if mapped:
        device.download(host_bytes(target, block.packed_bytes), packed)


def _blocks(matrix: Matrix) -> Iterator[_Block]:
    offset = 0
    for piece in matrix.pieces:
        strip_bytes = matrix.shape.strip_bytes(piece.format)
        step = round_up(min(max(BLOCK_BYTES // strip_bytes, 1), BLOCK_STRIPS), piece.side_run // SIDE_ROWS)
        for strip in range(0, piece.strips, step):
            first_row = strip * piece.strip_rows
            rows = min(step * piece.strip_rows, piece.sources[0].count - first_row)
            yield _Block(matrix, offset + strip * strip_bytes, piece, first_row, rows)
        offset += piece.strips * strip_bytes

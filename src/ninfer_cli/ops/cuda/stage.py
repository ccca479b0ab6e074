"""A pipeline stage: some of a model's layers on one `Device`, with their caches and graphs."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import inf
from typing import NamedTuple, TypeVar

from ninfer_cli.artifact.quant.formats import round_up
from ninfer_cli.base.progress import Progress
from ninfer_cli.gpu.device import Device, Pointer
from ninfer_cli.ops.backend import Model
from ninfer_cli.ops.batch import Batch
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.delta import DeltaCommitter, deferring_spans
from ninfer_cli.ops.cuda.gemm.launch import Hidden
from ninfer_cli.ops.cuda.ops import CudaOps
from ninfer_cli.ops.cuda.runtime.copier import COPY_KERNEL, PageCopier
from ninfer_cli.ops.cuda.runtime.deferral import PendingUpdates, max_pending
from ninfer_cli.ops.cuda.runtime.dispatch import DispatchTable
from ninfer_cli.ops.cuda.runtime.graphs import Graphs
from ninfer_cli.ops.cuda.runtime.inputs import Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.link import Link
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.staging import PinnedStaging
from ninfer_cli.ops.cuda.runtime.workspace import ALIGNMENT, BF16_BYTES, FP32_BYTES, Buffer, Rows, Workspace, ceil_div
from ninfer_cli.ops.cuda.weights.layout import TILE_ROWS
from ninfer_cli.ops.cuda.weights.loader import WeightLoader
from ninfer_cli.ops.stale_bytes import Region

Result = TypeVar("Result")


class StageDevice(NamedTuple):
    device: Device
    layers: int = 0
    """The stage's share of the model's layers. A lone stage has them all, whatever this says."""
    gpu: Hashable = 0
    """Stages with the same value share one GPU's memory."""
    table: DispatchTable | None = None
    kernel_wait: float = inf
    """The most seconds that a start waits for kernels to compile, once the weights are loaded."""


class Stage:
    """The model declares its layers on `ops`. Then the backend calls `adopt`, makes its dry runs and calls `start`."""

    def __init__(self, own: StageDevice, following: Device, config: BackendConfig, graphs: bool) -> None:
        self.device, self.gpu, self._kernel_wait = own.device, own.gpu, own.kernel_wait
        self.ops = CudaOps(own.device, config, own.table)
        self.workspace = self.ops.workspace
        self.graphs = Graphs(self.workspace) if graphs else None
        self.link = Link(own.device, following)
        self._pending = PendingUpdates(max_pending(config))

    def adopt(self, model: Model) -> None:
        self.model = model
        self._loader = WeightLoader(list(self.ops.matrices.values()))
        self.committer = DeltaCommitter(self.workspace, self.ops.delta_layers)
        with self.workspace.dry_run():
            self._load_buffer()
            PinnedStaging.buffers(self.workspace)
            self.committer.dry_run()

    def start(self, pages: int, progress: Progress, host_pages: int) -> None:
        self.workspace.allocate(pages)
        self.staging = PinnedStaging(self.workspace)
        kernels = [*self._loader.kernels, COPY_KERNEL, *self.workspace.kernels_by_need]
        self.device.load(kernels, progress, seconds=0)  # They compile while the weights load.
        self.committer.start()
        with ThreadPoolExecutor(1, "host-cache") as pool:  # Pinning it takes about as long as loading the weights.
            copier = pool.submit(PageCopier, self.workspace, self.staging, pages, host_pages)
            self._loader.run(self.device, self._load_buffer(), progress)
        self.copier = copier.result()
        self.device.load(kernels, progress, self._kernel_wait)
        self.link.start()

    def send(self, batch: Batch, shape: PassShape, targets: Sequence[int] = ()) -> Inputs:
        """Upload a pass's inputs, and bring up to date the states that it reads without their pending updates."""
        commits, deferrals = self._pending.plan(batch, deferring_spans(self.workspace.config, shape), shape.verifies)
        self.committer.commit(self.staging, commits)
        return self.staging.send(batch, shape, targets, deferrals)

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        self.committer.commit(self.staging, self._pending.flush([slot]))
        self.copier.save_state(slot, pages)

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        self._pending.discard(slot)
        self.copier.load_state(slot, pages)

    def forward(self, inputs: Inputs, arrived: Hidden | None) -> Hidden:
        """Launch the layers, on the residual stream that has `arrived` from the stage before, if there is one."""
        if arrived is not None:
            self.workspace.forbid_pdl()
        with self.ops.forward(inputs.shape):
            hidden: Hidden = self.model.forward(inputs, arrived)
        return hidden

    def run(self, key: Hashable, launches: Callable[[], Result], replayable: bool = True) -> Result:
        """Call `launches`, or replay the CUDA graph that was captured under `key`."""
        return self.graphs.run(key, launches) if replayable and self.graphs else launches()

    def hand_to(self, receiver: "Stage", hidden: Hidden) -> Hidden:
        """Copy the residual stream to the next stage exactly as it is, so that a split changes no bit of a result."""
        tokens, width = hidden.normed.tokens, hidden.normed.width
        parts = {
            Scratch.RESIDUAL: Buffer(tokens * width * FP32_BYTES, hidden.residual),
            Scratch.NORMED: Buffer(tokens * width * BF16_BYTES, hidden.normed.pointer),
        }
        if hidden.squares is not None:
            parts[Scratch.SQUARES] = Buffer(tokens * (width // TILE_ROWS) * FP32_BYTES, hidden.squares)
        if size := tokens * self.model.feature_width * BF16_BYTES:
            parts[Scratch.FEATURES] = Buffer(size, self.workspace.scratch(Scratch.FEATURES, size))
        targets = {name: receiver.workspace.scratch(name, part.size) for name, part in parts.items()}
        if self.workspace.in_dry_run:
            self.link.reserve(list(parts.values()))
        else:
            self.link.carry(list(parts.values()), list(targets.values()))
        normed = Rows(targets[Scratch.NORMED], tokens, width, width)
        return Hidden(targets[Scratch.RESIDUAL], receiver.model.input_norm, normed, targets.get(Scratch.SQUARES))

    def close(self) -> None:
        self.device.close()
        if self.graphs:
            self.graphs.clear()

    def _load_buffer(self) -> Pointer:
        return self.workspace.scratch(Scratch.LINEAR_OUTPUT, self._loader.staging_bytes)


def reserve_snapshot_pages(workspaces: Sequence[Workspace]) -> int:
    """Return the pages that a snapshot takes, when each stage keeps its part of it in its own part of the pages.

    A stage that has state but no attention layer is given page memory for this alone.
    """
    sizes = [(each, each.state_bytes // each.config.slots) for each in workspaces]
    count = max((ceil_div(state, each.page_bytes) for each, state in sizes if each.page_bytes), default=None)
    if count is None:
        return 0
    count = max(count, ceil_div(sum(state for _, state in sizes), sum(each.page_bytes for each in workspaces)))
    for each, state in sizes:
        if state and not each.page_bytes:
            each.pages(Region(round_up(ceil_div(state, count), ALIGNMENT), reach=0))
    return count

"""Layers of a model on one `Device`, with their caches. A backend is this and a head."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from ninfer_cli.base.progress import Progress
from ninfer_cli.gpu.device import Bytes, Device, Pointer
from ninfer_cli.ops.backend import MemoryPlan, Model, Residency, Tower
from ninfer_cli.ops.batch import Batch
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.delta import DeltaCommitter
from ninfer_cli.ops.cuda.draft.ops import CudaDraftOps
from ninfer_cli.ops.cuda.gemm.launch import Hidden
from ninfer_cli.ops.cuda.runtime import copier
from ninfer_cli.ops.cuda.runtime.dispatch import DispatchTable
from ninfer_cli.ops.cuda.runtime.graphs import Graphs
from ninfer_cli.ops.cuda.runtime.inputs import Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.staging import PinnedStaging
from ninfer_cli.ops.cuda.vision import CudaTower
from ninfer_cli.ops.cuda.weights.loader import WeightLoader
from ninfer_cli.ops.stale_bytes import clear_stale
from ninfer_cli.ops.vision import TowerWeights

Result = TypeVar("Result")


class CudaLayers(CudaDraftOps):
    _model: Model
    _loader: WeightLoader
    _staging: PinnedStaging
    _copier: copier.PageCopier
    _committer: DeltaCommitter

    def __init__(
        self, device: Device, config: BackendConfig, graphs: bool = True, table: DispatchTable | None = None
    ) -> None:
        super().__init__(device, config, table)
        self._graphs = Graphs(self.workspace) if graphs else None

    @property
    def memory(self) -> MemoryPlan:
        workspace = self.workspace
        return MemoryPlan(
            weights=workspace.weight_bytes,
            state=workspace.state_bytes,
            scratch=workspace.scratch_bytes,
            page=workspace.page_bytes,
            free=self.device.free_bytes(),
        )

    def adopt(self, model: Model) -> None:
        """Once everything is declared, and before its passes are rehearsed."""
        self._model = model
        self._loader = WeightLoader(list(self._matrices.values()))
        self._committer = DeltaCommitter(self.workspace, self._delta_layers)
        with self.workspace.dry_run():
            self._load_buffer()
            PinnedStaging.buffers(self.workspace)
            self._committer.dry_run()

    def tower(self, weights: TowerWeights, max_tokens: int, residency: Residency = Residency.DEVICE) -> Tower:
        return CudaTower(self.workspace, weights, max_tokens, residency)

    def start(self, pages: int, progress: Progress, host_pages: int = 0) -> None:
        self.workspace.allocate(pages)
        self._staging = PinnedStaging(self.workspace)
        self.device.load([*self.workspace.kernels, *self._loader.kernels, copier.KERNEL], progress)
        self._copier = copier.PageCopier(self.workspace, self._staging, pages, host_pages)
        self._committer.start()
        self._loader.run(self.device, self._load_buffer(), progress)

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._copier.copy_pages(sources, targets)

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        self._copier.save_state(slot, pages)

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        self._copier.load_state(slot, pages)

    def host_page(self, page: int) -> Sequence[Bytes]:
        return [self._copier.host_page(page)]

    def clear_stale_kv(self, page: int, tokens: int) -> None:
        clear_stale([self._copier.host_page(page)], self.workspace.page_regions, tokens)

    def clear_stale_state(self, page: int, index: int, length: int) -> None:
        clear_stale([self._copier.host_page(page)], self.workspace.state_regions, length, index)

    def mark(self) -> Callable[[], None]:
        return self.device.mark()

    def commit_rows(self, commits: Sequence[tuple[int, int, int]]) -> None:
        """Each is a slot, the first row of its span in the latest verifying pass, and the tokens to keep."""
        self._committer.commit(self._staging, commits)

    def close(self) -> None:
        self.device.close()
        if self._graphs is not None:
            self._graphs.clear()

    def _arrival(self, batch: Batch, shape: PassShape) -> Hidden | None:
        """Queue the pass on the stages before this one, if there are any, and bring their stream here."""
        return None

    def _forward(self, batch: Batch, inputs: Pointer, shape: PassShape, arrived: Hidden | None) -> Hidden:
        self._inputs = Inputs.at(inputs, shape)
        if arrived is not None:
            self.workspace.forbid_pdl()
        hidden: Hidden = self._model.forward(batch, arrived)
        return hidden

    def _load_buffer(self) -> Pointer:
        return self.workspace.scratch(Scratch.LINEAR_OUTPUT, self._loader.staging_bytes)

    def _run(self, key: Hashable, launches: Callable[[], Result], replayable: bool = True) -> Result:
        return self._graphs.run(key, launches) if replayable and self._graphs is not None else launches()

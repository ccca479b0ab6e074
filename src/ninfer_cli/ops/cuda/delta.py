"""Launches Gated DeltaNet: one fused step for decoding and verifying, and a chunked scan for prefill."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import NULL, Card, Kernel, Pointer
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.gemm.tiling import BLOCK_OVERHEAD_BYTES
from ninfer_cli.ops.cuda.runtime.deferral import MIN_SPANS, max_pending
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET, Dispatcher
from ninfer_cli.ops.cuda.runtime.inputs import SPAN, Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.staging import PinnedStaging
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, VECTOR, WARP, Rows, Workspace, ceil_div
from ninfer_cli.ops.protocol import DeltaNet
from ninfer_cli.ops.stale_bytes import Region

HEAD_SIZE = 128
CHUNK = 32
MAX_TAPS = 8
MAX_GROUP = 8
THREADS = 256
WARP_VALUES = 16
SCAN_CONFIGS = ((4, 4), (4, 3), (4, 2), (8, 2), (8, 3), (2, 3), (2, 2))
"""Each config is (warps, pipeline stages). The first that fits the card is the default."""
PREPARE_PART_THREADS = 2 * WARP


def _chunk_bytes(width: int) -> int:
    """Return the shared memory of a chunk's padded rows."""
    return CHUNK * (width + VECTOR) * BF16_BYTES


UPDATE_BYTES = (2 * HEAD_SIZE + 4) * FP32_BYTES
STEP_SHARED_BYTES = (5 * HEAD_SIZE + 4) * FP32_BYTES
HEAD_STATE_BYTES = HEAD_SIZE * HEAD_SIZE * FP32_BYTES
STEP_BLOCKS_PER_SM = 2
POINTER_BYTES = 8
FP16_BYTES = 2
PREPARE_SHARED_BYTES = 2 * _chunk_bytes(HEAD_SIZE) + 2 * CHUNK * (CHUNK + 4) * FP32_BYTES
CHUNK_FACTORS_BYTES = 3 * _chunk_bytes(CHUNK) + 2 * CHUNK * FP32_BYTES


def deferring_spans(config: BackendConfig, shape: PassShape) -> int:
    """How many of a pass's first spans take the step that may leave its update pending."""
    return shape.steps if shape.steps >= MIN_SPANS and max_pending(config) else 0


@dataclass(frozen=True)
class ScanOperation:
    """An `Operation` whose buckets count spans."""

    key_heads: int
    value_heads: int
    taps: int
    state_fp16: bool = False
    tiled: bool = False
    buckets = (LAST_BUCKET,)

    @property
    def key(self) -> str:
        return f"delta/prefill/{self.key_heads}x{self.value_heads}"

    @property
    def sizes(self) -> dict[str, int]:
        return {"KEY_HEADS": self.key_heads, "VALUE_HEADS": self.value_heads, "TAPS": self.taps}

    def candidates(self, card: Card, bucket: int) -> dict[str, Kernel]:
        kernels, switches = {}, {"HALF_STATE": self.state_fp16, "TILED": self.tiled}
        for warps, stages in SCAN_CONFIGS:
            stage_bytes = 2 * _chunk_bytes(HEAD_SIZE) + _chunk_bytes(warps * WARP_VALUES) + CHUNK_FACTORS_BYTES
            shared_bytes = stages * stage_bytes
            if shared_bytes <= card.block_shared_bytes:
                kernels[f"w{warps}-d{stages}"] = Kernel.of(
                    "delta/scan", warps * WARP, shared_bytes, **self.sizes, **switches, STAGES=stages
                )
        return kernels


class StepKernel(NamedTuple):
    kernel: Kernel
    max_blocks: int | None
    """The largest grid of a persistent kernel."""

    @classmethod
    def of(cls, card: Card, sizes: dict[str, int], tokens: int, pending: int = 0) -> "StepKernel":
        """A deferring step is persistent where each of an SM's blocks has room for a state in shared memory."""
        shared_bytes = tokens * STEP_SHARED_BYTES + max(pending, 1) * UPDATE_BYTES
        room = (card.block_shared_bytes + BLOCK_OVERHEAD_BYTES) // STEP_BLOCKS_PER_SM - BLOCK_OVERHEAD_BYTES
        persistent = pending > 0 and shared_bytes + HEAD_STATE_BYTES <= room
        shared_bytes += HEAD_STATE_BYTES if persistent else VECTOR * BF16_BYTES
        kernel = Kernel.of(
            "delta/step", THREADS, shared_bytes, **sizes, TOKENS=tokens, PENDING=pending, PERSISTENT=persistent
        )
        return cls(kernel, STEP_BLOCKS_PER_SM * card.sm_count if persistent else None)


class DeltaLayer:
    def __init__(self, workspace: Workspace, dispatcher: Dispatcher, spec: DeltaNet, index: int) -> None:
        taps, self._channels = spec.convolution.shape
        sizes_fit = spec.key_size == spec.value_size == HEAD_SIZE
        if not sizes_fit or taps > MAX_TAPS or spec.value_heads > MAX_GROUP * spec.key_heads:
            raise NinferError(
                f"this model's DeltaNet needs --backend cpu; the GPU takes heads of {HEAD_SIZE}, "
                f"at most {MAX_TAPS} taps and at most {MAX_GROUP} value heads to a key head"
            )
        self._workspace = workspace
        self._dispatcher = dispatcher
        self._spec = spec
        state_fp16 = workspace.config.numerics.gdn_state_fp16
        self._scan = ScanOperation(spec.key_heads, spec.value_heads, taps, state_fp16, spec.tiled)
        self._index = index
        self.heads = spec.value_heads
        self._weights = [workspace.constant(values) for values in (spec.convolution, -np.exp(spec.a_log), spec.dt_bias)]
        self._norm = workspace.constant(spec.norm)
        rows = taps + workspace.config.drafts
        self.history = workspace.state(Region(rows * self._channels * BF16_BYTES, rows, reach=taps - 1))
        self.states = workspace.state(
            Region(spec.value_heads * HEAD_SIZE * HEAD_SIZE * (FP16_BYTES if state_fp16 else FP32_BYTES))
        )

        sizes, stateful = self._scan.sizes, {**self._scan.sizes, "HALF_STATE": state_fp16}
        step_sizes = {**stateful, "HISTORY": rows, "TILED": spec.tiled}
        self._step = StepKernel.of(workspace.card, step_sizes, 1)
        self._verify = StepKernel.of(workspace.card, step_sizes, 1 + workspace.config.drafts)
        self._deferring_step = StepKernel.of(workspace.card, step_sizes, 1, max_pending(workspace.config))
        self.commit_kernel = Kernel.of("delta/commit", THREADS, **stateful)
        prepare_threads = (2 + spec.value_heads // spec.key_heads) * PREPARE_PART_THREADS
        self._prepare = Kernel.of("delta/prepare", prepare_threads, PREPARE_SHARED_BYTES, **sizes, HISTORY=rows)
        self._finish = Kernel.of("delta/finish", THREADS, **sizes, TILED=spec.tiled)

    @property
    def updates(self) -> Pointer:
        """The updates that the stored states lack: those of a verifying pass, or else each slot's pending ones."""
        size = _update_rows(self._workspace.config) * self.heads * UPDATE_BYTES
        return self._workspace.scratch(Scratch.DELTA_UPDATES, size, self._index)

    def advance(self, inputs: Inputs, channels: Rows, z: Rows, a: Rows, b: Rows) -> Rows:
        """The inputs are columns of one GEMM's output. Keys and values follow the queries at `channels`."""
        shape = inputs.shape
        output = self._workspace.rows(Scratch.ACTIVATIONS, shape.tokens, z.width)
        stepped = shape.spans if shape.verifies else shape.steps
        if stepped:
            defers = deferring_spans(self._workspace.config, shape)
            kernel, max_blocks = self._verify if shape.verifies else self._deferring_step if defers else self._step
            tasks = stepped * self.heads
            self._workspace.launch(
                kernel,
                (min(tasks, max_blocks or tasks), 1, 1),
                *(inputs.spans, tasks, channels.pointer, z.pointer, a.pointer, b.pointer, z.stride),
                *(buffer.pointer for buffer in self._weights),
                *(self._norm.pointer, self._spec.eps, self.history.pointer, self.states.pointer),
                *(inputs.deferrals, self.updates if shape.verifies or defers else NULL, output.pointer),
            )
        if stepped < shape.spans:
            self._scan_prompts(inputs, channels, z, a, b, output)
        return output

    def _scan_prompts(self, inputs: Inputs, channels: Rows, z: Rows, a: Rows, b: Rows, output: Rows) -> None:
        """Take the spans after the riders through the chunked scan."""
        workspace, spec, shape, riders = self._workspace, self._spec, inputs.shape, inputs.shape.riders
        spans, count = inputs.spans + riders * SPAN.size, shape.spans - riders
        convolved = workspace.rows(Scratch.TRANSIENT, shape.tokens, self._channels).pointer
        chunks = shape.tokens // CHUNK + workspace.config.slots
        factors = workspace.scratch(Scratch.DELTA_FACTORS, chunks * spec.value_heads * CHUNK_FACTORS_BYTES)
        workspace.launch(
            self._prepare,
            (spec.key_heads, ceil_div(shape.longest, CHUNK), count),
            *(spans, channels.pointer, a.pointer, b.pointer, z.stride),
            *(buffer.pointer for buffer in self._weights),
            *(self.history.pointer, convolved, factors),
        )
        scan = self._dispatcher.pick(self._scan, count)
        workspace.launch(
            scan,
            (HEAD_SIZE // (scan.threads // WARP * WARP_VALUES), spec.value_heads, count),
            *(spans, convolved, factors, self.states.pointer, output.pointer),
        )
        workspace.launch(
            self._finish,
            (ceil_div(z.width, THREADS * VECTOR), shape.tokens - riders, 1),
            *(rows.pointer + riders * rows.stride * BF16_BYTES for rows in (output, z)),
            *(z.stride, self._norm.pointer, spec.eps),
        )


def _update_rows(config: BackendConfig) -> int:
    return max(config.verified_tokens, config.slots * max_pending(config))


class DeltaCommitter:
    """Applies recorded updates, accepted or pending, to the stored states of all layers in one launch."""

    def __init__(self, workspace: Workspace, layers: Sequence[DeltaLayer]) -> None:
        self._workspace = workspace
        self._layers = layers if _update_rows(workspace.config) else []

    def dry_run(self) -> None:
        self._addresses()
        self._launch(NULL, 1)

    def start(self) -> None:
        if self._layers:
            table = np.array(self._addresses(), np.int64)
            self._workspace.device.upload(self._table, table.reshape(-1).view(np.uint8))
            self._workspace.device.mark()()

    def commit(self, staging: PinnedStaging, commits: Sequence[tuple[int, int, int]]) -> None:
        """Each commit is (slot, the row of its first update, how many to apply)."""
        if self._layers and commits:
            self._launch(staging.send_list(np.array(commits, np.int32)), len(commits))

    def _addresses(self) -> list[tuple[Pointer, Pointer]]:
        """In a dry run, this reserves each layer's updates."""
        return [(layer.states.pointer, layer.updates) for layer in self._layers]

    @property
    def _table(self) -> Pointer:
        return self._workspace.scratch(Scratch.DELTA_LAYERS, len(self._layers) * 2 * POINTER_BYTES)

    def _launch(self, commits: Pointer, count: int) -> None:
        if self._layers:
            [(kernel, heads)] = {(layer.commit_kernel, layer.heads) for layer in self._layers}
            self._workspace.launch(kernel, (heads, len(self._layers), count), self._table, commits, pdl=False)

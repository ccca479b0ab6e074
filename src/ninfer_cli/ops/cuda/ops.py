"""`Ops` on one `Device`."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.gpu.device import Device, Kernel, Pointer
from ninfer_cli.ops.backend import Residency
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.attention.latent import LatentLayer
from ninfer_cli.ops.cuda.attention.launch import MAX_HEAD_SIZE, AttentionLayer
from ninfer_cli.ops.cuda.attention.wide import WideLayer
from ninfer_cli.ops.cuda.delta import DeltaLayer
from ninfer_cli.ops.cuda.gemm.configs.large_m import MEDIUM_TILE_M
from ninfer_cli.ops.cuda.gemm.configs.small_m import MAX_SMALL_M
from ninfer_cli.ops.cuda.gemm.epilogues import AnyMatrix, FinishedMatrix, Finisher, Norm
from ninfer_cli.ops.cuda.gemm.fp4 import has_fp4, suits_fp4
from ninfer_cli.ops.cuda.gemm.launch import THREADS, GemmLauncher, Hidden
from ninfer_cli.ops.cuda.gemm.tiling import MIN_CODE_BITS, main_segment
from ninfer_cli.ops.cuda.gemm.transforms import unify_transforms
from ninfer_cli.ops.cuda.moe.branches import BranchedMoe
from ninfer_cli.ops.cuda.moe.launch import ExpertWeights, MoeLayer, MoeWeights, SharedWeights
from ninfer_cli.ops.cuda.offload.expert_cache import ExpertCache
from ninfer_cli.ops.cuda.offload.streaming import MatrixStreamer
from ninfer_cli.ops.cuda.runtime.dispatch import Dispatcher, DispatchTable
from ninfer_cli.ops.cuda.runtime.inputs import Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, Rows, Workspace
from ninfer_cli.ops.cuda.sampling import upcoming_of
from ninfer_cli.ops.cuda.support import OF_A_GATED_MATRIX, require_kernels, require_steps
from ninfer_cli.ops.cuda.weights import layout
from ninfer_cli.ops.cuda.weights.decoders import CODE_BITS
from ninfer_cli.ops.cuda.weights.layout import Matrix
from ninfer_cli.ops.protocol import NO_EPILOGUE, Attention, DeltaNet, Epilogue, Floats, Moe, Role
from ninfer_cli.ops.yarn import stretched

LOGITS_ROWS = MEDIUM_TILE_M
"""`hidden_logits` multiplies this many rows at a time."""
AnyAttention = AttentionLayer | WideLayer | LatentLayer


class CudaOps:
    def __init__(self, device: Device, config: BackendConfig, table: DispatchTable | None) -> None:
        self.device = device
        self._numerics = config.numerics
        self.dispatcher = Dispatcher(device.card, table)
        self.workspace = Workspace(device, config)
        self.gemms = GemmLauncher(self.workspace, self.dispatcher)
        self.matrices: dict[Hashable, Matrix] = {}
        self.delta_layers: list[DeltaLayer] = []
        self.streamer = MatrixStreamer(self.workspace)
        self.expert_cache = ExpertCache(self.workspace)
        self.expert_bytes = 0
        self.wide_tokens: int | None = None
        """The tokens from which a pass is wide for `expert_cache`."""

    @property
    def upcoming(self) -> Pointer:
        return upcoming_of(self.workspace).pointer

    @contextmanager
    def forward(self, shape: PassShape) -> Iterator[None]:
        """The body launches the model's layers, while their weights arrive from the host."""
        wide = self.wide_tokens is not None and shape.tokens >= self.wide_tokens
        with self.streamer.forward(), self.expert_cache.forward(wide, counted=shape.samples == shape.tokens):
            yield

    def matrix(self, *parameters: Parameter, role: Role = Role.OTHER) -> Matrix:
        return self._declare(parameters, layout.stack, role)

    def gated_matrix(self, gate: Parameter, up: Parameter, role: Role = Role.OTHER) -> Matrix:
        return self._declare((gate, up), lambda stored: layout.pair(*stored), role)

    def with_epilogue(self, matrix: Matrix, epilogue: Epilogue) -> FinishedMatrix:
        require_kernels(epilogue)
        return FinishedMatrix(matrix, Finisher(self.workspace, epilogue))

    def norm(self, factor: Floats, eps: float) -> Norm:
        return Norm(self.workspace.constant(factor), float(eps))

    def attention_layer(self, attention: Attention) -> AnyAttention:
        require_kernels(attention)
        attention = stretched(attention, self.workspace.config.yarn)
        if attention.latent:
            return LatentLayer(self.workspace, self.dispatcher, self.gemms, attention, self.matrix)
        if attention.head_size > MAX_HEAD_SIZE:
            return WideLayer(self.workspace, self.dispatcher, attention)
        return AttentionLayer(self.workspace, self.dispatcher, attention, self._numerics.kv_dtype)

    def delta_layer(self, delta: DeltaNet) -> DeltaLayer:
        require_kernels(delta)
        self.delta_layers.append(DeltaLayer(self.workspace, self.dispatcher, delta, len(self.delta_layers)))
        return self.delta_layers[-1]

    def moe_layer(self, moe: Moe) -> MoeLayer | BranchedMoe:
        require_kernels(moe)
        router = self.matrix(*moe.routers)
        shared = moe.shared and SharedWeights(self.gated_matrix(*moe.shared[:2]), self.matrix(moe.shared.down))
        weights = MoeWeights(
            router=router,
            ups=ExpertWeights.of([layout.pair(expert.gate, expert.up) for expert in moe.experts]),
            downs=ExpertWeights.of([layout.stack([expert.down]) for expert in moe.experts]),
            shared=None if moe.norms else shared,
            top_k=moe.top_k,
        )
        cache = self.expert_cache if self.workspace.config.host_experts else None
        for matrix in (router, *(shared or ())):
            self.streamer.keep(matrix)
        for experts in (weights.ups, weights.downs):
            size = experts.matrix.shape.size
            experts.matrix.buffer = self.workspace.weights(size, Residency.HOST if cache else Residency.DEVICE)
            self.expert_bytes += size
            self.matrices[experts] = experts.matrix
        layer = MoeLayer(self.workspace, self.dispatcher, self.gemms, moe, weights, cache)
        return BranchedMoe(self.workspace, self.gemms, moe, layer, shared) if moe.norms and shared else layer

    def is_abridged(self, batch: Inputs) -> bool:
        return batch.shape.abridged

    def embed(self, batch: Inputs, table: AnyMatrix, norm: Norm) -> Hidden:
        return self.gemms.embed(batch, self.upcoming, table, norm)

    def linear(self, hidden: Hidden, matrix: AnyMatrix) -> list[Rows]:
        if isinstance(matrix, FinishedMatrix):
            require_steps(matrix.finisher.epilogue, (), "a projection")
            matrix = matrix.matrix
        with self.streamer.reading(matrix):
            return self.gemms.linear(hidden, matrix)

    def swiglu(self, hidden: Hidden, matrix: AnyMatrix) -> Rows:
        epilogue = NO_EPILOGUE
        if isinstance(matrix, FinishedMatrix):
            epilogue, matrix = matrix.finisher.epilogue, matrix.matrix
            require_steps(epilogue, OF_A_GATED_MATRIX, "a gated MLP")
        with self.streamer.reading(matrix):
            return self.gemms.swiglu(hidden, matrix, epilogue.activation)

    def add_linear(self, hidden: Hidden, rows: Rows, matrix: AnyMatrix, norm: Norm) -> Hidden:
        if isinstance(matrix, FinishedMatrix):
            with self.streamer.reading(matrix.matrix):
                return self.gemms.add_branch(hidden, rows, matrix, norm)
        with self.streamer.reading(matrix):
            return self.gemms.add_linear(hidden, rows, matrix, norm)

    def add_moe(self, hidden: Hidden, layer: MoeLayer | BranchedMoe, norm: Norm) -> Hidden:
        return layer.add(hidden, norm)

    def attend(
        self, batch: Inputs, layer: AnyAttention, query: Rows, key: Rows, value: Rows, gate: Rows | None
    ) -> Rows:
        return layer.attend(batch, query, key, value, gate)

    def delta(
        self, batch: Inputs, layer: DeltaLayer, query: Rows, key: Rows, value: Rows, z: Rows, a: Rows, b: Rows
    ) -> Rows:
        return layer.advance(batch, query, z, a, b)

    def keep_features(self, hidden: Hidden, index: int, count: int) -> None:
        tokens, width = hidden.normed.tokens, hidden.normed.width
        features = self.workspace.rows(Scratch.FEATURES, tokens, count * width)
        arguments = (hidden.residual, features.pointer + index * width * BF16_BYTES, features.stride)
        self.workspace.launch(Kernel.of("draft/features", THREADS, WIDTH=width), (tokens, 1, 1), *arguments)

    def hidden_logits(self, hidden: Hidden, head: AnyMatrix) -> Floats:
        """Multiply a residual stream by any head, and wait for the logits."""
        logits = np.empty((hidden.normed.tokens, head.shape.rows), np.float32)
        for first in range(0, len(logits), LOGITS_ROWS):
            rows = logits[first : first + LOGITS_ROWS]
            self.device.download(rows.view(np.uint8), self.gemms.logits(hidden, head, first, len(rows)))
        self.device.mark()()
        return logits[:, : head.outputs[0][1]]

    def _declare(
        self, parameters: Sequence[Parameter], lay_out: Callable[[list[Parameter]], Matrix], role: Role
    ) -> Matrix:
        stored, transform = unify_transforms(parameters)
        matrix = lay_out(stored)
        key = (matrix.shape, *parameters)
        if key not in self.matrices:
            allowed = self._allows_a8(parameters)
            matrix.w8a8 = self.workspace.config.fast_int8 if allowed is None else allowed
            matrix.int8_min_tokens = self._int8_min_tokens(matrix, role, bool(allowed))
            matrix.fp4 = self._numerics.prefill_a4 and has_fp4(self.device.card) and suits_fp4(matrix.shape)
            matrix.transform = transform
            self.gemms.transforms.declare(transform)
            matrix.buffer = self.workspace.weights(matrix.shape.size)
            self.matrices[key] = matrix
        return self.matrices[key]

    def _allows_a8(self, parameters: Sequence[Parameter]) -> bool | None:
        """What the flag says of 8-bit activations, or else the strictest parameter. None if nothing decides."""
        if self._numerics.prefill_a8 is not None:
            return self._numerics.prefill_a8
        permissions = {parameter.allows_a8 for parameter in parameters}
        return False if False in permissions else None if None in permissions else True

    def _int8_min_tokens(self, matrix: Matrix, role: Role, allows_a8: bool) -> int | None:
        """The fewest tokens from which a GEMM takes INT8 activations, or None for never.

        Decoding 2-bit codes bounds even one token. Other formats are bound by memory while M is small.
        """
        bits = CODE_BITS.get(main_segment(matrix.shape).format)
        if bits is None or not self.device.card.has_bf16:
            return None
        if bits == MIN_CODE_BITS and allows_a8:
            return 1
        return MAX_SMALL_M + 1 if self._numerics.mlp_a8_decode and role is Role.DENSE_MLP else None

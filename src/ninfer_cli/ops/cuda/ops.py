"""`Ops` on a `Device`. Kernels read a pass's inputs on the device, so a batch is looked at only for its images."""

from collections.abc import Callable, Hashable, Sequence

from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.gpu.device import Device
from ninfer_cli.ops.batch import Batch
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.attention.launch import AttentionLayer
from ninfer_cli.ops.cuda.delta import DeltaLayer
from ninfer_cli.ops.cuda.gemm.configs.select import MAX_SMALL_M
from ninfer_cli.ops.cuda.gemm.fp4 import has_fp4, suits_fp4
from ninfer_cli.ops.cuda.gemm.launch import GemmLauncher, Hidden, Norm
from ninfer_cli.ops.cuda.gemm.tiling import MIN_CODE_BITS, main_segment
from ninfer_cli.ops.cuda.gemm.transforms import unify_transforms
from ninfer_cli.ops.cuda.moe.launch import ExpertWeights, MoeLayer, MoeWeights
from ninfer_cli.ops.cuda.runtime.dispatch import Dispatcher, DispatchTable
from ninfer_cli.ops.cuda.runtime.inputs import Inputs
from ninfer_cli.ops.cuda.runtime.workspace import Rows, Workspace
from ninfer_cli.ops.cuda.sampling import Sampler, upcoming_of
from ninfer_cli.ops.cuda.weights import layout as matrices
from ninfer_cli.ops.cuda.weights.decoders import CODE_BITS
from ninfer_cli.ops.cuda.weights.layout import Matrix
from ninfer_cli.ops.protocol import Attention, DeltaNet, Floats, Moe, Role
from ninfer_cli.ops.yarn import stretched


class CudaOps:
    _sampler: Sampler
    _inputs: Inputs
    """Of the pass that is being launched."""

    def __init__(self, device: Device, config: BackendConfig, table: DispatchTable | None) -> None:
        self.device = device
        self.dispatcher = Dispatcher(device.card, table)
        self.workspace = Workspace(device, config)
        self._gemms = GemmLauncher(self.workspace, self.dispatcher)
        self._matrices: dict[Hashable, Matrix] = {}
        self._delta_layers: list[DeltaLayer] = []

    def matrix(self, *parameters: Parameter, role: Role = Role.OTHER) -> Matrix:
        return self._keep(parameters, matrices.stack, role)

    def gated_matrix(self, gate: Parameter, up: Parameter, role: Role = Role.OTHER) -> Matrix:
        return self._keep((gate, up), lambda stored: matrices.pair(*stored), role)

    def norm(self, factor: Floats, eps: float) -> Norm:
        return Norm(self.workspace.constant(factor), float(eps))

    def attention_layer(self, attention: Attention) -> AttentionLayer:
        config = self.workspace.config
        return AttentionLayer(
            self.workspace, self.dispatcher, stretched(attention, config.yarn), config.numerics.kv_dtype
        )

    def delta_layer(self, delta: DeltaNet) -> DeltaLayer:
        self._delta_layers.append(DeltaLayer(self.workspace, self.dispatcher, delta, len(self._delta_layers)))
        return self._delta_layers[-1]

    def moe_layer(self, moe: Moe) -> MoeLayer:
        weights = MoeWeights(
            router=self.matrix(moe.router, moe.shared_score),
            ups=ExpertWeights.of([matrices.pair(expert.gate, expert.up) for expert in moe.experts]),
            downs=ExpertWeights.of([matrices.stack([expert.down]) for expert in moe.experts]),
            shared_up=self.gated_matrix(moe.shared.gate, moe.shared.up),
            shared_down=self.matrix(moe.shared.down),
            top=moe.top,
        )
        for bank in (weights.ups, weights.downs):
            bank.matrix.buffer = self.workspace.weights(bank.matrix.shape.size)
            self._matrices[bank] = bank.matrix
        return MoeLayer(self.workspace, self.dispatcher, self._gemms, weights)

    def embed(self, batch: Batch, table: Matrix, norm: Norm) -> Hidden:
        return self._gemms.embed(batch, self._inputs, upcoming_of(self.workspace).pointer, table, norm)

    def linear(self, hidden: Hidden, matrix: Matrix) -> list[Rows]:
        return self._gemms.linear(hidden, matrix)

    def swiglu(self, hidden: Hidden, matrix: Matrix) -> Rows:
        return self._gemms.swiglu(hidden, matrix)

    def add_linear(self, hidden: Hidden, rows: Rows, matrix: Matrix, norm: Norm) -> Hidden:
        return self._gemms.add_linear(hidden, rows, matrix, norm)

    def add_moe(self, hidden: Hidden, layer: MoeLayer, norm: Norm) -> Hidden:
        return layer.add(hidden, norm)

    def attend(
        self, batch: Batch, layer: AttentionLayer, query: Rows, key: Rows, value: Rows, gate: Rows | None
    ) -> Rows:
        return layer.attend(self._inputs, query, key, value, gate)

    def delta(
        self, batch: Batch, layer: DeltaLayer, query: Rows, key: Rows, value: Rows, z: Rows, a: Rows, b: Rows
    ) -> Rows:
        return layer.advance(self._inputs, query, z, a, b)

    def _keep(
        self, parameters: Sequence[Parameter], lay_out: Callable[[list[Parameter]], Matrix], role: Role
    ) -> Matrix:
        stored, transform = unify_transforms(parameters)
        matrix = lay_out(stored)
        key = (matrix.shape, *parameters)
        if key not in self._matrices:
            wish = self.workspace.config.numerics.prefill_a8
            matrix.w8a8 = all(parameter.allows_a8 for parameter in parameters) if wish is None else wish
            matrix.int8_min_tokens = self._int8_min_tokens(matrix, role)
            matrix.fp4 = (
                self.workspace.config.numerics.prefill_a4 and has_fp4(self.device.card) and suits_fp4(matrix.shape)
            )
            matrix.transform = transform
            self._gemms.transforms.declare(transform)
            matrix.buffer = self.workspace.weights(matrix.shape.size)
            self._matrices[key] = matrix
        return self._matrices[key]

    def _int8_min_tokens(self, matrix: Matrix, role: Role) -> int | None:
        """Decoding the slimmest codes is what bounds even one token. Others wait for memory until a pass is wide."""
        bits = CODE_BITS.get(main_segment(matrix.shape).format)
        if bits is None or not self.device.card.has_bf16:
            return None
        if bits == MIN_CODE_BITS and matrix.w8a8:
            return 1
        return MAX_SMALL_M + 1 if self.workspace.config.numerics.mlp_a8_decode and role is Role.DENSE_MLP else None

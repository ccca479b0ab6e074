"""W8A8 GEMMs on cuBLAS: FP8 from sm_89 on, and INT8 before. See `kernels/w8a8/codecs.cuh`."""

from dataclasses import dataclass, replace

from ninfer_cli.gpu.device import Gemm, Kernel, Operands
from ninfer_cli.ops.cuda.gemm.cublas import even_slices
from ninfer_cli.ops.cuda.gemm.tiling import GemmOutput
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, VECTOR, WARP, Rows, Workspace, ceil_div
from ninfer_cli.ops.cuda.weights.layout import TILE_COLUMNS, TILE_ROWS, Matrix

FP8_TIER = 89
SCALING_TIER = 90
"""On this tier cuBLAS applies per-token and per-row scales itself, which saves the epilogue kernel."""
THREADS = 256
WEIGHT_THREADS = 512
SUM_BYTES_PER_TOKEN = 36 << 10


@dataclass(frozen=True)
class _Codec:
    operands: Operands
    struct: str
    sum_bytes: int


FP8, INT8 = _Codec("fp8", "struct Fp8Operands", BF16_BYTES), _Codec("int8", "struct Int8Operands", FP32_BYTES)


def multiply_w8a8(workspace: Workspace, x: Rows, matrix: Matrix, target: GemmOutput, max_bytes: int) -> None:
    """`max_bytes` limits the requantised weights that exist at one time."""
    codec, shape, tokens = FP8 if workspace.card.tier >= FP8_TIER else INT8, matrix.shape, x.tokens
    columns = shape.strip_tiles * TILE_COLUMNS
    inputs = workspace.scratch(Scratch.QUANTISED_INPUTS, tokens * columns)
    token_scales = workspace.scratch(Scratch.TOKEN_SCALES, tokens * FP32_BYTES)
    kernel = Kernel.of("w8a8/inputs", THREADS, THREADS // WARP * FP32_BYTES, WIDTH=shape.columns, Codec=codec.struct)
    workspace.launch(kernel, (tokens, 1, 1), x.pointer, x.stride, inputs, token_scales)

    shared_bytes = WEIGHT_THREADS // WARP * TILE_ROWS * FP32_BYTES
    requantise = Kernel.of("w8a8/weights", WEIGHT_THREADS, shared_bytes, Weights=shape.type_name, Codec=codec.struct)
    rows_per_value = 2 if shape.paired else 1
    for part in even_slices(matrix, min(max_bytes // columns, SUM_BYTES_PER_TOKEN // codec.sum_bytes) // TILE_ROWS):
        weights = workspace.scratch(Scratch.TRANSIENT, part.rows * columns)
        row_scales = workspace.scratch(Scratch.ROW_SCALES, part.rows * FP32_BYTES)
        workspace.launch(requantise, (part.strips, 1, 1), matrix.buffer.pointer, part.first, weights, row_scales)

        width = part.rows // rows_per_value
        output = target.pointer + part.first_row // rows_per_value * target.value_bytes
        adds = target.value_bytes == FP32_BYTES
        operands = (inputs, columns, weights, columns)
        gemm = Gemm(tokens, part.rows, columns, *operands, output, target.stride, adds, adds, codec.operands)
        if workspace.card.tier == SCALING_TIER and not shape.paired:
            workspace.gemm(replace(gemm, x_scales=token_scales, weights_scales=row_scales))
            continue
        sums = workspace.scratch(Scratch.W8A8_SUMS, tokens * part.rows * codec.sum_bytes)
        workspace.gemm(replace(gemm, y=sums, y_stride=part.rows, y_is_fp32=False, accumulate=False))
        workspace.launch(
            Kernel.of("w8a8/epilogue", THREADS, Codec=codec.struct, Epilogue=target.epilogue),
            (ceil_div(width, THREADS * VECTOR), tokens, 1),
            *(sums, part.rows, row_scales, token_scales, width, output, target.stride),
        )

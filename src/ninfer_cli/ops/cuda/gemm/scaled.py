"""Scaled GEMMs on cuBLAS, with a scale for each token and each row: W8A8, and fp16 on cards without bf16.

See `kernels/scaled/codecs.cuh`.
"""

from dataclasses import dataclass, replace

from ninfer_cli.gpu.device import NULL, OPERAND_BYTES, Card, Gemm, Kernel, Operands
from ninfer_cli.gpu.tiers import HOPPER, VOLTA
from ninfer_cli.ops.cuda.gemm.cublas import even_slices
from ninfer_cli.ops.cuda.gemm.smoothing import Smoothing
from ninfer_cli.ops.cuda.gemm.tiling import ADD_RESIDUAL, GemmOutput
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, VECTOR, WARP, Rows, Workspace, ceil_div
from ninfer_cli.ops.cuda.weights.layout import TILE_COLUMNS, TILE_ROWS, Matrix

FP8_TIERS = (HOPPER, 100)
"""On these FP8 is much faster than INT8. Elsewhere it is no faster, and INT8 is the more accurate."""
THREADS = 256
WEIGHT_THREADS = 512
SUM_BYTES_PER_TOKEN = 36 << 10
MAX_SUM_BYTES = 288 << 20


@dataclass(frozen=True)
class Codec:
    operands: Operands
    struct: str
    sum_bytes: int


FP16 = Codec("fp16", "struct Fp16Operands", FP32_BYTES)
FP8 = Codec("fp8", "struct Fp8Operands", BF16_BYTES)
INT8 = Codec("int8", "struct Int8Operands", FP32_BYTES)


def w8a8_codec(card: Card) -> Codec | None:
    """Returns the card's 8-bit operands. Volta's tensor cores take none."""
    return None if card.tier == VOLTA else FP8 if card.tier in FP8_TIERS else INT8


def multiply_scaled(
    workspace: Workspace,
    smoothing: Smoothing,
    codec: Codec,
    x: Rows,
    matrix: Matrix,
    target: GemmOutput,
    max_bytes: int,
) -> None:
    """`max_bytes` limits the converted weights that exist at one time."""
    shape, tokens = matrix.shape, x.tokens
    columns = shape.strip_tiles * TILE_COLUMNS
    row_bytes = columns * OPERAND_BYTES[codec.operands]
    factors = smoothing.factors(matrix) if codec is INT8 else NULL
    inputs = workspace.scratch(Scratch.QUANTISED_INPUTS, tokens * row_bytes)
    token_scales = workspace.scratch(Scratch.TOKEN_SCALES, tokens * FP32_BYTES)
    kernel = Kernel.of("scaled/inputs", THREADS, THREADS // WARP * FP32_BYTES, WIDTH=shape.columns, Codec=codec.struct)
    workspace.launch(kernel, (tokens, 1, 1), x.pointer, x.stride, factors, inputs, token_scales)

    shared_bytes = WEIGHT_THREADS // WARP * TILE_ROWS * FP32_BYTES
    convert = Kernel.of("scaled/weights", WEIGHT_THREADS, shared_bytes, Weights=shape.type_name, Codec=codec.struct)
    rows_per_value = 2 if shape.paired else 1
    token_sum_bytes = min(SUM_BYTES_PER_TOKEN, MAX_SUM_BYTES // workspace.config.pass_tokens)
    for part in even_slices(matrix, min(max_bytes // row_bytes, token_sum_bytes // codec.sum_bytes) // TILE_ROWS):
        weights = workspace.scratch(Scratch.TRANSIENT, part.rows * row_bytes)
        row_scales = workspace.scratch(Scratch.ROW_SCALES, part.rows * FP32_BYTES)
        workspace.launch(convert, (part.strips, 1, 1), matrix.buffer.pointer, part.first, factors, weights, row_scales)

        width = part.rows // rows_per_value
        output = target.pointer + part.first_row // rows_per_value * target.value_bytes
        fp32, adds = target.value_bytes == FP32_BYTES, target.epilogue == ADD_RESIDUAL
        operands = (inputs, columns, weights, columns)
        gemm = Gemm(tokens, part.rows, columns, *operands, output, target.stride, fp32, adds, codec.operands)
        if workspace.card.tier == HOPPER and not shape.paired:  # There cuBLAS applies the scales itself.
            workspace.gemm(replace(gemm, x_scales=token_scales, weights_scales=row_scales))
            continue
        sums = workspace.scratch(Scratch.UNSCALED_SUMS, tokens * part.rows * codec.sum_bytes)
        workspace.gemm(replace(gemm, y=sums, y_stride=part.rows, y_is_fp32=codec is FP16, accumulate=False))
        workspace.launch(
            Kernel.of("scaled/epilogue", THREADS, Codec=codec.struct, Epilogue=target.epilogue),
            (tokens, ceil_div(width, THREADS * VECTOR), 1),
            *(sums, part.rows, row_scales, token_scales, width, output, target.stride),
        )

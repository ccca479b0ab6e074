"""W4A4 GEMMs of NVFP4 matrices on sm_120a's FP4 tensor cores, for large M. See `kernels/fp4/gemm.cu`."""

from ninfer_cli.artifact.quant.formats import NVFP4, round_up
from ninfer_cli.gpu.device import Card, Kernel
from ninfer_cli.ops.cuda.gemm.tiling import GemmOutput
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, WARP, Rows, Workspace
from ninfer_cli.ops.cuda.weights.layout import Matrix, MatrixShape

FP4_CAPABILITY = 120
THREADS = 256
BLOCK_STRIPS, BLOCK_TOKENS, GROUP_TOKENS = 8, 128, 8
WEIGHT_TILE_BYTES, TOKEN_TILE_BYTES = 576, 288
PIPELINE_TILES = 8
PIPELINE_BYTES = PIPELINE_TILES * (BLOCK_STRIPS * WEIGHT_TILE_BYTES + BLOCK_TOKENS // GROUP_TOKENS * TOKEN_TILE_BYTES)


def has_fp4(card: Card) -> bool:
    return card.capability == card.tier == FP4_CAPABILITY


def suits_fp4(shape: MatrixShape) -> bool:
    return [segment.format for segment in shape.segments] == [NVFP4]


def multiply_fp4(workspace: Workspace, x: Rows, matrix: Matrix, target: GemmOutput) -> None:
    shape, tiles = matrix.shape, matrix.shape.strip_tiles
    strips, tokens = round_up(shape.strips, BLOCK_STRIPS), round_up(x.tokens, BLOCK_TOKENS)
    inputs = workspace.scratch(Scratch.QUANTISED_INPUTS, tokens // GROUP_TOKENS * tiles * TOKEN_TILE_BYTES)
    token_scales = workspace.scratch(Scratch.TOKEN_SCALES, x.tokens * FP32_BYTES)
    weights = workspace.scratch(Scratch.TRANSIENT, strips * tiles * WEIGHT_TILE_BYTES)
    strip_scales = workspace.scratch(Scratch.ROW_SCALES, 2 * shape.strips * FP32_BYTES)
    round_inputs = Kernel.of("fp4/inputs", THREADS, THREADS // WARP * FP32_BYTES, WIDTH=shape.columns)
    workspace.launch(round_inputs, (x.tokens, 1, 1), x.pointer, x.stride, inputs, token_scales)
    repack = Kernel.of("fp4/weights", THREADS, Weights=shape.type_name)
    workspace.launch(repack, (shape.strips, 1, 1), matrix.buffer.pointer, weights, strip_scales)
    stage_tiles = 1 if tiles % 2 else 2
    pipeline = {"TILES": tiles, "STAGE_TILES": stage_tiles, "DEPTH": PIPELINE_TILES // stage_tiles}
    workspace.launch(
        Kernel.of("fp4/gemm", THREADS, PIPELINE_BYTES, **pipeline, Epilogue=target.epilogue),
        (tokens // BLOCK_TOKENS, strips // BLOCK_STRIPS, 1),
        *(weights, strip_scales, shape.strips, inputs, token_scales, x.tokens, target.pointer, target.stride),
    )

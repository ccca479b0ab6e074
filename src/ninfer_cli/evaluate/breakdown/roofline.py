"""The bytes and FLOPs of each launch in a pass, from the shapes that it was compiled and launched with."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ninfer_cli.artifact.quant.transforms import ROTATION_BLOCK
from ninfer_cli.engine.autotune.trace import Launch
from ninfer_cli.engine.autotune.workloads import Workload
from ninfer_cli.evaluate.bench.roofline import short_names
from ninfer_cli.evaluate.breakdown.routing import Routing
from ninfer_cli.gpu.device import OPERAND_BYTES, Gemm, Kernel
from ninfer_cli.ops.cuda.attention.codecs import CODECS
from ninfer_cli.ops.cuda.delta import CHUNK, CHUNK_FACTORS_BYTES, FP16_BYTES, HEAD_SIZE
from ninfer_cli.ops.cuda.gemm.tiling import (
    ADD_RESIDUAL,
    GATED_STORES,
    STORE_BF16,
    STORE_BRANCH,
    STORE_FP32,
    STORE_FP32_NO_NORM,
)
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, FP32_BYTES, ceil_div
from ninfer_cli.ops.cuda.weights.decoders import DECODERS
from ninfer_cli.ops.cuda.weights.layout import TILE_ROWS, MatrixShape, Segment

CUBLAS = "cuBLAS"
SAMPLING = "sampling"
"""The sampling kernels share a row, as they share the reading of the logits."""
EPILOGUES = {
    STORE_BF16: ("", BF16_BYTES),
    STORE_FP32: ("logits", FP32_BYTES),
    STORE_FP32_NO_NORM: ("", FP32_BYTES),
    STORE_BRANCH: ("", FP32_BYTES),
    **dict.fromkeys(GATED_STORES.values(), ("swiglu", BF16_BYTES // 2)),
    ADD_RESIDUAL: ("add", 2 * FP32_BYTES + BF16_BYTES),
}
"""Each epilogue's name, and the bytes that it moves per output value."""
ATTENTION = {
    f"attention_{name}"
    for name in ("prepare", "dequantise", "merge", "flash", "flash_decode", "flash_wgmma", "flash_wide")
}
DELTA = ("delta_step", "delta_prepare", "delta_scan", "delta_finish")
EXPERT_GEMMS = ("moe_up", "moe_down", "gemm_grouped")
DEQUANTISE_SLICE_AT, FLASH_SLICE_AT = 4, 12
GEMM_TOKENS_AT = {"gemm_mma": 3, "gemm_wgmma": 2}
MERGE_EXTRA_PARTS_AT, ROWS_WIDTH_AT, PERMUTE_WIDTH_AT = 2, 2, 4
"""Indices into a kernel's arguments."""


@dataclass(frozen=True)
class KernelKey:
    """Launches with equal keys share a row of the breakdown."""

    kernel: str
    matrix: tuple[int, int] | None = None
    """Rows and columns."""
    formats: str = ""
    epilogue: str = ""

    def __str__(self) -> str:
        size = "x".join(map(str, self.matrix or ()))
        return " ".join(filter(None, (self.kernel, size, self.formats, self.epilogue)))


@dataclass(frozen=True)
class KernelWork:
    """A launch's work. Each value counts once per read and write, and only matrix multiplications count as FLOPs."""

    key: KernelKey
    bytes: int = 0
    flops: int = 0
    narrow: bool = False
    """Whether it multiplies operands of under 16 bits, at a peak that is not measured."""


def work_of(
    steps: Iterable[Launch | Gemm], workload: Workload, routings: Mapping[int, Routing]
) -> Iterator[KernelWork]:
    """`routings` are by the index of the step that routes. A kernel that is not known here has a row without work."""
    dequantised = routing = None
    for index, step in enumerate(steps):
        routing = routings.get(index, routing)
        if isinstance(step, Gemm):
            assert dequantised is not None
            yield _cublas(step, dequantised)
        elif step.kernel.name == "weights_dequantise":
            dequantised = _shape(step.kernel)
            yield _dequantise(step, dequantised)
        elif step.kernel.name == "scaled_weights":
            dequantised = _shape(step.kernel)
            yield KernelWork(_matrix_key(step.kernel.name, dequantised))
        elif step.kernel.name in GEMM_TOKENS_AT:
            yield _gemm(step)
        elif step.kernel.name.startswith(EXPERT_GEMMS) and routing:
            yield _experts(step.kernel, workload, routing)
        elif step.kernel.name.startswith("moe") and routing:
            yield _around_experts(step.kernel, workload, routing)
        elif step.kernel.name in ATTENTION:
            yield _attention(step, workload)
        elif step.kernel.name in DELTA:
            yield _delta(step.kernel, workload)
        else:
            yield _other(step)


def _number(kernel: Kernel, name: str) -> int:
    return int(dict(kernel.parameters)[name])


def _shape(kernel: Kernel, parameter: str = "Weights") -> MatrixShape:
    """The inverse of `MatrixShape.type_name`."""
    text = str(dict(kernel.parameters)[parameter])
    formats = {decoder: format for format, decoder in DECODERS.items()}
    [columns], segments = re.findall(r"^Matrix<(\d+)", text), re.findall(r"Segment<([^,]+), (\d+)", text)
    return MatrixShape(int(columns), tuple(Segment(formats[decoder], int(strips)) for decoder, strips in segments))


def _matrix_key(kernel: str, shape: MatrixShape, epilogue: str = "") -> KernelKey:
    formats = short_names(segment.format for segment in shape.segments)
    return KernelKey(kernel, (shape.rows, shape.columns), formats, epilogue)


def _gemm(launch: Launch) -> KernelWork:
    shape, tokens = _shape(launch.kernel), int(launch.arguments[GEMM_TOKENS_AT[launch.kernel.name]])
    epilogue, output_bytes = EPILOGUES[str(dict(launch.kernel.parameters)["Epilogue"])]
    moved = shape.size + tokens * (shape.columns * BF16_BYTES + shape.rows * output_bytes)
    return KernelWork(_matrix_key("gemm_mma", shape, epilogue), moved, 2 * tokens * shape.rows * shape.columns)


def _dequantise(launch: Launch, shape: MatrixShape) -> KernelWork:
    _, strips, _ = launch.grid
    moved = shape.size * strips // shape.strips + strips * TILE_ROWS * shape.columns * BF16_BYTES
    return KernelWork(_matrix_key("weights_dequantise", shape), moved)


def _cublas(gemm: Gemm, shape: MatrixShape) -> KernelWork:
    epilogue, _ = EPILOGUES[ADD_RESIDUAL if gemm.accumulate else STORE_FP32 if gemm.y_is_fp32 else STORE_BF16]
    operand_bytes = OPERAND_BYTES[gemm.operands]
    output_bytes = (FP32_BYTES if gemm.y_is_fp32 else BF16_BYTES) * (1 + gemm.accumulate)
    moved = (gemm.tokens + gemm.rows) * gemm.columns * operand_bytes + gemm.tokens * gemm.rows * output_bytes
    key = KernelKey(CUBLAS, (shape.rows, shape.columns), epilogue=epilogue)
    return KernelWork(key, moved, 2 * gemm.tokens * gemm.rows * gemm.columns, narrow=operand_bytes < BF16_BYTES)


def _experts(kernel: Kernel, workload: Workload, routing: Routing) -> KernelWork:
    """A projection of the chosen experts, and of the shared one if the kernel has it. An expert is read once."""
    tokens, shape, parameters = workload.spans * workload.tokens, _shape(kernel), dict(kernel.parameters)
    parts = [(shape, routing.used, tokens * routing.top_k)]
    if parameters.get("HAS_SHARED") or parameters.get("SHARED_RUNS"):
        parts.append((_shape(kernel, "SharedWeights"), 1, tokens))
    moved = flops = 0
    for each, experts, pairs in parts:
        # An up that gathers reads a token's row for all its experts, and writes the SwiGLU of half as many values.
        inputs, outputs = (tokens, pairs // 2) if parameters.get("GATHERS") else (pairs, pairs)
        moved += experts * each.size + (inputs * each.columns + outputs * each.rows) * BF16_BYTES
        flops += 2 * pairs * each.rows * each.columns
    return KernelWork(_matrix_key(kernel.name.removesuffix("_wgmma"), shape), moved, flops)


def _around_experts(kernel: Kernel, workload: Workload, routing: Routing) -> KernelWork:
    key, tokens, parameters = KernelKey(kernel.name), workload.spans * workload.tokens, dict(kernel.parameters)
    width, scores = (int(parameters.get(name, 0)) for name in ("WIDTH", "STRIDE"))
    if kernel.name == "moe_combine":
        rows = routing.top_k + _number(kernel, "HAS_SHARED") + 1
        return KernelWork(key, tokens * width * (rows * BF16_BYTES + 2 * FP32_BYTES))
    return KernelWork(key, tokens * scores * FP32_BYTES)


def _attention(launch: Launch, workload: Workload) -> KernelWork:
    kernel, tokens = launch.kernel, workload.spans * workload.tokens
    key = KernelKey(kernel.name.removesuffix("_wgmma").removesuffix("_decode"))
    heads, kv_heads, size = (_number(kernel, name) for name in ("HEADS", "KV_HEADS", "HEAD_SIZE"))
    query_bytes = tokens * heads * size * BF16_BYTES
    if kernel.name == "attention_merge":
        parts = workload.spans + int(launch.arguments[MERGE_EXTRA_PARTS_AT])
        partial_bytes = parts * workload.tokens * heads * size * FP32_BYTES
        return KernelWork(key, partial_bytes + (1 + _number(kernel, "GATED")) * query_bytes)
    [codec] = (codec for codec in CODECS.values() if ("KV", codec.parameter) in kernel.parameters)
    cached_bytes = kv_heads * codec.token_bytes(size)
    if kernel.name == "attention_prepare":
        return KernelWork(key, 2 * query_bytes + tokens * (2 * kv_heads * size * BF16_BYTES + cached_bytes))
    dequantises = kernel.name == "attention_dequantise"
    if launch.arguments[DEQUANTISE_SLICE_AT if dequantises else FLASH_SLICE_AT]:
        return KernelWork(key)  # The first slice of a quantised cache stands for them all.
    if dequantises:
        keys = workload.spans * (workload.context + workload.tokens)
        return KernelWork(key, keys * (cached_bytes + 2 * kv_heads * size * BF16_BYTES))
    rotated, window = int(dict(kernel.parameters).get("ROTATED", 0)), _number(kernel, "WINDOW")
    if rotated:  # A latent is both the value and most of the key.
        cached_bytes = (size + rotated) * BF16_BYTES
    end = workload.context + workload.tokens
    reach = window or end
    kv_bytes = workload.spans * min(end, reach - 1 + workload.tokens) * cached_bytes
    moved = kv_bytes + (2 + _number(kernel, "GATED")) * query_bytes
    seen = sum(min(position + 1, reach) for position in range(workload.context, end))  # by a span's queries
    return KernelWork(key, moved, 2 * workload.spans * seen * heads * (2 * size + rotated))


def _delta(kernel: Kernel, workload: Workload) -> KernelWork:
    key, tokens, heads = KernelKey(kernel.name), workload.spans * workload.tokens, _number(kernel, "VALUE_HEADS")
    value_bytes = tokens * heads * HEAD_SIZE * BF16_BYTES
    channel_bytes = value_bytes + 2 * tokens * _number(kernel, "KEY_HEADS") * HEAD_SIZE * BF16_BYTES
    state_value_bytes = FP16_BYTES if dict(kernel.parameters).get("HALF_STATE") else FP32_BYTES
    state_bytes = workload.spans * heads * HEAD_SIZE * HEAD_SIZE * state_value_bytes
    factor_bytes = workload.spans * ceil_div(workload.tokens, CHUNK) * heads * CHUNK_FACTORS_BYTES
    match kernel.name:
        case "delta_step":
            stored_bytes = state_bytes // (1 + _number(kernel, "PENDING"))
            return KernelWork(key, state_bytes + stored_bytes + channel_bytes + 2 * value_bytes)
        case "delta_prepare":
            return KernelWork(key, 2 * channel_bytes + factor_bytes)
        case "delta_scan":  # three matmuls with the state, and three with the chunk's factors
            flops = 2 * tokens * heads * 3 * HEAD_SIZE * (HEAD_SIZE + CHUNK)
            return KernelWork(key, 2 * state_bytes + channel_bytes + factor_bytes + value_bytes, flops)
        case "delta_finish":
            return KernelWork(key, 3 * value_bytes)
    return KernelWork(key)


def _other(launch: Launch) -> KernelWork:
    """A kernel that is not known here is still timed."""
    kernel, key, (x, y, _) = launch.kernel, KernelKey(launch.kernel.name), launch.grid
    match kernel.name:
        case "residual_embed":
            shape = _shape(kernel)
            return KernelWork(key, x * (shape.size // shape.rows + shape.columns * FP32_BYTES))
        case "residual_rms_norm":
            return KernelWork(key, x * _number(kernel, "WIDTH") * (FP32_BYTES + BF16_BYTES))
        case "gemm_swiglu":
            return KernelWork(key, y * int(launch.arguments[ROWS_WIDTH_AT]) * 3 * BF16_BYTES)
        case "inputs_hadamard":
            value_bytes = FP32_BYTES if _number(kernel, "INVERSE") else BF16_BYTES
            return KernelWork(key, x * y * ROTATION_BLOCK * 2 * value_bytes)
        case "inputs_permute":
            return KernelWork(key, x * int(launch.arguments[PERMUTE_WIDTH_AT]) * 2 * BF16_BYTES)
        case "gemm_swizzle":
            return KernelWork(key, x * int(launch.arguments[ROWS_WIDTH_AT]) * 2 * BF16_BYTES)
        case "inputs_int8":
            return KernelWork(key, x * int(launch.arguments[ROWS_WIDTH_AT]) * (BF16_BYTES + 1))
        case "gemm_splitk_reduce":
            _, output_bytes = EPILOGUES[str(dict(kernel.parameters)["Epilogue"])]
            value_bytes = _number(kernel, "SPLIT_K") * FP32_BYTES + output_bytes
            return KernelWork(key, x * _number(kernel, "ROWS") * value_bytes)
        case "gemm_splitk_residual":
            value_bytes = (_number(kernel, "SPLIT_K") + 2) * FP32_BYTES + 2 * BF16_BYTES
            return KernelWork(key, x * _number(kernel, "WIDTH") * value_bytes)
        case "sample_logits":
            return KernelWork(KernelKey(SAMPLING), y * _number(kernel, "TOKENIZER_SIZE") * FP32_BYTES)
        case "sample_token" | "sample_accept":
            return KernelWork(KernelKey(SAMPLING))
    return KernelWork(key)

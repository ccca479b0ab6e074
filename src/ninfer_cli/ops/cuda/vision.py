"""The vision tower on a `Device`. It has a workspace of its own, and uses the model's GEMM and attention kernels."""

from functools import partial
from math import sqrt

import numpy as np

from ninfer_cli.artifact.quant.formats import round_up
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.image import CHANNELS, ImageInput
from ninfer_cli.base.progress import Progress
from ninfer_cli.gpu.device import NULL, Argument, Bytes, Kernel, Pointer
from ninfer_cli.ops.backend import Residency
from ninfer_cli.ops.batch import PAGE_TOKENS
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.attention.configs import MAX_DECODE_TOKENS, AttentionShape
from ninfer_cli.ops.cuda.attention.launch import HEAD_ALIGNMENT, MAX_HEAD_SIZE, FlashAttention
from ninfer_cli.ops.cuda.gemm.epilogues import Norm
from ninfer_cli.ops.cuda.gemm.launch import GemmLauncher, Hidden
from ninfer_cli.ops.cuda.gemm.tiling import STORE_BF16
from ninfer_cli.ops.cuda.runtime.dispatch import Dispatcher, SingleConfigDispatcher
from ninfer_cli.ops.cuda.runtime.inputs import CONTEXT, SPAN, Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.overlay import Overlay
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, VECTOR, WARP, Buffer, Rows, Workspace, ceil_div
from ninfer_cli.ops.cuda.weights import layout
from ninfer_cli.ops.cuda.weights.loader import WeightLoader
from ninfer_cli.ops.protocol import Floats
from ninfer_cli.ops.vision import LayerNorm, Linear, Mlp, TowerWeights

THREADS = 256
IDENTITY, TANH_GELU, EXACT_GELU = range(3)
"""The activations' numbers in `kernels/vision/activate.cu`."""
NO_NORM = Norm(Buffer(0), 0.0)
SCALINGS_BYTES = 32
"""The bytes of the three `Scaling`s of `kernels/vision/embed.cu`, which begin an image's inputs."""


class _Linear:
    def __init__(self, workspace: Workspace, linear: Linear, residency: Residency) -> None:
        if linear.bias.size % VECTOR or any(parameter.transform for parameter in linear.weights):
            raise NinferError(f"{linear.weights[0].name} has a shape or a rotation that only --backend cpu can run")
        self.matrix = layout.stack(linear.weights)
        self.matrix.buffer = workspace.weights(self.matrix.shape.size, residency)
        self.bias = workspace.constant(linear.bias)


class _Norm:
    def __init__(self, workspace: Workspace, norm: LayerNorm) -> None:
        self.factor, self.bias = workspace.constant(norm.factor), workspace.constant(norm.bias)


class _Mlp:
    def __init__(self, workspace: Workspace, mlp: Mlp, residency: Residency) -> None:
        self.norm = _Norm(workspace, mlp.norm)
        self.up, self.down = _Linear(workspace, mlp.up, residency), _Linear(workspace, mlp.down, residency)


class CudaTower:
    """Four scratch buffers alternate: RESIDUAL, NORMED for a GEMM's input, LINEAR_OUTPUT for the pixels, QKV and an
    MLP's inner values, and ACTIVATIONS for the patches' bytes and for what is added to the residual stream.
    """

    def __init__(
        self, lender: Workspace, weights: TowerWeights, max_tokens: int, residency: Residency = Residency.DEVICE
    ) -> None:
        """`lender` is the model's workspace, with its weights declared."""
        size, self._token_patches = weights.head_size, weights.merge**2
        self._patch_values = weights.embedding.weights[0].shape[1]
        if size % VECTOR or size > MAX_HEAD_SIZE or self._patch_values % (CHANNELS * VECTOR):
            raise NinferError(f"a vision tower with heads of {size} and these patches needs --backend cpu")
        max_patches = max_tokens * self._token_patches
        self._weights = weights
        self._workspace = workspace = Overlay(lender, BackendConfig(max_patches, 1, 1))
        self._gemms = GemmLauncher(workspace, SingleConfigDispatcher(lender.card))
        padded_size = round_up(size, HEAD_ALIGNMENT)
        self._attention_shape = AttentionShape(weights.heads, weights.heads, padded_size, causal=False)
        self._attention = FlashAttention(workspace, Dispatcher(lender.card), self._attention_shape, padded_size**-0.5)
        self._pages = workspace.constant(np.arange(ceil_div(max_patches, PAGE_TOKENS), dtype=np.int32))
        self._frequencies = workspace.constant(weights.frequencies)
        self._positions = workspace.constant(weights.positions)
        linear = partial(_Linear, workspace, residency=residency)
        self._embedding = linear(weights.embedding)
        self._blocks = [
            (_Norm(workspace, norm), linear(inputs), linear(output), _Mlp(workspace, mlp, residency))
            for norm, inputs, output, mlp in weights.blocks
        ]
        self._merger = _Mlp(workspace, weights.merger, residency)
        inner = [each for _, inputs, output, mlp in self._blocks for each in (inputs, output, mlp.up, mlp.down)]
        linears = (self._embedding, *inner, self._merger.up, self._merger.down)
        self._loader = WeightLoader([each.matrix for each in linears])
        with workspace.dry_run():
            self._load_buffer()
            for tokens in (1, max_tokens):  # The smallest image splits attention's keys, if any does.
                self._launch(1, tokens)
        self.memory = workspace.plan()

    def start(self, progress: Progress) -> None:
        workspace = self._workspace
        workspace.device.load([*workspace.kernels, *self._loader.kernels], progress)
        with workspace.loading():
            self._loader.run(workspace.device, self._load_buffer(), progress)

    def warm_up(self) -> None:
        blank = np.zeros((1, 1, self._token_patches, CHANNELS, self._patch_values // CHANNELS), np.uint8)
        self.encode(ImageInput(1, 1, blank, (0.0,) * CHANNELS, (1.0,) * CHANNELS, b""))

    def encode(self, image: ImageInput) -> Floats:
        workspace, patches = self._workspace, image.tokens * self._token_patches
        features = np.empty((image.tokens, self._weights.merger.down.bias.size), np.float32)
        inputs, pixels = self._input_buffers(patches)
        with workspace.in_place():
            workspace.device.upload(inputs, _packed(image, patches))
            workspace.device.upload(pixels, np.ascontiguousarray(image.patches).reshape(-1))
            workspace.device.download(features.view(np.uint8), self._launch(image.rows, image.columns))
            arrived = workspace.device.mark()
        arrived()
        return features

    def _load_buffer(self) -> Pointer:
        return self._workspace.scratch(Scratch.LINEAR_OUTPUT, self._loader.staging_bytes)

    def _input_buffers(self, patches: int) -> tuple[Pointer, Pointer]:
        """Return the buffers for the result of `_packed` and for the patches' bytes."""
        inputs = self._workspace.scratch(Scratch.INPUTS, SCALINGS_BYTES + SPAN.size + 2 * CONTEXT.size)
        return inputs, self._workspace.scratch(Scratch.ACTIVATIONS, patches * self._patch_values)

    def _launch(self, rows: int, columns: int) -> Pointer:
        """Launch the tower on a grid of tokens, and return the address of the features."""
        tokens, patches = rows * columns, rows * columns * self._token_patches
        branch, source = self._embed(rows, columns), self._embedding
        for norm, inputs, output, mlp in self._blocks:
            heads = self._linear(self._add(branch, source, norm), inputs, Scratch.LINEAR_OUTPUT)
            branch = self._linear(self._attend(heads, inputs, columns), output, Scratch.ACTIVATIONS)
            branch, source = self._mlp(self._add(branch, output, mlp.norm), mlp, TANH_GELU), mlp.down
        normed = self._add(branch, source, self._merger.norm)
        merged = self._workspace.rows(Scratch.NORMED, tokens, normed.width * patches // tokens)
        result = self._mlp(merged, self._merger, EXACT_GELU)
        features = self._workspace.scratch(Scratch.RESIDUAL, tokens * result.width * FP32_BYTES)
        self._activate(result, self._merger.down, IDENTITY, "float", features, result.width)
        return features

    def _embed(self, rows: int, columns: int) -> Rows:
        weights, patches = self._weights, rows * columns * self._token_patches
        scalings, source = self._input_buffers(patches)
        pixels = self._workspace.rows(Scratch.LINEAR_OUTPUT, patches, self._patch_values)
        sizes = {"SIDE": len(weights.positions), "CHANNEL_VALUES": self._patch_values // CHANNELS}
        self._workspace.launch(
            Kernel.of("vision/embed", THREADS, MERGE=weights.merge, WIDTH=weights.width, **sizes),
            (patches, 1, 1),
            *(source, scalings, self._positions.pointer, rows, columns, pixels.pointer, self._residual(patches)),
            pdl=False,
        )
        return self._linear(pixels, self._embedding, Scratch.ACTIVATIONS)

    def _add(self, branch: Rows, source: _Linear, norm: _Norm) -> Rows:
        """Add the output and the bias of `source` to the residual stream, and return the normalised sum."""
        normed = self._workspace.rows(Scratch.NORMED, branch.tokens, branch.width)
        self._for_each(
            Kernel.of("vision/norm", THREADS, 2 * THREADS // WARP * FP32_BYTES, WIDTH=branch.width),
            branch,
            *(branch.stride, source.bias.pointer, self._residual(branch.tokens)),
            *(norm.factor.pointer, norm.bias.pointer, self._weights.eps, normed.pointer),
        )
        return normed

    def _attend(self, heads: Rows, source: _Linear, columns: int) -> Rows:
        weights, heads_shape, patches = self._weights, self._attention_shape, heads.tokens
        sizes = {"HEADS": weights.heads, "HEAD_SIZE": heads_shape.head_size, "UNPADDED_SIZE": weights.head_size}
        queries = self._workspace.rows(Scratch.NORMED, patches, weights.heads * heads_shape.head_size)
        cache = self._workspace.scratch(Scratch.VISION_KV, ceil_div(patches, PAGE_TOKENS) * heads_shape.page_bytes)
        shared_bytes, (part_stride, _) = (3 * weights.width + weights.head_size) * FP32_BYTES, source.matrix.outputs[1]
        self._for_each(
            Kernel.of("vision/heads", THREADS, shared_bytes, MERGE=weights.merge, PART_STRIDE=part_stride, **sizes),
            heads,
            *(heads.stride, source.bias.pointer, self._frequencies.pointer, columns),
            *(sqrt(heads_shape.head_size / weights.head_size), queries.pointer, cache),
        )
        span = self._input_buffers(patches)[0] + SCALINGS_BYTES
        shape = PassShape(1, patches, max(patches, MAX_DECODE_TOKENS + 1), 0)
        inputs = Inputs(shape, span, NULL, NULL, NULL, NULL, NULL, span + SPAN.size, self._pages.pointer)
        attended = self._attention.attend(inputs, cache, queries, None)
        joined = self._workspace.rows(Scratch.NORMED, patches, weights.width)
        self._for_each(Kernel.of("vision/join", THREADS, **sizes), attended, joined.pointer)
        return joined

    def _mlp(self, normed: Rows, mlp: _Mlp, gelu: int) -> Rows:
        inner = self._linear(normed, mlp.up, Scratch.LINEAR_OUTPUT)
        self._activate(inner, mlp.up, gelu, "bf16", inner.pointer, inner.stride)
        return self._linear(inner, mlp.down, Scratch.ACTIVATIONS)

    def _activate(self, rows: Rows, source: _Linear, activation: int, kind: str, output: Pointer, stride: int) -> None:
        kernel = Kernel.of("vision/activate", THREADS, WIDTH=rows.width, ACTIVATION=activation, Output=kind)
        self._for_each(kernel, rows, rows.stride, source.bias.pointer, output, stride)

    def _linear(self, rows: Rows, linear: _Linear, buffer: Scratch) -> Rows:
        """The bias is left to the kernel that reads the result."""
        matrix = linear.matrix
        output = self._workspace.rows(buffer, rows.tokens, matrix.shape.rows)
        self._gemms.store(Hidden(NULL, NO_NORM, rows), matrix, STORE_BF16, output.pointer)
        return Rows(output.pointer, rows.tokens, sum(matrix.outputs[-1]), output.stride)

    def _residual(self, patches: int) -> Pointer:
        return self._workspace.scratch(Scratch.RESIDUAL, patches * self._weights.width * FP32_BYTES)

    def _for_each(self, kernel: Kernel, rows: Rows, *arguments: Argument) -> None:
        self._workspace.launch(kernel, (rows.tokens, 1, 1), rows.pointer, *arguments)


def _packed(image: ImageInput, patches: int) -> Bytes:
    """Pack the channels' scalings, and then the `Inputs` of attention's single span."""
    pairs = zip(image.mean, image.deviation, strict=True)
    scalings = np.array([(1 / (255 * deviation), -mean / deviation) for mean, deviation in pairs], np.float32)
    span = SPAN.pack(0, patches, 0, 0) + CONTEXT.pack(0, 0.0) + CONTEXT.pack(0, 1.0)
    return np.frombuffer(scalings.tobytes().ljust(SCALINGS_BYTES, b"\0") + span, np.uint8)

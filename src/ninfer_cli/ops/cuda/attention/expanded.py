"""Latent attention for long spans: the cached latents are multiplied out into every head's keys and values.

Against a latent, a query and a key take about twice the FLOPs that they take against a head. So once enough queries
share a context, it pays to expand it, a slice at a time, for the kernels of ordinary attention.
"""

from collections.abc import Sequence

from ninfer_cli.gpu.device import Argument, Kernel, Pointer
from ninfer_cli.gpu.tiers import VOLTA
from ninfer_cli.ops.batch import PAGE_TOKENS
from ninfer_cli.ops.cuda.attention.codecs import OPERANDS
from ninfer_cli.ops.cuda.attention.configs import MMA_M, AttentionShape
from ninfer_cli.ops.cuda.attention.launch import MAX_HEAD_SIZE, FlashAttention, FlashCall
from ninfer_cli.ops.cuda.attention.slices import Slices
from ninfer_cli.ops.cuda.gemm.cublas import StripRange
from ninfer_cli.ops.cuda.runtime.dispatch import Dispatcher
from ninfer_cli.ops.cuda.runtime.inputs import Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, WARP, Rows, Workspace, ceil_div
from ninfer_cli.ops.cuda.weights.layout import Matrix
from ninfer_cli.ops.protocol import Attention

MIN_SPAN_TOKENS = 1024
"""The least mean length of a pass's spans. The FLOPs break even near 400, but such slices would not fill a card."""
BLOCK_KEYS = 2 * PAGE_TOKENS
STAGE_K, MAX_STAGES = 32, 4
ROTATE_THREADS = 256


class ExpandedAttention:
    def __init__(
        self, workspace: Workspace, dispatcher: Dispatcher, spec: Attention, matrices: Sequence[Matrix]
    ) -> None:
        """`matrices` are the latent's `key_up` and `value_up`."""
        self._workspace = workspace
        self._key_up, self._value_up = (StripRange(matrix, 0, matrix.shape.strips) for matrix in matrices)
        size, latent = self._value_up.rows // spec.heads, spec.head_size - spec.rotated
        self._fits = self._key_up.matrix.shape.columns + spec.rotated == size <= MAX_HEAD_SIZE and latent % STAGE_K == 0
        self._geometry = geometry = AttentionShape(spec.heads, spec.heads, size)
        self._flash = FlashAttention(workspace, dispatcher, geometry, spec.score_factor, spec.sinks)
        sizes = {**geometry.parameters, "ROTATED": spec.rotated}
        self._rotate = Kernel.of("attention/rotate_queries", ROTATE_THREADS, spec.rotated * FP32_BYTES, **sizes)
        stage_bytes = OPERANDS.tile_bytes(STAGE_K, BLOCK_KEYS + size)
        stages = min(workspace.card.block_shared_bytes // stage_bytes, MAX_STAGES)
        self._expand = Kernel.of(
            "attention/expand_latent",
            BLOCK_KEYS // MMA_M * WARP,
            stages * stage_bytes,
            **sizes,
            **geometry.cache_parameters,
            LATENT=latent,
            STAGES=stages,
            K_UNROLL=1 if workspace.card.tier == VOLTA else 2,  # Volta's MMA takes many registers for itself.
        )

    def suits(self, shape: PassShape) -> bool:
        """Whether the spans behind any riders are long, and a head's key is of the size of its value."""
        return self._fits and shape.tokens - shape.riders >= MIN_SPAN_TOKENS * (shape.spans - shape.riders)

    def attend(self, inputs: Inputs, cache: Pointer, query: Rows, rotation: Sequence[Argument], output: Rows) -> None:
        """Write the rows of `output` behind the riders'. It may be where `query` is."""
        workspace, geometry, riders, part = self._workspace, self._geometry, inputs.shape.riders, inputs.parts[-1]
        rotated = workspace.rows(Scratch.ACTIVATIONS, query.tokens, query.width)
        arguments = (riders, query.pointer, query.stride, inputs.tokens, *rotation, rotated.pointer)
        workspace.launch(self._rotate, (query.tokens - riders, 1, 1), *arguments)
        key_up, value_up = self._key_up.dequantise(workspace), self._value_up.dequantise(workspace, Scratch.VALUE_UP)
        room = ceil_div(workspace.config.pass_tokens, PAGE_TOKENS)
        slices = Slices.of(workspace, part.shape, Scratch.LATENT_QUERIES, room, geometry.page_bytes)

        def expand(index: int) -> None:
            workspace.launch(
                self._expand,
                (2 * geometry.heads, ceil_div(slices.pages * PAGE_TOKENS, BLOCK_KEYS), part.shape.spans),
                *(part.spans, part.contexts, part.tables, cache, index, slices.pages),
                *(key_up.pointer, key_up.stride, value_up.pointer, value_up.stride, slices.buffer),
            )

        self._flash.attend_in_slices(FlashCall(part, rotated, None, output), slices, expand)

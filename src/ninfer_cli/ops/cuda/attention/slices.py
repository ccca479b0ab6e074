"""Dequantises a KV cache for a wide pass, one slice of the contexts at a time. See `kernels/attention/slice.cuh`."""

from dataclasses import dataclass

from ninfer_cli.base.memory import KIB, MIB
from ninfer_cli.gpu.device import Kernel, Pointer
from ninfer_cli.ops.batch import PAGE_TOKENS
from ninfer_cli.ops.cuda.attention.configs import AttentionShape
from ninfer_cli.ops.cuda.runtime.inputs import MIN_WIDE_TOKENS, Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import WARP, Workspace, ceil_div

MIN_BYTES = 16 * MIB
BYTES_PER_PASS_TOKEN = 8 * KIB
"""These size the buffer. It is shared with other operations, which for a large model need more."""
MIN_PAGES = 8
"""With fewer for each span, carrying results from slice to slice costs too much."""
MIN_ROWS_PER_SM = 48
"""Fewer query rows are one wave of the decode kernel, and would leave much of the card idle without split-KV."""
WARPS = 8


@dataclass(frozen=True)
class Slices:
    """`count` slices cover the pass's contexts, each with `pages` pages for every span."""

    buffer: Pointer
    pages: int
    count: int

    @classmethod
    def of(cls, workspace: Workspace, shape: PassShape, scratch: Scratch, room: int, page_bytes: int) -> "Slices":
        """The spans share a buffer of `room` pages."""
        assert shape.context or workspace.in_dry_run
        context_pages = ceil_div(shape.context or shape.longest, PAGE_TOKENS)
        pages = min(room // shape.spans, context_pages)
        return cls(workspace.scratch(scratch, room * page_bytes), pages, ceil_div(context_pages, pages))


def dequantise(
    workspace: Workspace, geometry: AttentionShape, inputs: Inputs, cache: Pointer, slices: Slices, index: int
) -> None:
    workspace.launch(
        Kernel.of("attention/dequantise", WARPS * WARP, **geometry.parameters, **geometry.cache_parameters),
        (slices.pages, geometry.kv_heads, inputs.shape.spans),
        *(inputs.spans, inputs.contexts, inputs.tables, cache, index, slices.buffer),
    )


def plan_slices(workspace: Workspace, geometry: AttentionShape, shape: PassShape) -> Slices | None:
    """Return None for a pass that should read the cache as it is stored."""
    fills_card = shape.tokens * geometry.heads >= workspace.card.sm_count * MIN_ROWS_PER_SM
    wide = shape.longest >= MIN_WIDE_TOKENS and fills_card
    if not geometry.codec.quantised or geometry.window or not wide:
        return None
    page_bytes = geometry.dequantised.page_bytes
    room = max(MIN_BYTES, workspace.config.pass_tokens * BYTES_PER_PASS_TOKEN) // page_bytes
    return Slices.of(workspace, shape, Scratch.TRANSIENT, room, page_bytes) if room >= MIN_PAGES * shape.spans else None

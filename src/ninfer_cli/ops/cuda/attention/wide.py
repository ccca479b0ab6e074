"""Launches attention with heads of over 256 values, and latent attention, on `attention/flash_wide.cu`."""

from dataclasses import dataclass
from functools import cache
from math import gcd

from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import NULL, Card, Kernel
from ninfer_cli.gpu.tiers import VOLTA
from ninfer_cli.ops.config import check_kv_dtype
from ninfer_cli.ops.cuda.attention.codecs import OPERANDS
from ninfer_cli.ops.cuda.attention.configs import MAX_DECODE_TOKENS, MMA_M, AttentionShape
from ninfer_cli.ops.cuda.attention.launch import (
    HEAD_ALIGNMENT,
    MAX_HEAD_SIZE,
    PREPARE_WARPS,
    FlashAttention,
    cache_region,
    prepare_grid,
)
from ninfer_cli.ops.cuda.runtime.dispatch import Dispatcher
from ninfer_cli.ops.cuda.runtime.inputs import Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, WARP, Rows, Workspace
from ninfer_cli.ops.protocol import Attention

MAX_WIDE_HEAD_SIZE = 2 * MAX_HEAD_SIZE
MAX_STAGES = 4
MAX_WIDE_SPLITS = 64
"""As in `kernels/attention/split_kv.cuh`."""
COLUMN_WARPS = 4
PREFILL_WARPS = 8
SPILLING_TIERS = (100,)
"""On these, as on those without bf16, half as many warps to a row run out of registers."""


@dataclass(frozen=True)
class WideConfig:
    block_m: int
    column_warps: int
    block_n: int
    stages: int
    rotated: int
    """The columns that a latent's key has beyond its value, and otherwise 0."""
    blocks_per_sm = 1
    path = "attention/flash_wide"

    @property
    def threads(self) -> int:
        return self.block_m // MMA_M * self.column_warps * WARP

    def shared_bytes(self, geometry: AttentionShape) -> int:
        tile = OPERANDS.tile_bytes(geometry.head_size + self.rotated, self.block_n) * (1 if self.rotated else 2)
        return self.stages * tile + self.block_m * self.column_warps * self.block_n * FP32_BYTES


@cache
def wide_config(card: Card, geometry: AttentionShape, rotated: int, decode: bool) -> WideConfig:
    """Return the largest tiles that leave a pipeline three stages, or else the deepest pipeline of small ones."""
    # Fewer warps to a row read a tile for more rows at once, which takes nearly all registers.
    spills = not card.has_bf16 or card.tier in SPILLING_TIERS
    warps = gcd(COLUMN_WARPS if decode or spills else COLUMN_WARPS // 2, geometry.head_size // MMA_M)
    block_m = MMA_M * (1 if decode else PREFILL_WARPS // warps)
    sizes = [(32, MAX_STAGES), (32, 3)] * (card.tier != VOLTA) + [(16, stages) for stages in range(MAX_STAGES, 0, -1)]
    configs = (WideConfig(block_m, warps, block_n, stages, rotated) for block_n, stages in sizes)
    return next(config for config in configs if config.shared_bytes(geometry) <= card.block_shared_bytes)


class WideFlashAttention(FlashAttention):
    def __init__(self, workspace: Workspace, dispatcher: Dispatcher, spec: Attention) -> None:
        self._rotated, plain = (spec.rotated, spec.latent.key_up.shape[1]) if spec.latent else (0, 0)
        geometry = AttentionShape(spec.heads, spec.kv_heads, spec.head_size - self._rotated)
        _check(spec, geometry.head_size, workspace.config.numerics.kv_dtype)
        if geometry.head_size > MAX_HEAD_SIZE:
            self._max_splits = min(max(workspace.card.sm_count // spec.kv_heads, self._max_splits), MAX_WIDE_SPLITS)
        parameters = (("ROTATED", self._rotated), ("PLAIN", plain))
        super().__init__(workspace, dispatcher, geometry, spec.score_factor, spec.sinks, parameters)

    def _config(self, shape: PassShape) -> WideConfig:
        decode = shape.longest <= MAX_DECODE_TOKENS
        return wide_config(self._workspace.card, self._geometry, self._rotated, decode)


def _check(spec: Attention, size: int, kv_dtype: str) -> None:
    """Refuse what the wide kernels lack. `size` is that of a value."""
    check_kv_dtype(kv_dtype, spec.head_size)
    if size % HEAD_ALIGNMENT or spec.rotated % HEAD_ALIGNMENT or size > MAX_WIDE_HEAD_SIZE:
        raise NinferError(
            f"heads of {size} with {spec.rotated} rotated need --backend cpu; "
            f"the GPU takes multiples of {HEAD_ALIGNMENT} up to {MAX_WIDE_HEAD_SIZE}"
        )
    if spec.window or not spec.causal or spec.biases is not None or kv_dtype != "bf16":
        raise NinferError(
            f"heads of {spec.head_size} with a window, biases, quantised KV or no causal mask need --backend cpu"
        )


class WideLayer:
    def __init__(self, workspace: Workspace, dispatcher: Dispatcher, spec: Attention) -> None:
        self._flash = WideFlashAttention(workspace, dispatcher, spec)
        if spec.rotated != spec.head_size or spec.head_size % (COLUMN_WARPS * MMA_M):
            raise NinferError(
                f"heads of {spec.head_size} with {spec.rotated} rotated need --backend cpu; "
                f"past {MAX_HEAD_SIZE} the GPU takes multiples of {COLUMN_WARPS * MMA_M} that are rotated whole"
            )
        self._workspace, self._spec = workspace, spec
        self._geometry = AttentionShape(spec.heads, spec.kv_heads, spec.head_size)
        tables = (spec.frequencies, spec.axes, spec.query_norm, spec.key_norm, spec.value_norm)
        self._tables = [None if table is None else workspace.constant(table) for table in tables]
        self.cache = workspace.pages(cache_region(self._geometry))

    def attend(self, inputs: Inputs, query: Rows, key: Rows, value: Rows, gate: Rows | None) -> Rows:
        spec = self._spec
        grid, warp_heads = prepare_grid(inputs.shape.tokens, spec.heads + spec.kv_heads)
        own = {"NORMED": spec.query_norm is not None, "VALUES_NORMED": spec.value_norm is not None}
        self._workspace.launch(
            Kernel.of(
                "attention/prepare_wide",
                PREPARE_WARPS * WARP,
                **self._geometry.parameters,
                **own,
                WARP_HEADS=warp_heads,
            ),
            grid,
            *(inputs.tokens, query.pointer, key.pointer, value.pointer, key.stride),
            *(table.pointer if table else NULL for table in self._tables),
            *(float(spec.eps), float(spec.amplitude), self.cache.pointer),
        )
        no_latent = (NULL, 0, NULL, NULL, NULL, 0.0)
        return self._flash.attend(inputs, self.cache.pointer, query, gate, no_latent)

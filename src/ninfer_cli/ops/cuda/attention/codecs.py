"""The sizes of each KV format, as its codec in `kernels/kv/` lays it out."""

from dataclasses import dataclass

import numpy as np

from ninfer_cli.ops.batch import PAGE_TOKENS
from ninfer_cli.ops.stale_bytes import Flags

ROW_PADDING_BYTES = 16
"""Each row of a tile is padded by this in shared memory, against bank conflicts."""


@dataclass(frozen=True)
class PlaneFormat:
    """The format of the keys, or of the values, in a page."""

    code_bits: int
    scale_bytes: int = 0
    group: int | None = None
    """How many values share a scale; None for a whole head."""

    def row_bytes(self, head_size: int) -> int:
        return head_size * self.code_bits // 8 + head_size // (self.group or head_size) * self.scale_bytes


@dataclass(frozen=True)
class Codec:
    struct: str
    keys: PlaneFormat
    values: PlaneFormat
    rotates_values: bool = False

    @property
    def parameter(self) -> str:
        """Parameters come before the kernel's own headers, so this one also declares its type."""
        return f"struct {self.struct}"

    @property
    def quantised(self) -> bool:
        return self.keys.scale_bytes > 0

    def token_bytes(self, head_size: int) -> int:
        """Return the bytes of one KV head's key and value."""
        return self.keys.row_bytes(head_size) + self.values.row_bytes(head_size)

    def page_bytes(self, head_size: int) -> int:
        """Return the bytes of one KV head's page."""
        return PAGE_TOKENS * self.token_bytes(head_size)

    def byte_flags(self, head_size: int, tokens: Flags) -> Flags:
        """Give each byte of one KV head's pages the flag of its token. `tokens` is [pages, PAGE_TOKENS]."""
        parts = []
        for plane in (self.keys, self.values):
            parts.append(tokens.repeat(head_size * plane.code_bits // 8, axis=1))
            parts += [tokens.repeat(plane.scale_bytes, axis=1)] * (head_size // (plane.group or head_size))
        return np.concatenate(parts, axis=1)

    def tile_bytes(self, head_size: int, rows: int) -> int:
        """Return the shared memory of a tile that can hold either keys or values."""
        return rows * (max(self.keys.row_bytes(head_size), self.values.row_bytes(head_size)) + ROW_PADDING_BYTES)


_INT8 = PlaneFormat(8, scale_bytes=2, group=64)
_INT4 = PlaneFormat(4, scale_bytes=2, group=32)
_FP8 = PlaneFormat(8, scale_bytes=2)
_FP4 = PlaneFormat(4, scale_bytes=1, group=16)
_LLOYD = PlaneFormat(4, scale_bytes=2, group=64)
_E8_ROOT = PlaneFormat(2, scale_bytes=2, group=64)

OPERANDS = Codec("Bf16Kv", PlaneFormat(16), PlaneFormat(16))
CODECS = {
    "bf16": OPERANDS,
    "int8": Codec("Int8Kv", _INT8, _INT8),
    "fp8": Codec("Fp8Kv", _FP8, _FP8),
    "rk8v4": Codec("Rk8v4Kv", _INT8, _INT4),
    "rk4v4": Codec("Rk4v4Kv", _LLOYD, _INT4),
    "rk2v4-e8": Codec("Rk2v4Kv", _E8_ROOT, _INT4),
    "nvfp4": Codec("Nvfp4Kv", _FP4, _FP4, rotates_values=True),
    "k8v4": Codec("K8v4Kv", _FP8, _FP4, rotates_values=True),
}

"""The sizes of each KV format, as its codec in `kernels/kv/` lays it out."""

from dataclasses import dataclass

from ninfer_cli.ops.batch import PAGE_TOKENS

ROW_PADDING_BYTES = 16
"""What each row of a tile gains in shared memory."""


@dataclass(frozen=True)
class Codec:
    struct: str
    code_bits: int
    scale_bits: float
    """For each value."""

    @property
    def parameter(self) -> str:
        """Parameters come before the kernel's own headers, so this one also declares its type."""
        return f"struct {self.struct}"

    @property
    def coded(self) -> bool:
        """Whether values must be decoded before tensor cores can take them."""
        return self.scale_bits > 0

    def row_bytes(self, head_size: int) -> int:
        """Those of one key, or one value."""
        return int(head_size * (self.code_bits + self.scale_bits)) // 8

    def page_bytes(self, head_size: int) -> int:
        """For each KV head."""
        return 2 * PAGE_TOKENS * self.row_bytes(head_size)

    def tile_bytes(self, head_size: int, rows: int) -> int:
        return rows * (self.row_bytes(head_size) + ROW_PADDING_BYTES)


OPERANDS = Codec("Bf16Kv", code_bits=16, scale_bits=0)
CODECS = {"bf16": OPERANDS, "int8": Codec("Int8Kv", code_bits=8, scale_bits=16 / 64)}

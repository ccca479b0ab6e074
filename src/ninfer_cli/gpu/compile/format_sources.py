"""What a translation unit needs before it can name a type of `kernels/formats/transcoded.cuh`.

The grids of ggml's IQ types are written into it from the `gguf` package, and so are part of a cubin's key.
"""

import re
from collections.abc import Iterable
from functools import cache

from ninfer_cli.artifact.quant.ggml_blocks import grid

NAMESPACE = "formats::"
IQ1_UNIT = 8
"""IQ1's values are offset by an eighth, so its grid is stored in eighths, counted from -1."""


def format_sources(types: Iterable[str]) -> list[str]:
    text = " ".join(types)
    if NAMESPACE not in text:
        return []
    return ['#include "formats/transcoded.cuh"', *map(_grid, sorted(set(re.findall(r"\bGrid_(\w+)", text))))]


@cache
def _grid(name: str) -> str:
    entries = grid(name)
    if entries.min() < 0:
        entries = (entries + 1) * IQ1_UNIT
    count, width = entries.shape
    words = ", ".join(f"{word:#x}" for word in entries.reshape(-1).view("<u8").tolist())
    return f"""__device__ const u64 GRID_{name}[] = {{{words}}};
struct Grid_{name} {{
  static constexpr int WIDTH = {width};
  static constexpr int INDEX_BITS = {count.bit_length() - 1};
  __device__ static const u8* entries() {{ return reinterpret_cast<const u8*>(GRID_{name}); }}
}};"""

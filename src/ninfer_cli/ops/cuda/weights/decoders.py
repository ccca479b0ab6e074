"""The type in `kernels/formats/` that reads each format, and the size of its tiles."""

from ninfer_cli.artifact.quant import formats
from ninfer_cli.artifact.quant.formats import FORMATS, Format

_OWN = {
    formats.BF16: ("Bfloat", 128),
    formats.Q4: ("Grouped<4>", 34),
    formats.Q5: ("Grouped<5>", 42),
    formats.Q6: ("Grouped<6>", 50),
    formats.Q8: ("Grouped<8>", 68),
    formats.T2: ("formats::T2", 18),
    formats.Q2: ("formats::Q2", 18),
    formats.MXFP8: ("formats::Mxfp8", 68),
    formats.FP8_ROWS: ("formats::Fp8Rows", 66),
    formats.FP8_INTERLEAVED: ("formats::Fp8Interleaved", 66),
    formats.NVFP4: ("formats::Nvfp4", 37),
}
_BLOCKS = {
    "q4_0": 36,
    "q4_1": 40,
    "q5_0": 44,
    "q5_1": 48,
    "q8_0": 68,
    "q2_k": 20,
    "q3_k": 28,
    "q4_k": 35,
    "q5_k": 43,
    "q6_k": 52,
    "iq4_nl": 36,
    "iq4_xs": 34,
    "mxfp4": 36,
    "nvfp4": 37,
    "nvfp4_scaled": 37,
    "f8_e4m3": 68,
    "f8_e4m3_scaled": 68,
    "q1_0": 18,
    "q2_0": 18,
    "ptq1_0": 18,
}
_GRID_BLOCKS = {"iq1_s": 13, "iq1_m": 14, "iq2_xxs": 17, "iq2_xs": 18, "iq2_s": 20, "iq3_xxs": 25, "iq3_s": 27}
_HEADERS = dict.fromkeys(("q2_k", "q4_k", "q5_k"), 64) | dict.fromkeys(("q3_k", "q6_k", "iq4_xs", *_GRID_BLOCKS), 32)

_ALL = {
    **_OWN,
    **{FORMATS[f"gguf_{name}"]: (f"formats::{name.upper()}", size) for name, size in _BLOCKS.items()},
    **{FORMATS[f"gguf_{name}"]: (f"formats::{name.upper()}<Grid_{name}>", size) for name, size in _GRID_BLOCKS.items()},
}

_PLAIN_BLOCK_BITS = {"q4_0": 4, "q5_0": 5, "q8_0": 8, "q1_0": 2, "q2_0": 2, "ptq1_0": 2}

CODE_BITS: dict[Format, int] = {
    **{format: format.bits for format in (formats.Q4, formats.Q5, formats.Q6, formats.Q8, formats.T2, formats.Q2)},
    **{FORMATS[f"gguf_{name}"]: bits for name, bits in _PLAIN_BLOCK_BITS.items()},
}
"""The bits of each format whose tiles are plain integers and scales, which `kernels/gemm/mma_int8.cuh` can multiply."""
DECODERS: dict[Format, str] = {format: name for format, (name, _) in _ALL.items()}
TILE_ROW_BYTES: dict[Format, int] = {format: size for format, (_, size) in _ALL.items()}
"""A tile's bytes for each of its rows. `weights/pack.cu` does not compile if one is wrong."""
HEADER_BYTES: dict[Format, int] = {FORMATS[f"gguf_{name}"]: size for name, size in _HEADERS.items()}
"""The formats in which four tiles share a header, and its size."""

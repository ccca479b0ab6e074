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
    "q2_k": 24,
    "q3_k": 30,
    "q4_k": 40,
    "q5_k": 48,
    "q6_k": 54,
    "iq4_nl": 36,
    "iq4_xs": 36,
    "mxfp4": 36,
    "nvfp4": 37,
    "nvfp4_scaled": 37,
    "f8_e4m3": 68,
    "f8_e4m3_scaled": 68,
    "q1_0": 18,
    "q2_0": 18,
    "ptq1_0": 18,
}
_GRID_BLOCKS = {"iq1_s": 15, "iq1_m": 16, "iq2_xxs": 19, "iq2_xs": 20, "iq2_s": 22, "iq3_xxs": 27, "iq3_s": 29}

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

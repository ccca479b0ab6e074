"""The block types of ggml. The `gguf` package decodes all that it knows; it is slow to import, so that happens late."""

import numpy as np
from numpy.typing import NDArray

NVFP4, Q1_0, Q2_0, F8_E4M3, PTQ1_0 = 40, 41, 42, 43, 143

TYPES = (
    # ggml's number, name, bits of a code, values of a block, bytes of a block
    (2, "q4_0", 4, 32, 18),
    (3, "q4_1", 4, 32, 20),
    (6, "q5_0", 5, 32, 22),
    (7, "q5_1", 5, 32, 24),
    (8, "q8_0", 8, 32, 34),
    (10, "q2_k", 2, 256, 84),
    (11, "q3_k", 3, 256, 110),
    (12, "q4_k", 4, 256, 144),
    (13, "q5_k", 5, 256, 176),
    (14, "q6_k", 6, 256, 210),
    (16, "iq2_xxs", 2, 256, 66),
    (17, "iq2_xs", 2, 256, 74),
    (18, "iq3_xxs", 3, 256, 98),
    (19, "iq1_s", 1, 256, 50),
    (20, "iq4_nl", 4, 32, 18),
    (21, "iq3_s", 3, 256, 110),
    (22, "iq2_s", 2, 256, 82),
    (23, "iq4_xs", 4, 256, 136),
    (29, "iq1_m", 1, 256, 56),
    (39, "mxfp4", 4, 32, 17),
    (NVFP4, "nvfp4", 4, 64, 36),
    (Q1_0, "q1_0", 1, 128, 18),
    (Q2_0, "q2_0", 2, 64, 18),
    (F8_E4M3, "f8_e4m3", 8, 1, 1),
    (PTQ1_0, "ptq1_0", 2, 128, 28),
)

_TERNARY_RUNS = (0, 16, 5), (16, 24, 5), (24, 26, 4)
"""The (begin, end, base-3 digits a byte) of each run in a PTQ1_0 block. A run's values are ordered by digit."""


def decode(type: int, blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Decode [blocks, bytes] to [blocks, values]."""
    if type == F8_E4M3:
        import ml_dtypes

        return np.asarray(blocks.view(ml_dtypes.float8_e4m3fn), np.float32)
    if type == Q1_0:
        return _less_one(2 * np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), blocks[:, :2])
    if type == Q2_0:
        codes = blocks[:, 2:, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3
        return _less_one(codes.reshape(len(blocks), -1), blocks[:, :2])
    if type == PTQ1_0:
        shifted = [blocks[:, begin:end] * np.uint8(3**t) for begin, end, digits in _TERNARY_RUNS for t in range(digits)]
        return _less_one(np.hstack(shifted).astype(np.uint16) * 3 >> 8, blocks[:, -2:])
    from gguf import GGMLQuantizationType, quants

    # The package works through its input a few rows at a time, so one long row is much the fastest.
    return quants.dequantize(blocks.reshape(1, -1), GGMLQuantizationType(type)).reshape(len(blocks), -1)


def grid(name: str) -> NDArray[np.int8]:
    """Return the codebook of an IQ type, [entries, 4 or 8]."""
    from gguf import quants

    type = getattr(quants, name.upper())
    type.init_grid()
    return np.asarray(type.grid, np.int8).reshape(type.grid_shape)


def _less_one(codes: NDArray[np.integer], scales: NDArray[np.uint8]) -> NDArray[np.float32]:
    values = codes.astype(np.float32)
    values -= 1
    values *= scales.copy().view("<f2").astype(np.float32)
    return values

"""The int8 format written out from its definition, sharing nothing with the product."""

import numpy as np

GROUP = 64
MAX_HALF = 65504


def rotate(heads):
    size = heads.shape[-1]
    signs = np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)])
    return heads.astype(np.float64) @ signs / np.sqrt(size)


def encode(heads):
    """Codes as [..., size] and fp16 scales as [..., size / 64], of finite values."""
    groups = heads.astype(np.float64).reshape(-1, GROUP)
    codes, scales = np.zeros(groups.shape, np.int64), np.zeros(len(groups), np.float16)
    for index, group in enumerate(groups.tolist()):
        scales[index] = min(max(map(abs, group)) / 127, MAX_HALF)
        if scale := float(scales[index]):
            codes[index] = [max(-127, min(127, round(value / scale))) for value in group]
    return codes.reshape(heads.shape), scales.reshape(*heads.shape[:-1], -1)


def decode(codes, scales):
    return codes * np.repeat(scales.astype(np.float64), GROUP, axis=-1)

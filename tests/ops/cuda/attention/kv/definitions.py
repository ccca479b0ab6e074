"""The other KV formats written out from their definitions, a number at a time, sharing nothing with the product."""

import itertools
import math

import numpy as np

MAX_HALF = 65504
E4M3 = [m / 8 * 2.0**-6 if e == 0 else (1 + m / 8) * 2.0 ** (e - 7) for e in range(16) for m in range(8)][:-1]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
LLOYD = [6, 18, 31, 44, 58, 75, 96, 127]
THRESHOLDS = [0.25825, 0.52245, 0.79960, 1.09930, 1.43715, 1.84355, 2.40080]


def _roots():
    for i, j in itertools.combinations(range(8), 2):
        for code in range(4):
            yield [(1 if code & 2 else -1) * (k == i) + (1 if code & 1 else -1) * (k == j) for k in range(8)]
    for minuses in range(128):
        signs = [-0.5 if minuses >> k & 1 else 0.5 for k in range(7)]
        yield [*signs, -0.5 if minuses.bit_count() % 2 else 0.5]


ROOTS = np.array(list(_roots()))


def half(value):
    return float(np.float16(min(value, MAX_HALF)))


def nearest(magnitudes, value):
    """It saturates, and a tie goes to the even code."""
    errors = np.abs(np.array(magnitudes) - min(abs(value), magnitudes[-1]))
    code = min(np.flatnonzero(errors == errors.min()), key=lambda code: code % 2)
    return math.copysign(magnitudes[code], value)


def integers(group, limit):
    scale = half(max(map(abs, group)) / limit)
    return [scale and max(-limit, min(limit, round(x / scale))) * scale for x in group]


def f8(group):
    scale = half(max(max(map(abs, group)) / 448, 2**-24))
    return [nearest(E4M3, x / scale) * scale for x in group]


def f4(group):
    scale = nearest(E4M3, max(max(map(abs, group)) / 6, 2**-9))
    return [nearest(E2M1, x / scale) * scale for x in group]


def lloyd(group):
    rms = math.sqrt(sum(x * x for x in group) / len(group)) or 1
    codes = [LLOYD[sum(abs(x) / rms >= each for each in THRESHOLDS)] * (-1 if x < 0 else 1) for x in group]
    scale = half(np.dot(group, codes) / np.dot(codes, codes))
    return [code * scale for code in codes]


def e8_codes(root, axis, negative, length):
    return np.rint((4 * ROOTS[root] + np.eye(8)[axis] * (1 - 2 * negative)) * 2 ** ((length - 8) / 3) / 2)


def e8(group):
    scale, decoded = half(max(map(abs, group)) / 7), np.zeros((8, 8))
    for block, out in zip(np.reshape(group, (8, 8)), decoded, strict=True):
        size = np.linalg.norm(block)
        if scale and (ratio := size / (scale * math.sqrt(8))) >= 0.08:
            root = int(np.argmax(ROOTS @ block))
            direction = ROOTS[root] / math.sqrt(2)
            left = block / size - direction * np.dot(block / size, direction)
            axis = np.flatnonzero(np.abs(left) > np.abs(left).max() - 1e-12)[0]
            length = min(max(round(3 * math.log2(ratio) + 8), 1), 15)
            out[:] = e8_codes(root, axis, left[axis] < 0, length) * scale
    return decoded.reshape(-1)


CODINGS = {
    "I8": (64, lambda group: integers(group, 127)),
    "I4": (32, lambda group: integers(group, 7)),
    "F8": (None, f8),
    "F4": (16, f4),
    "Lloyd": (64, lloyd),
    "E8": (64, e8),
}
"""The size of a group, which may be the head's, and what becomes of one."""
FORMATS = {
    "fp8": ("F8", "F8"),
    "rk8v4": ("I8", "I4"),
    "rk4v4": ("Lloyd", "I4"),
    "rk2v4-e8": ("E8", "I4"),
    "nvfp4": ("F4", "F4"),
    "k8v4": ("F8", "F4"),
}
ROTATE_VALUES = ("nvfp4", "k8v4")


def through(coding, heads):
    size, function = CODINGS[coding]
    groups = heads.astype(np.float64).reshape(-1, size or heads.shape[-1]).tolist()
    return np.reshape([function(group) for group in groups], heads.shape)

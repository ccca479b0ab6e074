"""Reads a device's KV pages, as the comments in `kernels/kv/` lay them out."""

import numpy as np

from ninfer_cli.ops.batch import PAGE_TOKENS
from tests.emulator.transfers import get
from tests.ops.cuda.attention.kv.definitions import CODINGS, E2M1, E4M3, FORMATS, LLOYD, e8_codes

BITS = {"I8": 8, "I4": 4, "F8": 8, "F4": 4, "Lloyd": 4, "E8": 2}
SIGN_BITS = np.array([7, 15, 3, 11])[:, None]


def stored(device, layer, kv_dtype, heads, table, tokens):
    """The keys and the values that these pages decode to, as [tokens, kv_heads, size]."""
    codings = FORMATS[kv_dtype]
    page = np.dtype([("", _plane(coding, heads.size)) for coding in codings])
    rows = (heads.kv_heads,), page
    pages = np.array(
        [get(device, layer.cache.pointer + int(at) * heads.kv_heads * page.itemsize, *rows) for at in table]
    )
    for coding, name in zip(codings, page.names, strict=True):
        units = pages[name]["units"].transpose(0, 2, 1, 3).reshape(len(table) * PAGE_TOKENS, heads.kv_heads, -1, 1, 8)
        scales = pages[name]["scales"].transpose(0, 3, 1, 2).reshape(len(units), heads.kv_heads, -1, 1)[:tokens]
        codes = _codes(coding, units[:tokens].astype(np.int64)).reshape(*scales.shape[:-1], -1)
        yield (codes * (np.take(E4M3, scales) if coding == "F4" else scales.astype(float))).reshape(
            -1, *rows[0], heads.size
        )


def _plane(coding, size):
    groups = size // (CODINGS[coding][0] or size)
    scale = np.uint8 if coding == "F4" else np.float16
    return [("units", np.uint16, (PAGE_TOKENS, size * BITS[coding] // 16)), ("scales", scale, (groups, PAGE_TOKENS))]


def _codes(coding, units):
    """From [..., pieces, 1, 8] to [..., pieces, fields, 8]."""
    bits = BITS[coding]
    fields = units >> bits * np.arange(16 // bits)[:, None] & (1 << bits) - 1
    if coding in ("I8", "I4"):
        return fields - (1 << bits - 1)
    if coding == "F8":
        return np.take(E4M3, fields & 127) * (1 - 2 * (fields >> 7))
    if coding == "E8":
        return np.array([e8_codes(unit & 255, unit >> 9 & 7, unit >> 8 & 1, unit >> 12) for unit in units.ravel()])
    return np.take(E2M1 if coding == "F4" else LLOYD, fields & 7) * (1 - 2 * (units >> SIGN_BITS & 1))

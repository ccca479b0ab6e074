"""Causal softmax attention over a paged KV cache."""

import math

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.ops.batch import PAGE_TOKENS, Span, check_kv_dtype
from ninfer_cli.ops.protocol import Attention, Floats
from ninfer_cli.ops.reference.functions import FLOAT_BYTES, rms_norm
from ninfer_cli.ops.reference.kv_formats import KV_FORMATS

QUERY_BLOCK = 64
"""Tokens scored at a time, which bounds the memory that a long context takes."""


class AttentionLayer:
    """`keys` and `values` are [pages, PAGE_TOKENS, kv_heads, head_size]; keys are stored normalised and rotated.

    Both hold what their format decodes to, so a page is fp32 in every format.
    """

    def __init__(self, attention: Attention, kv_dtype: str = "bf16") -> None:
        check_kv_dtype(kv_dtype, attention.head_size)
        self.attention = attention
        self._format = KV_FORMATS[kv_dtype]
        self.page_bytes = 2 * PAGE_TOKENS * attention.kv_heads * attention.head_size * FLOAT_BYTES
        self.allocate(0)

    def allocate(self, pages: int) -> None:
        """The system backs a page with memory only once it is written."""
        shape = (pages, PAGE_TOKENS, self.attention.kv_heads, self.attention.head_size)
        self.keys, self.values = np.empty(shape, np.float32), np.empty(shape, np.float32)

    def attend(self, span: Span, query: Floats, key: Floats, value: Floats) -> Floats:
        """Append one span to the cache, and return [tokens, heads * head_size]."""
        attention, count = self.attention, len(span.tokens)
        indices = np.arange(span.start, span.start + count, dtype=np.int32)
        positions = np.tile(indices, (3, 1)) if span.positions is None else span.positions
        query = self._format.transform(self._prepare(query, attention.query_norm, positions))
        key = self._format.transform(self._prepare(key, attention.key_norm, positions))

        places = span.pages[indices // PAGE_TOKENS], indices % PAGE_TOKENS
        self.keys[places] = self._format.stored_keys(key)
        self.values[places] = self._format.stored_values(value.reshape(key.shape))

        seen = np.arange(span.start + count, dtype=np.int32)
        places = span.pages[seen // PAGE_TOKENS], seen % PAGE_TOKENS
        keys, values = self.keys[places], self.values[places]
        blocks = []
        for first in range(0, count, QUERY_BLOCK):
            block = query[first : first + QUERY_BLOCK]
            end = span.start + first + len(block)
            blocks.append(_causal_attention(block, keys[:end], values[:end]))
        return np.concatenate(blocks)

    def _prepare(self, rows: Floats, norm: Floats | None, positions: NDArray[np.int32]) -> Floats:
        """Split into [tokens, heads, head_size], normalise and rotate."""
        attention = self.attention
        heads = rows.reshape(len(rows), -1, attention.head_size)
        if norm is not None:
            heads = rms_norm(heads, norm, attention.eps)
        angles = (positions[attention.axes].T.astype(np.float32) * attention.frequencies)[:, None, :]
        cos, sin = np.cos(angles), np.sin(angles)
        u, v, still = np.split(heads, [attention.rotated // 2, attention.rotated], axis=-1)
        return np.concatenate([u * cos - v * sin, v * cos + u * sin, still], axis=-1)


def _causal_attention(query: Floats, keys: Floats, values: Floats) -> Floats:
    """The queries, [tokens, heads, size], are those of the last tokens of `keys`, [context, kv_heads, size]."""
    count, (context, kv_heads, size) = len(query), keys.shape
    grouped = query.reshape(count, kv_heads, -1, size).transpose(1, 2, 0, 3)  # [kv_heads, group, tokens, size]
    scores = grouped @ keys.transpose(1, 2, 0)[:, None] / np.float32(math.sqrt(size))
    future = np.arange(context) > np.arange(context - count, context)[:, None]
    scores = np.where(future, np.float32(-np.inf), scores)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    attended: Floats = weights @ values.transpose(1, 0, 2)[:, None] / weights.sum(axis=-1, keepdims=True)
    return attended.transpose(2, 0, 1, 3).reshape(count, -1)

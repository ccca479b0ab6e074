"""Softmax attention over a KV cache, which is paged, or for a sliding window is a ring buffer in each slot."""

import math

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.ops.batch import MAX_DRAFTS, PAGE_TOKENS, Span
from ninfer_cli.ops.config import check_kv_dtype
from ninfer_cli.ops.protocol import Attention, Floats
from ninfer_cli.ops.reference.functions import FLOAT_BYTES, rms_norm
from ninfer_cli.ops.reference.kv_formats import KV_FORMATS

QUERY_BLOCK = 64
"""How many tokens are scored at a time, which bounds the memory that a long context takes."""
RING_SPARE = 2 * (1 + MAX_DRAFTS)
"""A ring's rows beyond its window. A verifying pass and a drafter's block write past the last accepted token."""

QUERY, KEY, VALUE = range(3)

Indices = NDArray[np.int32]


class AttentionLayer:
    """`keys` and `values` are [pages, PAGE_TOKENS, kv_heads, head_size], or with a window [slots, ring, ...].

    Keys are stored normalised and rotated. Both hold what their format decodes to, so they are fp32 in every format.
    """

    def __init__(self, attention: Attention, kv_dtype: str = "bf16") -> None:
        check_kv_dtype(kv_dtype, attention.head_size)
        self.attention = attention
        self.paged = attention.window is None
        self._format = KV_FORMATS[kv_dtype]
        self._length = PAGE_TOKENS if attention.window is None else attention.window + RING_SPARE
        self.allocate(0)
        size = len(self.planes) * self._length * attention.kv_heads * attention.head_size * FLOAT_BYTES
        self.page_bytes, self.slot_bytes = (size, 0) if self.paged else (0, size)

    @property
    def planes(self) -> tuple[Floats, ...]:
        """The arrays that hold the cache."""
        return self.keys, self.values

    def allocate(self, count: int) -> None:
        """Allocate `count` pages or rings. The system backs them with memory only once they are written."""
        shape = (count, self._length, self.attention.kv_heads, self.attention.head_size)
        self.keys, self.values = np.empty(shape, np.float32), np.empty(shape, np.float32)

    def append(self, span: Span, key: Floats, value: Floats) -> tuple[Floats, Floats]:
        """Cache one span, and return its keys and values as stored."""
        key, value = self._biased(key, KEY), self._biased(value, VALUE)
        keys = self._format.stored_keys(self._prepare(span, key, self.attention.key_norm))
        values = value.reshape(*keys.shape[:2], -1)
        if self.attention.value_norm is not None:
            values = rms_norm(values, self.attention.value_norm, self.attention.eps)
        values = self._format.stored_values(self._format.transform_values(values))
        kept = slice(None) if self.paged else slice(-self._length, None)
        index = self._cache_index(span, _indices(span)[kept])
        self.keys[index], self.values[index] = keys[kept], values[kept]
        return keys, values

    def attend(self, span: Span, query: Floats, key: Floats, value: Floats) -> Floats:
        """Append one span to the cache, and return [tokens, heads * head_size]."""
        attention, own = self.attention, _indices(span)
        query = self._prepare(span, self._biased(query, QUERY), attention.query_norm)
        oldest = 0 if attention.window is None else max(span.start - attention.window + 1, 0)
        seen = np.arange(oldest, span.start + len(own), dtype=np.int32)
        # A long span overwrites its ring, so what came before is read first.
        index = self._cache_index(span, seen[: -len(own)])
        earlier = self.keys[index], self.values[index]
        keys, values = map(np.concatenate, zip(earlier, self.append(span, key, value), strict=True))

        blocks = []
        for first in range(0, len(own), QUERY_BLOCK):
            block = slice(first, first + QUERY_BLOCK)
            end = own[block][-1] + 1 - oldest if attention.causal else None
            unseen = self._unseen(own[block], seen[:end])
            blocks.append(_attention(attention, query[block], keys[:end], values[:end], unseen))
        return self._format.transform_values(np.concatenate(blocks)).reshape(len(own), -1)

    def _biased(self, rows: Floats, which: int) -> Floats:
        attention = self.attention
        if attention.biases is None:
            return rows
        biases: Floats = np.split(attention.biases, [attention.heads, attention.heads + attention.kv_heads])[which]
        return rows + biases.ravel()

    def _cache_index(self, span: Span, indices: Indices) -> tuple[Indices | int, Indices]:
        return span.pages[indices // PAGE_TOKENS] if self.paged else span.slot, indices % self._length

    def _unseen(self, queries: Indices, keys: Indices) -> NDArray[np.bool_]:
        """Return a mask of [queries, keys], which is true where the query does not see the key."""
        behind = queries[:, None] - keys
        unseen = (behind < 0) & self.attention.causal
        return unseen if self.attention.window is None else unseen | (np.abs(behind) >= self.attention.window)

    def _prepare(self, span: Span, rows: Floats, norm: Floats | None) -> Floats:
        """Split into [tokens, heads, head_size], normalise, rotate, and transform as the format asks."""
        attention = self.attention
        positions = np.tile(_indices(span) + span.shift, (3, 1)) if span.positions is None else span.positions
        heads = rows.reshape(len(rows), -1, attention.head_size)
        if norm is not None:
            heads = rms_norm(heads, norm, attention.eps)
        angles = (positions[attention.axes].T.astype(np.float32) * attention.frequencies)[:, None, :]
        cos, sin = attention.amplitude * np.cos(angles), attention.amplitude * np.sin(angles)
        u, v, still = np.split(heads, [attention.rotated // 2, attention.rotated], axis=-1)
        return self._format.transform(np.concatenate([u * cos - v * sin, v * cos + u * sin, still], axis=-1))


def _indices(span: Span) -> Indices:
    return np.arange(span.start, span.start + len(span.tokens), dtype=np.int32)


def _attention(attention: Attention, query: Floats, keys: Floats, values: Floats, unseen: NDArray[np.bool_]) -> Floats:
    """The queries and the result are [tokens, heads, size], and keys and values [context, kv_heads, size]."""
    count, (_, kv_heads, size) = len(query), keys.shape
    grouped = query.reshape(count, kv_heads, -1, size).transpose(1, 2, 0, 3)  # [kv_heads, group, tokens, size]
    scores = grouped @ keys.transpose(1, 2, 0)[:, None]
    scores /= np.float32(math.sqrt(size) if attention.score_scale is None else 1 / attention.score_scale)
    scores = np.where(unseen, np.float32(-np.inf), scores)
    sinks = np.float32(-np.inf) if attention.sinks is None else attention.sinks.reshape(kv_heads, -1, 1, 1)
    highest = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
    weights = np.exp(scores - highest)
    total = weights.sum(axis=-1, keepdims=True) + np.exp(sinks - highest)
    attended: Floats = weights @ values.transpose(1, 0, 2)[:, None] / total
    return attended.transpose(2, 0, 1, 3).reshape(*query.shape[:2], -1)

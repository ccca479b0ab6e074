"""Attention layers to test, and attention in float64."""

from dataclasses import dataclass

import numpy as np

from ninfer_cli.ops.protocol import Attention
from tests.ops.cuda.support.rounding import scatter

SPARE_PAGES = 3


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    size: int
    rotated: int
    gated: bool
    normed: bool
    theta: float = 1e5

    def __str__(self):
        return f"{self.heads}:{self.kv_heads}x{self.size}"

    @property
    def widths(self):
        """Those of the query, key, value and any gate."""
        counts = (self.heads, self.kv_heads, self.kv_heads, self.heads)
        return [self.size * count for count in (counts if self.gated else counts[:3])]

    def attention(self, sharpness=1):
        random, pairs = np.random.default_rng(0), np.arange(self.rotated // 2)
        norms = random.uniform(0.5, 1.5, (2, self.size)).astype(np.float32)
        return Attention(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.size,
            rotated=self.rotated,
            frequencies=(self.theta ** (-2 * pairs / self.rotated)).astype(np.float32),
            axes=(pairs % 3).astype(np.int32),
            query_norm=sharpness * norms[0] if self.normed else None,
            key_norm=norms[1] if self.normed else None,
            eps=1e-6,
        )


LLAMA = Heads(6, 2, 64, 64, gated=False, normed=False)
WIDE = Heads(3, 1, 128, 128, gated=False, normed=True)
QWEN = Heads(6, 1, 256, 64, gated=True, normed=True)


def prepared(attention, rows, norm, positions):
    """[heads, tokens, size]. The angles are fp32, as in the models' definitions."""
    heads = rows.astype(np.float64).reshape(len(rows), -1, attention.head_size).swapaxes(0, 1)
    if norm is not None:
        heads = norm * heads / np.sqrt(np.mean(heads**2, axis=-1, keepdims=True) + attention.eps)
    angles = positions[attention.axes].T.astype(np.float32) * attention.frequencies
    real, imaginary, still = np.split(heads, [attention.rotated // 2, attention.rotated], axis=-1)
    turned = (real + 1j * imaginary) * np.exp(1j * angles.astype(np.float64))
    return np.concatenate([turned.real, turned.imag, still], axis=-1)


def attend(query, key, value):
    """One head's outputs for the last tokens, and how far rounding the queries, keys and weights can move them."""
    query = query / np.sqrt(query.shape[1])
    future = np.arange(len(key)) > np.arange(len(key) - len(query), len(key))[:, None]
    scores = np.where(future, -np.inf, query @ key.T)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    output = weights @ value
    # An error e in a score moves the output by e * weight * (value - output).
    moves = weights**2 * 2 * (query**2 @ key.T**2)
    by_scores = moves @ value**2 - 2 * output * (moves @ value) + output**2 * moves.sum(axis=1, keepdims=True)
    return output, scatter(np.maximum(by_scores, 0) + weights**2 @ value**2)
